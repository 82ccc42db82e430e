"""Register tiles: a few rows times a panel of 32 columns, written in LLVM IR.

Matmuls, attention scores and attention values are all this one loop. Each output is a single chain
of fused multiply-adds in order of depth, whatever the tile's height, which is why a row gets the
same bits in any batch.

The rows come in chunks of 16 along the depth: `x[chunk][row][16]`. Every load of them then has a
constant displacement, and no power-of-two stride crowds one set of the cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from triolet.kernels.cpu.native import F32, I32, I64, at, emit_prefetch, primitive
from triolet.kernels.cpu.simd import LANES, emit_fma, spread
from triolet.kernels.cpu.target import TARGET

PANEL = 2 * LANES
FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)
ELEMENT_BYTES = (4, 2, 2, 1)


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

    def start(self, bias: Any = None) -> None:
        for half in range(2):
            value = self.floats(None) if bias is None else self.load(bias, F32, 4, half * 4 * LANES)
            for sums in self.sums:
                self.builder.store(value, sums[half])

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


def for_each_height(
    builder: Any, rows: Any, tallest: int, emit: Callable[[Tile], None], whole_up_to: int = 2
) -> None:
    """Emit a tile of every height, and a jump to the one for `rows`."""
    done = builder.append_basic_block("tile.done")
    switch = builder.switch(rows, done)
    for height in range(1, tallest + 1):
        block = builder.append_basic_block(f"tile.{height}")
        switch.add_case(I64(height), block)
        builder.position_at_end(block)
        # With narrow registers a tall tile takes two passes. A low one needs the whole panel, to
        # have enough independent sums.
        width = LANES if TARGET.wide or height <= whole_up_to else LANES // 2
        for first in range(0, LANES, width):
            emit(Tile(builder, height, first, width))
        builder.branch(done)
    builder.position_at_end(done)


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


def _weight_columns(tile: Tile, form: int, line: Any) -> list[Any]:
    if form != BFLOAT16:
        return [tile.load_floats(form, line, half * LANES * ELEMENT_BYTES[form]) for half in (0, 1)]
    # A word holds column j in its low half and column j + 16 in its high half.
    b, words = tile.builder, tile.load(line, I32, 4)
    low = b.shl(words, words.type([16] * tile.width))
    high = b.and_(words, words.type([-(1 << 16)] * tile.width))
    return [b.bitcast(low, tile.floats), b.bitcast(high, tile.floats)]


@primitive
def float_tile(form: Any, *_: Any) -> Any:
    """out[rows][32] = bias + x @ panel. For each line read, it prefetches `pace` bytes further."""
    line_bytes = PANEL * ELEMENT_BYTES[form.literal_value]

    def emit(b: Any, _: Any, *arguments: Any) -> None:
        out, row_bytes, x, rows, panel, chunks, bias, ahead, pace = arguments

        def emit_tile(tile: Tile) -> None:
            tile.start(bias)
            with loop(b, chunks) as chunk, loop(b, LANES // 4) as quarter:
                for part in range(4):
                    step = advanced(b, I64(part), quarter, 4)
                    depth = advanced(b, step, chunk, LANES)
                    for line in range(line_bytes // 64 if tile.first == 0 else 0):
                        lines = advanced(b, I64(line), depth, line_bytes // 64)
                        emit_prefetch(b, at(b, ahead, F32, b.mul(lines, pace)))
                    weights = advanced(b, panel, depth, line_bytes)
                    columns = _weight_columns(tile, form.literal_value, weights)
                    tile.accumulate(tile.chunk_of(x, chunk), step, columns)
            tile.finish(out, row_bytes)

        for_each_height(b, rows, TARGET.float_rows, emit_tile)

    return types.void, emit


@primitive
def score_tile(form: Any, *_: Any) -> Any:
    """out[2][rows][16] = queries @ keys, for two blocks of keys, each `[depth][16]`."""
    line_bytes = LANES * ELEMENT_BYTES[form.literal_value]

    def emit(b: Any, _: Any, *arguments: Any) -> None:
        out, queries, rows, chunks, first_keys, second_keys, first_ahead, second_ahead = arguments

        def emit_tile(tile: Tile) -> None:
            tile.start()
            with loop(b, chunks) as chunk, loop(b, LANES // 2) as pair:
                for part, ahead in enumerate((first_ahead, second_ahead)):
                    step = advanced(b, I64(part), pair, 2)
                    offset = b.mul(advanced(b, step, chunk, LANES), I64(line_bytes))
                    emit_prefetch(b, at(b, ahead, F32, offset))
                    columns = [
                        tile.load_floats(form.literal_value, keys, offset)
                        for keys in (first_keys, second_keys)
                    ]
                    tile.accumulate(tile.chunk_of(queries, chunk), step, columns)
            tile.finish(out, I64(4 * LANES), half_bytes=tile.rows * 4 * LANES)

        for_each_height(b, rows, TARGET.float_rows, emit_tile)

    return types.void, emit


@primitive
def value_tile(form: Any, *_: Any) -> Any:
    """out[rows][32] = shares @ values over `length` positions. A block of values is `[16][32]`."""
    half_bytes = LANES * ELEMENT_BYTES[form.literal_value]

    def emit(b: Any, _: Any, *arguments: Any) -> None:
        out, shares, rows, length, values, block_bytes, table = arguments
        blocks = b.lshr(b.add(length, I64(LANES - 1)), I64(4))

        def least(one: Any, other: Any) -> Any:
            return b.select(b.icmp_signed("<", one, other), one, other)

        def block_at(index: Any) -> Any:
            block = b.sext(b.load(b.gep(table, [index])), I64)
            return advanced(b, values, block, block_bytes)

        def emit_tile(tile: Tile) -> None:
            tile.start()
            with loop(b, blocks) as index:
                block = block_at(index)
                ahead = block_at(least(b.add(index, I64(2)), b.sub(blocks, I64(1))))
                # Slots past the end may hold NaN, which a share of zero would not cancel.
                with loop(b, least(advanced(b, length, index, -LANES), I64(LANES))) as step:
                    line = b.mul(step, I64(2 * half_bytes))
                    emit_prefetch(b, at(b, ahead, F32, line))
                    columns = [
                        tile.load_floats(form.literal_value, block, b.add(line, I64(offset)))
                        for offset in (0, half_bytes)
                    ]
                    tile.accumulate(tile.chunk_of(shares, index), step, columns)
            tile.finish(out, I64(4 * PANEL))

        for_each_height(b, rows, TARGET.float_rows, emit_tile)

    return types.void, emit
