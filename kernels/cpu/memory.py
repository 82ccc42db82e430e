"""Memory straight from the system: zeroed, page-aligned, and not resident until it is touched."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

from triolet.arithmetic import round_up

HUGE_PAGE = 2 << 20
ARENA_BYTES = 128 << 20


def allocate(size: int, *, huge: bool = False) -> Tensor:
    """`size` bytes. Huge pages spare a stream of weights most of its TLB misses."""
    region = mmap.mmap(-1, size + huge * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    if not huge:
        return memory
    with suppress(AttributeError, OSError):  # only Linux has them, and only if configured
        region.madvise(mmap.MADV_HUGEPAGE)
    start = -memory.data_ptr() % HUGE_PAGE
    return memory[start : start + size]


class Arena:
    """Lays weights end to end, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        padded = round_up(size, 64)
        if padded > len(self._left):
            self._left = allocate(max(padded, ARENA_BYTES), huge=True)
        taken, self._left = self._left[:size], self._left[padded:]
        return taken
