"""Runs a step whose inputs are on the device. Every rank has one, and it knows no sequences."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from triolet.kernels.interface import Layout
from triolet.model.staging import StepShape, most_words, sections_of, spans_of
from triolet.model.step import Capacity
from triolet.model.transformer import Transformer

KEPT_CAPTURES = 128  # a CPU meets hundreds of sizes, and captures one in milliseconds


class Stepper:
    def __init__(self, model: Transformer, caches: Sequence[Any], capacity: Capacity) -> None:
        self.model = model
        self.capacity = capacity
        device = model.kernels.device
        self.inputs = torch.zeros(most_words(capacity), dtype=torch.int32, device=device)
        self._caches = caches
        kept = lru_cache(KEPT_CAPTURES + capacity.limits.max_num_seqs // 16)
        capture = model.kernels.capture
        self._replay_forward = kept(lambda *size: capture(self._forward(*size)))
        self._replay_projection = kept(lambda rows: capture(self._projection(rows)))

    def run(self, shape: StepShape) -> None:
        if self.model.group is not None:
            self.model.group.share(self.inputs[: shape.words])
        forward = self._replay_forward if shape.replayed else self._forward
        forward(shape.rows, shape.decoding)()
        if shape.logit_rows:
            projection = self._replay_projection if shape.replayed else self._projection
            projection(shape.logit_rows)()

    def tokens(self, rows: int) -> Tensor:
        return self.inputs.narrow(0, sections_of(self.capacity, rows).tokens, rows)

    def _forward(self, rows: int, decoding: bool) -> Callable[[], None]:
        at, section = sections_of(self.capacity, rows), partial(self.inputs.narrow, 0)
        layout = Layout(
            positions=section(at.positions, rows),
            slots=section(at.slots, rows),
            table_starts=section(at.table_starts, rows),
            tables=self.inputs[at.tables :],
            span_starts=section(at.span_starts, spans_of(self.capacity, rows) + 1),
            decoding=decoding,
            max_length=self.capacity.max_model_len,
        )
        return partial(self.model.forward, self.tokens(rows), layout, self._caches)

    def _projection(self, rows: int) -> Callable[[], None]:
        return partial(self.model.project, self.inputs[:rows])
