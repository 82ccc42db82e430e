"""Brings a step's pooled vectors to the host."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from triolet.kernels.interface import Kernels
from triolet.model.networks.pooling_head import PoolingHead
from triolet.model.networks.step import Step
from triolet.model.runtime.interface import Vectors
from triolet.model.runtime.streams import stream_of


class VectorOutput:
    """Runs the head, and copies its result. Two steps may be in flight."""

    def __init__(self, head: PoolingHead, kernels: Kernels[Any, Any], most_texts: int) -> None:
        self._head, self._kernels, self._most = head, kernels, most_texts
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._stream = stream = stream_of(kernels.device)
        like = torch.empty(most_texts, head.width, dtype=kernels.dtype, device=kernels.device)
        self._turns = cycle([(stream.host_twin(like), stream.new_event()) for _ in range(2)])

    def launch(self, pooled: Tensor) -> Callable[[], Vectors]:
        """The result waits for the device."""
        step = Step(self._kernels, None, self._buffers, self._most, len(pooled))
        host, done = next(self._turns)
        self._stream.copy(own := host[: len(pooled)], self._head.forward(step, pooled))
        done.record()

        def read() -> Vectors:
            done.synchronize()
            return own.float().numpy().copy()

        return read
