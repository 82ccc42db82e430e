"""How a server ends: in a nursery, and as a process that gets signals."""

import contextlib
import functools
import signal
import threading

import pytest
import trio

import triolet
from tests.support import sockets
from tests.support.completions import complete, finish, start, status_of
from tests.support.fake import FakeRunner, Gate, assert_idle, open_fake_engine
from tests.support.fake_process import DIE, FREEZE, NEVER_LOADS, OVERLAPPED
from tests.support.hosts import count_resources, happens
from tests.support.http1 import open_http1
from tests.support.http2 import open_http2
from tests.support.processes import FAKE_TRIOLET, open_child

PROMPT = [10, 11, 12]
both_protocols = pytest.mark.parametrize("open_client", [open_http1, open_http2])
both_loops = pytest.mark.parametrize("model", ["fake", OVERLAPPED])


def serving(engine, **options):
    return functools.partial(triolet.serve, engine, port=0, **options)


async def running_sequences(address):
    async with open_http1(address) as client:
        metrics = await (await client.request("GET", "/metrics")).read()
    line = next(x for x in metrics.splitlines() if x.startswith(b"triolet_num_requests_running"))
    return float(line.split()[-1])


@contextlib.asynccontextmanager
async def busy_clients(address):
    """A long reply in progress on each protocol, streamed and whole. Gives their error codes."""
    async with (
        open_http1(address) as first,
        open_http1(address) as second,
        open_http2(address) as third,
    ):
        calls = [
            await start(client, PROMPT, max_tokens=2000, stream=stream)
            for client, stream in [(first, True), (second, False), (third, True), (third, False)]
        ]
        while await running_sequences(address) < len(calls):
            pass

        async def errors():
            outcomes = [await finish(call) for call in calls]
            assert [outcome.status for outcome in outcomes] == [200, 503, 200, 503]
            assert not any(outcome.finished for outcome in outcomes)
            return {outcome.error for outcome in outcomes}

        yield errors


@both_protocols
async def test_draining_refuses_new_work_and_finishes_the_old(open_client):
    gate, trigger = Gate(), trio.Event()
    async with open_fake_engine(FakeRunner(before_step=gate)) as engine:
        before = count_resources()
        async with trio.open_nursery() as nursery:
            address = await nursery.start(serving(engine, shutdown_trigger=trigger.wait))
            async with open_client(address) as old, open_client(address) as new:
                assert await status_of(new, "/ready") == 200
                call = await start(old, PROMPT, max_tokens=20, stream=True)
                await gate.arrival()
                try:
                    trigger.set()
                    while await status_of(new, "/ready") == 200:
                        pass
                    assert await status_of(new, "/ready") == 503
                    assert await status_of(new, "/health") == 200
                    refused = await start(new, PROMPT)
                    assert (await finish(refused)).error == "shutting_down"
                    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
                finally:
                    gate.open()
                outcome = await finish(call)
                assert outcome.finished
                assert len(outcome.tokens[0]) == 20
        assert count_resources() == before
        with pytest.raises(ConnectionRefusedError):
            await sockets.connect(address)
        assert_idle(engine)
        await engine.complete("The engine outlives the server")


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
async def test_the_remaining_clients_get_an_error(ending):
    trigger = trio.Event()
    async with open_fake_engine(FakeRunner(step_seconds=0.02)) as engine:
        async with trio.open_nursery() as outer:

            async def serve(task_status):
                with scope:
                    run = serving(engine, shutdown_trigger=trigger.wait, shutdown_timeout=0.05)
                    await run(task_status=task_status)

            scope = trio.CancelScope()
            async with busy_clients(await outer.start(serve)) as errors:
                trigger.set() if ending == "timeout" else scope.cancel()
                assert await errors() == {"shutting_down"}
        assert_idle(engine)


async def test_clients_are_told_of_a_shutdown_while_a_step_is_stuck():
    trigger, stuck, thaw = trio.Event(), threading.Event(), threading.Event()
    thaw.set()

    def before_step(batch):
        if not thaw.is_set():
            stuck.set()
            thaw.wait()

    async with (
        open_fake_engine(FakeRunner(step_seconds=0.02, before_step=before_step)) as engine,
        trio.open_nursery() as nursery,
    ):
        run = serving(engine, shutdown_trigger=trigger.wait, shutdown_timeout=0)
        async with busy_clients(await nursery.start(run)) as errors:
            thaw.clear()
            try:
                assert await happens(stuck.is_set)
                trigger.set()
                assert await errors() == {"shutting_down"}
            finally:
                thaw.set()


async def test_a_client_that_does_not_read_cannot_hold_up_a_shutdown():
    async with open_fake_engine() as engine, contextlib.AsyncExitStack() as clients:
        async with trio.open_nursery() as nursery:
            address = await nursery.start(serving(engine, stall_timeout=3600))
            client = await clients.enter_async_context(open_http1(address, receive_buffer=4096))
            await start(client, PROMPT, max_tokens=600, logprobs=20, stream=True)
            assert await happens(lambda: engine.statistics().generated_tokens == 600)
            nursery.cancel_scope.cancel()
        assert b"[DONE]" not in await sockets.read_to_end(client.stream)


@pytest.mark.parametrize("checkpoints", range(12))
async def test_a_cancel_while_serve_starts_leaves_nothing(checkpoints):
    async with open_fake_engine() as engine:
        before = count_resources()
        async with trio.open_nursery() as outer:
            outer.start_soon(lambda: start_in_a_nursery(engine))
            for _ in range(checkpoints):
                await trio.lowlevel.checkpoint()
            outer.cancel_scope.cancel()
        assert count_resources() == before


async def start_in_a_nursery(engine):
    async with trio.open_nursery() as nursery:
        await nursery.start(serving(engine))


async def test_serve_raises_when_its_engine_closes_under_it():
    failures = []

    async def serve(engine, task_status):
        with pytest.raises(triolet.EngineError, match="closed") as raised:
            await triolet.serve(engine, port=0, task_status=task_status)
        failures.append(raised.value)

    async with trio.open_nursery() as nursery, open_fake_engine() as engine:
        await nursery.start(serve, engine)
    assert failures


async def test_serve_names_a_bad_option_or_a_taken_port():
    async with open_fake_engine() as engine, trio.open_nursery() as nursery:
        address = await nursery.start(serving(engine))
        with pytest.raises(OSError, match=f"{address.port}: Address already in use"):
            await triolet.serve(engine, port=address.port)
        with pytest.raises(ValueError, match="host"):
            await triolet.serve(engine, host="")
        with pytest.raises(TypeError, match="prot"):
            await triolet.serve(engine, prot=0)
        nursery.cancel_scope.cancel()


def open_process(*flags, model="fake"):
    return open_child(*FAKE_TRIOLET, "serve", model, "--port", "0", *flags)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_drains_and_exits_0(signum):
    async with open_process() as child, open_http1(await child.address()) as client:
        call = await start(client, PROMPT, max_tokens=25, stream=True)
        first = await call.receive()
        child.process.send_signal(signum)
        outcome = await finish(call, first)
        assert outcome.finished
        assert len(outcome.tokens[0]) == 25
        assert await child.exit_status() == 0
        assert "Traceback" not in child.output


@both_loops
async def test_the_shutdown_timeout_ends_the_rest_and_exits_0(model):
    async with (
        open_process("--shutdown-timeout", "0.1", model=model) as child,
        busy_clients(await child.address()) as errors,
    ):
        child.process.terminate()
        assert await errors() == {"shutting_down"}
        assert await child.exit_status() == 0
        assert child.output.count("outcome=shutdown") == 4


async def test_a_second_signal_hurries():
    async with open_process("--shutdown-timeout", "3600") as child:
        address = await child.address()
        async with busy_clients(address) as errors, open_http1(address) as probe:
            child.process.terminate()
            await child.says("Draining")
            while await status_of(probe, "/ready") == 200:  # the line comes a moment earlier
                pass
            assert await status_of(probe, "/ready") == 503
            child.process.terminate()
            assert await errors() == {"shutting_down"}
        assert await child.exit_status() == 0


async def test_a_signal_while_loading_exits_0():
    async with open_process(model=NEVER_LOADS) as child:
        await child.says("loading")
        child.process.terminate()
        assert await child.exit_status() == 0


@both_loops
async def test_when_the_engine_dies_every_client_is_told_and_the_exit_is_1(model):
    async with open_process(model=model) as child:
        address = await child.address()
        async with busy_clients(address) as errors, open_http1(address) as client:
            assert (await complete(client, [DIE])).error == "engine_failed"
            assert await errors() == {"engine_failed"}
        assert await child.exit_status() == 1
        last = child.output.splitlines()[-1]
        assert last == "Error: The engine failed: RuntimeError: the device fell off the bus"


@both_loops
async def test_a_frozen_step_fails_health_then_every_client_and_exits_1(model):
    async with open_process("--step-timeout", "2", model=model) as child:
        address = await child.address()
        async with (
            busy_clients(address) as errors,
            open_http1(address) as client,
            open_http1(address) as probe,
        ):
            call = await start(client, [FREEZE], stream=True)
            while await status_of(probe, "/health") == 200:  # noqa: ASYNC110
                await trio.sleep(0.05)
            await call.cancel()  # its release is never acknowledged
            child.process.terminate()
            assert await errors() == {"engine_failed"}
        assert await child.exit_status() == 1
        assert "--step-timeout" in child.output.splitlines()[-1]


async def test_a_second_signal_does_not_wait_for_a_frozen_step():
    async with open_process("--step-timeout", "3600") as child:
        address = await child.address()
        async with open_http1(address) as client:
            await start(client, [FREEZE], stream=True)
            while not await running_sequences(address):
                pass
            child.process.terminate()
            await child.says("Draining")
            child.process.terminate()
            assert await child.exit_status() == 1
            assert "abandoned" in child.output.splitlines()[-1]
