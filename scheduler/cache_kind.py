"""What a sequence holds for layers that do not attend to all of its tokens."""

from collections import abc
from typing import Any, Protocol

from triolet.scheduler.batch import Batch
from triolet.scheduler.block_pool import BlockPool
from triolet.scheduler.sequence import Sequence


class CacheKind(Protocol):
    """One group of layers' pool, and its rule for a hit. A *point* is a number of whole blocks.

    Such layers forget their past, so a cached prefix serves them only at some points.
    """

    pool: BlockPool

    def has_room_for(self, sequence: Sequence, running: abc.Iterable[Sequence]) -> bool: ...

    def admit(self, sequence: Sequence, point: int) -> None:
        """It starts with a hit at this point, which may be 0."""

    def release(self, sequence: Sequence) -> None: ...

    def latest_hit(self, sequence: Sequence, point: int) -> int:
        """The last point up to this one from which it could go on; at worst, where it is."""

    def take_hit(self, sequence: Sequence, point: int) -> None: ...

    def rows_that_fit(self, sequence: Sequence) -> int:
        """How many more rows it may launch without crowding the others."""

    @property
    def can_grow(self) -> bool: ...

    def grow(self, sequence: Sequence) -> None:
        """The sequence has been given one more block."""

    def columns(self, sequences: abc.Sequence[Sequence], batch: Batch) -> dict[str, Any]:
        """Its fields of a batch that is about to be launched, and has a span of each sequence."""

    def mark_computed(self, sequence: Sequence, computed: int) -> None:
        """`sequence.computed` is about to rise to this."""
