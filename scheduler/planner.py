"""Shares one step's rows among the running sequences."""

from collections.abc import Callable
from typing import Any

from triolet.scheduler.batch import PLACEHOLDER, Batch, Limits, Span, SpanFields, TileStep
from triolet.scheduler.budget import SMALLEST_CHUNK, TILE_ROWS, Budget, cost_of, rows_within
from triolet.scheduler.cache_manager import CacheManager
from triolet.scheduler.sequence import Sequence, SequenceGroup
from triolet.scheduler.turns import Turns


class StepPlanner:
    """Puts one batch together, and is then thrown away."""

    def __init__(
        self,
        number: int,
        left: Budget,
        limits: Limits,
        turns: Turns,
        cache: CacheManager,
        preempt: Callable[[int], None],
    ) -> None:
        self._number = number
        self._left = left
        self._limits = limits
        self._turns, self._running = turns, turns.running
        self._cache, self._pool, self._images = cache, cache.pool, cache.images
        self._preempt = preempt
        self._rows, self._cost = 0, 0.0  # spent
        self._spans: dict[int, SpanFields] = {}
        self._tile_steps: list[TileStep] = []
        self._claims: dict[bytes, Sequence] = {}  # who is computing each block

    def plan(self, started: tuple[int, ...], drafts: bool) -> Batch:
        """Every request that is decoding gets a row, whatever that costs. The requests that want
        more share what is left, and what is then to spare is reserved for drafts."""
        if wanting := self._decode():
            self._left.cost = max(self._left.cost, SMALLEST_CHUNK)
            self._share(wanting)
        reservation = self._reserve() if drafts else {}
        spans = filter(None, map(self._spans.get, self._running))  # oldest first
        pooled = all(self._running[key].job.pooled for key in self._spans)
        batch = Batch.of(
            spans,
            tile_steps=tuple(s for s in self._tile_steps if s.sequence_id in self._running),
            number=self._number,
            started=started,
            cost=self._cost,
            only_pooled=pooled,
            **reservation,
        )
        return self._cache.complete(batch, self._running)

    def _spend(self, rows: int, logit_rows: int, cost: float) -> None:
        self._rows += rows
        self._cost += cost
        self._left.add(Budget(rows, logit_rows, cost), -1)

    def _decode(self) -> list[Sequence]:
        """Give each group one row of decoding. Returns the sequences that still want rows."""
        wanting: list[Sequence] = []
        longest_waiting: dict[SequenceGroup, Sequence] = {}
        size = self._limits.block_size
        for sequence in self._running.values():
            if not sequence.launched % size:
                self._cache.take_hits(sequence)
            if wanted := sequence.rows_wanted:
                wanting.append(sequence)
            if wanted <= 1 < sequence.launched - sequence.computed:
                self._follows(sequence)  # the end of its prompt is in flight: others can wait
            if wanted == 1:
                rival = longest_waiting.setdefault(sequence.group, sequence)
                if sequence.scheduled_at < rival.scheduled_at:
                    longest_waiting[sequence.group] = sequence
        self._advance(list(longest_waiting.values())[: self._left.rows], 1)
        return [s for s in wanting if s.id not in self._spans and s.id in self._running]

    def _share(self, wanting: list[Sequence]) -> None:
        """Those that want least go first, so a short prompt shares the next step. Half is held
        back for the oldest prompt of the best priority, so a long prompt still finishes."""
        for sequence in wanting:
            if not sequence.at_block_boundary:
                self._follows(sequence)  # it cannot take another's copy of its next block
        line = sorted(wanting, key=_place_in_line)
        if self._images:
            line = self._images.serve(line, self._follows)
        if (first := next((s for s in line if not self._follows(s)), None)) is None:
            return
        # A request's prompts and its choices claim apart, or endless choices could hold the half.
        claimants: dict[tuple[SequenceGroup, bool], list[Sequence]] = {}
        for sequence in line:
            claimants.setdefault((sequence.group, sequence.rows_wanted > 1), []).append(sequence)
        demands = {key: self._demand(sequences) for key, sequences in claimants.items()}
        favoured = first.group, first.rows_wanted > 1
        held = self._left.half(at_most=demands[favoured])
        self._left.add(held, -1)
        for key in sorted(claimants, key=lambda key: (key[0].waiting > 0, demands[key].cost)):
            if key == favoured:
                self._left.cost = max(self._left.cost, 0)  # a last row may have overdrawn it
                self._left.add(held)
            for sequence in claimants[key]:
                if self._left.spent:
                    break
                is_due = sequence.id in self._running and not self._follows(sequence)
                if is_due and self._encode(sequence):
                    self._advance([sequence], self._affordable_rows(sequence))
        for sequence in wanting if self._cache.kinds else ():
            if sequence.id in self._running:
                self._follows(sequence)  # its leader must know of it, even in a step that is full

    def _encode(self, sequence: Sequence) -> bool:
        """Spend on the tile that its next rows need, if any. Returns whether those may follow."""
        if not (self._images and self._images.is_encoding(sequence)):
            return True
        step, cost = self._images.launch(sequence, self._left.cost, self._number)
        self._tile_steps.append(step)
        self._spend(0, 0, cost)
        is_encoded = not self._images.is_encoding(sequence)
        return is_encoded and not self._left.spent and sequence.launched == sequence.computed

    def _demand(self, sequences: list[Sequence]) -> Budget:
        demand = Budget(0, 0, 0.0)
        for sequence in sequences:
            rows, start = sequence.rows_wanted, sequence.launched
            logit_rows = sequence.known - max(start, sequence.first_logit)
            encoding = self._images.cost_left(sequence) if self._images else 0
            demand.add(Budget(rows, logit_rows, self._cost_for(sequence, start, rows) + encoding))
        return demand

    def _affordable_rows(self, sequence: Sequence) -> int:
        start, left = sequence.launched, self._left
        rows = max(1, self._cache.rows_that_fit(sequence, min(sequence.rows_wanted, left.rows)))
        # A demand that was held back must fit.
        if self._cost_for(sequence, start, rows) > left.cost + 1e-6:
            each = 1 + self._adapter_cost(sequence)
            rows = rows_within(left.cost / each, start, self._limits.attention_cost / each)
            rows -= (self._rows + rows) % TILE_ROWS if rows > 2 * TILE_ROWS else 0
        rows = min(rows, max(0, sequence.first_logit - start) + left.logit_rows)
        return self._images.rows_for(sequence, rows) if self._images else rows

    def _advance(self, sequences: list[Sequence], rows: int) -> None:
        """Give each of the sequences its next `rows` rows."""
        size, spans = self._limits.block_size, self._spans
        count = starts = logit_rows = 0
        costs, adapted = self._limits.adapter_costs, 0.0
        for sequence in sequences if rows else ():
            start, end = sequence.launched, sequence.launched + rows
            if end > len(sequence.blocks) * size and not self._allocate(sequence, end):
                continue
            first = sequence.first_logit
            own = rows if first <= start else end - first if first < end else 0
            tokens = tuple(sequence.tokens[start:end]) or (PLACEHOLDER,)
            spans[sequence.id] = sequence.id, start, tokens, sequence.blocks, own, 0
            sequence.launched, sequence.scheduled_at = end, self._number
            sequence.known += end == sequence.known
            count, starts, logit_rows = count + 1, starts + start, logit_rows + own
            if costs:
                adapted += self._adapter_cost(sequence)
        if count:  # a cost is linear in the start
            cost = count * self._cost_of(starts / count, rows) + adapted * rows
            self._spend(count * rows, logit_rows, cost)

    def _allocate(self, sequence: Sequence, tokens: int) -> bool:
        """Give it blocks for this many tokens, preempting if need be. False if it had to go."""
        while sequence.id in self._running:
            if tokens <= len(sequence.blocks) * self._limits.block_size:
                return True
            if self._cache.grow(sequence):
                continue
            victim = self._turns.victim()
            assert victim is not None
            self._preempt(victim.id)
            self._spans.pop(victim.id, None)
        return False

    def _follows(self, sequence: Sequence) -> bool:
        """Whether it should wait for another that is computing its next block. If none is, it
        claims that block."""
        index = sequence.computed // self._limits.block_size
        if (index + 1) * self._limits.block_size > len(sequence.tokens):
            return False
        leader = self._claims.setdefault(sequence.digest(index), sequence)
        follows = (
            leader is not sequence
            and leader.id in self._running
            and sequence.at_block_boundary
            and not (self._images and self._images.is_encoding(sequence))
            and index < sequence.first_logit // self._limits.block_size
        )
        if follows:
            self._cache.expect_follower(leader, sequence)
        return follows

    def _reserve(self) -> dict[str, Any]:
        """Set spare rows and free blocks aside for guesses. A guess never preempts anyone."""
        left, limits, reserved = self._left, self._limits, {}
        spare = min(limits.max_draft_rows - self._rows, left.rows, left.logit_rows)
        for span in map(Span._make, list(self._spans.values()) if spare > 0 else ()):
            sequence = self._running[span.sequence_id]
            if len(span.tokens) > 1 or span.end != len(sequence.tokens):
                continue
            if sequence.paused_for == span.end:
                continue  # or it might wait again, for the masks of new guesses
            room = (len(sequence.blocks) + self._pool.free) * limits.block_size - span.end
            each = self._cost_for(sequence, span.end, 2) - self._cost_for(sequence, span.end, 1)
            affordable = left.cost / each
            rows = min(spare, limits.max_drafts, room, sequence.max_length - span.end - 1)
            if (rows := self._cache.rows_that_fit(sequence, int(min(rows, affordable)))) <= 0:
                continue
            self._allocate(sequence, span.end + rows)
            self._spans[sequence.id] = span._replace(blocks=sequence.blocks)
            # How far it gets is known only at the commit; until then it has nothing to launch.
            sequence.launched, reserved[sequence.id] = sequence.known, rows
            spare = int(min(spare, affordable))
        return {"reserved": reserved, "spare_rows": spare, "spare_cost": left.cost}

    def _cost_of(self, start: float, rows: int) -> float:
        return cost_of(start, rows, self._limits.attention_cost)

    def _cost_for(self, sequence: Sequence, start: float, rows: int) -> float:
        return self._cost_of(start, rows) + rows * self._adapter_cost(sequence)

    def _adapter_cost(self, sequence: Sequence) -> float:
        adapter = sequence.group.adapter
        return 0.0 if adapter is None else self._limits.adapter_costs[adapter]


def _place_in_line(sequence: Sequence) -> tuple[bool, int, int]:
    """Prompts, which keep their order; then the choices that are decoding, which take turns."""
    is_decoding = sequence.rows_wanted == 1
    return is_decoding, sequence.group.priority, sequence.scheduled_at if is_decoding else 0
