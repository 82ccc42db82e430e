"""Runs transformers' standard fused experts with `expert_matmul`. The router stays the module's."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triolet.kernels.interface import Kernels, Routing

Projection = Sequence[tuple[Any, int]]  # packed matrices, each with its number of outputs


def expert_matrices(part: Any) -> tuple[str, ...]:
    """The names of the two `[experts, ...]` parameters, if this module is of the standard kind."""
    if not all(hasattr(part, flag) for flag in ("has_gate", "has_bias", "is_transposed")):
        return ()
    names = "gate_up_proj" if part.has_gate else "up_proj", "down_proj"
    up, down = (getattr(part, name, None) for name in names)
    if not (isinstance(up, Tensor) and isinstance(down, Tensor) and up.ndim == down.ndim == 3):
        return ()
    return names if up.shape[0] == down.shape[0] else ()


class PackedExperts:
    """Takes the place of such a module's `forward`."""

    def __init__(
        self, part: Any, kernels: Kernels[Any, Any], up: Projection, down: Projection
    ) -> None:
        self._part = weakref.proxy(part)  # or the weights would be freed only by the GC
        self._kernels, self._up, self._down = kernels, up, down
        self._names = expert_matrices(part)
        self._bounds = torch.arange(part.down_proj.shape[0] + 1, device=kernels.device)

    def __call__(self, *given: Tensor, **named: Tensor) -> Tensor:
        hidden, choices, weights = *given, *named.values()
        part, flat = self._part, choices.flatten().long()
        ordered, pairs = flat.sort(stable=True)
        routing = Routing(
            experts=choices.int().contiguous(),
            weights=weights.float().contiguous(),
            pairs=pairs.int(),
            starts=torch.searchsorted(ordered, self._bounds, out_int32=True),
        )
        inner = self._multiply(hidden, self._up, routing, self._names[0])
        inner = part._apply_gate(inner) if part.has_gate else part.act_fn(inner)
        outputs = self._multiply(inner, self._down, routing, self._names[1])
        if getattr(part, "has_post_expert_norm", False):
            outputs = part._apply_post_expert_norm(outputs, flat).to(outputs.dtype).contiguous()
        combined = outputs.new_empty(hidden.shape)
        self._kernels.combine(combined, outputs, routing)
        return combined.to(hidden.dtype)

    def _multiply(self, x: Tensor, parts: Projection, routing: Routing, name: str) -> Tensor:
        x = x.to(self._kernels.dtype).contiguous()
        out, start = x.new_empty(len(routing.pairs), sum(width for _, width in parts)), 0
        for matrix, width in parts:
            self._kernels.expert_matmul(out[:, start : start + width], x, matrix, routing)
            start += width
        if self._part.has_bias:
            out += getattr(self._part, f"{name}_bias")[routing.experts.flatten()]
        return out
