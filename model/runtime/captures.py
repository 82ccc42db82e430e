"""Keeps captured steps by their size, and replays them."""

from collections.abc import Callable
from typing import Any

from triolet.kernels.interface import Kernels

KEPT_CAPTURES = 136  # a CPU meets hundreds of sizes, and captures one in milliseconds

Call = Callable[[], None]


class Captures:
    def __init__(self, kernels: Kernels[Any, Any], evicts: bool) -> None:
        """A GPU never `evicts`: destroying a graph can free the cuBLAS workspace of the others."""
        self._kernels = kernels
        self._evicts = evicts
        self._replays: dict[tuple[int, ...], Call] = {}  # the least lately used first

    def run(self, replayed: bool, build: Callable[..., Call], *size: int) -> None:
        """Run `build(*size)`. Each `build` must take a different number of sizes."""
        if not replayed:
            return build(*size)()
        replay = self._replays.pop(size, None) or self._kernels.capture(build(*size))
        if self._evicts and len(self._replays) >= KEPT_CAPTURES:
            del self._replays[next(iter(self._replays))]
        self._replays[size] = replay
        replay()
