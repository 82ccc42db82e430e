"""Sliding windows and recurrent states: what they hold, and where the prefix cache serves them."""

import pytest

from tests.scheduler.harness import Harness, expected_reply
from tests.support.fake import babble
from triolet.scheduler.batch import FAILED
from triolet.scheduler.window_blocks import fewest_window_blocks

WINDOWS = {"window": 8, "num_window_blocks": 40}
STATES = {"num_states": 16}
SYSTEM = list(range(100, 142))  # ten full blocks and a half
kinds = pytest.mark.parametrize(
    "kind", [WINDOWS, STATES, WINDOWS | STATES], ids=["windows", "states", "both"]
)


def ask(harness, prompt, max_tokens=1, budget=16):
    key = harness.add(prompt, max_tokens)
    harness.finish(budget)
    assert harness.replies[key] == expected_reply(harness.jobs[key])
    return key


def overlapped(harness, budget):
    """Runs to the end as a GPU does, planning each step before the last is committed."""
    for _ in range(1000):
        harness.launch(budget)
        if len(harness.in_flight) > 1:
            harness.commit()
        if len(harness.endings) == len(harness.jobs):
            return
    raise AssertionError("it does not finish")


@pytest.mark.parametrize("window", [1, 4, 7, 9])
def test_the_smallest_window_pool_runs_a_far_longer_sequence_without_preemption(window):
    harness = Harness(window=window, num_window_blocks=fewest_window_blocks(window, 4))
    key = harness.add(range(150), 100)
    overlapped(harness, budget=64)
    assert harness.replies[key] == expected_reply(harness.jobs[key])
    assert harness.scheduler.statistics().preemptions == 0


def test_sequences_wait_for_window_blocks_and_all_finish():
    harness = Harness(blocks=200, window=8, num_window_blocks=8)
    for own in range(5):
        harness.add([own] * 30, 30)
    assert len(harness.step().spans) <= harness.scheduler.statistics().running == 2
    harness.finish()
    assert harness.replies == {key: expected_reply(job) for key, job in harness.jobs.items()}


@kinds
def test_a_conversation_goes_on_from_the_end_of_its_last_reply(kind):
    harness, history = Harness(**kind), SYSTEM
    for _ in range(3):
        key = ask(harness, [*history, 7, 7, 7], 14)
        assert harness.cached[key] == (0 if history is SYSTEM else (len(history) - 1) // 4 * 4)
        history = [*harness.jobs[key].prompt, *harness.replies[key]]


@kinds
def test_a_turn_that_rewrites_the_opening_of_the_last_reply_still_hits(kind):
    harness = Harness(**kind)
    ask(harness, [*SYSTEM, 1, 2, 3, 4, 5], 30)
    assert harness.cached[ask(harness, [*SYSTEM, 9] + [8] * 20)] >= len(SYSTEM) - 8


def test_a_shared_prefix_gets_a_snapshot_where_prompts_are_seen_to_branch():
    harness = Harness(**STATES)
    keys = [ask(harness, SYSTEM + [own] * 30) for own in range(3)]
    assert [harness.cached[key] for key in keys] == [0, 0, 40]


def test_a_long_shared_prefix_is_at_least_half_saved_the_second_time():
    harness = Harness(blocks=200, **STATES)
    keys = [ask(harness, [*range(200)] + [own] * 30) for own in range(2)]
    assert harness.cached[keys[1]] == 128


@pytest.mark.parametrize("kind", [{}, WINDOWS, STATES, WINDOWS | STATES])
@pytest.mark.parametrize("budget", [6, 11, 64])
@pytest.mark.parametrize("run", [Harness.finish, overlapped])
def test_requests_that_arrive_together_compute_their_prefix_once(kind, budget, run):
    harness = Harness(**kind)
    for own in range(4):
        harness.add(SYSTEM[:40] + [own] * 14, 1)
    run(harness, budget)
    assert harness.rows == 40 + 4 * 14


@kinds
def test_a_long_sequence_does_not_push_out_the_end_of_another_conversation(kind):
    harness = Harness(blocks=200, **kind)
    key = ask(harness, SYSTEM, 7)
    ask(harness, [5] * 250, 250)
    assert harness.cached[ask(harness, [*SYSTEM, *harness.replies[key], 1])] == 48


@kinds
def test_a_preempted_sequence_resumes_at_its_last_block(kind):
    harness = Harness(**kind)
    key = harness.add(SYSTEM, 40)
    while len(harness.replies[key]) < 20:
        harness.step()
    harness.scheduler.preempt(key)
    assert harness.step().spans[0].start == 60


def test_a_row_whose_draw_was_dropped_does_not_enter_the_state_twice():
    harness = Harness(**STATES)
    key = harness.add(SYSTEM[:40], 3)
    harness.launch()
    harness.scheduler.pause(key)
    harness.commit()
    harness.scheduler.resume(key)
    assert [harness.step().states[0].repeats for _ in range(3)] == [True, False, False]
    assert harness.replies[key] == expected_reply(harness.jobs[key])


@kinds
def test_nothing_of_a_sequence_that_gave_nan_stays_in_any_cache(kind):
    harness = Harness(
        model=lambda prompt, generated: (
            FAILED if len(generated) == 9 else babble(prompt, generated)
        ),
        **kind,
    )
    key = harness.add(SYSTEM, 20)
    harness.finish(budget=6)
    cache = harness.scheduler.cache
    assert harness.endings[key] == "error"
    assert not any(each.pool.cached for each in (cache, *cache.kinds))


def test_drafts_are_refused_beside_a_recurrent_state():
    with pytest.raises(ValueError, match="wrong draft"):
        Harness(draft_rows=4, **STATES)


@pytest.mark.parametrize("sequences", [2, 8])
@pytest.mark.parametrize("budget", [24, 512])
@pytest.mark.parametrize("run", [Harness.finish, overlapped])
def test_choices_compute_their_prompt_once_with_the_fewest_spare_states(sequences, budget, run):
    harness = Harness(blocks=400, sequences=sequences, num_states=sequences + 4)
    for own in range(2):
        harness.add_request([(own,) * 301] * 12, 14)
    run(harness, budget)
    assert harness.rows == 2 * (300 + 12 * 14)
