"""The races between Trio and the step thread, with the real thread."""

import signal
import threading
from contextlib import contextmanager, suppress

import attrs
import pytest
import trio
import trio.testing

import triolet
from tests.support.fake import FakeRunner, Gate, assert_idle, babble, open_fake_engine, script
from tests.support.oracle import complete_together, prepare
from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.scheduler.batch import FAILED
from triolet.server.engine.bridge import emptied
from triolet.server.engine.core import open_core
from triolet.server.engine.engine import core_of
from triolet.server.engine.options import EngineOptions
from triolet.server.text.prompts import PromptEncoder

ENDLESS = triolet.Sampling(temperature=0)
SHORT = triolet.Sampling(temperature=0, max_tokens=5)

both_depths = pytest.mark.parametrize("overlaps", [False, True], ids=["one deep", "overlapped"])


async def hold(engine, prompt, sampling=ENDLESS, *, task_status):
    """Keep a generation open until the scope is cancelled. The event says it has been left."""
    left = trio.Event()
    with trio.CancelScope() as scope:
        async with engine.generate(prompt, sampling):
            task_status.started((scope, left))
            await trio.sleep_forever()
    left.set()


async def next_step(gate):
    gate.allow()
    return await gate.arrival()


@both_depths
@pytest.mark.parametrize("way", ["finish", "break", "unread", "raise", "cancel"])
async def test_every_way_out_has_released_by_the_next_line(overlaps, way):
    async with open_fake_engine(FakeRunner(overlaps=overlaps, step_seconds=0.001)) as engine:
        with suppress(KeyError), trio.CancelScope() as scope:
            async with engine.generate("x" * 40, SHORT if way == "finish" else ENDLESS) as stream:
                if way != "unread":
                    async for _ in stream:
                        if way == "break":
                            break
                        if way == "raise":
                            raise KeyError
                        if way == "cancel":
                            scope.cancel()
        assert_idle(engine)
        assert engine.statistics().generated_tokens < 1000  # released, rather than run to its end


@both_depths
async def test_a_cancel_at_every_point_of_entering_leaks_nothing(overlaps):
    class CancelAfter(trio.abc.Instrument):
        def __init__(self, scope, steps):
            self.scope, self.steps, self.task = scope, steps, trio.lowlevel.current_task()

        def after_task_step(self, task):
            self.steps -= task is self.task
            if self.steps == 0:
                self.scope.cancel()

    async with open_fake_engine(FakeRunner(overlaps=overlaps, step_seconds=0.001)) as engine:
        entered = set()
        for steps in range(1, 15):
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := CancelAfter(scope, steps))
                async with engine.generate("x", ENDLESS) as stream:
                    entered.add(steps)
                    async for _ in stream:
                        pass
            trio.lowlevel.remove_instrument(instrument)
            assert scope.cancelled_caught
            assert_idle(engine)
        assert 0 < len(entered) < 14  # the sweep crossed the moment of acquiring


@both_depths
async def test_a_finish_crosses_a_cancel(overlaps):
    gate = Gate()
    runner = FakeRunner(overlaps=overlaps, before_step=gate)
    async with open_fake_engine(runner) as engine, trio.open_nursery() as nursery:
        scope, left = await nursery.start(hold, engine, "x", triolet.Sampling(max_tokens=1))
        await gate.arrival()
        scope.cancel()
        await trio.testing.wait_all_tasks_blocked()
        assert not left.is_set()  # the step in flight still holds its blocks
        gate.open()
        await left.wait()
        assert_idle(engine)
        assert (await engine.complete("x", SHORT)).usage.completion_tokens == 5


@both_depths
async def test_a_report_for_a_reader_that_left_without_a_word_releases_it(overlaps):
    async with open_fake_engine(FakeRunner(overlaps=overlaps, step_seconds=0.001)) as engine:
        core = core_of(engine)
        (lease,) = core._bridge.submit(await prepare(engine, "x", ENDLESS))
        lease.channel[1].close()
        await lease.released.wait()
        assert_idle(engine)
        assert engine.statistics().generated_tokens < 1000


@both_depths
async def test_an_acknowledgement_is_sent_before_the_next_step(overlaps):
    gate = Gate()
    runner = FakeRunner(overlaps=overlaps, before_step=gate)
    async with open_fake_engine(runner) as engine, trio.open_nursery() as nursery:
        await nursery.start(hold, engine, "stays")
        await gate.arrival()
        scope, left = await nursery.start(hold, engine, "leaves")
        assert len((await next_step(gate)).spans) == 2
        scope.cancel()
        await trio.testing.wait_all_tasks_blocked()
        assert len((await next_step(gate)).spans) == 1
        await left.wait()  # while that step is still held
        gate.open()
        nursery.cancel_scope.cancel()


@both_depths
@pytest.mark.parametrize("phase", ["waiting", "half-prefilled", "preempted"])
async def test_a_release_in_any_phase_leaves_the_neighbour_alone(overlaps, phase):
    sizes = {
        "waiting": {"max_num_seqs": 1},
        "half-prefilled": {"max_num_seqs": 2, "max_num_batched_tokens": 8},
        "preempted": {"kv_cache_tokens": 96},
    }[phase]
    sampling = triolet.Sampling(temperature=0, max_tokens=80)
    async with open_fake_engine() as engine:
        expected = (await engine.complete("stays", sampling)).text

    def in_phase(statistics):
        if phase == "half-prefilled":
            return statistics.prefilling == 1 and statistics.generated_tokens > 2
        return statistics.waiting == 1 and statistics.preemptions == (phase == "preempted")

    gate = Gate()
    runner = FakeRunner(overlaps=overlaps, before_step=gate, **sizes)
    async with open_fake_engine(runner) as engine, trio.open_nursery() as nursery:
        async with engine.generate("stays", sampling) as neighbour:
            await gate.arrival()
            scope, left = await nursery.start(hold, engine, "x" * 50)
            await next_step(gate)
            while not in_phase(engine.statistics()):
                await next_step(gate)
            scope.cancel()
            await trio.testing.wait_all_tasks_blocked()
            await next_step(gate)
            await left.wait()
            assert (engine.statistics().running, engine.statistics().waiting) == (1, 0)
            gate.open()
            assert "".join([chunk.text async for chunk in neighbour]) == expected
        assert_idle(engine)


@both_depths
async def test_a_stop_string_found_after_the_device_ran_ahead(overlaps):
    gate = Gate()
    runner = FakeRunner(script("one END two three"), overlaps=overlaps, before_step=gate)
    async with open_fake_engine(runner) as engine:
        async with engine.generate("x", triolet.Sampling(stop="END")) as stream:
            await gate.arrival()
            while engine.statistics().generated_tokens < 12:
                await next_step(gate)
            (chunk,) = [chunk async for chunk in stream]
            gate.open()
        assert (chunk.text, chunk.finish_reason) == ("one ", "stop")
        assert chunk.usage.completion_tokens == len(chunk.token_ids) == 7
        assert_idle(engine)


@both_depths
async def test_the_loop_never_waits_for_a_reader(overlaps):
    sampling = triolet.Sampling(temperature=0, max_tokens=300)
    async with (
        open_fake_engine(FakeRunner(overlaps=overlaps)) as engine,
        engine.generate("x", sampling) as unread,
    ):
        reply = await engine.complete("x", sampling)
        assert_idle(engine)
        assert [chunk.text async for chunk in unread] == [reply.text]


@both_depths
async def test_a_row_that_fails_raises_for_its_own_request_alone(overlaps):
    def model(prompt, generated, key):
        return FAILED if prompt == [1] and len(generated) == 2 else babble(prompt, generated)

    async with open_fake_engine(FakeRunner(model, overlaps=overlaps)) as engine:
        async with engine.generate([2], SHORT) as neighbour:
            with pytest.raises(triolet.GenerationError, match="not finite"):
                await engine.complete([1], SHORT)
            assert len("".join([chunk.text async for chunk in neighbour])) == 5
        assert_idle(engine)


@both_depths
async def test_a_crowd_in_a_small_pool_gets_what_each_gets_alone(overlaps):
    prompts = [f"{'shared ' * (index % 5)}{index}" for index in range(40)]
    sampling = triolet.Sampling(max_tokens=40, seed=3)
    async with open_fake_engine() as engine:
        alone = [(await engine.complete(prompt, sampling)).text for prompt in prompts]
    runner = FakeRunner(overlaps=overlaps, kv_cache_tokens=160, max_num_batched_tokens=20)
    async with open_fake_engine(runner) as engine:
        assert [r.text for r in await complete_together(engine, prompts, sampling)] == alone
        assert engine.statistics().preemptions > 0
        assert_idle(engine)


async def test_a_full_queue_refuses_all_of_a_request_and_recovers():
    gate = Gate()
    runner = FakeRunner(max_num_seqs=1, before_step=gate)
    async with open_fake_engine(runner, max_queued_requests=1) as engine:
        core = core_of(engine)
        one, two = [await prepare(engine, "x", SHORT, n) for n in (1, 2)]
        async with core.admit(one):
            await gate.arrival()
            with pytest.raises(triolet.OverloadedError):
                await core.admit(two).__aenter__()
            assert engine.statistics().waiting == 0
            gate.open()
        async with core.admit(two) as admission:
            assert len(admission.leases) == 2


async def test_when_the_thread_dies_readers_submitters_and_the_block_all_hear_of_it():
    def explode(batch):
        if batch.number > 3:
            raise MemoryError("the device is gone")

    heard = []

    async def use():
        async with open_fake_engine(runner) as engine:
            with trio.CancelScope(shield=True):
                for _ in ("in flight", "after the death"):
                    with pytest.raises(triolet.EngineError, match="the device is gone") as raised:
                        await engine.complete("x", ENDLESS)
                    heard.append(raised.value)
            assert_idle(engine)
            await trio.sleep_forever()

    runner = FakeRunner(before_step=explode)
    with pytest.raises(triolet.EngineError) as raised:
        await use()
    assert isinstance(raised.value.__cause__, MemoryError)
    assert len(heard) == 2
    assert runner.closed


def test_an_engine_that_has_ended_holds_nothing_and_keeps_its_totals():
    busy = triolet.Statistics(**dict.fromkeys(attrs.fields_dict(triolet.Statistics), 3))
    after = emptied(busy)
    assert (after.kv_blocks_used, after.image_slots_used, after.adapter_slots_used) == (0, 0, 0)
    assert (after.generated_tokens, after.kv_blocks_total) == (3, 3)


async def test_a_frozen_step_blocks_neither_a_cancel_nor_the_exit():
    gate = Gate()
    health = []

    async def use():
        async with open_fake_engine(FakeRunner(before_step=gate), step_timeout=0.4) as engine:
            with trio.CancelScope() as scope:
                async with engine.generate("x"):
                    await gate.arrival()
                    health.append(core_of(engine).healthy)
                    scope.cancel()
            health.append(core_of(engine).healthy)

    with pytest.raises(triolet.EngineError, match="no step ended"):
        await use()
    assert health == [True, False]
    gate.open()  # the abandoned thread's late news must do no harm
    await trio.testing.wait_all_tasks_blocked(0.05)


async def test_an_idle_engine_is_not_taken_for_a_frozen_one(mock_clock):
    async with open_fake_engine(step_timeout=1) as engine:
        await engine.complete("x", SHORT)
        for _ in range(20):
            mock_clock.jump(10)
            await trio.testing.wait_all_tasks_blocked()
        assert core_of(engine).healthy


def open_with(open_runner):
    return open_core("x", open_runner, PromptEncoder(None), GenerationDefaults(), EngineOptions())


async def test_a_cancel_during_loading_stops_the_load_and_joins_the_thread():
    token, unwound = trio.lowlevel.current_trio_token(), threading.Event()

    @contextmanager
    def load_for_ever(check_stop):
        token.run_sync_soon(scope.cancel)
        try:
            while not unwound.wait(0.001):
                check_stop()
            yield
        finally:
            unwound.set()

    with trio.CancelScope() as scope:
        async with open_with(load_for_ever):
            raise AssertionError("the block must not run")
    assert scope.cancelled_caught
    assert unwound.is_set()


async def test_a_failed_load_raises_its_own_error():
    def refuse(check_stop):
        raise triolet.LoadError("no such tensor")

    with pytest.raises(triolet.LoadError, match="no such tensor"):
        await open_with(refuse).__aenter__()


async def test_an_error_in_the_block_comes_out_unwrapped_with_the_thread_joined():
    runner = FakeRunner()
    with pytest.raises(KeyError):
        async with open_fake_engine(runner):
            raise KeyError
    assert runner.closed


async def test_a_generation_that_outlives_its_engine_raises_instead_of_ending():
    async with open_fake_engine(FakeRunner(step_seconds=0.001)) as engine:
        stream = await engine.generate("x", ENDLESS).__aenter__()
    with pytest.raises(triolet.EngineError, match="closed"):
        _ = [chunk async for chunk in stream]
    with pytest.raises(triolet.EngineError, match="closed"):
        await engine.complete("x")


@pytest.mark.parametrize("moment", ["before the release is sent", "while awaiting the answer"])
def test_ctrl_c_inside_clean_up_leaks_nothing(moment):
    async def main():
        gate = Gate()
        async with open_fake_engine(FakeRunner(before_step=gate, step_seconds=0.001)) as engine:
            bridge = core_of(engine)._bridge
            release = bridge.release

            def interrupted_release(lease):
                bridge.release = release
                if moment == "before the release is sent":
                    signal.raise_signal(signal.SIGINT)
                else:
                    token = trio.lowlevel.current_trio_token()
                    token.run_sync_soon(signal.raise_signal, signal.SIGINT)
                release(lease)

            bridge.release = interrupted_release
            with pytest.raises(KeyboardInterrupt):
                async with engine.generate("x", ENDLESS):
                    await gate.arrival()
            gate.open()
            await engine.complete("x", SHORT)
            assert_idle(engine)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may have it ignored
    try:
        trio.run(main)
    finally:
        signal.signal(signal.SIGINT, previous)
