"""The register tile for integer arithmetic: exact dot products, scaled once for each group.

A group of a panel is 8 steps of `[32 columns][4 inputs]` codes, then 32 float16 scales. Four-bit
codes put column j + 16 in the high half of column j's bytes, and end with 32 zero points. A group
of a row is its 32 codes, its float32 scale, and minus the sum of its codes times `code_offset`.
"""

from typing import Any

from llvmlite import ir
from numba import types

from triolet.kernels.cpu.native import F32, I8, I16, I32, at, call, primitive
from triolet.kernels.cpu.simd import LANES, emit_fma, spread
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import (
    FLOAT16,
    INT4,
    INT8,
    PANEL,
    Lookahead,
    Tile,
    advanced,
    constant,
    for_each_height,
    loop,
)

GROUP = 32
CODE_BYTES = {INT8: GROUP * PANEL, INT4: GROUP * PANEL // 2}
GROUP_BYTES = {INT8: CODE_BYTES[INT8] + 2 * PANEL, INT4: CODE_BYTES[INT4] + 3 * PANEL}
ROW_GROUP_BYTES = GROUP + 8
INT8_OFFSET = 128 if TARGET.unsigned_dot else 0  # VNNI wants one side unsigned


def code_offset(form: int) -> int:
    """What the stored codes are too high by; for four bits, in units of the zero point."""
    return INT8_OFFSET if form == INT8 else 1


def _lanes(builder: Any, vector: Any, indices: range, other: Any = None) -> Any:
    mask = ir.VectorType(I32, len(indices))(list(indices))
    return builder.shuffle_vector(vector, vector if other is None else other, mask)


def _dot(b: Any, form: int, sums: Any, weights: Any, codes: Any) -> Any:
    """IR: add to each int32 lane the products of its four bytes."""
    lanes, has_avx2 = sums.type.count, "avx2" in TARGET.features
    if lanes > (16 if TARGET.wide and TARGET.unsigned_dot else 8 if has_avx2 else 4):
        low, high = (
            _dot(b, form, *(_lanes(b, vector, half) for vector in (sums, weights, codes)))
            for half in (range(lanes // 2), range(lanes // 2, lanes))
        )
        return _lanes(b, low, range(lanes), high)
    if TARGET.unsigned_dot:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums.type, sums, weights, codes)
    weights, codes = (b.bitcast(part, ir.VectorType(I8, 4 * lanes)) for part in (weights, codes))
    if has_avx2:
        if form == INT8:  # |w| * (x with w's sign): a pair of those cannot saturate 16 bits
            codes = call(b, "llvm.x86.avx2.psign.b", codes.type, codes, weights)
            weights = call(b, "llvm.x86.avx2.psign.b", weights.type, weights, weights)
        pairs = call(b, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), weights, codes)
        return b.add(sums, call(b, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, constant(pairs, 1)))
    if "dotprod" in TARGET.features:
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, codes)
    wide = ir.VectorType(I32, 4 * lanes)
    products = b.mul(b.sext(weights, wide), b.sext(codes, wide))
    for part in range(4):
        sums = b.add(sums, _lanes(b, products, range(part, 4 * lanes, 4)))
    return sums


def _columns(tile: Tile, form: int, group: Any, step: int) -> list[Any]:
    if form == INT8:
        return [tile.load(group, I32, 4, (2 * step + half) * 4 * LANES) for half in (0, 1)]
    b, words = tile.builder, tile.load(group, I32, 4, step * 4 * LANES)
    halves = words, b.lshr(words, constant(words, 4))
    return [b.and_(half, constant(half, 0x0F0F0F0F)) for half in halves]


def _emit_group(tile: Tile, form: int, x: Any, group: Any) -> None:
    b, scales_at = tile.builder, CODE_BYTES[form]

    def of_row(row: int, offset: int, kind: Any) -> Any:
        return spread(b, b.load(at(b, x, kind, row * ROW_GROUP_BYTES + offset)), tile.width)

    sums = [[of_row(row, GROUP + 4, I32)] * 2 for row in range(tile.rows)]
    if form == INT4:
        for half in (0, 1):
            zeros = tile.load(group, I8, 1, scales_at + 2 * PANEL + half * LANES)
            for own in sums:
                own[half] = b.mul(own[half], b.zext(zeros, own[half].type))
    for step in range(GROUP // 4):
        columns = _columns(tile, form, group, step)
        for row in range(tile.rows):
            codes = of_row(row, 4 * step, I32)
            sums[row] = [_dot(b, form, sums[row][half], columns[half], codes) for half in (0, 1)]
    for half in (0, 1):
        scales = tile.load_floats(FLOAT16, group, scales_at + half * 2 * LANES)
        for row in range(tile.rows):
            total, scale = tile.sums[row][half], b.fmul(scales, of_row(row, GROUP, F32))
            exact = b.sitofp(sums[row][half], tile.floats)
            b.store(emit_fma(b, exact, scale, b.load(total)), total)


@primitive
def integer_tile(literal_form: Any, *_: Any) -> Any:
    """out[rows][32] = bias + x @ panel, over `groups`."""
    form = literal_form.literal_value

    def emit(b: Any, _: Any, *arguments: Any) -> None:
        out, row_bytes, x, rows, panel, groups, bias, ahead, pace = arguments

        def emit_tile(tile: Tile) -> None:
            lookahead = Lookahead(tile, ahead, pace)
            tile.start(bias)
            with loop(b, groups) as index:
                lookahead.lines_read(-(-GROUP_BYTES[form] // 64))
                inputs = advanced(b, x, index, tile.rows * ROW_GROUP_BYTES)
                _emit_group(tile, form, inputs, advanced(b, panel, index, GROUP_BYTES[form]))
            tile.finish(out, row_bytes)

        for_each_height(b, rows, TARGET.integer_rows, emit_tile, whole_up_to=1)

    return types.void, emit
