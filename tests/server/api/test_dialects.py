"""What holds for every dialect, because each is a translation of one stream."""

import random

import pytest

from tests.support import templates
from tests.support.dialects import CHAT_PATHS, PATHS, gist, request_for
from tests.support.fake import FakeRunner, Gate, script
from tests.support.hosts import happens
from tests.support.server import COMPLETIONS, answer_of, open_fake_server
from tests.support.tokenizer import byte_tokenizer
from triolet.server.engine.engine import core_of

PIECES = [
    "a 'map'",
    " é",
    "日本",
    "🙂",
    "\n",
    "<",
    "<tool",
    "</think",
    "ST",
    "STO",
    '"\\',
    "\u2028",
]
USAGE = {"stream_options": {"include_usage": True}}


@pytest.mark.parametrize("path", PATHS)
async def test_the_stream_folds_to_the_whole_reply_wherever_it_is_cut(path):
    chance, runner = random.Random(path), FakeRunner()
    async with open_fake_server(runner, tokenizer=byte_tokenizer(templates.HERMES)) as server:
        for _ in range(40):
            thought, text = ("".join(chance.choices(PIECES, k=4)) + "." for _ in range(2))
            thinks, calls = chance.random() < 0.5, chance.random() < 0.5
            reply = f"<think>{thought}</think>" * thinks + text
            reply += templates.TWO_CALLS[templates.HERMES] * calls + "STOP and more"
            runner.model = script(reply)
            # Without a pause the tokens pile up, and reach the client in chunks of any size.
            runner.step_seconds = chance.choice([0, 0.0002])
            body = request_for(path, tools=True, stop=["STOP"], **USAGE)
            whole = gist(path, await server.post(path, body))
            assert gist(path, await server.post(path, body | {"stream": True})) == whole
            assert whole.tokens == len(reply.encode()) - len(" and more")
            if path == COMPLETIONS:
                assert whole.text == reply.removesuffix("STOP and more")
            else:
                assert whole.text.strip() == text.strip()
                assert whole.reasoning.strip() == thought.strip() * thinks
                assert [call[1]["city"] for call in whole.calls] == ["Oslo", "Lima"] * calls


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
async def test_a_disconnect_releases_before_the_next_step(path, stream, phase):
    gate = Gate()
    runner = FakeRunner(before_step=gate, max_num_seqs=1, max_num_batched_tokens=32)
    async with open_fake_server(runner) as server:
        leases = core_of(server.engine)._bridge._leases
        try:
            async with server.begin(path, request_for(path, "x" * 100, stream=stream)):
                await gate.arrival()
                for _ in range(8 if phase == "decode" else 1):
                    gate.allow()
                    await gate.arrival()
                if phase == "queued":
                    async with server.begin(path, request_for(path, stream=stream)):
                        await server.holds(running=1, waiting=1)
            assert await happens(lambda: all(lease.release_sent for lease in leases.values()))
            steps = runner.steps
        finally:
            gate.open()
        await server.settle()
        assert runner.steps == steps + 1
        assert await server.ended("disconnected") == (2 if phase == "queued" else 1)


@pytest.mark.parametrize("path", PATHS)
async def test_a_full_server_says_503_at_once_and_keeps_the_order_of_the_rest(path):
    gate = Gate()
    runner = FakeRunner(before_step=gate, max_num_seqs=1)
    options = {"engine_options": {"max_queued_requests": 1}, "heartbeat_interval": 0.01}
    body = request_for(path, max_tokens=3, stream=True, **USAGE)
    async with open_fake_server(runner, **options) as server, server.begin(path, body) as first:
        try:
            await gate.arrival()
            async with server.begin(path, body) as queued:
                received = b""
                while b"heartbeat" not in received and b"event: ping" not in received:
                    received += await queued.receive()
                refused = await server.post(path, body)
                assert (refused.status, refused.headers["retry-after"]) == (503, "1")
                gate.open()
                assert gist(path, await answer_of(first)).tokens == 3
                assert gist(path, await answer_of(queued)).tokens == 3
        finally:
            gate.open()


@pytest.mark.parametrize("path", PATHS)
async def test_the_request_timeout_is_an_error(path):
    async with open_fake_server(FakeRunner(step_seconds=0.01), request_timeout=0.2) as server:
        assert (await server.post(path, request_for(path))).status == 408
        streamed = await server.post(path, request_for(path, stream=True))
        assert b"took longer than 0.2 s" in streamed.body
        await server.settle()


@pytest.mark.parametrize("path", CHAT_PATHS)
async def test_a_call_that_is_cut_off_ends_for_length(path):
    runner = FakeRunner(script(templates.TWO_CALLS[templates.HERMES]))
    async with open_fake_server(runner) as server:
        answer = await server.post(path, request_for(path, max_tokens=52, tools=True))
        assert b"weather" in answer.body
        reasons = (b'"length"', b'"stop_reason":"max_tokens"', b'"reason":"max_output_tokens"')
        assert any(reason in answer.body for reason in reasons)
