"""The register tiles of attention."""

from typing import Any

from numba import types

from triolet.kernels.cpu.native import F32, I64, at, emit_prefetch, primitive
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import ELEMENT_BYTES, PANEL, Tile, advanced, for_each_height, loop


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
