"""Quantizes a matrix at load, in groups of 32 inputs."""

from typing import Any, Protocol, cast, runtime_checkable

import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.kernels.interface import Kernels, Quantized

GROUP = 32
SLAB = 2**19  # weights at a time, so that the float32 copies stay in the processor's cache
BYTES_PER_WEIGHT = {"int8": 1 + 2 / GROUP, "int4": 0.5 + 3 / GROUP}
# With four bits, clipping a group's extremes often costs less than the finer steps gain.
_SHARES_OF_RANGE = (1.0, 0.94, 0.88)


@runtime_checkable
class Quantizer(Protocol):
    """Kernels that have a faster way to do what `quantize` does."""

    def quantize(self, weight: Tensor, bits: int, shares: tuple[float, ...]) -> Quantized: ...


def quantize_for(kernels: Kernels[Any, Any], weight: Tensor, kind: str) -> Quantized:
    if issubclass(type(kernels), Quantizer):  # by its class: a wrapper answers to any name
        bits = 8 if kind == "int8" else 4
        return cast(Quantizer, kernels).quantize(weight, bits, _SHARES_OF_RANGE)
    return quantize(weight.to(kernels.device), kind)


def quantize(weight: Tensor, kind: str) -> Quantized:
    outputs, inputs = weight.shape
    round_groups, parts = _int8 if kind == "int8" else _int4, []
    for slab in weight.split(max(1, SLAB // inputs)):
        parts.append(round_groups(pad(slab.float(), (0, -inputs % GROUP)).reshape(-1, GROUP)))
    codes, scales, *zeros = (torch.cat(each).view(outputs, -1) for each in zip(*parts, strict=True))
    return Quantized(codes[:, :inputs], scales, GROUP, next(iter(zeros), None), rounds_inputs=True)


def _step(scales: Tensor) -> Tensor:
    """Codes are rounded against a scale as it is stored, not as it was computed."""
    return scales.half().float().clamp(min=1e-30)


def _int8(groups: Tensor) -> tuple[Tensor, ...]:
    scales = groups.abs().amax(dim=1, keepdim=True) / 127
    return (groups / _step(scales)).round_().clamp_(-127, 127).char(), scales.half()


def _int4(groups: Tensor) -> tuple[Tensor, ...]:
    low = groups.amin(dim=1, keepdim=True).clamp(max=0)
    full = (groups.amax(dim=1, keepdim=True).clamp(min=0) - low) / 15
    zeros = (-low / _step(full)).round_().clamp_(0, 15)

    def levels(scales: Tensor) -> Tensor:
        return (groups / _step(scales)).round_().clamp_(-zeros, 15 - zeros)

    best, most = full, torch.zeros_like(full)
    for share in _SHARES_OF_RANGE:
        tried = levels(full * share)
        # The least-squares scale for these levels, and how much of the squared error it removes.
        overlap = (tried * groups).sum(dim=1, keepdim=True)
        fitted = overlap / tried.square_().sum(dim=1, keepdim=True).clamp(min=1)
        best = torch.where(fitted * overlap > most, fitted, best)
        most = most.maximum(fitted * overlap)
    return (levels(best) + zeros).byte(), best.half(), zeros.byte()
