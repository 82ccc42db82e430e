"""Register tiles: a few rows times a panel of 32 columns, written in LLVM IR.

Matmuls, attention scores and attention values are all this one loop. Each output is a single chain
of fused multiply-adds in order of depth, whatever the tile's height, which is why a row gets the
same bits in any batch.

The rows come in chunks of 16 along the depth: `x[chunk][row][16]`. Every load of them then has a
constant displacement, and no power-of-two stride crowds one set of the cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from triolet.kernels.cpu.native import F32, I8, I16, I64, at, emit_prefetch
from triolet.kernels.cpu.simd import LANES, emit_fma, spread
from triolet.kernels.cpu.target import TARGET

PANEL = 2 * LANES

# How a panel is stored. From INT8 on they are multiplied as integers, and the rest as floats.
FLOAT32, FLOAT16, BFLOAT16, SCALED_INT8, SCALED_FP8, SCALED_INT4 = range(6)
TABLE_E4M3, TABLE_E8M0, TABLE_FLOAT32 = TABLE_FORMS = range(6, 9)  # by the type of their scales
INT8, INT4, INT16, FIRST_BLOCK_FORM = range(9, 13)


class Tile:
    """The sums of one pass: `rows` by lanes `first` to `first + width` of both panel halves."""

    def __init__(self, builder: Any, rows: int, first: int, width: int) -> None:
        self.builder, self.rows, self.first, self.width = builder, rows, first, width
        self.floats = ir.VectorType(F32, width)
        self.sums = [
            [cgutils.alloca_once(builder, self.floats) for _ in range(2)] for _ in range(rows)
        ]

    def load(self, address: Any, element: Any, size: int, offset: Any = 0) -> Any:
        """This pass's lanes of the 16 elements at `address + offset`."""
        b, kind = self.builder, ir.VectorType(element, self.width)
        moved = b.add(I64(offset) if isinstance(offset, int) else offset, I64(self.first * size))
        return b.load(at(b, address, kind, moved), align=size)

    def load_floats(self, form: int, address: Any, offset: Any = 0) -> Any:
        if form == FLOAT32:
            return self.load(address, F32, 4, offset)
        return self.builder.fpext(self.load(address, ir.HalfType(), 2, offset), self.floats)

    def load_fp8(self, address: Any, offset: Any) -> Any:
        """E4M3, read with float16's exponent bias, which leaves it 256 times too small."""
        b = self.builder
        wide = b.sext(self.load(address, I8, 1, offset), ir.VectorType(I16, self.width))
        bits = b.and_(b.shl(wide, constant(wide, 7)), constant(wide, ~0x4000))
        return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), self.width)), self.floats)

    def start(self, bias: Any = None) -> None:
        for half in range(2):
            value = self.floats(None) if bias is None else self.load(bias, F32, 4, half * 4 * LANES)
            for sums in self.sums:
                self.builder.store(value, sums[half])

    def resume(self, out: Any) -> None:
        """Start from the sums at `out`, which is `[rows][32]`."""
        for row, sums in enumerate(self.sums):
            for half, total in enumerate(sums):
                self.builder.store(self.load(out, F32, 4, 4 * (row * PANEL + half * LANES)), total)

    def accumulate(self, x: Any, step: Any, columns: list[Any]) -> None:
        """Add `x[row][step] * columns` to each row's sums. `x` is the address of a chunk."""
        b = self.builder
        for row, sums in enumerate(self.sums):
            offset = b.add(b.mul(step, I64(4)), I64(row * 4 * LANES))
            factor = spread(b, b.load(at(b, x, F32, offset)), self.width)
            for total, column in zip(sums, columns, strict=True):
                b.store(emit_fma(b, factor, column, b.load(total)), total)

    def chunk_of(self, x: Any, chunk: Any) -> Any:
        return advanced(self.builder, x, chunk, self.rows * 4 * LANES)

    def finish(self, out: Any, row_bytes: Any, half_bytes: int = 4 * LANES) -> None:
        b = self.builder
        for row, sums in enumerate(self.sums):
            for half, total in enumerate(sums):
                offset = advanced(b, I64(half * half_bytes + 4 * self.first), row_bytes, row)
                b.store(b.load(total), at(b, out, self.floats, offset), align=4)


def advanced(builder: Any, base: Any, count: Any, size: Any) -> Any:
    """IR: base + count * size"""
    return builder.add(base, builder.mul(count, I64(size) if isinstance(size, int) else size))


def each_height(builder: Any, rows: Any, tallest: int) -> Iterator[int]:
    """Emit the caller's code for every height, and a jump to that for `rows`."""
    done = builder.append_basic_block("tile.done")
    switch = builder.switch(rows, done)
    for height in range(1, tallest + 1):
        block = builder.append_basic_block(f"tile.{height}")
        switch.add_case(I64(height), block)
        builder.position_at_end(block)
        yield height
        builder.branch(done)
    builder.position_at_end(done)


def passes_of(builder: Any, height: int) -> list[Tile]:
    width = LANES if height <= TARGET.rows_in_one_pass else LANES // 2
    return [Tile(builder, height, first, width) for first in range(0, LANES, width)]


def for_each_height(builder: Any, rows: Any, tallest: int, emit: Callable[[Tile], None]) -> None:
    """Emit the passes of a tile of `rows`, one after the other."""
    for height in each_height(builder, rows, tallest):
        for tile in passes_of(builder, height):
            emit(tile)


@contextmanager
def loop(builder: Any, count: Any) -> Iterator[Any]:
    """A loop that stays rolled: unrolled, the tiles outgrow the processor's decoded-code cache."""
    with cgutils.for_range(builder, I64(count) if isinstance(count, int) else count) as running:
        yield running.index
        latch = builder.block
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    # A loop's metadata must begin with a reference to itself.
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, hint)
    latch.terminator.set_metadata("llvm.loop", node)


class Lookahead:
    """Prefetches from `start` onwards, `pace` bytes further for each line that a tile reads.

    It does so at each of `offsets` from there.
    """

    def __init__(self, builder: Any, start: Any, pace: Any, offsets: Sequence[Any] = (0,)) -> None:
        self._builder, self._pace, self._offsets = builder, pace, offsets
        self._next = cgutils.alloca_once(builder, I64)
        builder.store(start, self._next)

    def lines_read(self, count: int) -> None:
        b = self._builder
        for _ in range(count):
            for offset in self._offsets:
                emit_prefetch(b, at(b, b.load(self._next), F32, offset))
            b.store(b.add(b.load(self._next), self._pace), self._next)


def constant(vector: Any, value: int) -> Any:
    """IR: `value` in every lane of a vector like this one."""
    return vector.type([value] * vector.type.count)
