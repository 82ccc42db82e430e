"""Turns each text's rows into one. Tiles begin at a text's first row, so company changes no bit."""

import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.ragged import between

TILE_ROWS, TILE_COLUMNS = 32, 64


def pool_rows(out: Tensor, x: Tensor, weights: Tensor, starts: Tensor, largest: bool) -> None:
    texts, width = out.shape
    _pool_rows[texts, triton.cdiv(width, TILE_COLUMNS)](
        *(out, x, weights, starts),
        WIDTH=width,
        OUT_WIDTH=out.stride(0),
        LARGEST=largest,
        ROWS=TILE_ROWS,
        COLUMNS=TILE_COLUMNS,
        enable_fp_fusion=True,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _pool_rows(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    text, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    end, inside = tl.load(starts + text + 1), column < WIDTH
    sums, peaks = tl.zeros([COLUMNS], tl.float32), tl.full([COLUMNS], float("-inf"), tl.float32)
    for first in between(tl.load(starts + text), end, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        weight = tl.load(weights + row, row < end, 0.0)
        place = x + row.to(tl.int64) * WIDTH + column[None, :]
        value = tl.load(place, (weight != 0) & inside[None, :], 0.0).to(tl.float32)
        sums += tl.sum(value * weight, 0)
        if LARGEST:
            peaks = tl.maximum(peaks, tl.max(tl.where(weight != 0, value, float("-inf")), 0))
    if LARGEST:  # the product keeps a NaN, which `maximum` drops
        sums = tl.where(peaks == float("-inf"), 0.0, peaks) + sums * 0
    tl.store(out + text.to(tl.int64) * OUT_WIDTH + column, sums, inside)
