"""Whatever becomes of its output, a server serves and stops when it is told to."""

import contextlib
import fcntl
import functools
import os
import re
import socket
import subprocess
import sys

import pytest
import trio

from tests.support import sockets
from tests.support.completions import complete, status_of
from tests.support.fake_process import DIE
from tests.support.http1 import open_http1
from tests.support.processes import FAKE_TRIOLET, ROOT, Child
from triolet.server.outlet import Outlet
from triolet.server.transport.listener import Address

PATIENCE = 60  # only so that a hang fails sooner
LONG_PATH = "/" + "%f0%9f%8e%b5" * 128  # its line in the log takes 1.5 KiB
REPORT = r"WARNING Lines dropped because they could not be written: (\d+)\n"


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as reader, open(writing, "wb", 0) as writer:
        yield reader, writer


def fill(writer):
    writer.write(b"\n" * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))


@contextlib.asynccontextmanager
async def open_server(stderr, stdout=subprocess.DEVNULL, shell='exec "$@"'):
    """Gives the process and a client. It finds the port without reading any output."""

    async def kill(process):
        process.kill()

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = Address(*free.getsockname())
    command = ["sh", "-c", shell, "sh", *FAKE_TRIOLET, "serve", "fake", f"--port={address.port}"]
    streams = {"stdout": stdout, "stderr": stderr}
    run = functools.partial(trio.run_process, check=False, deliver_cancel=kill, cwd=ROOT, **streams)
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            process = await nursery.start(run, command)
            while not await accepts(address):
                assert process.poll() is None
            async with open_http1(address) as client:
                yield process, client
            nursery.cancel_scope.cancel()


async def accepts(address):
    try:
        await (await sockets.connect(address)).aclose()
    except ConnectionRefusedError:
        await trio.sleep(0.05)  # a port that opens has no event
        return False
    return True


async def dropped(client):
    metrics = await (await client.request("GET", "/metrics")).read()
    return float(re.search(rb"\ntriolet_log_lines_dropped_total\S* (\S+)", metrics)[1])


async def overflow(client):
    """Makes log lines until some are dropped, and says how many it made."""
    for made in range(100, 3000, 100):
        for _ in range(100):
            assert await status_of(client, LONG_PATH) == 404
        if await dropped(client):
            return made
    pytest.fail("nothing was dropped")


@pytest.mark.parametrize("shared", [False, True], ids=["stderr", "both"])
async def test_a_log_that_nobody_reads_stops_neither_requests_nor_a_signal(pipe, shared):
    _, writer = pipe
    fill(writer)
    async with open_server(writer, writer if shared else subprocess.DEVNULL) as (process, client):
        await overflow(client)
        assert (await complete(client, [10], max_tokens=2)).finished
        process.terminate()
        assert await process.wait() == 0


async def test_every_line_is_written_or_counted():
    async with open_server(subprocess.STDOUT, subprocess.PIPE) as (process, client):
        made = await overflow(client)
        counted, child = await dropped(client), Child(process)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child.collect)
            assert int((await child.says(REPORT))[1]) == counted
            await status_of(client, "/afterwards")
            process.terminate()
    assert len(re.findall(r"status=404 .* total_ms=\S+\n", child.output)) == made - counted + 1
    assert len(re.findall(REPORT, child.output)) == 1


@pytest.mark.parametrize("fault", ["closed pipe", "full disk"])
async def test_output_that_fails_is_counted(pipe, fault):
    reader, writer = pipe
    reader.close()
    shell = 'exec "$@"' + " >/dev/full 2>&1" * (fault == "full disk")
    async with open_server(writer, writer, shell) as (process, client):
        assert (await complete(client, [10], max_tokens=2)).finished
        while await dropped(client) != 2:  # the address, and that request
            pass
        process.terminate()
        assert await process.wait() == 0


async def test_a_server_runs_with_no_standard_streams():
    async with open_server(None, shell='exec "$@" >&- 2>&-') as (process, client):
        assert (await complete(client, [10], max_tokens=2)).finished
        process.terminate()
        assert await process.wait() == 0


async def test_a_failure_exits_1_though_nobody_reads_why(pipe):
    _, writer = pipe
    fill(writer)
    async with open_server(writer) as (process, client):
        assert (await complete(client, [DIE])).error == "engine_failed"
        assert await process.wait() == 1


@pytest.mark.parametrize("ending", ["fail(OSError('the end'))", "raise OSError('the end')"])
def test_an_exit_loses_nothing_that_is_being_read(ending):
    program = f"""
import sys
from triolet.server.cli.process import fail
from triolet.server.cli.process import never_wait_for_output
never_wait_for_output()
sys.stderr.write("line\\n" * 200_000)
{ending}
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=ROOT)
    assert done.stderr.startswith(b"line\n" * 200_000)
    assert done.stderr.endswith(b"Error: the end\n")


def test_a_pipe_that_was_made_non_blocking_loses_nothing(pipe):
    reader, writer = pipe
    fill(writer)
    os.set_blocking(writer.fileno(), False)
    with Outlet(writer.fileno()) as outlet:
        outlet.write(b"last\n")
        assert not outlet.drain(0.1)
        reader.read(2**20)
        assert outlet.drain(PATIENCE)
        assert (reader.read(100), outlet.dropped) == (b"last\n", 0)
