"""The register tile for int8 weights: exact integer dot products, scaled once for each group.

A group of a panel is 8 steps of `[32 columns][4 inputs]` bytes, then 32 float16 scales. A group of
a row is its 32 codes, its float32 scale, and the int32 that its sums start from.
"""

from typing import Any

from llvmlite import ir
from numba import types

from triolet.kernels.cpu.native import F32, I8, I16, I32, I64, at, call, emit_prefetch, primitive
from triolet.kernels.cpu.simd import LANES, emit_fma, spread
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import FLOAT16, PANEL, Tile, advanced, for_each_height, loop

GROUP = 32
GROUP_BYTES = GROUP * PANEL + 2 * PANEL
ROW_GROUP_BYTES = GROUP + 8
# VNNI wants one side unsigned. Starting each sum at -OFFSET * sum(row's codes) undoes this.
OFFSET = 128 if TARGET.unsigned_dot else 0


def _lanes(builder: Any, vector: Any, indices: range, other: Any = None) -> Any:
    mask = ir.VectorType(I32, len(indices))(list(indices))
    return builder.shuffle_vector(vector, vector if other is None else other, mask)


def _dot(b: Any, sums: Any, weights: Any, codes: Any) -> Any:
    """IR: add to each int32 lane the products of its four bytes."""
    lanes = sums.type.count
    native_lanes = 16 if TARGET.wide and OFFSET else 8 if "avx2" in TARGET.features else 4
    if lanes > native_lanes:
        low, high = (
            _dot(b, *(_lanes(b, vector, half) for vector in (sums, weights, codes)))
            for half in (range(lanes // 2), range(lanes // 2, lanes))
        )
        return _lanes(b, low, range(lanes), high)
    if OFFSET:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums.type, sums, weights, codes)
    weights, codes = (
        b.bitcast(vector, ir.VectorType(I8, 4 * lanes)) for vector in (weights, codes)
    )
    if "avx2" in TARGET.features:
        # |w| * (x with w's sign): a pair of those cannot saturate 16 bits.
        sizes = call(b, "llvm.x86.avx2.psign.b", weights.type, weights, weights)
        signed = call(b, "llvm.x86.avx2.psign.b", codes.type, codes, weights)
        pairs = call(b, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), sizes, signed)
        return b.add(
            sums, call(b, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, pairs.type([1] * 16))
        )
    if "dotprod" in TARGET.features:
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, codes)
    wide = ir.VectorType(I32, 4 * lanes)
    products = b.mul(b.sext(weights, wide), b.sext(codes, wide))
    for part in range(4):
        sums = b.add(sums, _lanes(b, products, range(part, 4 * lanes, 4)))
    return sums


def _emit_group(tile: Tile, x: Any, weights: Any) -> None:
    b = tile.builder

    def of_row(row: int, offset: int, kind: Any) -> Any:
        return spread(b, b.load(at(b, x, kind, row * ROW_GROUP_BYTES + offset)), tile.width)

    sums = [[of_row(row, GROUP + 4, I32)] * 2 for row in range(tile.rows)]
    for step in range(GROUP // 4):
        columns = [tile.load(weights, I32, 4, (2 * step + half) * 4 * LANES) for half in (0, 1)]
        for row in range(tile.rows):
            codes = of_row(row, 4 * step, I32)
            sums[row] = [_dot(b, sums[row][half], columns[half], codes) for half in (0, 1)]
    for half in (0, 1):
        scales = tile.load_floats(FLOAT16, weights, GROUP * PANEL + half * 2 * LANES)
        for row in range(tile.rows):
            total, scale = tile.sums[row][half], b.fmul(scales, of_row(row, GROUP, F32))
            b.store(
                emit_fma(b, b.sitofp(sums[row][half], tile.floats), scale, b.load(total)), total
            )


@primitive
def integer_tile(*_: Any) -> Any:
    """As `float_tile`, over groups instead of chunks."""

    def emit(b: Any, *arguments: Any) -> None:
        out, row_bytes, x, rows, panel, groups, bias, ahead, pace = arguments
        lines = GROUP_BYTES // 64

        def emit_tile(tile: Tile) -> None:
            tile.start(bias)
            with loop(b, groups) as group:
                for line in range(lines if tile.first == 0 else 0):
                    offset = b.mul(advanced(b, I64(line), group, lines), pace)
                    emit_prefetch(b, at(b, ahead, F32, offset))
                row_groups = advanced(b, x, group, tile.rows * ROW_GROUP_BYTES)
                _emit_group(tile, row_groups, advanced(b, panel, group, GROUP_BYTES))
            tile.finish(out, row_bytes)

        for_each_height(b, rows, TARGET.integer_rows, emit_tile, whole_up_to=1)

    return types.void, emit
