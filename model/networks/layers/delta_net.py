"""The gated delta net of Qwen3-Next and Qwen3.5: linear attention, with a state of fixed size."""

from typing import Any

import attrs
from torch import Tensor

from triolet.kernels.interface import BatchLayout, DeltaRule, Norm
from triolet.model.networks.network import RecurrentState
from triolet.model.networks.step import Projection, Step


@attrs.frozen(kw_only=True)
class DeltaNet:
    inputs: Projection  # q, k and v, which are the convolution's channels; then z; then b and a
    taps: Tensor  # float32 [taps, channels]
    rule: DeltaRule
    norm: Norm  # of each head's result
    out: Projection

    @property
    def cache_spec(self) -> RecurrentState:
        memory = self.rule.value_heads, self.rule.key_size, self.rule.value_size
        return RecurrentState((tuple(self.taps.shape), memory))

    def forward(self, step: Step, hidden: Tensor, layout: BatchLayout, cache: Any) -> None:
        kernels, rule, (recent_inputs, memories) = step.kernels, self.rule, cache
        widths = [self.taps.shape[1], rule.value_heads * rule.value_size, 2 * rule.value_heads]
        convolved, out = step.buffer("convolved", widths[0]), step.buffer("attended", widths[1])
        heads = out.view(-1, rule.value_size)

        qkv, z, gates = step.linear("delta inputs", hidden, self.inputs).split(widths, dim=1)
        kernels.convolve(convolved, qkv, self.taps, layout, recent_inputs)  # [rows, channels]
        kernels.delta_rule(out, convolved, gates, rule, layout, memories)
        kernels.norm(heads, heads, self.norm)  # [rows * value heads, value size]
        kernels.gate(out, out, z, "silu")  # [rows, value heads * value size]
        step.linear(hidden, out, self.out)  # [rows, hidden]
        step.all_reduce(hidden)
