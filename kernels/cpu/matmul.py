"""Products with packed matrices, and lookups in them."""

import numpy as np
from torch import Tensor

from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.integer_tiles import (
    GROUP,
    GROUP_BYTES,
    OFFSET,
    ROW_GROUP_BYTES,
    integer_tile,
)
from triolet.kernels.cpu.native import as_float, half_to_float, pointer, shifted
from triolet.kernels.cpu.packing import Panels
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.simd import LANES, load_before, store
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import BFLOAT16, FLOAT16, INT8, PANEL, float_tile

ROW_BLOCK_BYTES = 400_000  # of arranged rows, which should stay in L2 while the panels stream by
FEWEST_BLOCK_ROWS = 48  # below this, streaming the panels again costs more than L2 misses do
STREAM_AHEAD = 4096  # bytes to prefetch ahead when a panel is read only once


def arranged_row_bytes(matrix: Panels) -> int:
    if matrix.form == INT8:
        return -(-matrix.inputs // GROUP) * ROW_GROUP_BYTES
    return -(-matrix.inputs // LANES) * LANES * 4


def matmul(out: Tensor, x: Tensor, matrix: Panels, arranged: Tensor) -> list[Operation]:
    """Two operations: arrange the rows as tiles, in `arranged`; then multiply."""
    rows, row_bytes = x.shape[0], arranged_row_bytes(matrix)
    integer = matrix.form == INT8
    tiles = -(-rows // (TARGET.integer_rows if integer else TARGET.float_rows))
    blocks = -(-rows // max(FEWEST_BLOCK_ROWS, ROW_BLOCK_BYTES // row_bytes))
    panels, panel_bytes = matrix.data.shape
    tiling = (arranged, row_bytes, rows, tiles)
    arrange = compiled(_quantize_rows if integer else _arrange_rows)
    product = (out, matrix.outputs, matrix.data, panels, panel_bytes, matrix.bias, blocks)
    return [
        Operation(arrange, tiles, (*tiling, x, matrix.inputs)),
        Operation(compiled(_multiply, matrix.form), blocks * panels, (*tiling, *product), 4096),
    ]


@inline
def _tile_rows(args: Pointer, tile: int) -> tuple[int, int]:
    """A tile's first row and its height. Heights differ by one at most."""
    rows, tiles = args[2], args[3]
    first = rows * tile // tiles
    return first, rows * (tile + 1) // tiles - first


def _arrange_rows() -> Task:
    def task(args: Pointer, tile: int, _: int) -> None:
        first, height = _tile_rows(args, tile)
        target, inputs = pointer(args[0] + first * args[1], np.float32), args[5]
        for row in range(height):
            x = shifted(pointer(args[4], np.float32), (first + row) * inputs)
            for start in range(0, inputs, LANES):
                store(target, start * height + row * LANES, load_before(x, start, inputs, 0.0))

    return task


def _quantize_rows() -> Task:
    def task(args: Pointer, tile: int, _: int) -> None:
        first, height = _tile_rows(args, tile)
        inputs = args[5]
        for row in range(height):
            x = shifted(pointer(args[4], np.float32), (first + row) * inputs)
            target = args[0] + first * args[1] + row * ROW_GROUP_BYTES
            for start in range(0, inputs, GROUP):
                low = load_before(x, start, inputs, 0.0)
                high = load_before(x, start + LANES, inputs, 0.0)
                peak = simd.largest(simd.larger(simd.absolute(low), simd.absolute(high)))
                inverse = np.float32(127) / max(peak, np.float32(1e-30))
                low, high = simd.rounded(low * inverse), simd.rounded(high * inverse)
                code_sum = simd.total(low + high)
                store(pointer(target, np.int8), 0, simd.larger(low, -127.0))
                store(pointer(target, np.int8), LANES, simd.larger(high, -127.0))
                # Codes cannot hold a NaN, so it goes on through the scale.
                finite = code_sum == code_sum
                pointer(target + GROUP, np.float32)[0] = (
                    peak / np.float32(127) if finite else np.nan
                )
                pointer(target + GROUP, np.int32)[1] = -OFFSET * int(code_sum) if finite else 0
                target += height * ROW_GROUP_BYTES

    return task


def _multiply(form: int) -> Task:
    unit_bytes = ROW_GROUP_BYTES if form == INT8 else 4 * LANES

    def task(args: Pointer, index: int, scratch: int) -> None:
        row_bytes, tiles, outputs = args[1], args[3], args[5]
        panels, panel_bytes, blocks = args[7], args[8], args[10]
        block, column = index // panels, index % panels * PANEL
        weights, bias = args[6] + index % panels * panel_bytes, args[9] + 4 * column
        first_tile, end_tile = tiles * block // blocks, tiles * (block + 1) // blocks
        # The tiles share the fetching of the next panel, so that memory is busy all the time.
        count = end_tile - first_tile
        pace = (63 + count) // count
        ahead = weights + (STREAM_AHEAD if count == 1 else panel_bytes)
        whole = column + PANEL <= outputs
        for tile in range(first_tile, end_tile):
            first, height = _tile_rows(args, tile)
            x, out = args[0] + first * row_bytes, args[4] + 4 * (first * outputs + column)
            target, stride = (out, 4 * outputs) if whole else (scratch, 4 * PANEL)
            units = row_bytes // unit_bytes
            if form == INT8:
                integer_tile(target, stride, x, height, weights, units, bias, ahead, pace)
            else:
                float_tile(form, target, stride, x, height, weights, units, bias, ahead, pace)
            ahead += panel_bytes // count
            if not whole:
                for row in range(height):
                    for lane in range(outputs - column):
                        value = pointer(scratch, np.float32)[row * PANEL + lane]
                        pointer(out, np.float32)[row * outputs + lane] = value

    return task


def embed(out: Tensor, table: Panels, tokens: Tensor, scale: float) -> Operation:
    arguments = (out, table.inputs, table.data, table.data.shape[1], tokens, float(scale))
    return Operation(compiled(_embed, table.form), out.shape[0], arguments)


def _embed(form: int) -> Task:
    def task(args: Pointer, row: int, _: int) -> None:
        inputs, token = args[1], pointer(args[4], np.int32)[row]
        out = shifted(pointer(args[0], np.float32), row * inputs)
        panel, column = args[2] + token // PANEL * args[3], token % PANEL
        halves = pointer(panel, np.uint16)
        for depth in range(inputs):
            if form == INT8:
                group = panel + depth // GROUP * GROUP_BYTES
                stored = pointer(group, np.uint8)[
                    (depth % GROUP // 4 * PANEL + column) * 4 + depth % 4
                ]
                scale = half_to_float(pointer(group + GROUP * PANEL, np.uint16)[column])
                value = np.float32(np.int8(stored ^ OFFSET)) * scale
            elif form == BFLOAT16:
                value = as_float(halves[depth * PANEL + column % LANES * 2 + column // LANES] << 16)
            elif form == FLOAT16:
                value = half_to_float(halves[depth * PANEL + column])
            else:
                value = pointer(panel, np.float32)[depth * PANEL + column]
            out[depth] = value * as_float(args[5])

    return task
