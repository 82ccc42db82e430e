"""The codes of a quantized KV cache. Kernels see int8, since older cards have no E4M3 type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.fp8 import e4m3_code
from triolet.kernels.interface import KV_CODES
from triolet.kernels.plain_attention import PlainCache

LARGEST_INT8 = tl.constexpr(KV_CODES[torch.int8])
LARGEST_FP8 = tl.constexpr(KV_CODES[torch.float8_e4m3fn])
# An integer in the low bits of this float is that much more than it. A conversion is slower.
ROUND, ROUND_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
FP8_FIELDS = tl.constexpr(0x87F00000 - 2**32)


def form_of(cache: PlainCache) -> str:
    return {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}.get(cache.keys.dtype, "float")


def tensors_of(cache: PlainCache) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    keys, values = cache.keys, cache.values
    if form_of(cache) == "fp8":
        keys, values = keys.view(torch.int8), values.view(torch.int8)
    return keys, values, cache.key_scales, cache.value_scales


@triton.jit  # type: ignore[untyped-decorator]
def store_head(
    data: tl.tensor,
    scales: tl.tensor,
    index: tl.tensor,  # slot * KV heads + head, in 64 bits
    head: tl.tensor,  # float32 [1, depth], with zeros past its end
    HEAD_SIZE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    depth = tl.arange(0, head.shape[1])[None, :]
    if FORM != "float":
        LARGEST: tl.constexpr = LARGEST_FP8 if FORM == "fp8" else LARGEST_INT8
        # `max` skips a NaN, and no code holds one. So the scale does.
        scale = tl.div_rn(tl.max(tl.abs(head)), LARGEST) + tl.sum(head * 0.0)
        tl.store(scales + index, scale)
        head = tl.clamp(tl.div_rn(head, tl.maximum(scale, 1e-30)), -LARGEST, LARGEST)
        if FORM == "fp8":
            head = e4m3_code(head)
        else:
            head = (head + ROUND).to(tl.int32, bitcast=True) - ROUND_BITS
    tl.store(data + index * HEAD_SIZE + depth, head, depth < HEAD_SIZE)


@triton.jit  # type: ignore[untyped-decorator]
def widen(
    stored: tl.tensor, DTYPE: tl.constexpr, FORM: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """Codes over UNIT, a power of two, exactly. The form "native" is FP8 on a card that has it."""
    if FORM == "int8":
        wide = (stored.to(tl.int32) + ROUND_BITS).to(tl.float32, bitcast=True)
        wide = wide * (1 / UNIT) - ROUND / UNIT
    elif FORM == "fp8":  # as a float32 with the same fields, it is 2**120 too low
        wide = ((stored.to(tl.int32) << 20) & FP8_FIELDS).to(tl.float32, bitcast=True)
        wide *= 2.0**120 / UNIT
    elif FORM == "native":
        wide = stored.to(tl.float8e4nv, bitcast=True).to(DTYPE)
        if UNIT != 1:
            wide *= 1 / UNIT
    else:
        wide = stored
    return wide.to(DTYPE)
