"""The load generator behind the serving figures: it counts what was served, and no failure."""

import json
import sys

import pytest
import trio

from tests.support.fake import FakeRunner
from tests.support.load import parse
from tests.support.processes import ROOT
from tests.support.server import open_fake_server
from triolet.scheduler.batch import FAILED


async def load(server, *flags):
    command = [sys.executable, "-m", "tests.support.load", server.address.url, "--clients=3"]
    command += ["--seconds=0.3", "--prompt=3-9", "--output=5", *flags]
    captures = {"capture_stdout": True, "capture_stderr": True}
    return await trio.run_process(command, cwd=ROOT, check=False, **captures)


@pytest.mark.parametrize("form", ["--stream", "--no-stream"])
async def test_it_counts_the_tokens_of_its_requests(form):
    async with open_fake_server() as server:
        figures = json.loads((await load(server, form)).stdout)
        assert 3 <= figures["requests"] <= await server.ended("completed")
    # Each client's last request is partly outside the window.
    assert 5 * (figures["requests"] - 3) - 1 < 0.3 * figures["tokens_per_second"]
    assert 0.3 * figures["tokens_per_second"] < 5 * figures["requests"] + 1
    assert (figures["first_token_ms"] is None) == (form == "--no-stream")


@pytest.mark.parametrize(
    ("runner", "flag", "complaint"),
    [
        ({}, "--vocab-size=99999", b"HTTP/1.1 400"),
        ({"max_model_len": 12}, "--prompt=9", b"3 tokens, not 5"),
        ({"model": lambda _, reply, key: FAILED if reply else 65}, "--stream", b"cut short"),
    ],
)
async def test_a_bad_reply_fails_the_run(runner, flag, complaint):
    async with open_fake_server(FakeRunner(**runner)) as server:
        done = await load(server, flag)
    assert (done.returncode, done.stdout) == (1, b"")
    assert complaint in done.stderr


def test_it_takes_only_a_loopback_address():
    with pytest.raises(SystemExit):
        parse(["http://192.0.2.1:8000"])
