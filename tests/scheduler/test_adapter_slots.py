"""Requests for more adapters than there are slots take turns, and hold nobody else up."""

from tests.scheduler.harness import Harness
from triolet.scheduler.batch import Adapter

A, B, C = (Adapter(number, bytes([number])) for number in range(3))
PROMPT = range(9)


def harness_with(slots):
    return Harness(256, sequences=16, logit_rows=16, num_adapters=3, num_adapter_slots=slots)


def test_adapters_and_the_base_share_a_step_but_no_block():
    harness = harness_with(2)
    keys = [harness.add(PROMPT, adapter=adapter) for adapter in (A, None, B)]
    assert list(harness.step().sequence_ids) == keys
    harness.finish()
    again = harness.add(PROMPT, adapter=B)
    harness.finish()
    assert [harness.cached[key] for key in (*keys, again)] == [0, 0, 0, 8]


def test_a_request_that_waits_for_a_slot_is_passed_by_the_base_and_by_one_adapter():
    harness = harness_with(2)
    for adapter in (A, B):
        harness.add(PROMPT, 50, adapter=adapter)
        harness.step()
    waiter, draining, *passing = (harness.add(PROMPT, adapter=each) for each in (C, A, B, None))
    assert list(harness.step().started) == passing
    assert list(harness.scheduler.waiting) == [waiter, draining]


def test_a_stream_of_requests_for_the_loaded_adapters_starves_nobody():
    harness = harness_with(2)
    for step in range(30):
        harness.add(PROMPT, 6, adapter=(A, B)[step % 2])
        if step == 9:
            waiter = harness.add(PROMPT, 1, adapter=C)
        harness.step()
        assert step < 9 + 7 or waiter in harness.endings
    harness.finish()


def test_one_request_with_many_prompts_gives_up_its_slot_between_them():
    harness = harness_with(1)
    many = harness.add_request([[key] * 5 for key in range(100)], 4, adapter=A)
    harness.step()
    waiter = harness.add(PROMPT, 1, adapter=B)
    while waiter not in harness.endings:
        harness.step()
    # Those that were running, and the one whose turn came before the waiter arrived.
    assert sum(key in harness.endings for key in many) == 16 + 1
    harness.finish()


def test_a_better_priority_takes_a_slot_at_once():
    harness = harness_with(1)
    harness.add(PROMPT, 50, adapter=A)
    harness.step()
    urgent = harness.add(PROMPT, adapter=B, priority=-1)
    assert harness.step().sequence_ids == (urgent,)
    harness.finish()


def test_the_adapter_that_was_used_last_keeps_its_slot():
    harness = harness_with(2)
    for adapter in (A, B, A, C):
        harness.add(PROMPT, adapter=adapter)
        harness.finish()
    assert harness.scheduler.cache.adapters.contents == (A.number, C.number)
