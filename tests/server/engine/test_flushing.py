from contextlib import AsyncExitStack
from itertools import pairwise
from types import SimpleNamespace

import pytest

import triolet
from tests.support.fake import FakeRunner, Gate, assert_idle, open_fake_engine
from tests.support.oracle import complete_together, prepare
from triolet.scheduler.batch import FAILED
from triolet.server.engine import flushing
from triolet.server.engine.engine import core_of

GREEDY = triolet.Sampling(max_tokens=30, temperature=0)


@pytest.fixture
def clock(monkeypatch):
    """The flush clock's time, which moves only when a test moves it."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(flushing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


async def admit_all(stack, engine, count):
    request = await prepare(engine, "a", GREEDY, n=count)
    admission = await stack.enter_async_context(core_of(engine).admit(request))
    return [admission.generation(index) for index in range(count)]


@pytest.mark.parametrize("count", [1, flushing.FEW_STREAMS])
async def test_a_few_streams_get_each_token_at_once(clock, count):
    gate = Gate()
    async with open_fake_engine(FakeRunner(before_step=gate)) as engine, AsyncExitStack() as stack:
        generations = await admit_all(stack, engine, count)
        stack.callback(gate.open)
        for _ in range(5):
            gate.allow()
            assert [len((await anext(each)).token_ids) for each in generations] == [1] * count


async def test_many_get_the_first_token_at_once_and_the_rest_even_if_no_step_ends(clock):
    gate = Gate()
    async with open_fake_engine(FakeRunner(before_step=gate)) as engine, AsyncExitStack() as stack:
        generations = await admit_all(stack, engine, 16)
        stack.callback(gate.open)
        for _ in range(5):
            await gate.arrival()
            gate.allow()
        await gate.arrival()
        assert [len((await anext(each)).token_ids) for each in generations] == [1] * 16
        clock.now += flushing.LONGEST_ROUND
        assert [len((await anext(each)).token_ids) for each in generations] == [4] * 16


async def test_an_ending_never_waits_for_the_clock(clock):
    async with open_fake_engine() as engine:
        alone = await engine.complete("a", GREEDY)
        replies = await complete_together(engine, ["a"] * 16, GREEDY)
        assert [reply.text for reply in replies] == [alone.text] * 16
        assert_idle(engine)


async def test_tokens_that_are_held_when_a_sequence_fails_come_before_its_error(clock):
    runner = FakeRunner(lambda prompt, generated, key: FAILED if len(generated) == 5 else 97)
    async with open_fake_engine(runner) as engine, AsyncExitStack() as stack:
        for generation in await admit_all(stack, engine, 16):
            text = ""
            while len(text) < 5:
                text += (await anext(generation)).text
            with pytest.raises(triolet.GenerationError, match="not finite"):
                await anext(generation)


async def test_tokens_that_are_held_when_the_engine_dies_come_before_its_error(clock):
    def die_at_the_sixth(_):
        if runner.steps == 5:
            raise ZeroDivisionError

    runner, tokens = FakeRunner(before_step=die_at_the_sixth), []

    async def read_the_last():
        async with open_fake_engine(runner) as engine, AsyncExitStack() as stack:
            generations = await admit_all(stack, engine, 16)
            async for chunk in generations[-1]:
                tokens.extend(chunk.token_ids)

    with pytest.raises(triolet.EngineError):
        await read_the_last()
    assert len(tokens) == 5


@pytest.mark.parametrize("streams", [9, 256, 4096])
async def test_streams_take_turns_at_a_bounded_rate_and_none_waits_long(clock, streams):
    times = {key: [0.0] for key in range(streams)}
    flush_clock = flushing.FlushClock(lambda key: times[key].append(clock.now))
    for _ in range(200):
        clock.now += 0.002
        flush_clock.held.update({key: key for key in range(streams)})
        flush_clock.after_step(streams)
    round_seconds = min(streams * flushing.TURN_SECONDS, flushing.LONGEST_ROUND)
    reports = sum(len(own) - 1 for own in times.values())
    assert reports == pytest.approx(streams * clock.now / round_seconds, abs=1.01)
    waits = [b - a for own in times.values() for a, b in pairwise([*own, clock.now])]
    assert max(waits) <= round_seconds + 0.0021
