"""The matmuls that cuBLAS cannot do: dequantizing, grouped by expert, or in a fixed order."""

import math

import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.packing import DeviceMatrix
from triolet.kernels.gpu.ragged import find_tile, most_tiles
from triolet.kernels.interface import Routing

# Rows, outputs and inputs of a tile, and its warps.
FEW_ROWS, SOME_ROWS, MANY_ROWS = (16, 32, 128, 4), (64, 64, 64, 4), (128, 128, 32, 8)


def matmul(
    out: Tensor, x: Tensor, matrix: DeviceMatrix, routing: Routing | None, fixed: bool
) -> None:
    """With `fixed`, the tile does not depend on the number of rows, and so neither do the bits."""
    rows, (experts, outputs, stored), order = len(out), matrix.data.shape, matrix.order
    typical = rows // experts
    tile_m, tile_n, tile_k, warps = (
        SOME_ROWS if fixed or 16 < typical <= 256 else FEW_ROWS if typical <= 16 else MANY_ROWS
    )
    if routing is None and order is not None:
        x, order = x.index_select(1, order[0]), None  # once, and not by every tile of outputs
    tiles = triton.cdiv(rows, tile_m) if routing is None else most_tiles(rows, experts, tile_m)
    _matmul[tiles, triton.cdiv(outputs, tile_n)](
        *(out, x, matrix.data, matrix.scales, matrix.zeros, order, matrix.bias),
        *((None, None) if routing is None else (routing.starts, routing.pairs)),
        rows,
        OUT_WIDTH=out.stride(0),
        X_WIDTH=x.stride(0),
        PAIRS_PER_X=rows // len(x),
        EXPERTS=experts,
        OUTPUTS=outputs,
        INPUTS=matrix.inputs,
        STORED=stored,
        FORM=matrix.form,
        GROUP=matrix.group,
        RUN=math.gcd(matrix.group, tile_k),
        TILE_M=tile_m,
        TILE_N=tile_n,
        TILE_K=tile_k,
        enable_fp_fusion=True,
        maxnreg=255,  # left to itself, ptxas spills in order to fit two blocks
        num_warps=warps,
        num_stages=3 if x.itemsize == 2 else 2,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _codes(
    lines: tl.tensor,
    start: tl.tensor,
    FORM: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    if FORM == "int4":
        both = tl.load(lines + start // 2 + tl.arange(0, TILE_K // 2)[None, :])
        codes = tl.reshape(tl.join(both & 15, both >> 4), [TILE_N, TILE_K]).to(tl.float32)
    elif FORM == "fp8":
        # Older cards have no such type. As a float16 with the same fields it is 256 times too low.
        byte = tl.load(lines + start + tl.arange(0, TILE_K)[None, :]).to(tl.uint16)
        bits = ((byte & 128) << 8) | ((byte & 127) << 7)
        codes = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        codes = tl.load(lines + start + tl.arange(0, TILE_K)[None, :]).to(tl.float32)
    return codes


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    PAIRS_PER_X: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,
    FORM: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # inputs of a tile that surely share a scale
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    if starts is None:
        expert, first, end = tl.program_id(0) * 0, tl.program_id(0) * TILE_M, rows
    else:
        expert, first, end = find_tile(starts, EXPERTS, tl.program_id(0), TILE_M)
    if first >= end:
        return
    # Rows and outputs past the end repeat the last, so that their loads need no mask.
    line = first + tl.arange(0, TILE_M)
    row = tl.minimum(line, end - 1)
    if pairs is not None:
        row = tl.load(pairs + row)
    column = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    output = column if OUTPUTS % TILE_N == 0 else tl.minimum(column, OUTPUTS - 1)
    sources = (x + (row // PAIRS_PER_X).to(tl.int64) * X_WIDTH)[:, None]
    lines = (weights + (expert.to(tl.int64) * OUTPUTS + output) * STORED)[:, None]

    sums = tl.zeros([TILE_M, TILE_N], tl.float32)
    for start in range(0, INPUTS, TILE_K):
        depth = start + tl.arange(0, TILE_K)[None, :]
        if order is None:
            inputs = tl.load(sources + depth, depth < INPUTS, 0.0)
        else:
            taken = tl.load(order + expert * INPUTS + depth, depth < INPUTS, 0)
            inputs = tl.load(sources + taken, depth < INPUTS, 0.0)
        if FORM == "float":
            weight = tl.load(lines + depth, depth < INPUTS, 0.0)
        else:
            groups = (INPUTS + GROUP - 1) // GROUP
            group = tl.minimum((start + tl.arange(0, TILE_K // RUN) * RUN) // GROUP, groups - 1)
            place = (expert.to(tl.int64) * groups + group)[None, :] * OUTPUTS + output[:, None]
            codes = _codes(lines, start, FORM, TILE_N, TILE_K)
            codes = tl.reshape(codes, [TILE_N, TILE_K // RUN, RUN])
            if zeros is not None:
                codes -= tl.load(zeros + place).to(tl.float32)[:, :, None]
            codes *= tl.load(scales + place).to(tl.float32)[:, :, None]
            weight = tl.reshape(codes, [TILE_N, TILE_K]).to(inputs.dtype)
        sums = tl.dot(inputs, tl.trans(weight), sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + output).to(tl.float32)[None, :]
    target = out + row.to(tl.int64)[:, None] * OUT_WIDTH + column[None, :]
    tl.store(target, sums, (line < end)[:, None] & (column < OUTPUTS)[None, :])
