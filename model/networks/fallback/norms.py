"""Runs a module's RMSNorm as one kernel call on a CPU, in place of eight of torch's."""

import weakref
from typing import Any

import torch
from torch import Tensor

from triolet.kernels.interface import Kernels, Norm
from triolet.model.networks.fallback.captures import Captures

_SIZES = 1e-5, 1e-3, 1e-1, 1, 1e3  # of the trial rows; the small ones show how epsilon is used


def fuse_norm(part: Any, kernels: Kernels[Any, Any], captures: Captures) -> None:
    """Each model has a class of its own, so one is replaced only if trial rows come out alike."""
    weight = getattr(part, "weight", None)
    eps = getattr(part, "variance_epsilon", None) or getattr(part, "eps", None)
    if not (type(part).__name__.endswith("RMSNorm") and isinstance(eps, float)):
        return
    if not isinstance(weight, Tensor) or weight.ndim != 1:
        return
    x = torch.tensor(_SIZES).outer(0.5 + torch.arange(len(weight)).sin())
    try:
        # A constant row gives the weight, however it is stored: Gemma adds one to its own.
        norm = Norm(part(torch.full_like(x, 2**20))[0].contiguous(), eps)
        expected = part(x)
    except Exception:  # it takes other arguments, or another shape
        return
    if expected.shape == x.shape and expected.dtype == x.dtype:
        kernels.norm(x, x, norm)
        if torch.allclose(x, expected, rtol=1e-5, atol=1e-9):
            part.forward = _FusedNorm(part, kernels, captures, norm)


class _FusedNorm:
    def __init__(
        self, part: Any, kernels: Kernels[Any, Any], captures: Captures, norm: Norm
    ) -> None:
        self._part = weakref.ref(part)  # or the weights would be freed only by the GC
        self._kernels, self._captures, self._norm = kernels, captures, norm
        self._width = len(norm.weight)

    def __call__(self, x: Tensor, *others: Any, **named: Any) -> Any:
        if others or named or x.shape[-1] != self._width or x.dtype != self._kernels.dtype:
            part: Any = self._part()
            return type(part).forward(part, x, *others, **named)
        if (out := self._captures.run(self._normalize, id(self), x, self._width)) is not None:
            return out.clone()
        out = x.new_empty(x.shape)
        if x.numel():
            self._normalize(out.view(-1, self._width), x.contiguous().view(-1, self._width))
        return out

    def _normalize(self, out: Tensor, x: Tensor) -> None:
        self._kernels.norm(out, x, self._norm)
