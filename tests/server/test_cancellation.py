"""The promise, over real sockets: every phase, every way to leave, every shape of request."""

import contextlib
import logging
import threading

import attrs
import pytest

from tests.support.completions import body_of, complete, finish, start
from tests.support.fake import FakeRunner, Gate, assert_idle, babble, open_fake_engine
from tests.support.hosts import count_resources, happens, hosted
from tests.support.http1 import open_http1
from tests.support.http2 import open_http2
from triolet.server.api.app import App
from triolet.server.api.options import ApiOptions
from triolet.server.engine.engine import core_of

WAYS = ["http1-close", "http1-reset", "http2-rst-stream", "http2-close"]
SHAPES = {"one": (1, 1), "n=2": (1, 2), "list": (2, 1)}  # prompts, and choices of each
BYSTANDER = list(b"an innocent bystander")
BYSTANDER_TOKENS = 48

every_way = pytest.mark.parametrize("way", WAYS)
streamed_and_whole = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
every_shape = pytest.mark.parametrize("shape", SHAPES)


def alone(prompt, count):
    generated = []
    for _ in range(count):
        generated.append(babble(prompt, generated))
    return generated


def order(shape, length=20):
    prompts, n = SHAPES[shape]
    texts = [letter * length for letter in "AB"[:prompts]]
    return {"prompt": texts if prompts > 1 else texts[0], "n": n}


@attrs.frozen
class Scene:
    way: str
    engine: object
    state: object
    client: object  # of the request that leaves
    neighbour: object  # the same connection, where leaving spares it

    async def leave(self, call):
        if self.way == "http2-rst-stream":
            await call.cancel()
        elif self.way == "http1-reset":
            self.client.reset()
        else:
            self.client.close()

    def requests(self):
        return len(self.state._requests)


@contextlib.asynccontextmanager
async def open_scene(way, runner, *, stall_timeout=30, **client_options):
    """On the way out, checks that the server is as it was and still serves."""
    open_client = open_http1 if way.startswith("http1") else open_http2
    async with open_fake_engine(runner) as engine:
        app = App(engine, ApiOptions(stall_timeout=stall_timeout))
        async with hosted(app, stall_timeout=stall_timeout) as server:
            before = count_resources()
            async with (
                open_client(server.address, **client_options) as client,
                open_client(server.address) as other,
            ):
                neighbour = client if way == "http2-rst-stream" else other
                scene = Scene(way, engine, app.server_state, client, neighbour)
                yield scene
                assert await happens(lambda: not scene.requests())
                assert_idle(engine)
            async with open_client(server.address) as client:
                served = await complete(client, BYSTANDER, max_tokens=3)
                assert served.tokens == {0: alone(BYSTANDER, 3)}
            assert await happens(lambda: count_resources() == before)


@pytest.fixture
def outcomes(caplog):
    caplog.set_level(logging.INFO, "triolet.requests")
    return lambda: [line.split("outcome=")[1].split()[0] for line in caplog.messages]


@every_way
async def test_leaving_during_the_upload(way, outcomes):
    runner = FakeRunner()
    async with open_scene(way, runner) as scene:
        body = body_of("hello")
        call = await scene.client.request("POST", "/v1/completions", body, length=len(body) + 1)
        assert await happens(scene.requests)
        await scene.leave(call)
        assert await happens(lambda: outcomes() == ["disconnected"])
        assert runner.steps == 0


@every_shape
@every_way
async def test_leaving_during_tokenizing(way, shape, outcomes, monkeypatch):
    """The request is gone at once. The call runs on, and its result goes nowhere."""
    runner, calls, thaw = FakeRunner(), [], threading.Event()
    async with open_scene(way, runner) as scene:
        encoder = core_of(scene.engine).encoder
        encode = encoder.encode

        def blocked(*arguments, **keywords):
            calls.append(arguments)
            thaw.wait()
            return encode(*arguments, **keywords)

        monkeypatch.setattr(encoder, "encode", blocked)
        try:
            call = await start(scene.client, **order(shape))
            assert await happens(lambda: calls)
            await scene.leave(call)
            assert await happens(lambda: outcomes() == ["disconnected"])
        finally:
            thaw.set()
    assert len(calls) == 2  # a list's second prompt is skipped; the other call is the next request
    assert runner.rows == len(BYSTANDER) + 2


def in_prefill(spans, statistics):
    return any(span.start > 0 and not span.logit_rows for span in spans)


def in_decode(spans, statistics):
    return any(span.start > 22 for span in spans)


PHASES = {  # the runner's sizes, the prompt's length, and how to recognise the phase
    "queued": ({"max_num_seqs": 1}, 20, lambda spans, statistics: not spans),
    "prefill": ({"max_num_batched_tokens": 64}, 600, in_prefill),
    "decode": ({}, 20, in_decode),
    "decode-overlapped": ({"overlaps": True}, 20, in_decode),
    "preempted": ({"kv_cache_tokens": 96}, 20, lambda spans, stats: stats.preemptions),
}


@pytest.mark.parametrize("phase", PHASES)
@every_shape
@streamed_and_whole
@every_way
async def test_leaving_costs_only_the_step_in_flight(way, stream, shape, phase, outcomes):
    sizes, length, reached = PHASES[phase]
    gate, batches = Gate(), []

    def before_step(batch):
        batches.append(batch)
        gate(batch)

    async with open_scene(way, FakeRunner(before_step=before_step, **sizes)) as scene:
        leases = core_of(scene.engine)._bridge._leases
        try:
            bystander = await start(
                scene.neighbour, BYSTANDER, max_tokens=BYSTANDER_TOKENS, stream=True
            )
            await gate.arrival()
            (staying,) = leases
            call = await start(scene.client, **order(shape, length), max_tokens=70, stream=stream)
            assert await happens(lambda: len(leases) > 1)
            leaving = {key: lease for key, lease in leases.items() if key != staying}
            assert len(leaving) == SHAPES[shape][0] * SHAPES[shape][1]
            while True:
                gate.allow()
                spans = [s for s in (await gate.arrival()).spans if s.sequence_id in leaving]
                if reached(spans, scene.engine.statistics()):
                    break
            assert staying in leases
            await scene.leave(call)
            assert await happens(lambda: all(lease.release_sent for lease in leaving.values()))
            batches.clear()
        finally:
            gate.open()
        outcome = await finish(bystander)
        assert outcome.finished
        assert outcome.tokens == {0: alone(BYSTANDER, BYSTANDER_TOKENS)}
        assert {span.sequence_id for batch in batches for span in batch.spans} == {staying}
    assert sorted(outcomes()) == ["completed", "completed", "disconnected"]


WORDY = {"max_tokens": 600, "logprobs": 20}  # far more than the buffers on the way hold


@streamed_and_whole
@every_way
async def test_leaving_while_the_server_is_blocked_writing(way, stream):
    async with open_scene(way, FakeRunner(), receive_buffer=4096) as scene:
        call = await start(scene.client, "hello", stream=stream, **WORDY)
        await call.wait_for_head()
        # The reply is stuck, and yet its blocks come back.
        assert await happens(lambda: scene.engine.statistics().generated_tokens == 600)
        assert await happens(lambda: scene.engine.statistics().kv_blocks_used == 0)
        await scene.leave(call)


@pytest.mark.parametrize("way", ["http1-close", "http2-rst-stream"])
async def test_a_client_that_stops_reading_loses_its_generation(way, outcomes):
    def hold_back(batch):
        if runner.steps == 1500:
            thaw.wait()

    runner, thaw = FakeRunner(before_step=hold_back), threading.Event()
    async with open_scene(way, runner, stall_timeout=1, receive_buffer=4096) as scene:
        leases = core_of(scene.engine)._bridge._leases
        try:
            await start(scene.client, "hello", stream=True, logprobs=20, max_tokens=2000)
            assert await happens(lambda: leases)
            (lease,) = leases.values()  # it leaves the table as soon as the thread has answered
            assert await happens(lambda: lease.release_sent)
        finally:
            thaw.set()
        assert await happens(lambda: outcomes() == ["stalled"])
        assert runner.steps <= 1501
