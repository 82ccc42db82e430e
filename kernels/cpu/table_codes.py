"""Emits the loads of four-bit codes that index a table, for the float tile.

Such a panel begins with 32 float32 output scales and then the table, as 16 signed bytes. A group's
header is its 32 scales, in the type in which they were stored.
"""

from functools import partial
from typing import Any

from llvmlite import ir

from triolet.kernels.cpu.integer_tiles import in_registers
from triolet.kernels.cpu.native import I8, I32, at, call
from triolet.kernels.cpu.simd import LANES, emit_fma
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import FLOAT32, PANEL, TABLE_E4M3, TABLE_E8M0, Tile, constant

TABLE_AT = 4 * PANEL
PREFACE_BYTES = TABLE_AT + 64  # whole cache lines


def load_table(builder: Any, panel: Any) -> Any:
    return builder.load(at(builder, panel, ir.VectorType(I8, 16), TABLE_AT), align=1)


class TableGroup:
    """Emits the loads of one group's weights."""

    def __init__(self, tile: Tile, form: int, header: Any, table: Any) -> None:
        self._tile, self._table = tile, table
        self._scales = [_load_scales(tile, form, header, half * LANES) for half in (0, 1)]

    def column(self, lines: Any, line: int, half: int) -> Any:
        """Word j at `lines` holds both of lane j's columns for all four lines."""
        tile, b = self._tile, self._tile.builder
        words = tile.load(lines, I32, 4)
        if TARGET.wide:  # this permutation looks at only the low four bits of each index
            codes = b.lshr(words, constant(words, 8 * line + 4 * half))
            table = b.sitofp(self._table, tile.floats)
            values = call(b, "llvm.x86.avx512.permvar.sf.512", tile.floats, table, codes)
        else:
            codes = b.and_(b.lshr(words, constant(words, 4 * half)), constant(words, 0x0F0F0F0F))
            found = in_registers(b, partial(look_up_bytes, b, self._table), codes)
            own = b.ashr(b.shl(found, constant(found, 24 - 8 * line)), constant(found, 24))
            values = b.sitofp(own, tile.floats)
        return b.fmul(values, self._scales[half])


def _load_scales(tile: Tile, form: int, header: Any, first: int) -> Any:
    if form == TABLE_E4M3:
        return tile.load_fp8(header, first)
    if form == TABLE_E8M0:
        b = tile.builder
        exponents = b.zext(tile.load(header, I8, 1, first), ir.VectorType(I32, tile.width))
        return b.bitcast(b.shl(exponents, constant(exponents, 23)), tile.floats)
    return tile.load_floats(FLOAT32, header, 4 * first)


def look_up_bytes(b: Any, table: Any, words: Any) -> Any:
    codes = b.bitcast(words, ir.VectorType(I8, 4 * words.type.count))
    if "avx2" in TARGET.features:
        count = codes.type.count
        copies = b.shuffle_vector(
            table, table, ir.VectorType(I32, count)([*range(16)] * (count // 16))
        )
        name = "llvm.x86.avx512.pshuf.b.512" if count == 64 else "llvm.x86.avx2.pshuf.b"
        return b.bitcast(call(b, name, codes.type, copies, codes), words.type)
    found = codes.type(ir.Undefined)
    for lane in map(I32, range(codes.type.count)):
        value = b.extract_element(table, b.zext(b.extract_element(codes, lane), I32))
        found = b.insert_element(found, value, lane)
    return b.bitcast(found, words.type)


def scale_sums(tile: Tile, panel: Any, bias: Any) -> None:
    """sums = sums * output scales + bias"""
    b = tile.builder
    for half in (0, 1):
        scales, biases = (tile.load_floats(FLOAT32, of, 4 * LANES * half) for of in (panel, bias))
        for sums in tile.sums:
            b.store(emit_fma(b, b.load(sums[half]), scales, biases), sums[half])
