"""Continuous batching under a token budget. Every change to a sequence happens in this file."""

import math
from collections import Counter, abc

from triolet.arithmetic import ceil_div
from triolet.scheduler.batch import (
    FAILED,
    PLACEHOLDER,
    Batch,
    Ending,
    Job,
    Limits,
    Progress,
    Span,
    Statistics,
)
from triolet.scheduler.block_pool import BlockPool
from triolet.scheduler.budget import SMALLEST_CHUNK, TILE_ROWS, Budget, cost_of, rows_within
from triolet.scheduler.sequence import Sequence, SequenceGroup
from triolet.scheduler.turns import Turns


class _PartialBatch:
    """A batch being put together, and what is left to spend on it."""

    def __init__(self, left: Budget) -> None:
        self.left = left
        self.rows = 0
        self.cost = 0.0
        self.spans: dict[int, Span] = {}
        self.claims: dict[bytes, Sequence] = {}  # who is computing each block

    def spend(self, rows: int, logit_rows: int, cost: float) -> None:
        self.rows += rows
        self.cost += cost
        self.left.rows -= rows
        self.left.logit_rows -= logit_rows
        self.left.cost -= cost


class Scheduler:
    """Call `schedule`, run the batch, then `commit` it. One more batch may be launched between."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self._turns = Turns(limits)
        self.running, self.waiting = self._turns.running, self._turns.waiting
        self._batch_number = 0
        self._totals: Counter[str] = Counter()

    @property
    def is_stalled(self) -> bool:
        """Whether all that runs, if anything, is paused."""
        return all(sequence.paused for sequence in self.running.values())

    def add(self, first_id: int, jobs: abc.Sequence[Job], priority: int = 0) -> None:
        """Queue one request's sequences, which are numbered from `first_id`."""
        capacity = self.limits.num_blocks * self.limits.block_size
        if not all(0 < len(job.prompt) <= capacity - job.max_tokens for job in jobs):
            raise ValueError(f"a sequence could not finish alone in {capacity} tokens")
        group = self._turns.new_group(priority)
        for sequence_id, job in enumerate(jobs, first_id):
            self._turns.enqueue(Sequence(sequence_id, job, group, self.limits.block_size))

    def release(self, sequence_id: int) -> None:
        """Forget a sequence, whatever it was doing. One that has already ended is no error."""
        if (sequence := self._turns.remove(sequence_id)) is not None:
            self.pool.release(sequence.blocks)

    def schedule(self, rows: int, cost: float = math.inf) -> Batch:
        """Plan a step of at most `rows` rows. It is empty if nothing can advance just now.

        Every request that is decoding gets a row, whatever that costs. The requests that want more
        share what is left of `cost`.
        """
        self._batch_number += 1
        started = self._admit()
        plan = _PartialBatch(Budget(rows, self.limits.max_logit_rows, cost))
        if wanting := self._decode(plan):
            plan.left.cost = max(plan.left.cost, SMALLEST_CHUNK)
            self._share(wanting, plan)
        if self.limits.max_draft_rows:
            self._add_drafts(plan)
        spans = tuple([plan.spans[key] for key in self.running if key in plan.spans])
        return Batch(self._batch_number, spans, started, plan.cost)

    def owners(self, batch: Batch) -> list[Sequence | None]:
        """Each span's sequence, unless it ended or was preempted after the batch was planned."""
        found, number = [self.running.get(span.sequence_id) for span in batch.spans], batch.number
        return [s if s is not None and s.admitted_at <= number else None for s in found]

    def commit(self, batch: Batch, sampled: abc.Sequence[int]) -> list[Progress]:
        """Take a finished step's tokens, one for each logit row."""
        progress = []
        row, usual, size = 0, 0, self.limits.block_size
        for span, sequence in zip(batch.spans, self.owners(batch), strict=True):
            key, start, _, _, logit_rows, _ = span
            if sequence is None:
                pass
            elif (  # the usual case, kept short: one token, which ends neither it nor a block
                logit_rows == 1
                and (end := start + 1) == len(sequence.tokens) < sequence.max_length - 1
                and end % size
                and (token := sampled[row]) != FAILED
                and token not in sequence.job.stop_ids
                and sequence.paused_at != batch.number
            ):
                sequence.tokens.append(token)
                sequence.computed, usual = end, usual + 1
                progress.append(Progress(key, row, 0, 1, sequence.cached_tokens, None))
            elif logit_rows:
                own, counts = sampled[row : row + logit_rows], sequence.paused_at != batch.number
                progress.append(self._accept(sequence, span, own, row, counts))
            else:
                self._mark_computed(sequence, span.end)
            row += logit_rows
        self._totals["generated"] += usual
        return progress

    def statistics(self) -> Statistics:
        totals = self._totals
        return Statistics(
            running=len(self.running),
            waiting=len(self.waiting),
            prefilling=sum([s.computed < len(s.job.prompt) for s in self.running.values()]),
            kv_blocks_used=self.pool.total - self.pool.free,
            kv_blocks_cached=self.pool.cached,
            kv_blocks_total=self.pool.total,
            preemptions=totals["preemptions"],
            prompt_tokens=totals["prompt"],
            cached_prompt_tokens=totals["cached"],
            generated_tokens=totals["generated"],
            draft_tokens=totals["drafted"],
            accepted_draft_tokens=totals["accepted"],
        )

    def preempt(self, sequence_id: int) -> None:
        """Take a running sequence's blocks and put it back at its place in the queue."""
        sequence = self.running[sequence_id]
        self.release(sequence_id)
        sequence.blocks = ()
        sequence.launched = sequence.computed = 0
        sequence.known = len(sequence.tokens)
        self._turns.enqueue(sequence)
        self._totals["preemptions"] += 1

    def pause(self, sequence_id: int) -> None:
        """Drop a sequence's draw in the latest batch, and give it no rows until `resume`.

        Every earlier batch must have been committed.
        """
        sequence = self.running[sequence_id]
        sequence.paused, sequence.paused_at = True, self._batch_number
        sequence.known = sequence.paused_for = len(sequence.tokens)
        sequence.launched = sequence.known - 1

    def resume(self, sequence_id: int) -> None:
        (self.running.get(sequence_id) or self.waiting[sequence_id]).paused = False

    def _admit(self) -> tuple[int, ...]:
        """Start sequences in their turn. Returns those that had never run."""
        started = []
        while (sequence := self._turns.next_in_line()) is not None:
            is_new = not sequence.admitted_at
            sequence.tokens = sequence.tokens or list(sequence.job.prompt)
            if not self._has_room_for(sequence):
                if (victim := self._turns.victim(sequence)) is None:
                    break
                self.preempt(victim.id)
                continue
            self._turns.start(sequence)
            sequence.admitted_at = self._batch_number
            if is_new:
                started.append(sequence.id)
                self._totals["prompt"] += len(sequence.job.prompt)
            self._take_cached(sequence)
        return tuple(started)

    def _has_room_for(self, sequence: Sequence) -> bool:
        """Whether all the tokens that it has so far fit, beside all those of the running."""
        if len(self.running) >= self.limits.max_num_seqs:
            return False
        size = self.limits.block_size
        owed = sum([max(0, ceil_div(s.known, size) - len(s.blocks)) for s in self.running.values()])
        in_use = sum(self.pool.holders(block) > 0 for block in self._cached_blocks(sequence))
        return self._blocks_for(sequence.known) - in_use + owed <= self.pool.free

    def _decode(self, plan: _PartialBatch) -> list[Sequence]:
        """Give each group one row of decoding. Returns the sequences that still want rows."""
        wanting: list[Sequence] = []
        longest_waiting: dict[SequenceGroup, Sequence] = {}
        size, usual, positions = self.limits.block_size, 0, 0.0
        for key, sequence in self.running.items():
            start, known, group = sequence.launched, sequence.known, sequence.group
            if (  # the usual case, kept short: one more token, in a block that it already has
                start + 1 == known < sequence.max_length
                and start % size
                and len(group.running) == 1
                and not sequence.paused
                and usual < plan.left.rows
            ):
                token = sequence.tokens[start] if start < len(sequence.tokens) else PLACEHOLDER
                plan.spans[key] = Span(key, start, (token,), sequence.blocks, 1)
                sequence.launched, sequence.known = known, known + 1
                usual, positions = usual + 1, positions + start
                continue
            self._take_cached(sequence)
            if wanted := sequence.rows_wanted:
                wanting.append(sequence)
            rival = longest_waiting.get(group)
            if wanted == 1 and (rival is None or sequence.scheduled_at < rival.scheduled_at):
                longest_waiting[group] = sequence
        if usual:
            plan.spend(usual, usual, usual * self._cost(round(positions / usual), 1))
        for sequence in longest_waiting.values():
            if plan.left.rows > 0 and sequence.id in self.running:
                self._advance(sequence, plan, 1)
        return [s for s in wanting if s.id in self.running and s.id not in plan.spans]

    def _share(self, wanting: list[Sequence], plan: _PartialBatch) -> None:
        """The groups that want least go first, so a short prompt shares the next step. Half is
        held back for the oldest group of the best priority, so a long prompt still finishes."""
        for sequence in wanting:
            if not self._at_block_boundary(sequence):
                self._follows(sequence, plan)  # it cannot take another's copy of its next block
        by_age = sorted(wanting, key=lambda sequence: sequence.group.priority)
        if (oldest := next((s for s in by_age if not self._follows(s, plan)), None)) is None:
            return
        groups: dict[SequenceGroup, list[Sequence]] = {}
        for sequence in by_age:
            groups.setdefault(sequence.group, []).append(sequence)
        demands = {group: self._demand(sequences) for group, sequences in groups.items()}
        held = plan.left.half(at_most=demands[oldest.group])
        plan.left.add(held, -1)
        for group in sorted(groups, key=lambda group: (group.waiting > 0, demands[group].cost)):
            if group is oldest.group:
                plan.left.cost = max(plan.left.cost, 0)  # another's last row may have overdrawn it
                plan.left.add(held)
            # Choices that are decoding take turns, and go before prompts.
            turns = sorted(groups[group], key=lambda s: (s.rows_wanted > 1, _last_turn(s)))
            for sequence in turns:
                if plan.left.spent:
                    break
                if sequence.id in self.running and not self._follows(sequence, plan):
                    self._advance(sequence, plan, self._affordable_rows(sequence, plan))

    def _demand(self, sequences: list[Sequence]) -> Budget:
        demand = Budget(0, 0, 0.0)
        for sequence in sequences:
            rows, start = sequence.rows_wanted, sequence.launched
            logit_rows = sequence.known - max(start, sequence.first_logit)
            demand.add(Budget(rows, logit_rows, self._cost(start, rows)))
        return demand

    def _affordable_rows(self, sequence: Sequence, plan: _PartialBatch) -> int:
        start, left = sequence.launched, plan.left
        rows = min(sequence.rows_wanted, left.rows)
        if self._cost(start, rows) > left.cost + 1e-6:  # a demand that was held back must fit
            rows = rows_within(left.cost, start, self.limits.attention_cost)
            rows -= (plan.rows + rows) % TILE_ROWS if rows > 2 * TILE_ROWS else 0
        return min(rows, max(0, sequence.first_logit - start) + left.logit_rows)

    def _advance(self, sequence: Sequence, plan: _PartialBatch, rows: int) -> None:
        """Give a sequence its next rows, and the blocks for them, preempting if need be."""
        start, end = sequence.launched, sequence.launched + rows
        if not rows:
            return
        while end > len(sequence.blocks) * self.limits.block_size:
            if self.pool.free:
                sequence.blocks += (self.pool.allocate(),)
                continue
            victim = self._turns.victim()
            assert victim is not None
            self.preempt(victim.id)
            plan.spans.pop(victim.id, None)
            if victim is sequence:
                return
        logit_rows = max(0, end - max(start, sequence.first_logit))
        tokens = tuple(sequence.tokens[start:end]) or (PLACEHOLDER,)
        plan.spans[sequence.id] = Span(sequence.id, start, tokens, sequence.blocks, logit_rows)
        plan.spend(rows, logit_rows, self._cost(start, rows))
        sequence.launched, sequence.scheduled_at = end, self._batch_number
        if end == sequence.known:
            sequence.known += 1

    def _at_block_boundary(self, sequence: Sequence) -> bool:
        held = len(sequence.blocks) * self.limits.block_size
        return sequence.launched == sequence.computed == held

    def _take_cached(self, sequence: Sequence) -> None:
        if not self._at_block_boundary(sequence) or not (hits := self._cached_blocks(sequence)):
            return
        size = self.limits.block_size
        for block in hits:
            self.pool.share(block)
        sequence.blocks += hits
        sequence.launched = sequence.computed = len(sequence.blocks) * size
        if len(sequence.tokens) == len(sequence.job.prompt):
            # After a preemption, the same tokens must not count twice.
            gain = min(len(hits) * size, max(0, sequence.computed - sequence.cached_tokens))
            sequence.cached_tokens += gain
            self._totals["cached"] += gain

    def _follows(self, sequence: Sequence, plan: _PartialBatch) -> bool:
        """Whether it should wait for another that is computing its next block. If none is, it
        claims that block."""
        index = sequence.computed // self.limits.block_size
        if (index + 1) * self.limits.block_size > len(sequence.tokens):
            return False
        leader = plan.claims.setdefault(sequence.digest(index), sequence)
        return (
            leader is not sequence
            and leader.id in self.running
            and self._at_block_boundary(sequence)
            and index < sequence.first_logit // self.limits.block_size
        )

    def _cached_blocks(self, sequence: Sequence) -> tuple[int, ...]:
        hits = []
        for index in range(len(sequence.blocks), sequence.first_logit // self.limits.block_size):
            if (block := self.pool.find(sequence.digest(index))) is None:
                break
            hits.append(block)
        return tuple(hits)

    def _add_drafts(self, plan: _PartialBatch) -> None:
        """Spend spare rows and free blocks on guesses. A guess never preempts anyone."""
        left = plan.left
        for index, span in enumerate(list(plan.spans.values())):
            spare = min(self.limits.max_draft_rows - plan.rows, left.rows, left.logit_rows)
            if spare <= 0 or left.spent:
                return
            sequence = self.running[span.sequence_id]
            if len(span.tokens) > 1 or span.end != len(sequence.tokens):
                continue
            if sequence.paused_for == span.end:
                continue  # or it might wait again, for the masks of new guesses
            room = (len(sequence.blocks) + self.pool.free) * self.limits.block_size - span.end
            each = self._cost(span.end, 2) - self._cost(span.end, 1)
            share = int(min(ceil_div(spare, len(plan.spans) - index), left.cost / each))
            limit = min(share, room, sequence.max_length - span.end - 1)
            if limit <= 0 or not (drafts := sequence.drafter.propose(sequence.tokens, limit)):
                continue
            while len(sequence.blocks) < self._blocks_for(span.end + len(drafts)):
                sequence.blocks += (self.pool.allocate(),)
            tokens = span.tokens + drafts
            plan.spans[sequence.id] = Span(
                sequence.id, span.start, tokens, sequence.blocks, len(tokens), len(drafts)
            )
            # How far it gets is known only at the commit; until then it has nothing to launch.
            sequence.launched = sequence.known
            plan.spend(len(drafts), len(drafts), each * len(drafts))

    def _accept(
        self, sequence: Sequence, span: Span, sampled: abc.Sequence[int], row: int, counts: bool
    ) -> Progress:
        job, tokens = sequence.job, sequence.tokens
        end = span.end - span.drafts
        draws = span.drafts + 1 if end == len(tokens) else 0
        scored = span.logit_rows - draws
        sequence.scored += scored
        if not counts:
            draws, end = 0, end - 1
        ending: Ending | None = None
        generated = 0
        if scored and FAILED in sampled[:scored]:
            ending = "error"
        elif draws and not job.max_tokens:
            ending = "length"
        while ending is None and generated < draws:
            token = sampled[scored + generated]
            if token == FAILED:
                ending = "error"
                break
            tokens.append(token)
            generated += 1
            if token in job.stop_ids:
                ending = "stop"
            elif len(tokens) == sequence.max_length:
                ending = "length"
            elif generated < draws and token != span.tokens[generated]:
                break  # later rows followed a wrong guess
        self._totals["generated"] += generated

        if ending == "error":
            # Any of its blocks may hold the NaN, also those from chunks that had no logits.
            for block in sequence.blocks:
                self.pool.forget(block)
        elif span.drafts and counts:
            self._settle_drafts(sequence, span.drafts, accepted=generated - 1)
        else:
            self._mark_computed(sequence, end)
        if ending is not None:
            self.release(sequence.id)
        return Progress(sequence.id, row, scored, generated, sequence.cached_tokens, ending)

    def _settle_drafts(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        sequence.known = len(sequence.tokens)
        sequence.launched = sequence.known - 1
        self._mark_computed(sequence, sequence.launched)
        kept = self._blocks_for(sequence.computed)
        self.pool.release(sequence.blocks[kept:])
        sequence.blocks = sequence.blocks[:kept]
        self._totals["drafted"] += drafted
        self._totals["accepted"] += accepted

    def _mark_computed(self, sequence: Sequence, computed: int) -> None:
        size = self.limits.block_size
        for index in range(sequence.computed // size, computed // size):
            self.pool.remember(sequence.blocks[index], sequence.digest(index))
        sequence.computed = computed

    def _blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.limits.block_size)

    def _cost(self, start: int, rows: int) -> float:
        return cost_of(start, rows, self.limits.attention_cost)


def _last_turn(sequence: Sequence) -> int:
    """Prompts do not take turns: the oldest is finished first."""
    return sequence.scheduled_at if sequence.rows_wanted == 1 else 0
