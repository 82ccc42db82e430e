"""No request keeps another from its place or its rows."""

import pytest

from tests.scheduler.harness import Harness, expected_reply
from triolet.scheduler.budget import SMALLEST_CHUNK, cost_of, rows_within


def rows_of(batch):
    return {span.sequence_id: len(span.tokens) for span in batch.spans}


def steps_to_first_token(harness, key, **budget):
    for steps in range(1, 100):
        harness.step(**budget)
        if harness.replies[key]:
            return steps
    raise AssertionError("it starves")


def assert_all_finish_unchanged(harness):
    harness.finish()
    assert harness.replies == {key: expected_reply(job) for key, job in harness.jobs.items()}


@pytest.mark.parametrize("scored", [False, True])
def test_a_short_prompt_shares_the_next_step_with_a_long_one(scored):
    harness = Harness(blocks=400)
    long = harness.add(range(1200), score_prompt=scored)
    harness.step()
    short = harness.add([7, 7])
    assert rows_of(harness.step()) == {short: 2, long: 7 if scored else 62}
    assert len(harness.replies[short]) == 1


def test_a_long_prompt_finishes_under_a_steady_stream_of_short_ones():
    harness = Harness(blocks=400)
    long = harness.add(range(320), 1)
    for step in range(10):
        for own in range(7):
            harness.add([step, own] * 10, 1)
        assert rows_of(harness.step())[long] >= 32
    assert harness.endings[long] == "length"


def test_plain_requests_start_in_order_and_equal_prompts_finish_in_order():
    harness = Harness(sequences=3)
    keys = [harness.add([own] * 30, 1) for own in range(6)]
    started = []
    while len(harness.endings) < len(keys):
        started += harness.step(budget=16).started
    assert started == list(harness.endings) == keys


@pytest.mark.parametrize("priority", [-100, 0])
@pytest.mark.parametrize("full", ["slots", "blocks"])
def test_a_user_does_not_wait_behind_a_request_of_many_prompts(full, priority):
    harness = Harness(blocks=200 if full == "slots" else 24)
    harness.add_request([[own] * 21 for own in range(40)], 30, priority)
    for _ in range(4):
        harness.step()
    assert steps_to_first_token(harness, harness.add([99] * 20)) == 1
    assert_all_finish_unchanged(harness)


def test_requests_take_turns_for_a_single_slot():
    harness = Harness(sequences=1)
    first, second = (harness.add_request([[1]] * 3, 1) for _ in range(2))
    harness.finish()
    assert list(harness.endings) == [
        key for pair in zip(first, second, strict=True) for key in pair
    ]


def test_two_large_requests_settle_at_half_of_the_slots_each():
    harness = Harness(blocks=200)
    first = harness.add_request([[1]] * 20, 30)
    harness.step()
    harness.add_request([[2]] * 20, 30)
    for _ in range(10):
        assert sum(key in first for key in rows_of(harness.step())) == 4
    assert harness.scheduler.statistics().preemptions == 4


@pytest.mark.parametrize("together", [True, False])
def test_a_better_priority_preempts_and_an_equal_one_waits(together):
    harness = Harness(blocks=200)
    for prompts in [[[1]] * 8] if together else [[[1]]] * 8:
        harness.add_request(prompts, 30, priority=100)
    harness.step()
    assert steps_to_first_token(harness, harness.add([2], 30, priority=-100)) == 1
    if not together:
        assert harness.add([3], priority=100) not in rows_of(harness.step())
    assert harness.scheduler.statistics().preemptions == 1
    assert_all_finish_unchanged(harness)


def test_a_step_deep_in_a_context_has_fewer_rows_and_the_same_cost():
    harness = Harness(blocks=600, attention=0.01)
    harness.add(range(1000), 1)
    assert harness.step(512, cost=100).spans[0].end == 72
    harness.finish(512)
    harness.add([*range(1000), *range(500)], 1)
    batch = harness.step(512, cost=100)
    assert (batch.spans[0].start, batch.spans[0].end) == (1000, 1008)
    assert 90 < batch.cost <= 100


def test_costly_choices_take_turns_and_leave_a_newcomer_its_share():
    harness = Harness(blocks=400, sequences=16, logit_rows=16, attention=0.05)
    choices = harness.add_request([range(200)] * 12, 20)
    while not all(harness.replies[key] for key in choices):
        harness.step()
    batches = [harness.step(cost=80) for _ in range(3)]
    assert sorted(key for batch in batches for key in rows_of(batch)) == list(choices)
    assert steps_to_first_token(harness, harness.add([9] * 15), cost=80) == 1
    assert_all_finish_unchanged(harness)


@pytest.mark.parametrize("own_prompts", [0, 3])
def test_choices_that_go_on_for_ever_leave_a_long_prompt_half(own_prompts):
    harness = Harness(blocks=2000, sequences=16, logit_rows=16, attention=0.05)
    choices = harness.add_request([range(200)] * 12 + [[7] * 20] * own_prompts, 300)
    while not all(harness.replies[key] for key in choices[:12]):
        harness.step()
    whole = cost_of(0, 150, 0.05)
    assert steps_to_first_token(harness, harness.add([9] * 150), cost=80) < whole / 20


def test_two_requests_of_costly_choices_both_keep_going():
    harness = Harness(blocks=2000, sequences=16, logit_rows=16, attention=0.05)
    keys = [key for own in (1, 2) for key in harness.add_request([[own] * 200] * 8, 300)]
    while not all(harness.replies[key] for key in keys):
        harness.step()
    assert {key for _ in range(5) for key in rows_of(harness.step(cost=80))} == set(keys)


def test_every_stream_and_some_prefill_get_rows_whatever_they_cost():
    harness = Harness(blocks=200)
    streams = [harness.add([own], 9) for own in range(6)]
    harness.step()
    long = harness.add(range(100))
    assert rows_of(harness.step(cost=1)) == dict.fromkeys(streams, 1) | {long: SMALLEST_CHUNK}


def test_a_prompt_does_not_wait_for_a_block_that_nobody_is_computing():
    harness = Harness(blocks=400)
    harness.add_request([[1] * 500, [2] * 500])
    harness.step()
    assert steps_to_first_token(harness, harness.add([2] * 9)) == 1


def test_a_paused_sequence_keeps_its_prefill_and_draws_again_when_resumed():
    harness = Harness()
    late, other = harness.add(range(10)), harness.add([1])
    harness.launch()
    harness.scheduler.pause(late)
    harness.commit()
    assert (harness.replies[late], rows_of(harness.step())) == ([], {other: 1})
    harness.scheduler.resume(late)
    assert rows_of(harness.step()) == {other: 1, late: 1}
    assert_all_finish_unchanged(harness)


@pytest.mark.parametrize("attention", [0, 1e-4, 0.3])
@pytest.mark.parametrize("start", [0, 50, 100_000])
def test_rows_within_is_the_most_that_a_cost_pays_for(start, attention):
    for rows in (1, 7, 500):
        assert rows_within(cost_of(start, rows, attention) + 0.5, start, attention) == rows
