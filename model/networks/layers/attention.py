"""Attention over keys and values in paged blocks."""

from typing import Any

import attrs
from torch import Tensor

from triolet.kernels.interface import Attention, BatchLayout
from triolet.model.networks.step import Projection, Step


@attrs.frozen(kw_only=True)
class SelfAttention:
    qkv: Projection  # only queries, if the layer reads another's cache
    attention: Attention
    gate: Projection | None
    out: Projection

    @property
    def cache_spec(self) -> Attention | None:
        return None if self.attention.queries_only else self.attention

    def forward(self, step: Step, hidden: Tensor, layout: BatchLayout, cache: Any) -> None:
        kernels, attention, layout = step.kernels, self.attention, layout.of(self.attention)
        attended = step.buffer("attended", attention.heads * attention.head_size)
        qkv = step.linear("qkv", hidden, self.qkv)  # [rows, (heads + 2 kv_heads) * head_size]
        kernels.rotate_and_store(qkv, attention, layout.for_rotating, cache)
        kernels.attend(attended, qkv, attention, layout, cache)  # [rows, heads * head_size]
        if self.gate is not None:
            kernels.gate(attended, attended, step.linear("gates", hidden, self.gate), "sigmoid")
        step.linear(hidden, attended, self.out)  # [rows, hidden]
        step.all_reduce(hidden)
