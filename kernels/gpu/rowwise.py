"""The fused small operations. Each program has one row, so no result depends on the batch."""

import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.interface import Norm

COLUMNS_TILE = 1024


def look_up(
    out: Tensor,
    table: Tensor,
    indices: Tensor,
    factor: float = 1.0,
    scales: Tensor | None = None,  # [groups, the table's rows], if it holds int8 codes
    group: int = 0,
) -> None:
    rows, width = out.shape
    _look_up[rows, triton.cdiv(width, COLUMNS_TILE)](
        *(out, table, indices, scales, float(factor)),
        WIDTH=width,
        STORED=table.stride(0),
        SCALES_WIDTH=0 if scales is None else scales.stride(0),
        GROUP=group,
        TILE=COLUMNS_TILE,
        enable_fp_fusion=True,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _look_up(
    out: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    scales: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    STORED: tl.constexpr,
    SCALES_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    index, inside = tl.load(indices + row).to(tl.int64), column < WIDTH
    value = tl.load(table + index * STORED + column, inside, 0).to(tl.float32)
    if scales is not None:
        value *= tl.load(scales + column // GROUP * SCALES_WIDTH + index, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, value * factor, inside)


def soft_cap(logits: Tensor, cap: float) -> None:
    rows, width = logits.shape
    _soft_cap[rows, triton.cdiv(width, COLUMNS_TILE)](
        logits, float(cap), WIDTH=width, TILE=COLUMNS_TILE, enable_fp_fusion=True
    )


@triton.jit  # type: ignore[untyped-decorator]
def _soft_cap(logits: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    place = logits + tl.program_id(0).to(tl.int64) * WIDTH + column
    ratio = tl.load(place, column < WIDTH, 0.0) / cap
    fade = tl.exp(-2 * tl.abs(ratio))
    tanh = tl.where(ratio < 0, fade - 1, 1 - fade) / (1 + fade)
    # Near zero that difference cancels, and the series is exact.
    square = tl.minimum(ratio * ratio, 1.0)
    series = ratio * (1 + square * (-1 / 3 + square * (2 / 15)))
    tl.store(place, cap * tl.where(tl.abs(ratio) < 0.1, series, tanh), column < WIDTH)


def norm(out: Tensor, x: Tensor, norm: Norm, residual: Tensor | None) -> None:
    rows, width = x.shape
    tile = triton.next_power_of_2(width)
    _norm[(rows,)](
        *(out, x, residual, norm.weight, norm.bias, float(norm.eps)),
        WIDTH=width,
        TILE=tile,
        enable_fp_fusion=True,
        num_warps=min(16, max(1, tile // 512)),
    )


@triton.jit  # type: ignore[untyped-decorator]
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    column = tl.arange(0, TILE)
    place, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    value = tl.load(x + place, inside, 0.0).to(tl.float32)
    if residual is not None:
        both = value + tl.load(residual + place, inside, 0.0).to(tl.float32)
        stored = both.to(residual.dtype.element_ty)
        tl.store(residual + place, stored, inside)
        value = stored.to(tl.float32)
    if bias is not None:
        value = tl.where(inside, value - tl.sum(value, 0) / WIDTH, 0.0)
    value *= tl.rsqrt(tl.sum(value * value, 0) / WIDTH + eps)
    value *= tl.load(weight + column, inside, 0.0)
    if bias is not None:
        value += tl.load(bias + column, inside, 0.0)
    tl.store(out + place, value, inside)
