"""The register tiles of attention."""

from typing import Any

from llvmlite import ir
from numba import types

from triolet.kernels.cpu.float_tiles import FP8_GAIN
from triolet.kernels.cpu.kv_cache import ELEMENT_BYTES, KEY_SCALES, LARGEST_CODES, VALUE_SCALES
from triolet.kernels.cpu.native import F32, I8, I32, I64, at, emit_prefetch, primitive
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import (
    FLOAT32,
    PANEL,
    SCALED_FP8,
    SCALED_INT8,
    Tile,
    advanced,
    for_each_height,
    loop,
)


def gain_of(form: int) -> float:
    """What a cache's scales must be multiplied by, to make up for how its codes are read."""
    return float(FP8_GAIN if form == SCALED_FP8 else 1)


def _load(tile: Tile, form: int, address: Any, offset: Any) -> Any:
    b = tile.builder
    if form == SCALED_INT8:
        return b.sitofp(tile.load(address, I8, 1, offset), tile.floats)
    if form == SCALED_FP8:
        return tile.load_fp8(address, offset)
    return tile.load_floats(form, address, offset)


def _least(b: Any, one: Any, other: Any) -> Any:
    return b.select(b.icmp_signed("<", one, other), one, other)


@primitive
def score_tile(form: Any, *_: Any) -> Any:
    """out[2][rows][16] = queries @ keys, for two blocks of keys, each `[depth][16]`."""
    line_bytes = LANES * ELEMENT_BYTES[form.literal_value]

    def emit(b: Any, _: Any, *arguments: Any) -> None:
        out, queries, rows, chunks, first_keys, second_keys, first_ahead, second_ahead = arguments

        def emit_tile(tile: Tile) -> None:
            tile.start()
            if form.literal_value in LARGEST_CODES:
                for ahead in (first_ahead, second_ahead):
                    emit_prefetch(b, at(b, ahead, F32, KEY_SCALES))
                    emit_prefetch(b, at(b, ahead, F32, VALUE_SCALES))
            # Two passes share the fetching, so that memory is busy in both.
            own = (first_ahead, second_ahead)[tile.first // 8 : (tile.first + tile.width) // 8]
            with loop(b, chunks) as chunk, loop(b, LANES // 2) as pair:
                for part in range(2):
                    step = advanced(b, I64(part), pair, 2)
                    offset = b.mul(advanced(b, step, chunk, LANES), I64(line_bytes))
                    for ahead in own if part * line_bytes % 64 == 0 else ():
                        emit_prefetch(b, at(b, ahead, F32, offset))
                    columns = [
                        _load(tile, form.literal_value, keys, offset)
                        for keys in (first_keys, second_keys)
                    ]
                    tile.accumulate(tile.chunk_of(queries, chunk), step, columns)
            tile.finish(out, I64(4 * LANES), half_bytes=tile.rows * 4 * LANES)

        for_each_height(b, rows, TARGET.float_rows, emit_tile)

    return types.void, emit


@primitive
def value_tile(form: Any, *_: Any) -> Any:
    """out[rows][32] += shares @ values over `length` positions. A block of values is `[16][32]`.

    Each is `panel` bytes past one of `blocks`. Those of `upcoming` are fetched meanwhile.
    """
    half_bytes = LANES * ELEMENT_BYTES[form.literal_value]

    def emit(b: Any, _: Any, *arguments: Any) -> None:
        out, shares, rows, length, panel, blocks, upcoming = arguments

        def emit_tile(tile: Tile) -> None:
            tile.resume(out)
            with loop(b, b.lshr(b.add(length, I64(LANES - 1)), I64(4))) as index:
                block, ahead = (
                    b.add(b.load(b.gep(each, [index])), panel) for each in (blocks, upcoming)
                )
                # Two passes share the fetching, so that memory is busy in both.
                ahead = b.add(ahead, I64(tile.first * 2 * half_bytes))
                pace = 2 * half_bytes * tile.width // LANES
                # Slots past the end may hold NaN, which a share of zero would not cancel.
                with loop(b, _least(b, advanced(b, length, index, -LANES), I64(LANES))) as step:
                    line = b.mul(step, I64(2 * half_bytes))
                    emit_prefetch(b, at(b, advanced(b, ahead, step, pace), F32))
                    columns = [
                        _load(tile, form.literal_value, block, b.add(line, I64(offset)))
                        for offset in (0, half_bytes)
                    ]
                    tile.accumulate(tile.chunk_of(shares, index), step, columns)
            tile.finish(out, I64(4 * PANEL))

        for_each_height(b, rows, TARGET.float_rows, emit_tile)

    return types.void, emit


@primitive
def transpose(form: Any, *_: Any) -> Any:
    """out[16 positions][32] = 32 lines of a block's keys, in float32."""
    line_bytes = LANES * ELEMENT_BYTES[form.literal_value]

    def emit(b: Any, _: Any, out: Any, keys: Any) -> None:
        tile = Tile(b, 0, 0, LANES)
        zips = [
            ir.VectorType(I32, LANES)([first + i // 2 + i % 2 * LANES for i in range(LANES)])
            for first in (0, LANES // 2)
        ]
        with loop(b, 2) as half:
            source = advanced(b, keys, half, LANES * line_bytes)
            lines = [_load(tile, form.literal_value, source, i * line_bytes) for i in range(LANES)]
            for _ in range(4):  # each round turns the 8 bits of an element's place by one
                pairs = zip(lines[: LANES // 2], lines[LANES // 2 :], strict=True)
                lines = [b.shuffle_vector(*pair, mask) for pair in pairs for mask in zips]
            for position, line in enumerate(lines):
                offset = advanced(b, I64(4 * PANEL * position), half, 4 * LANES)
                b.store(line, at(b, out, tile.floats, offset), align=4)

    return types.void, emit


@primitive
def latent_tile(*_: Any) -> Any:
    """out[rows][32] += shares @ values, which are float32 `[length][32]`."""

    def emit(b: Any, out: Any, shares: Any, rows: Any, length: Any, values: Any) -> None:
        def emit_tile(tile: Tile) -> None:
            tile.resume(out)
            with loop(b, b.lshr(b.add(length, I64(LANES - 1)), I64(4))) as index:
                block = advanced(b, values, index, 4 * LANES * PANEL)
                with loop(b, _least(b, advanced(b, length, index, -LANES), I64(LANES))) as step:
                    line = advanced(b, block, step, 4 * PANEL)
                    columns = [tile.load_floats(FLOAT32, line, 4 * first) for first in (0, LANES)]
                    tile.accumulate(tile.chunk_of(shares, index), step, columns)
            tile.finish(out, I64(4 * PANEL))

        for_each_height(b, rows, TARGET.float_rows, emit_tile)

    return types.void, emit
