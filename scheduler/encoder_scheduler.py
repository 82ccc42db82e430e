"""Batches texts for an encoder, in which every token sees every other and nothing is cached."""

import math
from collections import abc

import attrs

from triolet.scheduler.batch import Batch, Job, Limits, Progress, Statistics, TextStep
from triolet.scheduler.block_pool import BlockPool
from triolet.scheduler.budget import SMALLEST_CHUNK, Budget
from triolet.scheduler.scheduler import Scheduler
from triolet.scheduler.sequence import Sequence, SequenceGroup


def scheduler_for(limits: Limits) -> Scheduler:
    return EncoderScheduler(limits) if limits.encoder_passes else Scheduler(limits)


class EncoderScheduler(Scheduler):
    """Requests take turns, a text at a time, until a step is full.

    A text cannot be cut into chunks as a prompt can. So one that costs more than a whole step gets
    a slot for its hidden states, and goes through the layers a piece at a time.
    """

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.slots = BlockPool(limits.num_text_slots)
        self._long: dict[SequenceGroup, tuple[Sequence, int]] = {}  # a request has one at most

    def add(self, first_id: int, jobs: abc.Sequence[Job], priority: int = 0) -> None:
        super().add(first_id, jobs, priority)
        self.waiting[first_id].group.served_at = self._batch_number - 1

    def release(self, sequence_id: int) -> None:
        sequence = self._turns.remove(sequence_id)
        if sequence is not None and self._long.get(sequence.group, [None])[0] is sequence:
            self.slots.release([self._long.pop(sequence.group)[1]])

    def schedule(self, rows: int, cost: float = math.inf, drafts: bool = False) -> Batch:
        """`rows` is at least a text's greatest length."""
        self._batch_number += 1
        left, steps = Budget(rows, self.limits.max_logit_rows, cost), dict[Sequence, TextStep]()
        started: list[int] = []
        line, spent = sorted({*self._turns.waiting_groups(), *self._long}, key=self._place), 0.0
        while line and not left.spent and left.logit_rows:
            waiting, line = line, []
            for group in waiting:
                if left.spent or not left.logit_rows:
                    break
                if not (sequence := self._next_text(group, left, cost, not steps, started)):
                    continue
                steps[sequence], price = self._advance(sequence, left)
                group.served_at, spent = self._batch_number, spent + price
                if group.waiting and group not in self._long:
                    line.append(group)
        order = sorted(steps, key=lambda each: steps[each].slot is not None)
        return Batch(
            sequence_ids=tuple([each.id for each in order]),
            logit_rows=tuple([int(each.launched == self._places(each)) for each in order]),
            texts=tuple(map(steps.__getitem__, order)),
            only_pooled=True,
            number=self._batch_number,
            started=tuple(started),
            cost=spent,
        )

    def commit(self, batch: Batch, sampled: abc.Sequence[int]) -> Progress:
        entries, row = [], 0
        for sequence, has_vector in zip(self.owners(batch), batch.logit_rows, strict=True):
            if sequence is not None and has_vector:
                entries.append((sequence.id, row, row, row, 0, "length"))
                self.release(sequence.id)
            row += has_vector
        return Progress(*zip(*entries, strict=True))

    def statistics(self) -> Statistics:
        used, total = self.slots.used, self.slots.total
        return attrs.evolve(super().statistics(), states_used=used, states_total=total)

    def _place(self, group: SequenceGroup) -> tuple[bool, int, int, int]:
        """A priority holds for every other step, so that no one request can shut others out."""
        is_fresh_from_a_turn = group.served_at == self._batch_number - 1
        return is_fresh_from_a_turn, group.priority, group.served_at, group.ticket

    def _next_text(
        self, group: SequenceGroup, left: Budget, whole: float, is_first: bool, started: list[int]
    ) -> Sequence | None:
        """The group's text that can run now, which is started if it was waiting. `whole` is what
        an empty step may cost."""
        if group in self._long:
            sequence = self._long[group][0]
            return sequence if sequence.launched < self._places(sequence) else None
        sequence = self._turns.head(group)
        cost = self._cost_of(sequence)
        in_pieces = cost > whole and self.slots.total > 0
        if in_pieces:
            fits = self.slots.free > 0
        else:
            fits = is_first or (cost <= left.cost and sequence.prompt_length <= left.rows)
        # A text in pieces takes no place, or a few of them could keep short texts waiting.
        has_place = len(self.running) - len(self._long) < self.limits.max_num_seqs
        if not (fits and (has_place or in_pieces)):
            return None
        self._turns.start(sequence)
        if not sequence.admitted_at:
            started.append(sequence.id)
            self._totals["prompt"] += sequence.prompt_length
        sequence.admitted_at = self._batch_number
        if in_pieces:
            self._long[group] = sequence, self.slots.allocate()
        return sequence

    def _advance(self, sequence: Sequence, left: Budget) -> tuple[TextStep, float]:
        start, end, cost = sequence.launched, self._places(sequence), self._cost_of(sequence)
        step, rows = TextStep(sequence.job), sequence.prompt_length
        if sequence.group in self._long:
            each, rows = cost / end, 0
            end = min(end, start + max(SMALLEST_CHUNK, math.ceil(min(left.cost, cost) / each)))
            cost = each * (end - start)
            step = TextStep(sequence.job, self._long[sequence.group][1], range(start, end))
        sequence.launched = end
        left.add(Budget(rows, 1, cost), -1)
        return step, cost

    def _places(self, sequence: Sequence) -> int:
        return self.limits.encoder_passes * sequence.prompt_length

    def _cost_of(self, sequence: Sequence) -> float:
        return sequence.prompt_length * (1 + sequence.prompt_length * self.limits.attention_cost)
