"""Other ways to host the application, and crowds and peers that only a real network has."""

import json
import resource
import sys

import pytest
import trio

import triolet
from tests.support.clients import gather
from tests.support.completions import complete, finish, start
from tests.support.fake import FakeRunner, Gate, open_fake_engine
from tests.support.founding import assert_drained
from tests.support.hosts import count_resources, happens, hosted
from tests.support.http1 import open_http1
from tests.support.http2 import open_http2
from tests.support.namespaces import two_hosts
from tests.support.processes import FAKE_TRIOLET, open_child
from tests.support.server import Server, open_fake_server

MODULE = """
import triolet
from tests.support import fake_process

fake_process.install()
app = triolet.create_app(triolet.open_engine("fake"))
"""


async def assert_serves_and_releases(address):
    async with open_http1(address) as client:
        assert (await complete(client, [9], max_tokens=3)).finished
        await (await start(client, [9], max_tokens=2000, stream=True)).receive()
    server = Server(None, None, address)
    await assert_drained(server)
    assert await server.metric("triolet_generation_tokens_total") < 1000


async def test_create_app_on_stock_hypercorn():
    async with (
        open_fake_engine(FakeRunner(step_seconds=0.02)) as engine,
        hosted(triolet.create_app(engine), stock=True) as server,
    ):
        await assert_serves_and_releases(server.address)


async def test_the_hypercorn_command(tmp_path):
    (tmp_path / "served.py").write_text(MODULE)
    flags = "--worker-class", "trio", "--workers", "0", "--bind", "127.0.0.1:0"
    async with open_child(
        sys.executable, "-m", "hypercorn", *flags, f"{tmp_path}/served:app"
    ) as child:
        await assert_serves_and_releases(await child.address())


async def test_1000_streams_at_once_are_all_served():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gate = Gate()

    async def alone(number):
        async with open_http1(server.address) as client:
            return await shared(client, number)

    async def shared(client, number):
        outcome = await finish(await start(client, [number % 250], max_tokens=4, stream=True))
        assert outcome.finished
        assert len(outcome.tokens[0]) == 4

    async def connection(_):
        async with open_http2(server.address) as client:
            await gather(lambda number: shared(client, number), range(256))

    async with open_fake_server(FakeRunner(before_step=gate, max_num_seqs=64)) as server:
        before = count_resources()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(gather, alone, range(488))
            nursery.start_soon(gather, connection, range(2))
            try:
                now = server.engine.statistics
                assert await happens(lambda: now().running + now().waiting == 1000)
            finally:
                gate.open()
        await server.settle()
        assert await happens(lambda: count_resources() == before)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
async def test_a_peer_that_vanishes_with_no_fin_is_noticed(stream):
    body = json.dumps({"prompt": [9], "max_tokens": 16000, "stream": stream})
    with two_hosts() as (near, far):
        flags = "--host", near.address, "--stall-timeout", "2", "--log-level", "debug"
        ask = (
            "curl",
            "-sN",
            "--noproxy",
            "*",
            f"http://{near.address}:8000/v1/completions",
            "-d",
            body,
        )
        async with open_child(*near.running(*FAKE_TRIOLET, "serve", "fake", *flags)) as server:
            await server.says("Serving")
            async with open_child(*far.running(*ask)):
                await server.says("admitted")
                far.unplug()
                with trio.fail_after(60):  # the reply would take 320 s
                    await server.says("its caller left")
                await server.says("outcome=stalled")
