"""The layers that keep a state for each sequence, in plain torch and a row at a time."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from triolet.kernels.interface import BatchLayout, DeltaRule


def _scan(
    out: Tensor,
    layout: BatchLayout,
    states: Tensor,
    update: Callable[[int, Tensor], Tensor],
    read: Callable[[int, Tensor], Tensor],
) -> None:
    slots = layout.states
    assert slots is not None
    columns = slots.sources, slots.targets, slots.snapshots, slots.repeats
    sources, targets, snapshots, repeats = (column.tolist() for column in columns)
    for first, end in pairwise(layout.span_starts.unique_consecutive().tolist()):
        state = (
            states[sources[first]].clone() if sources[first] >= 0 else torch.zeros_like(states[0])
        )
        for row in range(first, end):
            state = state if repeats[row] else update(row, state)
            out[row] = read(row, state)
            if snapshots[row] >= 0:
                states[snapshots[row]] = state
        states[targets[end - 1]] = state


def convolve(out: Tensor, x: Tensor, taps: Tensor, layout: BatchLayout, states: Tensor) -> None:
    def update(row: int, state: Tensor) -> Tensor:
        return torch.cat([state[1:], x[row, None].float()])

    _scan(out, layout, states, update, lambda _, state: functional.silu((taps * state).sum(dim=0)))


def delta_rule(
    out: Tensor, qkv: Tensor, gates: Tensor, rule: DeltaRule, layout: BatchLayout, states: Tensor
) -> None:
    width = 2 * rule.key_heads * rule.key_size
    both = qkv[:, :width].float().unflatten(1, (-1, rule.key_size))
    both = both * (both.square().sum(dim=2, keepdim=True) + 1e-6).rsqrt()
    both = both.repeat_interleave(rule.value_heads // rule.key_heads, dim=1)
    queries, keys = both[..., None].chunk(2, dim=1)  # [rows, value heads, key size, 1]
    values = qkv[:, width:].float().unflatten(1, (-1, 1, rule.value_size))
    b, a = gates.float().chunk(2, dim=1)
    strengths = b.sigmoid()[..., None, None]
    decays = (rule.rates * functional.softplus(a + rule.biases)).exp()[..., None, None]

    def update(row: int, state: Tensor) -> Tensor:
        state = state * decays[row]
        recalled = (keys[row] * state).sum(dim=1, keepdim=True)
        return torch.add(state, keys[row] * strengths[row] * (values[row] - recalled))

    def read(row: int, state: Tensor) -> Tensor:
        return torch.mul(queries[row], state).sum(dim=1).flatten().mul(rule.key_size**-0.5)

    _scan(out, layout, states, update, read)
