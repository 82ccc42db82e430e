"""The register tile for integer arithmetic: exact dot products, scaled once for each group.

A panel is lines of `[32 columns][a run of inputs]` codes, in planes, and 32 float16 scales for each
group. Four-bit codes put column j + 16 in the high half of column j's bytes, and 32 zero points
follow a group's scales.
A row's group is 32 codes, its float32 scale, and minus the sum of its codes times `code_offset`.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from triolet.kernels.cpu.native import F32, I8, I16, I32, I64, at, call, emit_prefetch, primitive
from triolet.kernels.cpu.planes import PLANES, emit_line_at, lookahead_in_planes
from triolet.kernels.cpu.simd import LANES, emit_fma, spread
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import (
    FIRST_BLOCK_FORM,
    FLOAT16,
    INT4,
    INT8,
    PANEL,
    Tile,
    advanced,
    constant,
    each_height,
    loop,
    passes_of,
)

GROUP = 32
SCALES_AHEAD = 1024  # bytes to prefetch
BLOCK_ROW_BYTES = GROUP + 16  # block_tiles.py describes them
CODE_BYTES = {INT8: GROUP * PANEL, INT4: GROUP * PANEL // 2}
SCALE_BYTES = {INT8: 2 * PANEL, INT4: 3 * PANEL}
INT8_OFFSET = 128 if TARGET.unsigned_dot else 0  # VNNI wants one side unsigned


def run_of(form: int) -> int:
    """Inputs that one lane multiplies at once. With two, a row's codes are 16 bits wide."""
    # Pairs of byte products can overflow 16 bits, and widening costs less than preventing that.
    return 2 if form == INT8 and TARGET.has_only_pairs else 4


def row_group_bytes(form: int) -> int:
    return BLOCK_ROW_BYTES if form >= FIRST_BLOCK_FORM else GROUP * 4 // run_of(form) + 8


def code_offset(form: int) -> int:
    """What the stored codes are too high by; for four bits, in units of the zero point."""
    return INT8_OFFSET if form == INT8 else 1


def _lanes(builder: Any, vector: Any, indices: range, other: Any = None) -> Any:
    mask = ir.VectorType(I32, len(indices))(list(indices))
    return builder.shuffle_vector(vector, vector if other is None else other, mask)


def in_registers(b: Any, emit: Callable[..., Any], *vectors: Any) -> Any:
    """IR: `emit` on pieces of int32 vectors that each fit one of the target's integer registers."""
    lanes = vectors[0].type.count
    if lanes <= (
        16 if TARGET.wide and TARGET.unsigned_dot else 8 if "avx2" in TARGET.features else 4
    ):
        return emit(*vectors)
    low, high = (
        in_registers(b, emit, *(_lanes(b, vector, half) for vector in vectors))
        for half in (range(lanes // 2), range(lanes // 2, lanes))
    )
    return _lanes(b, low, range(lanes), high)


def as_lanes_of(b: Any, vector: Any, element: Any) -> Any:
    count = vector.type.count * vector.type.element.width // element.width
    return b.bitcast(vector, ir.VectorType(element, count))


def add_pairs(b: Any, one: Any, other: Any) -> Any:
    return call(
        b, "llvm.x86.avx2.pmadd.wd", one.type, as_lanes_of(b, one, I16), as_lanes_of(b, other, I16)
    )


def add_pair_products(b: Any, sums: Any, one: Any, other: Any) -> Any:
    """IR: add to each int32 lane the products of its two int16."""
    if not TARGET.unsigned_dot:
        return b.add(sums, add_pairs(b, one, other))
    return call(b, f"llvm.x86.avx512.vpdpwssd.{32 * sums.type.count}", sums.type, sums, one, other)


def settled(b: Any, sums: Any) -> Any:
    """IR: the same sums. LLVM would regroup a chain of them until it outgrew the registers."""
    kind = ir.VectorType(F32, sums.type.count)
    fence = call(b, f"llvm.arithmetic.fence.v{kind.count}f32", kind, b.bitcast(sums, kind))
    return b.bitcast(fence, sums.type)


def dot(b: Any, form: int, sums: Any, weights: Any, codes: Any) -> Any:
    """IR: add to each int32 lane the products of its run."""
    lanes = sums.type.count
    if TARGET.unsigned_dot:
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums.type, sums, weights, codes)
    if run_of(form) == 2:
        return b.add(sums, add_pairs(b, weights, codes))
    weights, codes = as_lanes_of(b, weights, I8), as_lanes_of(b, codes, I8)
    if TARGET.has_only_pairs:  # a lane is two 16-bit sums, which a group of four bits cannot fill
        pairs = call(b, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), weights, codes)
        return as_lanes_of(b, b.add(as_lanes_of(b, sums, I16), pairs), I32)
    if "dotprod" in TARGET.features:
        return call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, codes)
    wide = ir.VectorType(I32, 4 * lanes)
    products = b.mul(b.sext(weights, wide), b.sext(codes, wide))
    for part in range(4):
        sums = b.add(sums, _lanes(b, products, range(part, 4 * lanes, 4)))
    return sums


def _columns(tile: Tile, form: int, line: Any) -> list[Any]:
    b = tile.builder
    if form == INT4:
        words = tile.load(line, I32, 4)
        halves = words, b.lshr(words, constant(words, 4))
        return [b.and_(half, constant(half, 0x0F0F0F0F)) for half in halves]
    if run_of(form) == 4:
        return [tile.load(line, I32, 4, half * 4 * LANES) for half in (0, 1)]
    pairs = (as_lanes_of(b, tile.load(line, I16, 2, half * 2 * LANES), I8) for half in (0, 1))
    return [as_lanes_of(b, b.sext(each, ir.VectorType(I16, 2 * tile.width)), I32) for each in pairs]


def _emit_group(tile: Tile, form: int, x: Any, lines: Any, plane: Any, header: Any) -> None:
    b, row_bytes = tile.builder, row_group_bytes(form)
    integers, steps = ir.VectorType(I32, tile.width), GROUP // run_of(form)

    def of_row(base: Any, row: int, offset: int, kind: Any) -> Any:
        return spread(b, b.load(at(b, base, kind, row * row_bytes + offset)), tile.width)

    def add_products(*operands: Any) -> Any:
        return settled(b, dot(b, form, *operands))

    sums = [[cgutils.alloca_once(b, integers) for _ in range(2)] for _ in range(tile.rows)]
    for own in itertools.chain(*sums):
        b.store(integers(None), own)
    unrolled = steps if TARGET.wide or tile.rows == 1 else PLANES
    with loop(b, steps // unrolled) as index:
        for part in range(unrolled):
            step = advanced(b, I64(part), index, unrolled)
            line = emit_line_at(b, lines, step, CODE_BYTES[form] // steps, plane)
            columns = _columns(tile, form, line)
            for row, pair in enumerate(sums):
                codes = of_row(advanced(b, x, step, 4), row, 0, I32)
                for own, column in zip(pair, columns, strict=True):
                    b.store(in_registers(b, add_products, b.load(own), column, codes), own)
    for half in (0, 1):
        scales = tile.load_floats(FLOAT16, header, half * 2 * LANES)
        for row in range(tile.rows):
            exact, excess = b.load(sums[row][half]), of_row(x, row, row_bytes - 4, I32)
            if form == INT4:
                zeros = b.zext(tile.load(header, I8, 1, 2 * PANEL + half * LANES), integers)
                if TARGET.has_only_pairs:
                    pairs = partial(in_registers, b, partial(add_pairs, b))
                    exact = b.add(pairs(exact, constant(exact, 0x10001)), pairs(excess, zeros))
                else:
                    exact = b.add(exact, b.mul(excess, zeros))
            elif INT8_OFFSET:
                exact = b.add(exact, excess)
            total, scale = tile.sums[row][half], b.fmul(scales, of_row(x, row, row_bytes - 8, F32))
            b.store(emit_fma(b, b.sitofp(exact, tile.floats), scale, b.load(total)), total)


@primitive
def integer_tile(literal_form: Any, *_: Any) -> Any:
    """out[rows][32] = bias + x @ panel, over `groups`."""
    form = literal_form.literal_value

    def emit(b: Any, _: Any, *arguments: Any) -> None:
        out, row_bytes, x, rows, panel, groups, bias, ahead, pace, plane, scales = arguments
        lookahead, share = lookahead_in_planes(b, ahead, pace, plane), CODE_BYTES[form] // PLANES
        for height in each_height(b, rows, TARGET.integer_rows):
            passes = passes_of(b, height)
            for tile in passes:
                tile.start(bias)
            # Each group has all its passes at once, so that the panel is read in order.
            with loop(b, groups) as index:
                header = advanced(b, scales, index, SCALE_BYTES[form])
                for offset in range(0, SCALE_BYTES[form], 64):
                    emit_prefetch(b, at(b, header, F32, SCALES_AHEAD + offset))
                inputs = advanced(b, x, index, height * row_group_bytes(form))
                for tile in passes:
                    lookahead.lines_read(share // 64 // len(passes))
                    _emit_group(tile, form, inputs, advanced(b, panel, index, share), plane, header)
            for tile in passes:
                tile.finish(out, row_bytes)

    return types.void, emit
