"""Rounds rows to E4M3 for the FP8 tensor cores, with the bits of `plain.round_to_fp8`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet.arithmetic import round_up
from triolet.kernels.gpu.packing import WIDEST_TILE
from triolet.kernels.gpu.workspace import Scratch

TILE = 4096


def round_rows(x: Tensor, scratch: Scratch) -> tuple[Tensor, Tensor]:
    """The codes, padded with zeros to whole tiles, and each row's scale."""
    rows, width = x.shape
    padded = round_up(width, WIDEST_TILE)
    scales, codes = scratch.take(torch.float32, rows), scratch.take(torch.uint8, rows, padded)
    tile = min(TILE, triton.next_power_of_2(padded))
    _round_rows[(rows,)](
        *(codes, scales, x),
        X_WIDTH=x.stride(0),
        WIDTH=width,
        PADDED=padded,
        TILE=tile,
        enable_fp_fusion=True,
        num_warps=8,
    )
    return codes.view(torch.float8_e4m3fn), scales


@triton.jit  # type: ignore[untyped-decorator]
def _round_rows(
    codes: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    X_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, offset = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    exponents = tl.zeros([TILE], tl.int32)
    for start in range(0, WIDTH, TILE):
        value = tl.load(x + row * X_WIDTH + start + offset, start + offset < WIDTH, 0.0)
        bits = value.to(tl.float32).to(tl.int32, bitcast=True)
        exponents = tl.maximum(exponents, (bits >> 23) & 255)
    largest = tl.maximum(tl.max(exponents, 0), 27)  # 2**-100
    scale = ((largest - 7) << 23).to(tl.float32, bitcast=True)
    inverse = ((261 - largest) << 23).to(tl.float32, bitcast=True)
    tl.store(scales + row, tl.where(largest == 255, float("nan"), scale))

    for start in range(0, PADDED, TILE):
        value = tl.load(x + row * X_WIDTH + start + offset, start + offset < WIDTH, 0.0)
        code = e4m3_code(value.to(tl.float32) * inverse)
        tl.store(codes + row * PADDED + start + offset, code.to(tl.uint8), start + offset < PADDED)


@triton.jit  # type: ignore[untyped-decorator]
def e4m3_code(value: tl.tensor) -> tl.tensor:
    """The nearest code to a float32 of at most 448, as int32. By hand, since older cards have no
    such conversion, and the interpreter's rounds wrongly."""
    size = tl.abs(value)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 121)  # subnormal below 2**-6
    # Adding a number whose last place is one step rounds to steps, with ties to even.
    large = (exponent + 20) << 23
    steps = (size + large.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - large
    return ((exponent - 121) << 3) + steps + tl.where(value < 0, 128, 0)
