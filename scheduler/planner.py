"""Shares one step's rows among the running sequences."""

from collections.abc import Callable

from triolet.arithmetic import ceil_div
from triolet.scheduler.batch import PLACEHOLDER, Batch, Limits, Span
from triolet.scheduler.budget import SMALLEST_CHUNK, TILE_ROWS, Budget, cost_of, rows_within
from triolet.scheduler.prefix_cache import PrefixCache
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
        cache: PrefixCache,
        preempt: Callable[[int], None],
    ) -> None:
        self._number = number
        self._left = left
        self._limits = limits
        self._turns, self._running = turns, turns.running
        self._cache, self._pool = cache, cache.pool
        self._preempt = preempt
        self._rows, self._cost = 0, 0.0  # spent
        self._spans: dict[int, Span] = {}
        self._claims: dict[bytes, Sequence] = {}  # who is computing each block

    def plan(self, started: tuple[int, ...]) -> Batch:
        """Every request that is decoding gets a row, whatever that costs. The requests that want
        more share what is left, and drafts get what is then to spare."""
        if wanting := self._decode():
            self._left.cost = max(self._left.cost, SMALLEST_CHUNK)
            self._share(wanting)
        if self._limits.max_draft_rows:
            self._add_drafts()
        spans = tuple([self._spans[key] for key in self._running if key in self._spans])
        return Batch(self._number, spans, started, self._cost)

    def _spend(self, rows: int, logit_rows: int, cost: float) -> None:
        self._rows += rows
        self._cost += cost
        self._left.add(Budget(rows, logit_rows, cost), -1)

    def _decode(self) -> list[Sequence]:
        """Give each group one row of decoding. Returns the sequences that still want rows."""
        wanting: list[Sequence] = []
        longest_waiting: dict[SequenceGroup, Sequence] = {}
        size, usual, positions = self._limits.block_size, 0, 0.0
        for key, sequence in self._running.items():
            start, known, group = sequence.launched, sequence.known, sequence.group
            if (  # the usual case, kept short: one more token, in a block that it already has
                start + 1 == known < sequence.max_length
                and start % size
                and len(group.running) == 1
                and not sequence.paused
                and usual < self._left.rows
            ):
                token = sequence.tokens[start] if start < len(sequence.tokens) else PLACEHOLDER
                self._spans[key] = Span(key, start, (token,), sequence.blocks, 1)
                sequence.launched, sequence.known = known, known + 1
                usual, positions = usual + 1, positions + start
                continue
            self._cache.take_hits(sequence)
            if wanted := sequence.rows_wanted:
                wanting.append(sequence)
            rival = longest_waiting.get(group)
            if wanted == 1 and (rival is None or sequence.scheduled_at < rival.scheduled_at):
                longest_waiting[group] = sequence
        if usual:
            self._spend(usual, usual, usual * self._cost_of(round(positions / usual), 1))
        for sequence in longest_waiting.values():
            if self._left.rows > 0 and sequence.id in self._running:
                self._advance(sequence, 1)
        return [s for s in wanting if s.id in self._running and s.id not in self._spans]

    def _share(self, wanting: list[Sequence]) -> None:
        """Those that want least go first, so a short prompt shares the next step. Half is held
        back for the oldest prompt of the best priority, so a long prompt still finishes."""
        for sequence in wanting:
            if not sequence.at_block_boundary:
                self._follows(sequence)  # it cannot take another's copy of its next block
        line = sorted(wanting, key=_place_in_line)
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
                if sequence.id in self._running and not self._follows(sequence):
                    self._advance(sequence, self._affordable_rows(sequence))

    def _demand(self, sequences: list[Sequence]) -> Budget:
        demand = Budget(0, 0, 0.0)
        for sequence in sequences:
            rows, start = sequence.rows_wanted, sequence.launched
            logit_rows = sequence.known - max(start, sequence.first_logit)
            demand.add(Budget(rows, logit_rows, self._cost_of(start, rows)))
        return demand

    def _affordable_rows(self, sequence: Sequence) -> int:
        start, left = sequence.launched, self._left
        rows = min(sequence.rows_wanted, left.rows)
        if self._cost_of(start, rows) > left.cost + 1e-6:  # a demand that was held back must fit
            rows = rows_within(left.cost, start, self._limits.attention_cost)
            rows -= (self._rows + rows) % TILE_ROWS if rows > 2 * TILE_ROWS else 0
        return min(rows, max(0, sequence.first_logit - start) + left.logit_rows)

    def _advance(self, sequence: Sequence, rows: int) -> None:
        """Give a sequence its next rows, and the blocks for them, preempting if need be."""
        start, end = sequence.launched, sequence.launched + rows
        if not rows:
            return
        while end > len(sequence.blocks) * self._limits.block_size:
            if self._pool.free:
                sequence.blocks += (self._pool.allocate(),)
                continue
            victim = self._turns.victim()
            assert victim is not None
            self._preempt(victim.id)
            self._spans.pop(victim.id, None)
            if victim is sequence:
                return
        logit_rows = max(0, end - max(start, sequence.first_logit))
        tokens = tuple(sequence.tokens[start:end]) or (PLACEHOLDER,)
        self._spans[sequence.id] = Span(sequence.id, start, tokens, sequence.blocks, logit_rows)
        self._spend(rows, logit_rows, self._cost_of(start, rows))
        sequence.launched, sequence.scheduled_at = end, self._number
        if end == sequence.known:
            sequence.known += 1

    def _follows(self, sequence: Sequence) -> bool:
        """Whether it should wait for another that is computing its next block. If none is, it
        claims that block."""
        index = sequence.computed // self._limits.block_size
        if (index + 1) * self._limits.block_size > len(sequence.tokens):
            return False
        leader = self._claims.setdefault(sequence.digest(index), sequence)
        return (
            leader is not sequence
            and leader.id in self._running
            and sequence.at_block_boundary
            and index < sequence.first_logit // self._limits.block_size
        )

    def _add_drafts(self) -> None:
        """Spend spare rows and free blocks on guesses. A guess never preempts anyone."""
        left = self._left
        for index, span in enumerate(list(self._spans.values())):
            spare = min(self._limits.max_draft_rows - self._rows, left.rows, left.logit_rows)
            if spare <= 0 or left.spent:
                return
            sequence = self._running[span.sequence_id]
            if len(span.tokens) > 1 or span.end != len(sequence.tokens):
                continue
            if sequence.paused_for == span.end:
                continue  # or it might wait again, for the masks of new guesses
            room = (len(sequence.blocks) + self._pool.free) * self._limits.block_size - span.end
            each = self._cost_of(span.end, 2) - self._cost_of(span.end, 1)
            share = int(min(ceil_div(spare, len(self._spans) - index), left.cost / each))
            limit = min(share, room, sequence.max_length - span.end - 1)
            if limit <= 0 or not (drafts := sequence.drafter.propose(sequence.tokens, limit)):
                continue
            while len(sequence.blocks) < ceil_div(span.end + len(drafts), self._limits.block_size):
                sequence.blocks += (self._pool.allocate(),)
            tokens = span.tokens + drafts
            self._spans[sequence.id] = Span(
                sequence.id, span.start, tokens, sequence.blocks, len(tokens), len(drafts)
            )
            # How far it gets is known only at the commit; until then it has nothing to launch.
            sequence.launched = sequence.known
            self._spend(len(drafts), len(drafts), each * len(drafts))

    def _cost_of(self, start: int, rows: int) -> float:
        return cost_of(start, rows, self._limits.attention_cost)


def _place_in_line(sequence: Sequence) -> tuple[bool, int, int]:
    """Prompts, which keep their order; then the choices that are decoding, which take turns."""
    is_decoding = sequence.rows_wanted == 1
    return is_decoding, sequence.group.priority, sequence.scheduled_at if is_decoding else 0
