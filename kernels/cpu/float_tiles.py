"""The register tile for weights that widen to float32 as they are read.

A panel is a run of groups. A group is its header, then one line of 32 weights for each input.
Plain floats are one group with no header. Scaled forms begin with 32 float32 scales, and four-bit
codes go on with 32 float16 zero points. table_codes.py describes the forms that have a table.
"""

from typing import Any

from llvmlite import ir
from numba import types

from triolet.arithmetic import ceil_div
from triolet.kernels.cpu.native import F32, I8, I16, I32, I64, at, primitive
from triolet.kernels.cpu.simd import LANES, emit_fma, floats
from triolet.kernels.cpu.table_codes import PREFACE_BYTES, TableGroup, load_table, scale_sums
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    SCALED_FP8,
    SCALED_INT4,
    SCALED_INT8,
    TABLE_FORMS,
    Lookahead,
    Tile,
    advanced,
    constant,
    for_each_height,
    loop,
)

LINE_BYTES = (128, 64, 64, 32, 32, 16, 16, 16, 16)  # by form
HEADER_BYTES = (0, 0, 0, 128, 128, 192, 32, 32, 128)
FP8_GAIN = 256  # the scales make up for reading an e4m3 exponent with float16's bias


class _Group:
    """Emits the loads of one group's weights."""

    def __init__(self, tile: Tile, form: int, header: Any) -> None:
        self._tile, self._form = tile, form
        b = tile.builder
        if HEADER_BYTES[form]:
            self._scales = [tile.load_floats(FLOAT32, header, 64 * half) for half in (0, 1)]
        if form == SCALED_INT4:
            zeros = [tile.load_floats(FLOAT16, header, 128 + 32 * half) for half in (0, 1)]
            self._offsets = [
                b.fneg(b.fmul(*pair)) for pair in zip(zeros, self._scales, strict=True)
            ]

    def column(self, lines: Any, line: int, half: int) -> Any:
        """One half of one of the four lines at address `lines`."""
        tile, form, b = self._tile, self._form, self._tile.builder
        start = line * LINE_BYTES[form]
        if form == BFLOAT16:
            # A word holds column j in its low half and column j + 16 in its high half.
            words = tile.load(lines, I32, 4, start)
            bits = (
                b.and_(words, constant(words, -65536))
                if half
                else b.shl(words, constant(words, 16))
            )
            return b.bitcast(bits, tile.floats)
        if form == SCALED_INT4:
            # Word j holds both of lane j's columns for all four lines.
            words = tile.load(lines, I32, 4)
            codes = b.and_(b.lshr(words, constant(words, 8 * line + 4 * half)), constant(words, 15))
            return emit_fma(
                b, b.sitofp(codes, tile.floats), self._scales[half], self._offsets[half]
            )
        start += half * LINE_BYTES[form] // 2
        if form == SCALED_INT8:
            return b.fmul(b.sitofp(tile.load(lines, I8, 1, start), tile.floats), self._scales[half])
        if form == SCALED_FP8:
            return b.fmul(tile.load_fp8(lines, start), self._scales[half])
        return tile.load_floats(form, lines, start)


@primitive
def float_tile(literal_form: Any, *_: Any) -> Any:
    """out[rows][32] = bias + x @ panel, over `groups` of `chunks` of 16 inputs."""
    form = literal_form.literal_value
    line_bytes, header_bytes = LINE_BYTES[form], HEADER_BYTES[form]

    def emit(b: Any, _: Any, *arguments: Any) -> None:
        out, row_bytes, x, rows, panel, groups, chunks, bias, ahead, pace = arguments
        group_bytes = advanced(b, I64(header_bytes), chunks, LANES * line_bytes)

        lookahead = Lookahead(b, ahead, pace)
        table = load_table(b, panel) if form in TABLE_FORMS else None
        first = panel if table is None else b.add(panel, I64(PREFACE_BYTES))

        def emit_tile(tile: Tile) -> None:
            tile.start(bias if table is None else None)
            with loop(b, groups if header_bytes else 1) as index:
                header = advanced(b, first, index, group_bytes)
                given = tile, form, header
                group = _Group(*given) if table is None else TableGroup(*given, table)
                lookahead.lines_read(ceil_div(header_bytes, 64))
                with loop(b, chunks) as chunk, loop(b, LANES // 4) as quarter:
                    inputs = tile.chunk_of(x, advanced(b, chunk, index, chunks))
                    depth = advanced(b, b.mul(quarter, I64(4)), chunk, LANES)
                    lines = advanced(b, b.add(header, I64(header_bytes)), depth, line_bytes)
                    lookahead.lines_read(4 * line_bytes // 64)
                    for line in range(4):
                        columns = [group.column(lines, line, half) for half in (0, 1)]
                        tile.accumulate(inputs, advanced(b, I64(line), quarter, 4), columns)
            if table is not None:
                scale_sums(tile, panel, bias)
            tile.finish(out, row_bytes)

        for_each_height(b, rows, TARGET.float_rows, emit_tile)

    return types.void, emit


@primitive
def load_weights(literal_form: Any, *_: Any) -> Any:
    """The vector at an index of an array of any float type."""
    form, wide = literal_form.literal_value, ir.VectorType(F32, LANES)

    def emit(b: Any, _: Any, address: Any, index: Any) -> Any:
        element = F32 if form == FLOAT32 else I16 if form == BFLOAT16 else ir.HalfType()
        stored = b.load(b.gep(at(b, address, ir.VectorType(element, LANES)), [index]), align=1)
        if form != BFLOAT16:
            return b.fpext(stored, wide)
        bits = b.zext(stored, ir.VectorType(I32, LANES))
        return b.bitcast(b.shl(bits, constant(bits, 16)), wide)

    return floats, emit
