"""Turns codes into floats: in a matmul's registers, or into memory for cuBLAS."""

import math

import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.blocks import load_block_scales, load_blocks, look_up_nibbles
from triolet.kernels.gpu.packing import WIDEST_TILE, DeviceMatrix

TILE_OUTPUTS = 32
# An integer in the low bits of 2**23 is that much more than it. A conversion is slower.
LARGE, LARGE_BITS = tl.constexpr(2.0**23), tl.constexpr(0x4B000000)
FP8_FIELDS = tl.constexpr(0x87F00000 - 2**32)
FP4_FIELDS = tl.constexpr(0x81C00000 - 2**32)


@triton.jit  # type: ignore[untyped-decorator]
def _from_fp8(signed: tl.tensor) -> tl.tensor:
    """Older cards have no such type. As a float32 with the same fields it is 2**120 too low."""
    return ((signed.to(tl.int32) << 20) & FP8_FIELDS).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit  # type: ignore[untyped-decorator]
def _from_int8(signed: tl.tensor) -> tl.tensor:
    return (signed.to(tl.int32) + (LARGE_BITS + 128)).to(tl.float32, bitcast=True) - (LARGE + 128)


@triton.jit  # type: ignore[untyped-decorator]
def _load_nibbles(lines: tl.tensor, start: tl.tensor, TILE_K: tl.constexpr) -> tl.tensor:
    both = tl.load(lines + start // 2 + tl.arange(0, TILE_K // 2)[None, :])
    return tl.reshape(tl.join(both & 15, both >> 4), [lines.shape[0], TILE_K]).to(tl.int32)


@triton.jit  # type: ignore[untyped-decorator]
def load_codes(
    lines: tl.tensor,
    start: tl.tensor,
    FORM: tl.constexpr,
    TABLE: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """float32 [outputs, TILE_K]. Those of "int4" are too high by LARGE."""
    if FORM == "int4":
        codes = (_load_nibbles(lines, start, TILE_K) | LARGE_BITS).to(tl.float32, bitcast=True)
    elif FORM == "fp4":  # like FP8, with no need of its table
        fields = (_load_nibbles(lines, start, TILE_K) << 28 >> 6) & FP4_FIELDS
        codes = fields.to(tl.float32, bitcast=True) * 2.0**127
    elif FORM == "table":
        codes = _from_int8(look_up_nibbles(_load_nibbles(lines, start, TILE_K), TABLE))
    elif FORM == "blocks":
        codes = load_blocks(
            lines, start, load_block_scales(lines, start, TABLE, TILE_K), TABLE, TILE_K
        )
    elif FORM == "fp8":
        codes = _from_fp8(tl.load(lines + start + tl.arange(0, TILE_K)[None, :]))
    else:
        codes = _from_int8(tl.load(lines + start + tl.arange(0, TILE_K)[None, :]))
    return codes


@triton.jit  # type: ignore[untyped-decorator]
def widen_scales(scale: tl.tensor) -> tl.tensor:
    if scale.dtype == tl.int8:  # E4M3
        wide = _from_fp8(scale)
    elif scale.dtype == tl.uint8:  # E8M0
        wide = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        wide = scale.to(tl.float32)
    return wide


@triton.jit  # type: ignore[untyped-decorator]
def scale_places(
    output: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # inputs of a tile that surely share a scale
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """[outputs, runs]: where a tile's scales and zeros are. Past the end, the last ones."""
    group = tl.minimum((start + tl.arange(0, TILE_K // RUN) * RUN) // GROUP, GROUPS - 1)
    return group[None, :] * OUTPUTS + output[:, None]


@triton.jit  # type: ignore[untyped-decorator]
def to_weights(
    codes: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    FORM: tl.constexpr,
    RUN: tl.constexpr,
    SCALES: tl.constexpr,  # otherwise the caller scales its sums
) -> tl.tensor:
    runs = tl.reshape(codes, [codes.shape[0], codes.shape[1] // RUN, RUN])
    if FORM == "int4":
        runs -= (zero.to(tl.int32) | LARGE_BITS).to(tl.float32, bitcast=True)[:, :, None]
    if SCALES:
        runs *= widen_scales(scale)[:, :, None]
    return tl.reshape(runs, codes.shape)


def dequantize(out: Tensor, matrix: DeviceMatrix, first: int) -> None:
    """Fill `out` with the weights of the outputs from `first` on."""
    assert matrix.scales is not None
    _, groups, outputs = matrix.scales.shape
    _dequantize[triton.cdiv(matrix.inputs, WIDEST_TILE), triton.cdiv(len(out), TILE_OUTPUTS)](
        *(out, matrix.data, matrix.scales, matrix.zeros, matrix.output_scales, first, len(out)),
        OUTPUTS=outputs,
        INPUTS=matrix.inputs,
        STORED=matrix.data.shape[2],
        FORM=matrix.form,
        TABLE=matrix.table,
        GROUPS=groups,
        GROUP=matrix.group,
        RUN=math.gcd(matrix.group, WIDEST_TILE),
        TILE_N=TILE_OUTPUTS,
        TILE_K=WIDEST_TILE,
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["first", "count"])  # type: ignore[untyped-decorator]
def _dequantize(
    out: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output_scales: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,
    FORM: tl.constexpr,
    TABLE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    start, line = tl.program_id(0) * TILE_K, tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    output = first + tl.minimum(line, count - 1)
    place = scale_places(output, start, OUTPUTS, GROUPS, GROUP, RUN, TILE_K)
    lines = (weights + output.to(tl.int64) * STORED)[:, None]
    codes = load_codes(lines, start, FORM, TABLE, TILE_K)
    zero = 0 if zeros is None else tl.load(zeros + place)
    weight = to_weights(codes, tl.load(scales + place), zero, FORM, RUN, True)
    if output_scales is not None:
        weight *= tl.load(output_scales + output)[:, None]
    depth = start + tl.arange(0, TILE_K)[None, :]
    target = out + line.to(tl.int64)[:, None] * INPUTS + depth
    tl.store(target, weight, (line < count)[:, None] & (depth < INPUTS))
