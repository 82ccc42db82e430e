"""Takes GGUF's quantized blocks apart into codes and scales, with no change of any value."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.block_forms import BLOCK_FORMS, SLICE
from triolet.kernels.interface import Quantized

Fields = dict[str, Tensor]  # those of `Quantized`, each with a row for every block

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def unpack(rows: Tensor, kind: Type, columns: range) -> Quantized | None:
    """Some columns of a matrix's bytes. None if they begin or end inside a group."""
    if columns.start % SLICE or columns.stop % SLICE:
        return None
    block, size = GGML_QUANT_SIZES[kind]
    first, end = columns.start // block, ceil_div(columns.stop, block)
    found = READERS[kind](rows[:, first * size : end * size].reshape(-1, size))
    fields: dict[str, Any] = {name: each.reshape(len(rows), -1) for name, each in found.items()}
    if kind == Type.Q8_0:
        return Quantized(**fields, group=block, rounds_inputs=True)
    form = BLOCK_FORMS[kind.name]
    weight = Quantized(**fields, group=form.group, blocks=form)
    if (end - first) * block == len(columns):
        return weight
    # A rank's share may cut a block. Its groups that are outside get weights of zero.
    order = torch.arange(first * block, end * block, dtype=torch.int32) - columns.start
    inside = ((order >= 0) & (order < len(columns)))[:: form.group]
    own = {name: each * inside for name, each in fields.items() if name.startswith("sub_")}
    return attrs.evolve(weight, order=order.clamp(0, len(columns) - 1), **own)


def _spread(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold several runs of values, the first in their lowest bits."""
    count, mask = 8 // bits, 2**bits - 1
    if run == 1:  # eight bytes at most, so one lookup spreads a byte
        table = (torch.arange(256)[:, None] >> torch.arange(0, 8, bits) & mask).byte()
        words: Tensor = table.view(_WORDS[count]).flatten().index_select(0, data.int().flatten())
        return words.view(torch.uint8).view(len(data), -1)
    # Runs are too short for torch's vector loops, so the bytes are shifted in words.
    runs = _copy(data).view(-1, run).view(_WORDS[min(run, 8)])
    out = runs.new_empty(len(runs), count, runs.shape[1])
    for index in range(count):
        torch.bitwise_right_shift(runs, index * bits, out=out[:, index])
    return out.view(torch.uint8).bitwise_and_(mask).view(len(data), -1)


def _joined(low: Tensor, high: Tensor, low_bits: int) -> Tensor:
    """In place, since it takes longer to get fresh memory than to fill it."""
    return low.add_(high, alpha=2**low_bits)


def _copy(data: Tensor) -> Tensor:
    """Aligned for any type, as the file's own bytes need not be."""
    return data.clone(memory_format=torch.contiguous_format)


def _half(data: Tensor) -> Tensor:
    return _copy(data).view(torch.float16)


def _q8_0(blocks: Tensor) -> Fields:
    return {"codes": blocks[:, 2:].view(torch.int8), "scales": _half(blocks[:, :2])}


def _small(blocks: Tensor, has_mins: bool = False, has_fifth_bits: bool = False) -> Fields:
    fields = {"codes": _spread(blocks[:, -16:], 4, 16), "scales": _half(blocks[:, :2])}
    if has_fifth_bits:
        fields["codes"] = _joined(fields["codes"], _spread(blocks[:, -20:-16], 1, 1), 4)
    if has_mins:  # these types add theirs
        fields["mins"] = -_half(blocks[:, 2:4])
    return fields


def _mxfp4(blocks: Tensor) -> Fields:
    # Half of 2 ** (exponent - 127), since the table's values are doubled.
    scales = torch.ldexp(torch.ones((), dtype=torch.float64), blocks[:, :1].double() - 128)
    return {"codes": _spread(blocks[:, 1:], 4, 16), "scales": scales.bfloat16()}


def _q2_k(blocks: Tensor) -> Fields:
    both, codes, scale, least = blocks.split([16, 64, 2, 2], dim=1)
    subs = {"sub_scales": (both & 15).char(), "sub_mins": (both >> 4).char()}
    return {"codes": _spread(codes, 2, 32), "scales": _half(scale), "mins": _half(least)} | subs


def _q3_k(blocks: Tensor) -> Fields:
    high, low, sub_low, sub_high, scale = blocks.split([32, 64, 8, 4, 2], dim=1)
    return {
        "codes": _joined(_spread(low, 2, 32), _spread(high, 1, 32), 2),
        "scales": _half(scale),
        "sub_scales": (_spread(sub_low, 4, 8) | _spread(sub_high, 2, 4) << 4).char() - 32,
    }


def _q4_k_or_q5_k(blocks: Tensor) -> Fields:
    scale, least, scales, mins, rest = map(_copy, blocks[:, :16].split([2, 2, 4, 4, 4], dim=1))
    codes = _spread(blocks[:, -128:], 4, 32)
    if (high := blocks[:, 16:-128]).numel():
        codes = _joined(codes, _spread(high, 1, 32), 4)
    # Of eight numbers of six bits, the last four keep their top bits above the first four.
    return {
        "codes": codes,
        "scales": _half(scale),
        "mins": _half(least),
        "sub_scales": torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=1).char(),
        "sub_mins": torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4], dim=1).char(),
    }


def _q6_k(blocks: Tensor) -> Fields:
    low, high, subs, scale = blocks.split([128, 64, 16, 2], dim=1)
    codes = _joined(_spread(low, 4, 64), _spread(high, 2, 32), 4)
    return {"codes": codes, "scales": _half(scale), "sub_scales": subs.view(torch.int8)}


def _iq4_xs(blocks: Tensor) -> Fields:
    scale, sub_high, sub_low, codes = blocks.split([2, 2, 4, 128], dim=1)
    subs = (_spread(sub_low, 4, 1) | _spread(sub_high, 2, 1) << 4).char() - 32
    return {"codes": _spread(codes, 4, 16), "scales": _half(scale), "sub_scales": subs}


READERS: dict[Type, Callable[[Tensor], Fields]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _small,
    Type.Q4_1: lambda blocks: _small(blocks, has_mins=True),
    Type.Q5_0: lambda blocks: _small(blocks, has_fifth_bits=True),
    Type.Q5_1: lambda blocks: _small(blocks, has_mins=True, has_fifth_bits=True),
    Type.IQ4_NL: _small,
    Type.MXFP4: _mxfp4,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k_or_q5_k,
    Type.Q5_K: _q4_k_or_q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_XS: _iq4_xs,
}
