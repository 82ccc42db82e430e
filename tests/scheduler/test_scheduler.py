import pytest

from tests.scheduler.harness import Harness, expected_reply
from triolet.scheduler.batch import FAILED, PLACEHOLDER

PROMPT = list(range(17))  # four full blocks and one token


def ids_in(batch):
    return [span.sequence_id for span in batch.spans]


def test_a_second_request_takes_the_full_blocks_from_the_cache():
    harness = Harness()
    for _ in range(2):
        key = harness.add(PROMPT, 1)
        harness.finish()
    assert (harness.cached[key], harness.rows) == (16, 17 + 1)


def test_a_prompt_of_whole_blocks_computes_its_last_block_again_for_the_logits():
    harness = Harness()
    for _ in range(2):
        key = harness.add(PROMPT[:16], 1)
        harness.finish()
    assert harness.cached[key] == 12


def test_a_salt_keeps_caches_apart():
    harness = Harness()
    for salt in ("a", "b", "a"):
        harness.add(PROMPT, 1, cache_salt=salt)
        harness.finish()
    assert list(harness.cached.values()) == [0, 0, 16]


@pytest.mark.parametrize("budget", [6, 11, 64])
def test_requests_that_arrive_together_compute_their_prefix_once(budget):
    harness = Harness()
    for own in range(4):
        harness.add([*PROMPT[:16], own], 1)
    harness.finish(budget)
    assert harness.rows == 16 + 4


def test_waiting_for_a_prefix_does_not_block_the_queue():
    harness = Harness()
    leader, _, other = harness.add(PROMPT), harness.add(PROMPT), harness.add([9, 9])
    assert ids_in(harness.step()) == [leader, other]


def test_a_follower_takes_over_where_a_leader_left():
    harness = Harness()
    leader, follower = harness.add(PROMPT), harness.add(PROMPT)
    harness.step(budget=9)
    harness.release(leader)
    (span,) = harness.step().spans
    assert (span.sequence_id, span.start, span.end) == (follower, 8, 17)


def test_a_long_prompt_is_chunked_and_stops_no_stream():
    harness = Harness()
    stream = harness.add([1], 50)
    harness.step()
    long = harness.add(range(100))
    for _ in range(5):
        spans = harness.step(budget=10).spans
        assert [(span.sequence_id, len(span.tokens)) for span in spans] == [(stream, 1), (long, 9)]


def test_the_newest_is_preempted_and_both_finish_unchanged():
    harness = Harness(blocks=6)
    old, new = harness.add([1, 2], 20), harness.add([3, 4], 20)
    while not harness.scheduler.statistics().preemptions:
        assert ids_in(harness.step())[0] == old
    assert list(harness.scheduler.waiting) == [new]
    harness.finish()
    assert harness.replies == {key: expected_reply(job) for key, job in harness.jobs.items()}


def test_the_queue_is_ordered_by_priority_and_then_arrival():
    harness = Harness(sequences=1)
    for priority in (1, 0, 1, -1, 0):
        harness.add([5], 1, priority=priority)
    harness.finish()
    assert list(harness.endings) == [3, 1, 4, 0, 2]


def test_blank_blocks_are_used_before_cached_ones_and_a_prefix_is_evicted_from_its_end():
    harness = Harness(blocks=8)
    for prompt in (PROMPT, [50] * 15, PROMPT, [60] * 23, PROMPT):
        harness.add(prompt, 1)
        harness.finish()
    assert list(harness.cached.values()) == [0, 0, 16, 0, 8]


def test_work_that_could_not_finish_alone_is_refused():
    harness = Harness(blocks=5)
    with pytest.raises(ValueError, match="could not finish"):
        harness.add(PROMPT, 4)
    harness.add(PROMPT, 3)
    harness.finish()


def test_blocks_of_a_sequence_that_gave_nan_leave_the_cache():
    harness = Harness(model=lambda prompt, generated: FAILED)
    for _ in range(2):
        harness.add(PROMPT)
        harness.finish(budget=6)
    assert list(harness.endings.values()) == ["error", "error"]
    assert harness.rows == 2 * len(PROMPT)


def test_a_step_launched_ahead_has_a_placeholder_and_never_passes_the_limit():
    harness = Harness()
    harness.add([1, 2], 2)
    harness.launch()
    assert harness.launch().spans[0].tokens == (PLACEHOLDER,)
    harness.commit()
    assert harness.launch().spans == ()


def test_drafts_save_steps_on_a_reply_that_copies():
    def copying(prompt, generated):
        return prompt[len(generated) % len(prompt)]

    harness = Harness(draft_rows=12, logit_rows=12, model=copying)
    key = harness.add(range(40), 40)
    steps = 0
    while key not in harness.endings:
        harness.step()
        steps += 1
    assert harness.replies[key] == list(range(40))
    assert steps <= 10
    statistics = harness.scheduler.statistics()
    assert statistics.accepted_draft_tokens == statistics.draft_tokens == 40 - steps
