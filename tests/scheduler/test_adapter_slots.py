"""Requests for more adapters than there are slots take turns, and hold nobody else up."""

import sys

from tests.scheduler.harness import Harness
from triolet.scheduler.batch import Adapter

A, B, C = (Adapter(number, bytes([number])) for number in range(3))
PROMPT = range(9)


def harness_with(slots, costs=(0, 0, 0)):
    return Harness(256, sequences=16, logit_rows=16, adapter_costs=costs, num_adapter_slots=slots)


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
    # Those that were running, and those of the turn that came before the waiter arrived.
    assert sum(key in harness.endings for key in many) == 16 + 16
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


def test_adapters_that_alternate_in_the_queue_still_run_in_batches():
    harness = harness_with(1)
    keys = [harness.add([key], 1, adapter=(A, B)[key % 2]) for key in range(12)]
    assert [list(harness.step().started) for _ in range(2)] == [keys[::2], keys[1::2]]


def test_requests_that_wait_for_a_slot_add_nothing_to_a_step():
    def calls_with(waiting):
        harness, calls = harness_with(1), []
        harness.add(PROMPT, 50, adapter=A)
        harness.step()
        harness.check = lambda: None
        for _ in range(waiting):
            harness.add(PROMPT, adapter=B)
        before = sys.gettrace()
        sys.settrace(count := lambda *_: calls.append(None) or count)
        try:
            harness.scheduler.schedule(64)
        finally:
            sys.settrace(before)
        return len(calls)

    assert calls_with(300) == calls_with(1)


def test_a_step_has_fewer_rows_of_a_large_adapter():
    for adapter, rows in ((None, 64), (A, 8)):
        harness = harness_with(1, costs=(7,))
        harness.add(range(100), adapter=adapter)
        batch = harness.step(128, cost=64)
        assert (len(batch.tokens[0]), batch.cost) == (rows, 64)
