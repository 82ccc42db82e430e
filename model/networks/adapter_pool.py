"""One rank's part of every LoRA adapter, and the slots on the device that steps read."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import AdapterRows


@attrs.frozen
class PackedAdapter:
    """On the host, in the form of a slot."""

    weights: Tensor
    places: Tensor


class AdapterPool:
    def __init__(self, adapters: Sequence[PackedAdapter], slots: int, device: torch.device) -> None:
        self._adapters = adapters
        first, size = adapters[0], max(len(adapter.weights) for adapter in adapters)
        self._weights = torch.zeros(slots, size, dtype=first.weights.dtype, device=device)
        self._places = torch.zeros(slots, *first.places.shape, dtype=torch.int32, device=device)
        self._contents: list[int | None] = [None] * slots

    def hold(self, contents: Sequence[int | None]) -> None:
        """Put these adapters in the slots. A copy takes its turn behind the steps in flight."""
        for slot, index in enumerate(contents):
            if index is not None and index != self._contents[slot]:
                adapter = self._adapters[index]
                own = self._weights[slot, : len(adapter.weights)]
                own.copy_(adapter.weights, non_blocking=True)
                self._places[slot].copy_(adapter.places, non_blocking=True)
                self._contents[slot] = index

    def rows(self, staged: Tensor) -> AdapterRows:
        """`staged` begins with where each slot's rows start, and goes on with those rows."""
        count = len(self._contents) + 1
        return AdapterRows(
            weights=self._weights, places=self._places, starts=staged[:count], rows=staged[count:]
        )
