"""`complete_many`: any number of prompts, in order, within bounds."""

import pytest
import trio

from tests.support.fake import FakeRunner, Gate, assert_idle, babble, open_fake_engine
from triolet import GenerationError, RequestError, Sampling
from triolet.scheduler.batch import FAILED
from triolet.server.engine.engine import core_of

SHORT = Sampling(max_tokens=4, temperature=0)


async def test_replies_are_in_order_with_a_sampling_for_each():
    prompts = [f"Prompt {index}" for index in range(40)] + [[{"role": "user", "content": "Hi"}]]
    samplings = [Sampling(max_tokens=41 - index, temperature=0) for index in range(41)]
    counts = []
    async with open_fake_engine() as engine:
        replies = await engine.complete_many(
            iter(prompts), samplings, progress=lambda *each: counts.append(each)
        )
        for prompt, sampling, reply in zip(prompts, samplings, replies, strict=True):
            assert reply.text == (await engine.complete(prompt, sampling)).text
        assert await engine.complete_many([]) == []
    assert counts == [(done, 41) for done in range(42)]


async def test_choices_follow_their_prompt_and_may_outnumber_the_window(capsys):
    sampling = Sampling(max_tokens=12, seed=1, stop="e")
    async with open_fake_engine(FakeRunner(max_num_seqs=2)) as engine:
        replies = await engine.complete_many(["a", "bb"], sampling, n=5, progress=True)
        assert [reply.usage.prompt_tokens for reply in replies] == [1] * 5 + [2] * 5
        assert replies[5].text == (await engine.complete("bb", sampling)).text
        assert len({reply.text for reply in replies}) > 5
    assert "10/10" in capsys.readouterr().err


@pytest.mark.parametrize(("queue", "most"), [(0, 4), (4, 6), (4096, 8)])
async def test_several_calls_together_leave_half_of_the_queue(queue, most, monkeypatch):
    async with open_fake_engine(FakeRunner(max_num_seqs=4), max_queued_requests=queue) as engine:
        bridge, sizes = core_of(engine)._bridge, []
        submit = bridge.submit

        def counted(request):
            sizes.append(len(bridge._leases) + 1)
            return submit(request)

        monkeypatch.setattr(bridge, "submit", counted)
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(engine.complete_many, ["Hi"] * 20, SHORT)
    assert len(sizes) == 100
    assert 1 < max(sizes) <= most


async def test_it_waits_for_a_queue_that_others_have_filled(monkeypatch):
    runner, refused = FakeRunner(max_num_seqs=1, before_step=(gate := Gate())), trio.Event()
    async with open_fake_engine(runner, max_queued_requests=0) as engine:
        bridge = core_of(engine)._bridge
        submit = bridge.submit

        def noted(request):
            refused.set()
            return submit(request)

        async with trio.open_nursery() as nursery, engine.generate("First"):
            monkeypatch.setattr(bridge, "submit", noted)
            nursery.start_soon(engine.complete_many, ["Hi"], SHORT)
            await refused.wait()
            gate.open()


async def test_a_cancel_has_released_by_the_next_line_and_frees_the_window():
    async with open_fake_engine(FakeRunner(max_num_seqs=2)) as engine:
        with trio.CancelScope() as scope:
            await engine.complete_many(
                ["Hi"] * 100_000, SHORT, progress=lambda done, _: done == 3 and scope.cancel()
            )
        assert scope.cancelled_caught
        assert_idle(engine)
        assert engine._window._free == 4


@pytest.mark.parametrize(("bad", "kind"), [("", RequestError), ("!", GenerationError)])
@pytest.mark.parametrize("n", [1, 2])
async def test_a_failure_names_its_prompt_and_is_raised_or_returned(bad, kind, n):
    def model(prompt, generated, key):
        return FAILED if prompt == [ord("!")] else babble(prompt, generated)

    async with open_fake_engine(FakeRunner(model)) as engine:
        with pytest.raises(kind, match=r"^prompts\[1\]: \w"):
            await engine.complete_many(["a", bad, "c"], n=n)
        assert_idle(engine)
        results = await engine.complete_many(["a", bad, "c"], SHORT, n=n, return_exceptions=True)
    assert [isinstance(each, kind) for each in results] == [False] * n + [True] * n + [False] * n
    assert str(results[2 * n - 1]).count("prompts[1]") == 1
