"""How many drafts are made, and from what, on the real loop with a clock that the test sets."""

import time
import types
from itertools import count
from unittest import mock

import pytest

import triolet
from tests.support.fake import FakeRunner, assert_idle, babble, open_fake_engine, script
from tests.support.oracle import complete_together, random_prompts
from tests.support.tokenizer import TURN
from triolet.model.drafting.ngrams import Ngrams
from triolet.model.drafting.step_times import LIFETIME, StepTimes
from triolet.model.runtime.interface import StepOutOfMemory
from triolet.scheduler.batch import FAILED, PLACEHOLDER
from triolet.server.engine.loop import StepLoop

GREEDY = triolet.Sampling(max_tokens=200, temperature=0, ignore_eos=True)
PROMPTS = random_prompts([40] * 16)


def varied(prompt, generated, key=0):
    """Tokens that seldom repeat, so that n-grams stay out of it."""
    return (7 * babble(prompt, generated, key) + 11 * len(generated)) % 251


def right_in(tenths):
    def model(prompt, generated, key=0):
        token = varied(prompt, generated, key)
        return token if babble(generated, prompt) * 7 % 10 < tenths else (token + 1) % 251

    return model


@pytest.fixture
def device(monkeypatch):
    """Makes runners whose steps take 100 ms up to `free` rows. A draft model's take 5."""
    clock = types.SimpleNamespace(now=0.0, batches=[])
    clock.perf_counter = lambda: clock.now
    for module in ("server.engine.loop", "model.drafting.draft_model"):
        monkeypatch.setattr(f"triolet.{module}.time", clock)

    def make(draft=None, *, model=varied, free=6, rows=16, **sizes):
        def step(batch):
            clock.now += 0.1 * max(1, batch.rows / free)
            clock.batches.append(batch)

        def draft_pass(batch):
            clock.now += 0.005 * max(1, batch.rows / 8)

        own = draft and FakeRunner(draft, before_step=draft_pass, **sizes)
        return FakeRunner(model, max_draft_rows=rows, draft=own, before_step=step, **sizes)

    clock.make = make
    return clock


async def timed(device, runner, prompts, sampling=GREEDY):
    """All arrive before the first step, or a race would decide what the early steps hold."""
    began, take = device.now, StepLoop._take_commands

    def take_when_all_have_come(loop, wait):
        deadline = time.monotonic() + 10
        while not runner.steps and loop._inbox.qsize() < len(prompts):
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return take(loop, wait)

    with mock.patch.object(StepLoop, "_take_commands", take_when_all_have_come):
        async with open_fake_engine(runner) as engine:
            replies = await complete_together(engine, prompts, sampling)
            assert_idle(engine)
    return [reply.token_ids for reply in replies], device.now - began


@pytest.mark.parametrize(
    ("draft", "free", "clients", "least"),
    [
        (right_in(10), 6, 1, 3.5),
        (right_in(7), 6, 1, 2),
        (right_in(7), 6, 2, 1.5),
        (right_in(0), 6, 1, 0.97),
        (lambda *_: FAILED, 6, 1, 0.97),
        (right_in(7), 1, 1, 0.97),
        (right_in(7), 6, 8, 0.97),
        (right_in(7), 6, 16, 0.999),
    ],
)
async def test_drafts_gain_where_they_can_and_lose_nothing_elsewhere(
    device, draft, free, clients, least
):
    plain, slow = await timed(device, device.make(free=free, rows=0), PROMPTS[:clients])
    drafted, fast = await timed(device, device.make(draft, free=free), PROMPTS[:clients])
    assert drafted == plain
    assert slow / fast >= least


async def test_a_draft_model_that_misses_and_expects_to_is_given_up(device, monkeypatch):
    monkeypatch.setattr("triolet.model.drafting.drafter._claimed", lambda _: 0.14)
    await timed(device, runner := device.make(right_in(0)), PROMPTS[:1])
    assert runner.draft.steps < runner.steps / 4


async def test_a_draft_model_draws_with_the_requests_random_numbers(device):
    sampling = triolet.Sampling(max_tokens=100, temperature=1, seed=3, ignore_eos=True)
    async with open_fake_engine(device.make(varied)) as engine:
        await engine.complete(PROMPTS[0], sampling)
        assert engine.statistics().accepted_draft_tokens > 80


async def test_the_drafts_kv_follows_shared_reused_and_preempted_blocks(device):
    """The fake draft reads its context back from its blocks, so a stale slot is a wrong guess."""
    prompts = [PROMPTS[0] + PROMPTS[1], PROMPTS[0] + PROMPTS[2], PROMPTS[3]]
    runner = device.make(varied, free=16, kv_cache_tokens=304)
    async with open_fake_engine(runner) as engine:
        for _ in range(2):
            await complete_together(engine, prompts, GREEDY)
        now = engine.statistics()
    assert min(now.preemptions, now.cached_prompt_tokens) > 0
    assert now.accepted_draft_tokens > 0.97 * now.draft_tokens > 700


async def test_the_draft_model_reads_a_prompt_once_and_only_for_a_reply_that_repays_it(device):
    (prompt,), runner = random_prompts([1500]), device.make(varied)
    async with open_fake_engine(runner) as engine:
        await engine.complete(prompt, triolet.Sampling(max_tokens=2))
        assert runner.draft.rows == 0
        await engine.complete(prompt, GREEDY)
        first = runner.draft.rows
        await engine.complete(prompt, GREEDY)
    assert runner.draft.rows - first < 500 < 1500 < first


async def test_n_grams_go_first_where_they_match(device):
    def copying(prompt, generated, key=0):
        return prompt[len(generated) % len(prompt)]

    runner = device.make(copying, model=copying)
    await timed(device, runner, PROMPTS[:1])
    assert runner.steps < 45
    assert runner.draft.steps < 15


async def test_tokens_that_a_grammar_forces_are_drafts(device):
    text = "The quick brown fox jumps over a lazy dog"
    async with open_fake_engine(runner := device.make(model=script(text), free=16)) as engine:
        sampling = triolet.Sampling(structured_outputs={"choice": [text]})
        assert (await engine.complete("x", sampling)).text == text
        assert engine.statistics().accepted_draft_tokens > len(text) / 2
    assert runner.steps < len(text)


@pytest.mark.parametrize(("clients", "draft"), [(16, varied), (1, None)])
async def test_steps_without_drafts_keep_their_overlap(device, clients, draft):
    await timed(device, device.make(draft, overlaps=True), PROMPTS[:clients])
    overlapped = [batch for batch in device.batches if batch.tokens[0] == (PLACEHOLDER,)]
    assert len(overlapped) > 0.8 * len(device.batches)


async def test_a_device_that_overlaps_still_drafts(device):
    runner = device.make(varied, overlaps=True)
    await timed(device, runner, PROMPTS[:1])
    assert runner.steps < 50


@pytest.mark.parametrize("draft", [None, right_in(0), right_in(7)])
@pytest.mark.parametrize("clients", [1, 3, 16])
async def test_no_token_is_lost_where_overlap_gives_way_to_drafts(device, draft, clients):
    plain, _ = await timed(device, device.make(rows=0), PROMPTS[:clients])
    drafted, _ = await timed(device, device.make(draft, overlaps=True), PROMPTS[:clients])
    assert drafted == plain


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1], []),
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 4, 5, 9, 1, 2, 3], [4, 5, 9]),
        ([7] * 7, [7] * 3),
        ([0xD800, 150_000, 5, 0xD800, 150_000], [5, 0xD800, 150_000]),
    ],
)
def test_n_grams_propose_what_followed_before(tokens, draft):
    assert [token for token, _ in Ngrams().propose(tokens, limit=3)] == draft


def test_one_disturbed_step_bars_no_size_and_old_times_expire():
    times = StepTimes()
    for rows, seconds in [(1, 1.0), (2, 50.0), (4, 1.2)] * 2:
        times.add(rows, seconds)
    assert times.from_rows(1, 3) == pytest.approx([1, 1.2, 1.2, 1.2])
    for _ in range(LIFETIME):
        times.add(4, 1.2)
    assert times.from_rows(1, 3) is None


async def test_a_forced_token_that_the_model_lacks_is_no_draft(device):
    """A tokenizer may have more tokens than the model's embedding has rows, as Gemma 3's does."""
    grammar = 'start: "abcdefgh" <|im_start|> "ijkl"'
    runner = device.make(model=script("abcdefgh"), free=16, vocab_size=TURN)
    async with open_fake_engine(runner) as engine:
        await engine.complete("x", GREEDY)  # so that steps have been timed
        with pytest.raises((triolet.GenerationError, triolet.RequestError)):
            await engine.complete("x", triolet.Sampling(structured_outputs={"grammar": grammar}))
    assert max(token for batch in device.batches for run in batch.tokens for token in run) < TURN


async def test_a_first_token_does_not_wait_for_the_draft_model(device):
    """All of this prompt but its last token is cached, so its first step is like a later one."""
    (prompt,), runner, passes = random_prompts([161]), device.make(varied), []
    async with open_fake_engine(runner) as engine:
        await engine.complete(PROMPTS[0], GREEDY)
        await engine.complete(prompt, triolet.Sampling(max_tokens=1))
        before, timed_step = runner.draft.steps, runner.before_step
        runner.before_step = lambda batch: (passes.append(runner.draft.steps), timed_step(batch))
        await engine.complete(prompt, triolet.Sampling(max_tokens=20))
    assert passes[0] == before < passes[-1]


async def test_a_draft_model_that_runs_out_of_memory_fails_nobody(device):
    plain, _ = await timed(device, device.make(rows=0), PROMPTS[:2])
    runner, calls = device.make(varied), count()
    timed_pass = runner.draft.before_step

    def before_pass(batch):
        if next(calls) in (0, 1, 9):
            raise StepOutOfMemory
        timed_pass(batch)

    runner.draft.before_step = before_pass
    async with open_fake_engine(runner) as engine:
        replies = await complete_together(engine, PROMPTS[:2], GREEDY)
        now = engine.statistics()
    assert [reply.token_ids for reply in replies] == plain
    assert now.accepted_draft_tokens > 0.9 * now.draft_tokens > 100
