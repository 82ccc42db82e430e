"""The register tile for 16-bit weights as integers, which x86 multiplies faster than floats.

A panel is cut into strips two registers wide. A strip is a line of `[outputs][2 inputs]` codes for
each pair of inputs, in planes. Each output has a float32 scale. A row's group is its codes and a
scale.

Scales bound a group's Euclidean length, not its largest code. A dot product is at most the product
of two lengths, so a whole group's is exact in 32 bits.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, inline
from triolet.kernels.cpu.integer_tiles import add_pair_products, settled
from triolet.kernels.cpu.native import F32, I32, I64, address_of, at, pointer, primitive
from triolet.kernels.cpu.planes import PLANES, lookahead_in_planes
from triolet.kernels.cpu.simd import LANES, emit_fma, load_before, spread, store
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import advanced, each_height, loop

LONG_GROUP = 128  # inputs; the last group may have fewer
WIDTH = LANES if TARGET.wide else LANES // 2  # lanes of a register
STRIP = 2 * WIDTH  # outputs
LINE = 4 * STRIP  # bytes
ROW_GROUP_BYTES = 2 * LONG_GROUP + 32

# Rounding can add 6 to each. Their product is then still under 2^31.
ROW_LENGTH, WEIGHT_LENGTH = 32_700, 65_400
LARGEST_CODE = 32_767
LEAST_SQUARES = 1e-36  # more than all that a group's squares can lose to underflow

_INTEGERS, _FLOATS = ir.VectorType(I32, WIDTH), ir.VectorType(F32, WIDTH)
_OFFSETS = range(0, LINE, 4 * WIDTH)  # of the registers in a line


@inline
def store_codes(codes: Pointer, index: int, vector: simd.Vector) -> None:
    """Codes cannot hold a NaN. It goes on through the scale."""
    store(codes, index, simd.larger(simd.rounded(vector), -LARGEST_CODE))


@inline
def round_group(codes: Pointer, x: Pointer, count: int) -> None:
    """One row's group, from `count` floats."""
    squares = simd.splat(0.0)
    for start in range(0, count, LANES):
        vector = load_before(x, start, count, 0.0)
        squares = simd.fma(vector, vector, squares)
    scale = np.sqrt(simd.total(squares) + np.float32(LEAST_SQUARES)) / np.float32(ROW_LENGTH)
    inverse = np.float32(1) / scale
    for start in range(0, count, LANES):
        store_codes(codes, start, load_before(x, start, count, 0.0) * inverse)
    pointer(address_of(codes, LONG_GROUP), np.float32)[0] = scale


def _add_products(b: Any, sums: list[list[Any]], pairs: Any, line: Any) -> None:
    columns = [b.load(at(b, line, _INTEGERS, offset)) for offset in _OFFSETS]
    for row, own in enumerate(sums):
        codes = spread(b, b.load(at(b, pairs, I32, row * ROW_GROUP_BYTES)), WIDTH)
        for total, column in zip(own, columns, strict=True):
            b.store(settled(b, add_pair_products(b, b.load(total), codes, column)), total)


@primitive
def int16_tile(*_: Any) -> Any:
    """out[rows][STRIP] += x @ lines, for `count` lines of each plane, without their scales."""

    def emit(b: Any, *arguments: Any) -> None:
        out, x, rows, lines, count, ahead, pace, plane = arguments
        lookahead = lookahead_in_planes(b, ahead, pace, plane)
        for height in each_height(b, rows, TARGET.float_rows):
            sums = [[cgutils.alloca_once(b, _INTEGERS) for _ in _OFFSETS] for _ in range(height)]
            for own in sums:
                for total in own:
                    b.store(_INTEGERS(None), total)
            with loop(b, count) as index:
                lookahead.lines_read(LINE // 64)
                for part in range(PLANES):
                    line = advanced(b, advanced(b, lines, index, LINE), plane, part)
                    _add_products(
                        b, sums, advanced(b, b.add(x, I64(4 * part)), index, 4 * PLANES), line
                    )
            for row, own in enumerate(sums):
                scale = b.load(at(b, x, F32, row * ROW_GROUP_BYTES + 2 * LONG_GROUP))
                for total, offset in zip(own, _OFFSETS, strict=True):
                    place = at(b, out, _FLOATS, row * LINE + offset)
                    exact = b.sitofp(b.load(total), _FLOATS)
                    b.store(emit_fma(b, exact, spread(b, scale, WIDTH), b.load(place)), place)

    return types.void, emit
