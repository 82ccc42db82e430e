"""The slots of recurrent layers: one for each running sequence, and the rest for snapshots."""

import sys
from collections import abc
from typing import Any

import attrs

from triolet.scheduler.batch import Batch, Limits, StateStep
from triolet.scheduler.block_pool import BlockPool
from triolet.scheduler.sequence import Sequence

SLOTS_TO_START = 2  # a sequence's own, and the snapshot that it starts from


@attrs.define
class _State:
    slot: int
    length: int = 0  # the tokens that it includes, once the launched steps have run
    source: int | None = None  # a snapshot, held until the step that reads it has ended
    kept: int | None = None  # another, held for choices of its prompt that have yet to start
    pending: list[tuple[int, int]] = attrs.Factory(list)  # snapshots being made: (point, slot)
    latest: bytes | None = None  # the digest of its newest snapshot


class StateSlots:
    """A `CacheKind`. A hit needs a snapshot of the state at exactly its point.

    A sequence leaves a snapshot at each of its resume points, and at the last block boundary that
    it has passed. The last kind moves with it. A snapshot for which no slot is free is not made.
    """

    can_grow = True

    def __init__(self, limits: Limits) -> None:
        if limits.max_draft_rows:
            raise ValueError("a recurrent state cannot take back a wrong draft")
        self.pool = BlockPool(limits.num_states)
        self._size = limits.block_size
        self._states: dict[int, _State] = {}
        self._passing: set[bytes] = set()  # snapshots that go when their sequence makes its next

    def held(self, sequence: Sequence) -> list[int]:
        state = self._states[sequence.id]
        shared = [slot for slot in (state.source, state.kept) if slot is not None]
        return [state.slot, *shared, *(slot for _, slot in state.pending)]

    def has_room_for(self, sequence: Sequence, running: abc.Iterable[Sequence]) -> bool:
        return self.pool.free >= SLOTS_TO_START

    def admit(self, sequence: Sequence, point: int) -> None:
        # The snapshot first, or the sequence's own slot might evict it.
        source = self.pool.share(sequence.digest(point - 1)) if point else None
        self._states[sequence.id] = _State(self.pool.allocate(), point * self._size, source)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.held(sequence))
        self._passing -= {self._states.pop(sequence.id).latest}

    def latest_hit(self, sequence: Sequence, point: int) -> int:
        while point > len(sequence.blocks) and self.pool.find(sequence.digest(point - 1)) is None:
            point -= 1
        return point

    def take_hit(self, sequence: Sequence, point: int) -> None:
        state = self._states[sequence.id]
        self._drop_source(state)
        state.source = self.pool.share(sequence.digest(point - 1))
        state.length = point * self._size

    def rows_that_fit(self, sequence: Sequence) -> int:
        return sys.maxsize

    def grow(self, sequence: Sequence) -> None:
        pass

    def columns(self, sequences: abc.Sequence[Sequence], batch: Batch) -> dict[str, Any]:
        return {"states": tuple(map(self._step, sequences, batch.starts))}

    def _step(self, sequence: Sequence, start: int) -> StateStep:
        state, size = self._states[sequence.id], self._size
        source = state.slot if state.length else -1
        if state.source is not None and state.length == sequence.resumed_at * size:
            source = state.source
            self._passing.discard(sequence.digest(sequence.resumed_at - 1))  # it has been of use
        snapshots = []
        if (last := sequence.launched // size) > (passed := state.length // size):
            points = [*sorted(p for p in sequence.resume_points if passed < p < last), last]
            for point in sorted(self._affordable(sequence, points)):
                state.pending.append((point, slot := self.pool.allocate()))
                snapshots.append((point * size - 1 - start, slot))
        repeats, state.length = state.length > start, sequence.launched
        return StateStep(source, state.slot, tuple(snapshots), repeats)

    def _affordable(self, sequence: Sequence, points: list[int]) -> list[int]:
        """Those of the rising points that get a slot: the ones that save the most rows.

        Enough stay free to start a sequence, unless others already wait for this snapshot.
        """
        start = self._start_of_choices(sequence)
        awaited = [p for p in points if p <= sequence.followed_to or p == start][-1:]
        best = sorted(points, key=lambda p: (p in awaited, p in sequence.resume_points, p))[::-1]
        free = self.pool.free
        return best[: max(free - SLOTS_TO_START, min(free, len(awaited)))]

    def mark_computed(self, sequence: Sequence, computed: int) -> None:
        state = self._states[sequence.id]
        self._drop_source(state)
        while state.pending and state.pending[0][0] * self._size <= computed:
            point, slot = state.pending.pop(0)
            if state.latest in self._passing:
                self._passing.remove(state.latest)
                self.pool.discard(state.latest)
            state.latest = digest = sequence.digest(point - 1)
            if point in sequence.resume_points:
                self._passing.discard(digest)
            elif self.pool.find(digest) is None:
                self._passing.add(digest)
            self.pool.remember(slot, digest)
            self.pool.release([slot])
        self._keep_for_choices(sequence, state)

    def _keep_for_choices(self, sequence: Sequence, state: _State) -> None:
        """Hold the snapshot from which later choices will start, or passing ones would evict it."""
        point = self._start_of_choices(sequence)
        if state.kept is not None and not point:
            self.pool.release([state.kept])
            state.kept = None
        if state.kept is not None or not point:
            return
        if self.pool.find(digest := sequence.digest(point - 1)) is not None:
            state.kept = self.pool.share(digest)

    def _start_of_choices(self, sequence: Sequence) -> int:
        """The point from which those that have yet to start could go on, or 0 if there are none."""
        if not sequence.has_choices_to_come or sequence.job.score_prompt:
            return 0
        return (sequence.prompt_length - 1) // self._size

    def _drop_source(self, state: _State) -> None:
        if state.source is not None:
            self.pool.release([state.source])
            state.source = None
