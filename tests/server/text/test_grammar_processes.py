"""A grammar's crash, time and memory fall on its own request."""

import json
import signal

import jsonschema
import psutil
import pytest
import trio

import triolet
from tests.support.costly import chained_gbnf, chained_schema, optional_properties
from tests.support.fake import FakeRunner, Gate, assert_idle, open_fake_engine, script
from tests.support.hosts import count_resources, happens
from tests.support.oracle import prepare
from triolet.server.common.errors import GrammarError
from triolet.server.engine.engine import core_of
from triolet.server.engine.messages import MaskRequest
from triolet.server.text.grammar import compiler
from triolet.server.text.grammar.process import GrammarProcess

PLAIN = triolet.Sampling(temperature=0, max_tokens=30)
ENDLESS_RULES = 30_000  # minutes of conversion


def under(**structure):
    return triolet.Sampling(temperature=0, structured_outputs=structure)


def generations():
    """The index, the compiled grammars, and the requests' matchers."""

    def alive(parents):
        found = []
        for parent in parents:
            try:
                found += [c for c in parent.children() if "grammar.worker" in c.cmdline()[-1]]
            except (psutil.Error, IndexError):  # one ended as we looked
                return alive([each for each in parents if each.is_running()])
        return found

    index = alive([psutil.Process()])
    return index, (compiled := alive(index)), alive(compiled)


def counts():
    return tuple(map(len, generations()))


async def test_a_schema_that_crashes_llguidance_is_refused():
    async with open_fake_engine() as engine:
        with pytest.raises(triolet.RequestError, match="nests too deeply") as raised:
            await engine.complete("x", under(json=chained_schema()))
        assert raised.value.code == "invalid_grammar"
        assert (await engine.complete("x", under(regex="a"))).text == "a"


async def test_costly_grammars_delay_no_other_and_end_with_their_requests():
    async with open_fake_engine() as engine:
        async with trio.open_nursery() as nursery:
            for end in "abcdef":
                nursery.start_soon(
                    engine.complete, "x", under(grammar=chained_gbnf(ENDLESS_RULES, end))
                )
            slow = core_of(engine)._grammars._slow
            assert await happens(lambda: slow.statistics().tasks_waiting == 4)
            assert (await engine.complete("x", under(regex="a"))).text == "a"
            assert await happens(lambda: counts() == (1, 3, 0))
            nursery.cancel_scope.cancel()
        assert await happens(lambda: counts() == (1, 1, 0))
    assert counts() == (0, 0, 0)


async def test_compiling_has_a_limit_and_indexing_does_not_count_against_it(monkeypatch):
    """Starting the first process takes far more processor time than this limit."""
    monkeypatch.setattr(compiler, "QUICK_SECONDS", 0.01)
    monkeypatch.setattr(compiler, "MOST_SECONDS", 0.03)
    async with open_fake_engine() as engine:
        assert (await engine.complete("x", under(regex="a"))).text == "a"
        with pytest.raises(triolet.RequestError, match=r"more than 0.03 s to compile"):
            await engine.complete("x", under(grammar=chained_gbnf(ENDLESS_RULES)))


async def test_a_grammar_is_compiled_once_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(compiler, "CACHED_GRAMMARS", 2)
    async with open_fake_engine() as engine:
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(engine.complete, "x", under(regex="ab"))
        assert await happens(lambda: counts() == (1, 1, 0))
        first = generations()[1]
        await engine.complete("x", under(regex="ab"))
        assert generations()[1] == first
        for letter in "cde":
            await engine.complete("x", under(regex=letter))
        assert await happens(lambda: counts() == (1, 2, 0))
        assert not first[0].is_running()


@pytest.mark.parametrize("overlaps", [False, True])
async def test_a_sequence_whose_mask_is_late_sits_out_and_no_other_waits(overlaps):
    sampling = under(regex="[a-z ]{200}")
    runner = FakeRunner(overlaps=overlaps, max_draft_rows=0 if overlaps else 8, step_seconds=0.002)
    async with open_fake_engine(runner, step_timeout=1) as engine:
        alone = (await engine.complete("x", sampling)).text
        assert await happens(lambda: counts() == (1, 1, 0))
        async with engine.generate("x", sampling) as generation:
            text = (await anext(generation)).text
            (matcher,) = generations()[2]
            matcher.suspend()
            assert (await engine.complete("y", PLAIN)).usage.completion_tokens == 30
            steps = runner.steps
            await trio.sleep(1.5)  # longer than the watchdog's patience
            assert core_of(engine).healthy
            assert runner.steps <= steps + 1
            assert engine.statistics().running == 1
            matcher.resume()
            assert text + "".join([chunk.text async for chunk in generation]) == alone
        assert_idle(engine)


async def test_a_choice_that_ends_while_it_waits_for_a_mask_spares_the_others():
    async with open_fake_engine(FakeRunner(step_seconds=0.002)) as engine:
        core = core_of(engine)
        async with core.admit(await prepare(engine, "x", under(regex="1[a-z]{50}"), 2)) as both:
            staying, leaving = both.generation(0), both.leases[1]
            text = (await anext(staying)).text
            (matcher,) = generations()[2]
            matcher.suspend()
            # Once this has run, the task that asks for masks is stuck on an earlier request.
            await engine.complete("y", PLAIN)
            leaving.mask_requests.send_nowait(MaskRequest(leaving.sequence_id, (ord("a"),), ()))
            core._bridge.release(leaving)
            await leaving.released.wait()
            matcher.resume()
            assert len(text + "".join([chunk.text async for chunk in staying])) == 51


async def test_leaving_kills_the_matcher_whatever_it_is_doing():
    async with open_fake_engine(FakeRunner(step_seconds=0.002)) as engine:
        await engine.complete("x", under(regex="a"))
        async with engine.generate("x", under(regex="[a-z]+")) as generation:
            await anext(generation)
            during = count_resources()
            assert await happens(lambda: counts() == (1, 2, 1))
            generations()[2][0].suspend()
        assert count_resources() == {name: count - 1 for name, count in during.items()}
        assert await happens(lambda: counts() == (1, 2, 0))
        assert_idle(engine)


@pytest.mark.parametrize(
    ("victim", "death", "kind"),
    [(2, signal.SIGSEGV, GrammarError), (2, signal.SIGPROF, GrammarError), (0, 9, None)],
)
async def test_a_death_in_mid_reply_fails_that_request_alone(victim, death, kind):
    async with open_fake_engine(FakeRunner(step_seconds=0.002)) as engine:
        async with engine.generate("x", under(regex="[a-z]+")) as generation:
            await anext(generation)
            generations()[victim][0].send_signal(death)
            with pytest.raises(triolet.GenerationError, match="grammar") as raised:
                _ = [chunk async for chunk in generation]
        assert raised.type is (kind or triolet.GenerationError)
        assert await happens(lambda: counts()[2] == 0)
        assert (await engine.complete("x", under(regex="a"))).text == "a"


async def test_a_cached_grammar_whose_process_has_died_is_compiled_again():
    async with open_fake_engine() as engine:
        await engine.complete("x", under(regex="a"))
        generations()[1][0].kill()
        assert await happens(lambda: counts() == (1, 0, 0))
        assert (await engine.complete("x", under(regex="a"))).text == "a"


async def test_an_errors_kind_does_not_depend_on_its_words():
    gate = Gate()
    async with open_fake_engine(FakeRunner(before_step=gate)) as engine:
        block = engine.generate("x")
        async with block as generation:
            await gate.arrival()
            core_of(engine)._bridge.abort((0,), GrammarError("any words"))
            gate.open()
            with pytest.raises(GrammarError, match="any words"):
                _ = [chunk async for chunk in generation]


async def test_a_queued_request_has_no_process():
    gate = Gate()
    async with open_fake_engine(FakeRunner(before_step=gate, max_num_seqs=1)) as engine:
        first, second = engine.generate("x", PLAIN), engine.generate("y", under(regex="a"))
        async with first, second as queued:
            await gate.arrival()
            assert counts() == (1, 1, 0)
            gate.open()
            assert "".join([chunk.text async for chunk in queued]) == "a"


async def test_with_no_descriptor_a_grammar_is_overload_and_not_a_fault(monkeypatch):
    async def fork(_):
        raise OSError(24, "Too many open files")

    async with open_fake_engine() as engine:
        with monkeypatch.context() as patch:
            patch.setattr(GrammarProcess, "fork", fork)
            with pytest.raises(triolet.OverloadedError, match="Too many open files"):
                await engine.complete("x", under(regex="a"))
        assert (await engine.complete("x", under(regex="a"))).text == "a"


async def test_a_schema_with_many_optional_properties_is_followed_to_its_end():
    schema, said = optional_properties(510), '{"p3": 1, "p509": 22}'
    async with open_fake_engine(FakeRunner(script(said))) as engine:
        reply = await engine.complete("x", under(json=schema))
    assert reply.text == said
    jsonschema.validate(json.loads(reply.text), schema)
