"""What the parts of a transformer share during one step: the kernels, and buffers by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import AdapterRows, Kernels, LowRank, Routing
from triolet.model.parallel.collectives import TensorParallelGroup

Matrix = Any  # whatever the back end packed


@attrs.frozen
class Adapted:
    """In place of a matrix to which some LoRA adapter adds."""

    matrix: Matrix
    terms: LowRank


Projection = tuple[tuple[Matrix, int], ...]
"""Matrices of one input, each with its number of outputs. One, unless their forms differ."""


def width_of(projection: Projection) -> int:
    return sum(outputs for _, outputs in projection)


@attrs.frozen
class Step:
    """One pass over `rows` rows."""

    kernels: Kernels[Any, Any]
    group: TensorParallelGroup | None
    buffers: dict[tuple[str, int], Tensor]  # they outlive the step
    max_rows: int
    rows: int
    adapters: AdapterRows | None = None
    _called: set[str] = attrs.field(factory=set, init=False)

    def buffer(
        self, name: str, width: int, dtype: torch.dtype | None = None, each: int = 1
    ) -> Tensor:
        """`[rows * each, width]`. The first step makes it at full height, and it never moves."""
        rows = self._whole(name, self.max_rows, each * width, dtype)[: self.rows]
        return rows if each == 1 else rows.view(-1, width)

    def routing(self, name: str, experts: int, chosen: int) -> Routing:
        return Routing(
            experts=self.buffer(f"{name} experts", chosen, torch.int32),
            weights=self.buffer(f"{name} weights", chosen, torch.float32),
            pairs=self.buffer(f"{name} pairs", chosen, torch.int32).flatten(),
            starts=self._whole(f"{name} starts", 1, experts + 1, torch.int32)[0],
        )

    def linear(
        self, out: Tensor | str, x: Tensor, parts: Projection, routing: Routing | None = None
    ) -> Tensor:
        """Multiply into `out`, or the buffer of that name. With a routing, it has a row for each
        pair."""
        if isinstance(out, str):
            each = 1 if routing is None else routing.experts.shape[1]
            out = self.buffer(out, width_of(parts), each=each)
        start = 0
        for matrix, outputs in parts:
            columns = out if len(parts) == 1 else out[:, start : start + outputs]
            if routing is None:
                self.matmul(columns, x, matrix)
            else:
                self.kernels.expert_matmul(columns, x, matrix, routing)
            start += outputs
        return out

    def matmul(self, out: Tensor, x: Tensor, matrix: Matrix | Adapted) -> None:
        if not isinstance(matrix, Adapted):
            return self.kernels.matmul(out, x, matrix)
        assert self.adapters is not None
        self.kernels.matmul(out, x, matrix.matrix)
        self.kernels.low_rank(out, x, matrix.terms, self.adapters)

    def all_reduce(self, hidden: Tensor) -> None:
        """After a row-parallel layer, each rank has only its term of the sum."""
        if self.group is not None:
            self.kernels.call(partial(self.group.all_reduce, hidden))

    def call_once(self, name: str, function: Callable[[], None]) -> None:
        """Run torch code whose result all the layers of this step share."""
        if name not in self._called:
            self._called.add(name)
            self.kernels.call(function)

    def _whole(self, name: str, height: int, width: int, dtype: torch.dtype | None) -> Tensor:
        if (whole := self.buffers.get((name, width))) is None:
            kind, device = dtype or self.kernels.dtype, self.kernels.device
            whole = torch.zeros(height, width, dtype=kind, device=device)
            self.buffers[name, width] = whole
        return whole
