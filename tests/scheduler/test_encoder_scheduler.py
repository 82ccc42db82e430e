import math
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from triolet.scheduler.batch import Job, Limits
from triolet.scheduler.encoder_scheduler import EncoderScheduler

PASSES, LONGEST = 3, 40


def scheduler_of(texts=4, slots=2):
    limits = Limits(8, 16, texts, texts, encoder_passes=PASSES, num_text_slots=slots)
    return EncoderScheduler(limits)


def jobs_of(lengths):
    return [Job([0] * length, 0, pooled=True) for length in lengths]


class Machine(RuleBasedStateMachine):
    """Each text is computed once and in order, in a slot that no other touches meanwhile."""

    @initialize(texts=st.integers(1, 5), slots=st.integers(0, 2))
    def start(self, texts, slots):
        self.scheduler, self.next_id, self.in_flight = scheduler_of(texts, slots), 0, None
        self.left, self.done, self.owners = {}, Counter(), {}

    @rule(
        lengths=st.lists(st.integers(1, LONGEST), min_size=1, max_size=6),
        priority=st.integers(0, 1),
    )
    def add(self, lengths, priority):
        self.scheduler.add(self.next_id, jobs_of(lengths), priority)
        self.left |= dict(enumerate(lengths, self.next_id))
        self.next_id += len(lengths)

    @precondition(lambda self: self.left)
    @rule(data=st.data())
    def release(self, data):
        self.scheduler.release(chosen := data.draw(st.sampled_from(sorted(self.left))))
        del self.left[chosen]

    @rule(cost=st.sampled_from([1, 20, 70, math.inf]), overlapped=st.booleans())
    def step(self, cost, overlapped):
        batch = self.scheduler.schedule(LONGEST, cost)
        assert batch or self.in_flight or not self.left, "it has work and does none"
        whole = [len(text.job.prompt) for text in batch.texts if text.slot is None]
        assert all(text.slot is None for text in batch.texts[: len(whole)])
        assert sum(whole) <= LONGEST
        assert len(batch.texts) <= self.scheduler.limits.max_logit_rows
        assert len(batch.texts) < 2 or sum(whole) <= cost
        for key, text, finishes in zip(
            batch.sequence_ids, batch.texts, batch.logit_rows, strict=True
        ):
            size = PASSES * self.left[key]
            places = range(size) if text.slot is None else text.places
            assert places.start == self.done[key] < places.stop <= size
            assert finishes == (places.stop == size)
            self.done[key] = places.stop
            if text.slot is not None:
                assert self.owners.get(text.slot) == key or places.start == 0
                assert self.owners.get(text.slot) in (
                    key,
                    *{*self.owners.values()} - {*self.left},
                    None,
                )
                self.owners[text.slot] = key
        self._commit()
        self.in_flight = batch
        if not overlapped:
            self._commit()

    def _commit(self):
        batch, self.in_flight = self.in_flight, None
        if batch:
            ended = [k for k, e in zip(batch.sequence_ids, batch.logit_rows, strict=True) if e]
            progress = self.scheduler.commit(batch, [0] * len(ended))
            assert list(progress.sequence_ids) == [key for key in ended if key in self.left]
            for key, row in zip(progress.sequence_ids, progress.draw_rows, strict=True):
                assert ended[row] == key
                del self.left[key]

    @invariant()
    def counts(self):
        now = self.scheduler.statistics()
        assert now.running + now.waiting == len(self.left)
        assert now.states_used == len({*self.owners.values()} & {*self.left})

    def teardown(self):
        while getattr(self, "left", None):
            self.step(20, False)


TestEncoderScheduler = Machine.TestCase
TestEncoderScheduler.settings = settings(max_examples=60, stateful_step_count=30)


def test_a_query_shares_the_next_step_with_a_large_request_even_of_a_better_priority():
    scheduler = scheduler_of()
    scheduler.add(0, jobs_of([10] * 100), -1)
    scheduler.commit(scheduler.schedule(LONGEST, 10), [0])
    scheduler.add(100, jobs_of([10]))
    served = []
    for _ in range(2):
        scheduler.commit(batch := scheduler.schedule(LONGEST, 10), [0])
        served += batch.sequence_ids
    assert 100 in served


def test_long_texts_in_every_slot_keep_no_short_one_waiting():
    scheduler = scheduler_of(texts=2)
    for key in range(3):
        scheduler.add(key, jobs_of([LONGEST]))
        scheduler.commit(scheduler.schedule(LONGEST, 6), [])
    assert scheduler.statistics().states_used == 2
    scheduler.add(3, jobs_of([2]))
    served = [key for _ in range(3) for key in scheduler.schedule(LONGEST, 6).sequence_ids]
    assert 3 in served
