"""Continuous batching: admits sequences, plans each step, and takes its tokens."""

import math
from collections import Counter, abc
from itertools import pairwise

from triolet.scheduler.batch import (
    FAILED,
    Batch,
    Ending,
    Job,
    Limits,
    Progress,
    Span,
    Statistics,
)
from triolet.scheduler.budget import Budget
from triolet.scheduler.cache_manager import CacheManager
from triolet.scheduler.planner import StepPlanner
from triolet.scheduler.sequence import Sequence
from triolet.scheduler.turns import Turns


class Scheduler:
    """Owns every sequence and KV block, and decides what each step computes.

    Call `schedule`, run the batch, then `commit` it. One more batch may be launched between.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.cache = CacheManager(limits)
        self.pool = self.cache.pool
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
        adapter = jobs[0].adapter
        group = self._turns.new_group(priority, adapter.number if adapter else None)
        size = self.limits.block_size
        sequences = [Sequence(key, job, group, size) for key, job in enumerate(jobs, first_id)]
        for later, earlier in pairwise(reversed(sequences)):
            if earlier.job.prompt is later.job.prompt:
                earlier.last_choice = later.last_choice or later
        for sequence in sequences:
            self._turns.enqueue(sequence)

    def release(self, sequence_id: int) -> None:
        """Forget a sequence, whatever it was doing. One that has already ended is no error."""
        if sequence_id in self.running:
            self.cache.release(self.running[sequence_id])
        self._turns.remove(sequence_id)

    def schedule(self, rows: int, cost: float = math.inf, drafts: bool = False) -> Batch:
        """Plan a step of at most `rows` rows and about `cost`. It is empty if none can advance.

        With `drafts`, spare rows are reserved, which `Batch.with_drafts` may fill.
        """
        self._batch_number += 1
        budget = Budget(rows - self.limits.whole_rows, self.limits.max_logit_rows, cost)
        started = self._admit()
        parts = self.limits, self._turns, self.cache, self.preempt
        return StepPlanner(self._batch_number, budget, *parts).plan(started, drafts)

    def owners(self, batch: Batch) -> list[Sequence | None]:
        """Each span's sequence, unless it ended or was preempted after the batch was planned."""
        found, number = map(self.running.get, batch.sequence_ids), batch.number
        return [s if s is not None and s.admitted_at <= number else None for s in found]

    def spans_of(
        self, batch: Batch, ids: abc.Collection[int]
    ) -> abc.Iterator[tuple[int, Span, list[int]]]:
        """The spans of those sequences, each with its index and the sequence's tokens."""
        for index, sequence in enumerate(self.owners(batch) if ids else ()):
            if sequence is not None and sequence.id in ids:
                yield index, batch.span(index), sequence.tokens

    def participants(self, batch: Batch) -> list[int]:
        """The owners of the latest batch's spans and tiles, the oldest first."""
        keys = {*batch.sequence_ids, *(step.sequence_id for step in batch.tile_steps)}
        return [key for key in self.running if key in keys]

    def commit(self, batch: Batch, sampled: abc.Sequence[int]) -> Progress:
        """Take a finished step's tokens, one for each logit row."""
        entries, row = [], 0
        columns = self.owners(batch), batch.starts, batch.tokens, batch.logit_rows, batch.drafts
        for sequence, start, run, logit_rows, drafts in zip(*columns, strict=True):
            first, row, end = row, row + logit_rows, start + len(run) - drafts
            if sequence is None:
                continue
            draws = drafts + 1 if logit_rows and end == len(sequence.tokens) else 0
            first_draw = last_draw = row - draws
            sequence.scored += first_draw - first
            if is_paused := sequence.paused_at == batch.number:
                draws, end = 0, end - 1
            ending: Ending | None = None
            if first_draw > first and FAILED in sampled[first:first_draw]:
                ending = "error"
            elif draws:
                generated, ending = sequence.extend(sampled[first_draw:row], run)
                last_draw += generated
            if ending == "error":
                # Any of its blocks may hold the NaN, also those from chunks that had no logits.
                self.cache.discard(sequence)
            elif sequence.id in batch.reserved and not is_paused:
                self._settle_drafts(sequence, drafts, accepted=last_draw - first_draw - 1)
            else:
                self.cache.mark_computed(sequence, end)
            if ending is not None:
                self.release(sequence.id)
            if logit_rows:
                entries.append(
                    (sequence.id, first, first_draw, last_draw, sequence.cached_tokens, ending)
                )
        if self.cache.images:
            self.cache.images.commit(batch)
        done = Progress(*zip(*entries, strict=True))
        self._totals["generated"] += sum(done.end_rows) - sum(done.draw_rows)
        return done

    def statistics(self) -> Statistics:
        totals, windows, states = self._totals, self.cache.windows, self.cache.states
        images = self.cache.images
        return Statistics(
            running=len(self.running),
            waiting=len(self.waiting),
            prefilling=sum([s.computed < s.prompt_length for s in self.running.values()]),
            kv_blocks_used=self.pool.used,
            kv_blocks_cached=self.pool.cached,
            kv_blocks_total=self.pool.total,
            preemptions=totals["preemptions"],
            prompt_tokens=totals["prompt"],
            cached_prompt_tokens=self.cache.hit_tokens,
            generated_tokens=totals["generated"],
            draft_tokens=totals["drafted"],
            accepted_draft_tokens=totals["accepted"],
            window_blocks_used=windows.pool.used if windows else 0,
            window_blocks_total=self.limits.num_window_blocks,
            states_used=states.pool.used if states else 0,
            states_total=self.limits.num_states,
            image_slots_used=images.slots.used if images else 0,
            image_blocks_used=images.pool.used if images else 0,
            encoded_tiles=images.encoded if images else 0,
            adapter_slots_used=self.cache.adapters.used,
        )

    def preempt(self, sequence_id: int) -> None:
        """Take a running sequence's blocks and put it back at its place in the queue."""
        sequence = self.running[sequence_id]
        self.release(sequence_id)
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
        started, adapters, among = [], self.cache.adapters, None
        while (sequence := self._turns.next_in_line(among)) is not None:
            if not adapters.has_room_for(sequence):
                for victim_id in (victims := adapters.victims(sequence)):
                    self.preempt(victim_id)
                among = among if victims else adapters.passing(self._batch_number)
                continue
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
            self.cache.admit(sequence)
        return tuple(started)

    def _has_room_for(self, sequence: Sequence) -> bool:
        has_slot = len(self.running) < self.limits.max_num_seqs
        return has_slot and self.cache.has_room_for(sequence, self.running.values())

    def _settle_drafts(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        sequence.known = len(sequence.tokens)
        sequence.launched = sequence.known - 1
        self.cache.drop_guesses(sequence)
        self._totals["drafted"] += drafted
        self._totals["accepted"] += accepted
