"""The register tile for a `BlockForm`: exact dot products, scaled once for each group.

A row's slice is 32 int8 codes and four float32: their scale, and the sums of the values that they
stand for, of all 32 and of each half. A zero or a min is taken off by way of those sums.
"""

import itertools
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from triolet.arithmetic import ceil_div
from triolet.kernels.block_forms import SLICE
from triolet.kernels.cpu.block_layout import LAYOUTS, LINE, MINS_AT, BlockLayout
from triolet.kernels.cpu.integer_tiles import (
    BLOCK_ROW_BYTES,
    add_pairs,
    as_lanes_of,
    dot,
    in_registers,
    settled,
)
from triolet.kernels.cpu.native import F32, I8, I16, I32, I64, at, call, primitive
from triolet.kernels.cpu.simd import LANES, emit_fma, spread
from triolet.kernels.cpu.table_codes import look_up_bytes
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import (
    FLOAT16,
    INT4,
    PANEL,
    Lookahead,
    Tile,
    advanced,
    constant,
    for_each_height,
    loop,
)

UNROLLED_STEPS = 2  # of a longer group than 16, whose sums would otherwise leave the registers


class _Block:
    """Emits the products with one block of a panel."""

    def __init__(self, tile: Tile, layout: BlockLayout, start: Any) -> None:
        self._tile, self._layout, self._start = tile, layout, start
        self._form = form = layout.form
        self._integers = ir.VectorType(I32, tile.width)
        values = form.table or range(2**form.bits)
        # A table is raised until nothing in it is negative, where the dot product can take that.
        can_rise = TARGET.unsigned_dot or max(values) - min(values) < 128
        self._zero = form.zero - min(values) * can_rise
        self._table = form.table and [value + self._zero for value in form.table]
        self._is_signed = not can_rise
        # Steps whose products fit 16 bits, on a processor that sums them in no more.
        # It is a power of two, so that it divides a group's.
        most = (2**15 - 1) // (2 * 127 * max(map(abs, self._table or values)))
        self._safe_steps = 1 << max(most, 1).bit_length() - 1

    def emit_slice(self, index: Any, x: Any) -> None:
        tile, layout, form, b = self._tile, self._layout, self._form, self._tile.builder
        own = advanced(b, b.add(self._start, I64(layout.slices_at)), index, layout.slice_bytes)
        groups = SLICE // form.group
        for group in range(groups):
            exact = self._dot_products(own, x, group)
            for half in (0, 1):
                scale, offset = self._scaled(own, 0, group * PANEL, half), None
                if form.has_mins:
                    offset = self._scaled(own, MINS_AT, layout.sub_mins_at + group * PANEL, half)
                elif self._zero:
                    offset = b.fmul(scale, constant(scale, self._zero))
                for row in range(tile.rows):
                    both = b.fmul(scale, self._of_row(x, row, SLICE, F32))
                    floats, sums = b.sitofp(exact[row][half], tile.floats), tile.sums[row][half]
                    total = emit_fma(b, floats, both, b.load(sums))
                    if offset is not None:
                        row_sum = self._of_row(x, row, SLICE + 4 * (groups + group), F32)
                        total = emit_fma(b, b.fneg(offset), row_sum, total)
                    b.store(total, sums)

    def _of_row(self, x: Any, row: int, offset: int, kind: Any) -> Any:
        b = self._tile.builder
        return spread(b, b.load(at(b, x, kind, row * BLOCK_ROW_BYTES + offset)), self._tile.width)

    def _scaled(self, own: Any, scales_at: int, subs_at: int, half: int) -> Any:
        tile, b, place = self._tile, self._tile.builder, scales_at + 2 * LANES * half
        if self._form.has_bfloat16:
            bits = b.zext(tile.load(self._start, I16, 2, place), self._integers)
            scales = b.bitcast(b.shl(bits, constant(bits, 16)), tile.floats)
        else:
            scales = tile.load_floats(FLOAT16, self._start, place)
        if not self._form.has_subs:
            return scales
        subs = b.sext(tile.load(own, I8, 1, subs_at + LANES * half), self._integers)
        if self._form.has_four_bit_subs:
            subs = b.lshr(subs, constant(subs, 4 if scales_at == MINS_AT else 0))
            subs = b.and_(subs, constant(subs, 15))
        return b.fmul(scales, b.sitofp(subs, tile.floats))

    def _dot_products(self, own: Any, x: Any, group: int) -> list[list[Any]]:
        """int32 for each row and half."""
        tile, b, steps = self._tile, self._tile.builder, self._form.group // 4
        is_narrow = TARGET.has_only_pairs
        overflows = is_narrow and self._safe_steps < steps
        unrolled = steps if TARGET.wide or tile.rows == 1 or steps == 4 else UNROLLED_STEPS
        run_steps = min(unrolled, self._safe_steps) if overflows else unrolled
        sums = [[cgutils.alloca_once(b, self._integers) for _ in (0, 1)] for _ in range(tile.rows)]
        for each in itertools.chain(*sums):
            b.store(self._integers(None), each)
        with loop(b, steps // unrolled) as index:
            for first in range(group * steps, group * steps + unrolled, run_steps):
                runs = [[self._integers(None) if overflows else b.load(e) for e in r] for r in sums]
                for part in range(first, first + run_steps):
                    self._add_step(runs, own, x, advanced(b, I64(part), index, unrolled))
                for each, run in zip(itertools.chain(*sums), itertools.chain(*runs), strict=True):
                    total = b.add(b.load(each), self._widened(run)) if overflows else run
                    b.store(settled(b, total), each)
        finish = self._widened if is_narrow and not overflows else lambda value: value
        return [[finish(b.load(each)) for each in row] for row in sums]

    def _add_step(self, runs: list[list[Any]], own: Any, x: Any, step: Any) -> None:
        b = self._tile.builder
        columns = [self._column(own, step, half) for half in (0, 1)]
        for row, run in enumerate(runs):
            codes = self._of_row(advanced(b, x, step, 4), row, 0, I32)
            for half, column in enumerate(columns):
                run[half] = settled(b, in_registers(b, self._dot, run[half], column, codes))

    def _widened(self, pairs: Any) -> Any:
        b = self._tile.builder
        return in_registers(b, partial(add_pairs, b), pairs, constant(pairs, 0x10001))

    def _dot(self, sums: Any, weights: Any, codes: Any) -> Any:
        b = self._tile.builder
        if self._is_signed and TARGET.has_only_pairs:  # the weights' signs move to the codes
            signs = as_lanes_of(b, weights, I8)
            weights, codes = (
                b.bitcast(call(b, "llvm.x86.avx2.psign.b", signs.type, each, signs), sums.type)
                for each in (signs, as_lanes_of(b, codes, I8))
            )
        return dot(b, INT4, sums, weights, codes)

    def _column(self, own: Any, step: Any, half: int) -> Any:
        """Four codes in each lane."""
        tile, b = self._tile, self._tile.builder
        vector, codes = advanced(b, I64(half), step, 2), self._integers(None)
        for lowest, width in self._form.planes:
            line, place = b.udiv(vector, I64(8 // width)), b.urem(vector, I64(8 // width))
            words = tile.load(advanced(b, own, line, LINE), I32, 4, self._layout.plane_at(lowest))
            fields = b.lshr(words, spread(b, b.trunc(b.mul(place, I64(width)), I32), tile.width))
            fields = b.and_(fields, constant(fields, (2**width - 1) * 0x01010101))
            codes = b.or_(codes, b.shl(fields, constant(fields, lowest)))
        if self._table is None:
            return codes
        table = ir.VectorType(I8, 16)(list(self._table))
        return in_registers(b, partial(look_up_bytes, b, table), codes)


@primitive
def block_tile(literal_form: Any, *_: Any) -> Any:
    """out[rows][32] = bias + x @ panel, over `blocks`."""
    layout = LAYOUTS.get(literal_form.literal_value)

    def emit(b: Any, _: Any, *arguments: Any) -> None:
        assert layout is not None
        out, row_bytes, x, rows, panel, blocks, bias, ahead, pace = arguments
        lookahead, slices = Lookahead(b, ahead, pace), layout.form.block // SLICE

        def emit_tile(tile: Tile) -> None:
            tile.start(bias)
            with loop(b, blocks) as index:
                block = _Block(tile, layout, advanced(b, panel, index, layout.block_bytes))
                lines, each = ceil_div(layout.block_bytes, 64), layout.slice_bytes // 64
                lookahead.lines_read(lines - slices * each)
                with loop(b, slices) as own:
                    lookahead.lines_read(each)
                    place = advanced(b, own, index, slices)
                    block.emit_slice(own, advanced(b, x, place, tile.rows * BLOCK_ROW_BYTES))
            tile.finish(out, row_bytes)

        for_each_height(b, rows, TARGET.integer_rows, emit_tile)

    return types.void, emit
