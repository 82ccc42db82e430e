"""What the executor runs: our transformer, or a module of transformers."""

from collections.abc import Sequence
from typing import Any, Protocol

import attrs
from torch import Tensor

from triolet.kernels.interface import Attention, BatchLayout, Kernels
from triolet.model.parallel.collectives import TensorParallelGroup


@attrs.frozen
class RecurrentState:
    """What a layer keeps for each sequence: float32 tensors of these shapes.

    Its cache is a tuple with a tensor `[slots, *shape]` for each.
    """

    shapes: tuple[tuple[int, ...], ...]


CacheSpec = Attention | RecurrentState
"""What one cache holds. An `Attention` stands for its keys and values."""


class Network(Protocol):
    """One rank's part of a model. It holds nothing per sequence."""

    @property
    def kernels(self) -> Kernels[Any, Any]: ...

    @property
    def group(self) -> TensorParallelGroup | None: ...

    @property
    def logits(self) -> Tensor:
        """float32 [most logit rows, vocabulary]"""

    @property
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    def forward(self, tokens: Tensor, layout: BatchLayout, caches: Sequence[Any]) -> None:
        """Run a step's rows, with a cache for each spec. Attention uses `layout.of(attention)`."""

    def project(self, rows: Tensor) -> None:
        """Fill the first rows of `logits`, from these rows of the latest `forward`."""
