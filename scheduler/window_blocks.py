"""The blocks of sliding-window layers, which go back to their pool as the window moves on."""

from collections import abc
from typing import Any

import attrs

from triolet.arithmetic import ceil_div
from triolet.scheduler.batch import Batch, Limits
from triolet.scheduler.block_pool import BlockPool
from triolet.scheduler.sequence import Sequence


def fewest_window_blocks(window: int, block_size: int) -> int:
    """With which one sequence of any length can run: its window, and two steps' next blocks."""
    return ceil_div(window, block_size) + 3


@attrs.define
class _Table:
    blocks: tuple[int, ...] = ()  # indexed like `Sequence.blocks`
    first: int = 0  # the entries before this one are no longer held, and mean nothing


class WindowBlocks:
    """A `CacheKind`. A hit needs only the blocks of the window before its point."""

    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.num_window_blocks)
        self._window, self._size = limits.window, limits.block_size
        self._tables: dict[int, _Table] = {}

    def held(self, sequence: Sequence) -> tuple[int, ...]:
        table = self._tables[sequence.id]
        return table.blocks[table.first :]

    def has_room_for(self, sequence: Sequence, running: abc.Iterable[Sequence]) -> bool:
        owed = sum([max(0, self._needs(each) - len(self.held(each))) for each in running])
        return self._needs(sequence) + owed <= self.pool.free

    def admit(self, sequence: Sequence, point: int) -> None:
        self._tables[sequence.id] = _Table()
        self.take_hit(sequence, point)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.held(sequence))
        del self._tables[sequence.id]

    def latest_hit(self, sequence: Sequence, point: int) -> int:
        for index in reversed(range(len(sequence.blocks), point)):
            if index < self._first_seen(point * self._size):
                break
            if self.pool.find(sequence.digest(index)) is None:
                point = index
        return point

    def take_hit(self, sequence: Sequence, point: int) -> None:
        table, first = self._tables[sequence.id], self._first_seen(point * self._size)
        self._slide(sequence, first)
        skipped = (0,) * (first - len(table.blocks))
        indices = range(max(first, len(table.blocks)), point)
        table.blocks += (*skipped, *(self.pool.share(sequence.digest(at)) for at in indices))

    def rows_that_fit(self, sequence: Sequence) -> int:
        # A step's blocks come back only at its commit, and the next step may be planned first.
        return (len(sequence.blocks) + self.pool.free // 2) * self._size - sequence.launched

    @property
    def can_grow(self) -> bool:
        return self.pool.free > 0

    def grow(self, sequence: Sequence) -> None:
        self._tables[sequence.id].blocks += (self.pool.allocate(),)

    def columns(self, sequences: abc.Sequence[Sequence], batch: Batch) -> dict[str, Any]:
        return {"window_blocks": tuple([self._tables[each.id].blocks for each in sequences])}

    def mark_computed(self, sequence: Sequence, computed: int) -> None:
        table, kept = self._tables[sequence.id], len(sequence.blocks)
        if len(table.blocks) > kept:  # they were for wrong guesses
            self.pool.release(table.blocks[kept:])
            table.blocks = table.blocks[:kept]
        for index in range(sequence.computed // self._size, computed // self._size):
            self.pool.remember(table.blocks[index], sequence.digest(index))
        if (first := self._first_seen(computed)) > table.first:
            self._slide(sequence, first)

    def _slide(self, sequence: Sequence, first: int) -> None:
        """Give back the blocks before this one. Those that no likely hit needs are the first to be
        evicted, or one long prompt would push out the ends of all other conversations."""
        table = self._tables[sequence.id]
        points = (*sequence.resume_points, sequence.resumed_at)
        windows = [range(self._first_seen(point * self._size), point) for point in points]
        for index, block in enumerate(table.blocks[table.first : first], table.first):
            self.pool.release([block], evict_first=not any(index in each for each in windows))
        table.first = first

    def _first_seen(self, position: int) -> int:
        """The first block that a row at this position reads."""
        return max(0, position + 1 - self._window) // self._size

    def _needs(self, sequence: Sequence) -> int:
        return ceil_div(min(sequence.known, self._window + self._size), self._size)
