"""Brings quantized weights into the one form that the kernels take: equal groups, in order."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.interface import Quantized

SMALLEST_GROUP = 16
FP8_GROUP = 128  # products in FP8 are summed this many at a time, under one scale


def regroup(codes: Tensor, scales: Tensor, zeros: Tensor | None, group_of: Tensor) -> Quantized:
    """Column j of the codes uses column `group_of[j]` of the scales and zeros."""
    order = group_of.argsort(stable=True)
    groups, counts = group_of[order].unique_consecutive(return_counts=True)
    *whole, last = counts.tolist()
    size = math.gcd(*whole) or last
    if whole and size % SMALLEST_GROUP:
        return _padded(codes, scales, zeros, order.split([*whole, last]), groups)
    owners = group_of[order][::size]
    in_order = bool((group_of.diff() >= 0).all())
    return Quantized(
        codes if in_order else codes[:, order],
        scales[:, owners],
        size,
        None if zeros is None else zeros[:, owners],
        None if in_order else order.int(),
    )


def _padded(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, runs: Sequence[Tensor], groups: Tensor
) -> Quantized:
    """A rank's share of reordered inputs has groups of any size. Weights of zero fill them up."""
    size = SMALLEST_GROUP
    # As long as the worst case, so that every expert of a layer gets the same shape.
    length = (codes.shape[1] // size + scales.shape[1]) * size
    order, owners = torch.full((length,), -1), torch.zeros(length // size, dtype=torch.long)
    start = 0
    for group, run in zip(groups, runs, strict=True):
        order[start * size : start * size + len(run)] = run
        owners[start:] = group
        start += ceil_div(len(run), size)
    zeros = None if zeros is None else zeros[:, owners]
    nothing = 0 if zeros is None else zeros.repeat_interleave(size, dim=1)
    as_bytes = torch.where(order < 0, nothing, codes.view(torch.uint8)[:, order])
    return Quantized(
        as_bytes.view(codes.dtype), scales[:, owners], size, zeros, order.clamp(min=0).int()
    )


def suits_fp8_inputs(weight: Quantized) -> bool:
    has_whole_runs = weight.group % FP8_GROUP == 0 or weight.group >= weight.codes.shape[1]
    return weight.codes.dtype == torch.float8_e4m3fn and weight.order is None and has_whole_runs


def take_outputs(weight: Tensor | Quantized, rows: Tensor) -> Tensor | Quantized:
    if isinstance(weight, Tensor):
        return weight[rows]
    return attrs.evolve(weight, **{name: each[rows] for name, each in _by_output(weight).items()})


def _by_output(weight: Quantized) -> dict[str, Any]:
    """The fields that have a row for each output."""
    names = "codes", "scales", "zeros", "output_scales", "mins", "sub_scales", "sub_mins"
    return {name: each for name in names if (each := getattr(weight, name)) is not None}


def alike(weights: Sequence[Tensor | Quantized]) -> bool:
    """Whether they have the same form, whatever their orders and numbers of outputs."""
    return len(set(map(_form_of, weights))) == 1


def _form_of(weight: Tensor | Quantized) -> object:
    if isinstance(weight, Tensor):
        return weight.dtype
    coding = weight.blocks or (weight.table and (weight.table, weight.scales.dtype))
    return weight.codes.dtype, weight.codes.shape[1], weight.group, weight.fp8_inputs, coding


def stack(weights: Sequence[Tensor | Quantized]) -> Tensor | Quantized | None:
    """One matrix with the outputs of all, if they can share one."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if not alike(weights):
        return None
    if not isinstance(first, Quantized):
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    parts = [weight for weight in weights if isinstance(weight, Quantized)]
    if len({None if part.order is None else tuple(part.order.tolist()) for part in parts}) > 1:
        return None
    fields = list(map(_by_output, parts))
    joined: dict[str, Any] = {name: torch.cat([f[name] for f in fields]) for name in fields[0]}
    return attrs.evolve(first, **joined)
