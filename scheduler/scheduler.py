"""Continuous batching under a token budget. Every change to a sequence happens in this file."""

from collections import Counter, abc

from sortedcontainers import SortedList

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
from triolet.scheduler.blocks import BlockPool
from triolet.scheduler.sequence import Sequence


class _Plan:
    """A batch being put together, and what is left to spend on it."""

    def __init__(self, rows: int, logit_rows: int) -> None:
        self.rows = rows
        self.logit_rows = logit_rows
        self.spans: list[Span] = []
        self.started: list[int] = []
        self.claimed: set[bytes] = set()  # blocks that an older sequence is computing
        self.preempted = False


class Scheduler:
    """Call `schedule`, run the batch, then `commit` it. One more batch may be launched between."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self.running: dict[int, Sequence] = {}  # oldest admission first
        self.waiting: dict[int, Sequence] = {}
        self._queue: SortedList[tuple[int, int]] = SortedList()  # (priority, id) of the waiting
        self._batch_number = 0
        self._totals: Counter[str] = Counter()

    def add(self, job: Job) -> None:
        capacity = self.limits.num_blocks * self.limits.block_size
        if not job.prompt or len(job.prompt) + job.max_tokens > capacity:
            raise ValueError(f"sequence {job.id} could not finish alone in {capacity} tokens")
        self._enqueue(Sequence(job, self.limits.block_size))

    def release(self, sequence_id: int) -> None:
        """Forget a sequence, whatever it was doing. One that has already ended is no error."""
        if (sequence := self.running.pop(sequence_id, None)) is not None:
            self.pool.release(sequence.blocks)
        elif (sequence := self.waiting.pop(sequence_id, None)) is not None:
            self._queue.remove((sequence.job.priority, sequence_id))

    def schedule(self, budget: int) -> Batch:
        """Plan a step of at most `budget` rows. It is empty if nothing can advance just now."""
        self._batch_number += 1
        plan = _Plan(budget, self.limits.max_logit_rows)
        younger, size = len(self.running), self.limits.block_size
        for key, sequence in list(self.running.items()):
            younger -= 1
            if plan.rows <= 0 or key not in self.running:
                continue
            start, known = sequence.launched, sequence.known
            # The usual case, kept short: one more token, in a block that it already has.
            is_decoding = start + 1 == known <= sequence.computed + 2
            if is_decoding and known < sequence.max_length and start % size:
                token = sequence.tokens[start] if start < len(sequence.tokens) else PLACEHOLDER
                plan.spans.append(Span(key, start, (token,), sequence.blocks, 1))
                plan.rows -= 1
                plan.logit_rows -= 1
                sequence.launched, sequence.known = known, known + 1
            else:
                self._advance(sequence, plan, reserved=younger)
        while plan.rows > 0 and plan.logit_rows > 0 and not plan.preempted:
            if (admitted := self._admit(plan)) is None:
                break
            self._advance(admitted, plan, reserved=0)
        if self.limits.max_draft_rows:
            self._add_drafts(plan, self.limits.max_draft_rows - (budget - plan.rows))
        return Batch(self._batch_number, tuple(plan.spans), tuple(plan.started))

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
            ):
                sequence.tokens.append(token)
                sequence.computed, usual = end, usual + 1
                progress.append(Progress(key, row, 0, 1, sequence.cached_tokens, None))
            elif logit_rows:
                progress.append(self._accept(sequence, span, sampled[row : row + logit_rows], row))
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
        self._enqueue(sequence)
        self._totals["preemptions"] += 1

    def _enqueue(self, sequence: Sequence) -> None:
        self.waiting[sequence.job.id] = sequence
        self._queue.add((sequence.job.priority, sequence.job.id))

    def _admit(self, plan: _Plan) -> Sequence | None:
        """Start the head of the queue, if there is room for all the tokens it has so far."""
        if not self._queue or len(self.running) >= self.limits.max_num_seqs:
            return None
        sequence = self.waiting[self._queue[0][1]]
        in_use = sum(self.pool.holders(block) > 0 for block in self._cached_blocks(sequence))
        if self._blocks_for(sequence.known) - in_use > self.pool.free:
            return None
        self.release(sequence.job.id)
        self.running[sequence.job.id] = sequence
        sequence.admitted_at = self._batch_number
        if not sequence.started:
            sequence.started = True
            plan.started.append(sequence.job.id)
            self._totals["prompt"] += len(sequence.job.prompt)
        return sequence

    def _advance(self, sequence: Sequence, plan: _Plan, reserved: int) -> None:
        """Give a sequence its rows, leaving one for each of `reserved` younger sequences."""
        if sequence.known - sequence.computed > 2 and self._waits_for_prefix(sequence, plan):
            return
        start, known = sequence.launched, sequence.known
        if start >= known or (known >= sequence.max_length and known > len(sequence.tokens)):
            return  # a step in flight has all that is left to do
        if known - start == 1:
            end, logit_rows = known, 1
        else:
            first_logit = max(start, sequence.first_logit)
            end = min(
                known,
                start + max(1, plan.rows - reserved),
                first_logit + max(1, plan.logit_rows - reserved),
            )
            logit_rows = max(0, end - first_logit)
        while end > len(sequence.blocks) * self.limits.block_size:
            if self.pool.free:
                sequence.blocks += (self.pool.allocate(),)
                continue
            # The newest has no span yet: it is this sequence, or one that comes later.
            newest = next(reversed(self.running))
            self.preempt(newest)
            plan.preempted = True
            if newest == sequence.job.id:
                return
        tokens = tuple(sequence.tokens[start:end]) or (PLACEHOLDER,)
        plan.spans.append(Span(sequence.job.id, start, tokens, sequence.blocks, logit_rows))
        plan.rows -= end - start
        plan.logit_rows -= logit_rows
        sequence.launched = end
        if end == known:
            sequence.known += 1

    def _waits_for_prefix(self, sequence: Sequence, plan: _Plan) -> bool:
        """Take what the cache has; then say whether another sequence is computing what follows."""
        size = self.limits.block_size
        at_boundary = sequence.launched == sequence.computed == len(sequence.blocks) * size
        if at_boundary and (hits := self._cached_blocks(sequence)):
            for block in hits:
                self.pool.share(block)
            sequence.blocks += hits
            sequence.launched = sequence.computed = len(sequence.blocks) * size
            if len(sequence.tokens) == len(sequence.job.prompt):
                # After a preemption, the same tokens must not count twice.
                gain = min(len(hits) * size, max(0, sequence.computed - sequence.cached_tokens))
                sequence.cached_tokens += gain
                self._totals["cached"] += gain
        index = sequence.computed // size
        if (index + 1) * size > len(sequence.tokens):
            return False
        digest = sequence.digest(index)
        if at_boundary and digest in plan.claimed and index < sequence.first_logit // size:
            return True
        plan.claimed.add(digest)
        return False

    def _cached_blocks(self, sequence: Sequence) -> tuple[int, ...]:
        hits = []
        for index in range(len(sequence.blocks), sequence.first_logit // self.limits.block_size):
            if (block := self.pool.find(sequence.digest(index))) is None:
                break
            hits.append(block)
        return tuple(hits)

    def _add_drafts(self, plan: _Plan, cheap_rows: int) -> None:
        """Spend spare rows and free blocks on guesses. A guess never preempts anyone."""
        spare = min(cheap_rows, plan.rows, plan.logit_rows)
        for index, span in enumerate(plan.spans):
            sequence = self.running[span.sequence_id]
            if spare <= 0 or len(span.tokens) > 1 or span.end != len(sequence.tokens):
                continue
            room = (len(sequence.blocks) + self.pool.free) * self.limits.block_size - span.end
            share = -(-spare // (len(plan.spans) - index))
            limit = min(share, room, sequence.max_length - span.end - 1)
            if limit <= 0 or not (drafts := sequence.drafter.propose(sequence.tokens, limit)):
                continue
            while len(sequence.blocks) < self._blocks_for(span.end + len(drafts)):
                sequence.blocks += (self.pool.allocate(),)
            tokens = span.tokens + drafts
            plan.spans[index] = Span(
                span.sequence_id, span.start, tokens, sequence.blocks, len(tokens), len(drafts)
            )
            # How far it gets is known only at the commit; until then it has nothing to launch.
            sequence.launched = sequence.known
            spare -= len(drafts)

    def _accept(
        self, sequence: Sequence, span: Span, sampled: abc.Sequence[int], first_row: int
    ) -> Progress:
        job, tokens = sequence.job, sequence.tokens
        end = span.end - span.drafts
        draws = span.drafts + 1 if end == len(tokens) else 0
        scored = span.logit_rows - draws
        sequence.scored += scored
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
        elif span.drafts:
            self._settle_drafts(sequence, span.drafts, accepted=generated - 1)
        else:
            self._mark_computed(sequence, end)
        if ending is not None:
            self.release(job.id)
        return Progress(job.id, first_row, scored, generated, sequence.cached_tokens, ending)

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
        return -(-tokens // self.limits.block_size)
