"""Captured kernel calls for the CPU, where preparing a small call takes longer than running it.

The module allocates new tensors at every step, and a capture needs fixed ones. So a call's input is
copied into one buffer, and its output out of another. All calls share the two.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triolet.kernels.interface import Kernels

MOST_ROWS = 64
_BUFFER_SIZE = 1 << 19  # elements; copying more costs as much as is saved
_MOST_KEPT = 1 << 14


class Captured(NamedTuple):
    inputs: tuple[Tensor, ...]  # views of one buffer, in the shapes that the module uses
    replay: Callable[[], None]
    output: Tensor  # the next call overwrites it
    owner: object = None  # what its key names by address, kept so that the address is not reused


class Captures:
    """`kept` is by whatever key says that a call is the same."""

    def __init__(self, kernels: Kernels[Any, Any]) -> None:
        self.kept: dict[Hashable, Captured] = {}
        self._kernels = kernels
        self._x, self._out = torch.empty(2, _BUFFER_SIZE, dtype=kernels.dtype)

    @staticmethod
    def suits(rows: int, width: int) -> bool:
        return 0 < rows <= MOST_ROWS and rows * width <= _BUFFER_SIZE

    def run(
        self, call: Callable[[Tensor, Tensor], None], key: int, x: Tensor, outputs: int
    ) -> Tensor | None:
        """`call(out, x)` on x's last axis, unless x is too large. The next call overwrites it."""
        shape = x.shape
        if (captured := self.kept.get((key, shape))) is None:
            rows, inputs = shape[:-1].numel(), shape[-1]
            if not self.suits(rows, max(inputs, outputs)):
                return None
            fixed, replay, out = self.capture(call, rows, inputs, outputs)
            captured = Captured((fixed.view(shape),), replay, out.view(*shape[:-1], outputs))
            self.kept[key, shape] = captured
        captured.inputs[0].copy_(x)
        captured.replay()
        return captured.output

    def capture(
        self, call: Callable[[Tensor, Tensor], None], rows: int, inputs: int, outputs: int
    ) -> tuple[Tensor, Callable[[], None], Tensor]:
        """The input, the replay and the output of `call(out, x)`."""
        if len(self.kept) >= _MOST_KEPT:
            self.kept.clear()
        x = self._x[: rows * inputs].view(rows, inputs)
        out = self._out[: rows * outputs].view(rows, outputs)
        return x, self._kernels.capture(partial(call, out, x)), out
