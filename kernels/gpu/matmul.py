"""The matmuls that cuBLAS cannot do: dequantizing, grouped by expert, or in a fixed order.

A tile is computed transposed, as weights times rows. Hopper takes only a product's left operand
from registers, which is where weights are dequantized, and needs 64 lines of it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.gpu.blocks import load_block_scales, load_blocks
from triolet.kernels.gpu.dequantize import load_codes, scale_places, to_weights, widen_scales
from triolet.kernels.gpu.fp8 import round_rows
from triolet.kernels.gpu.matmul_tiles import MatmulTile
from triolet.kernels.gpu.packing import DeviceMatrix
from triolet.kernels.gpu.ragged import between, find_tile, most_tiles
from triolet.kernels.gpu.workspace import Workspace
from triolet.kernels.interface import Routing

BAND = 8  # tiles of rows that go through the weights together, so that both stay in the L2 cache
SUM_TILE = 512


def matmul(
    out: Tensor,
    x: Tensor,
    matrix: DeviceMatrix,
    routing: Routing | None,
    tile: MatmulTile,
    workspace: Workspace,
) -> None:
    rows, (experts, outputs, stored), order = len(out), matrix.data.shape, matrix.order
    scratch, weights, x_scales, partials = workspace.scratch(), matrix.data, None, None
    turns = ceil_div(ceil_div(matrix.inputs, tile.inputs), tile.splits)
    splits = ceil_div(matrix.inputs, turns * tile.inputs)
    if splits > 1:
        partials = scratch.take(torch.float32, rows, splits, outputs)
    if routing is None and order is not None:  # once, and not by every tile of outputs
        ordered = scratch.take(x.dtype, rows, matrix.inputs)
        x, order = torch.index_select(x, 1, order[0], out=ordered), None
    if matrix.fp8_inputs:
        x, x_scales = round_rows(x, scratch)
        weights = weights.view(x.dtype)
    tiles = ceil_div(rows, tile.rows) if routing is None else most_tiles(rows, experts, tile.rows)
    bands = ceil_div(tiles, BAND)
    _matmul[ceil_div(tiles, bands), ceil_div(outputs, tile.outputs) * splits, bands](
        out if partials is None else partials,
        *(x, x_scales, weights, matrix.scales, matrix.zeros, matrix.output_scales, order),
        matrix.bias,
        *((None, None) if routing is None else (routing.starts, routing.pairs)),
        rows,
        OUT_WIDTH=out.stride(0) if partials is None else splits * outputs,
        X_WIDTH=x.stride(0),
        PAIRS_PER_X=rows // len(x),
        EXPERTS=experts,
        LANES=triton.next_power_of_2(experts),
        OUTPUTS=outputs,
        INPUTS=matrix.inputs,
        STORED=stored,
        FORM=matrix.form,
        TABLE=matrix.table,
        GROUPS=0 if matrix.scales is None else matrix.scales.shape[1],
        GROUP=matrix.group,
        RUN=math.gcd(matrix.group, tile.inputs),
        SPLITS=splits,
        SHARE=turns * tile.inputs,
        TILE_M=tile.rows,
        TILE_N=tile.outputs,
        TILE_K=tile.inputs,
        enable_fp_fusion=True,
        maxnreg=255,  # left to itself, ptxas spills in order to fit two blocks
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if partials is not None:
        _sum_splits[rows, ceil_div(outputs, SUM_TILE)](
            *(out, partials),
            OUT_WIDTH=out.stride(0),
            OUTPUTS=outputs,
            SPLITS=splits,
            TILE=SUM_TILE,
            enable_fp_fusion=True,
        )


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def _matmul(
    out: tl.tensor,  # or the partial sums, [rows, splits, outputs]
    x: tl.tensor,
    x_scales: tl.tensor,  # if x is E4M3
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output_scales: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    PAIRS_PER_X: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STORED: tl.constexpr,
    FORM: tl.constexpr,
    TABLE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,  # inputs of a split
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if starts is None:
        expert, first, end = tile * 0, tile * TILE_M, rows
    else:
        expert, first, end = find_tile(starts, tile, EXPERTS, LANES, TILE_M)
    if first >= end:
        return
    # Rows and outputs past the end repeat the last, so that their loads need no mask.
    line = first + tl.arange(0, TILE_M)
    row = tl.minimum(line, end - 1)
    if pairs is not None:
        row = tl.load(pairs + row)
    split = tl.program_id(1) % SPLITS
    column = tl.program_id(1) // SPLITS * TILE_N + tl.arange(0, TILE_N)
    output = column if OUTPUTS % TILE_N == 0 else tl.minimum(column, OUTPUTS - 1)
    sources = (x + (row // PAIRS_PER_X).to(tl.int64) * X_WIDTH)[:, None]
    lines = (weights + (expert.to(tl.int64) * OUTPUTS + output) * STORED)[:, None]
    low = split * SHARE

    # A turn's scales are loaded in the turn before: they are too small for Triton to pipeline.
    if scales is not None:
        own = expert.to(tl.int64) * (GROUPS * OUTPUTS)
        place = own + scale_places(output, low, OUTPUTS, GROUPS, GROUP, RUN, TILE_K)
        scale = tl.load(scales + place)
        zero = 0 if zeros is None else tl.load(zeros + place)
    if FORM == "blocks":
        block_scales = load_block_scales(lines, low, TABLE, TILE_K)

    sums = tl.zeros([TILE_N, TILE_M], tl.float32)
    for start in between(low, tl.minimum(low + SHARE, INPUTS), TILE_K):
        depth = start + tl.arange(0, TILE_K)[None, :]
        if GROUPS > 1:
            after = own + scale_places(output, start + TILE_K, OUTPUTS, GROUPS, GROUP, RUN, TILE_K)
            next_scale = tl.load(scales + after)
            next_zero = 0 if zeros is None else tl.load(zeros + after)
        if FORM == "blocks":
            coming = tl.minimum(start + TILE_K, (INPUTS - 1) // TILE_K * TILE_K)
            next_block_scales = load_block_scales(lines, coming, TABLE, TILE_K)
        if x_scales is not None:
            inputs, weight = tl.load(sources + depth), tl.load(lines + depth)
            # Hopper sums FP8 products in too few bits, so each turn's are added in float32.
            if GROUPS > 1:
                sums += tl.dot(weight, tl.trans(inputs)) * scale.to(tl.float32)
            else:
                sums = tl.dot(weight, tl.trans(inputs), sums, max_num_imprecise_acc=TILE_K)
        else:
            taken = depth
            if order is not None:
                taken = tl.load(order + expert * INPUTS + depth, depth < INPUTS, 0)
            inputs = tl.load(sources + taken, depth < INPUTS, 0.0)
            if FORM == "float":
                weight = tl.load(lines + depth, depth < INPUTS, 0.0)
            elif FORM == "blocks":
                weight = load_blocks(lines, start, block_scales, TABLE, TILE_K).to(inputs.dtype)
            else:
                codes = load_codes(lines, start, FORM, TABLE, TILE_K)
                weight = to_weights(codes, scale, zero, FORM, RUN, GROUPS > 1).to(inputs.dtype)
            sums = tl.dot(weight, tl.trans(inputs), sums, input_precision="ieee")
        if GROUPS > 1:
            scale, zero = next_scale, next_zero
        if FORM == "blocks":
            block_scales = next_block_scales

    if GROUPS == 1:
        sums *= widen_scales(scale)
    if output_scales is not None:
        sums *= tl.load(output_scales + expert * OUTPUTS + output)[:, None]
    if x_scales is not None:
        sums *= tl.load(x_scales + row // PAIRS_PER_X)[None, :]
    if bias is not None:  # it goes with the first split
        added = tl.load(bias + expert * OUTPUTS + output).to(tl.float32)
        sums += tl.where(split == 0, added, 0.0)[:, None]
    target = out + row.to(tl.int64)[None, :] * OUT_WIDTH + split * OUTPUTS + column[:, None]
    tl.store(target, sums, (line < end)[None, :] & (column < OUTPUTS)[:, None])


@triton.jit  # type: ignore[untyped-decorator]
def _sum_splits(
    out: tl.tensor,
    partials: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """In order, where atomic additions would give other bits in every run."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total, inside = tl.zeros([TILE], tl.float32), column < OUTPUTS
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + (row * SPLITS + split) * OUTPUTS + column, inside, 0.0)
    tl.store(out + row * OUT_WIDTH + column, total, inside)
