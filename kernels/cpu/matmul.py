"""Products with packed matrices. A task multiplies one part of the arranged rows by one panel."""

import numpy as np
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.cpu import simd
from triolet.kernels.cpu.arranging import (
    ARRANGED,
    COMMON,
    PAIRS,
    ROW_BYTES,
    ROWS,
    TALLEST,
    arrange,
    arranged_row_bytes,
    pair_at,
    part_at,
)
from triolet.kernels.cpu.block_tiles import block_tile
from triolet.kernels.cpu.compiling import Pointer, Task, compiled
from triolet.kernels.cpu.float_tiles import float_tile
from triolet.kernels.cpu.int16_tiles import LINE, LONG_GROUP, ROW_GROUP_BYTES, STRIP, int16_tile
from triolet.kernels.cpu.integer_tiles import SCALE_BYTES, integer_tile
from triolet.kernels.cpu.native import pointer, prefetch
from triolet.kernels.cpu.packing import Panels
from triolet.kernels.cpu.planes import PLANES
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, load, store, store_before
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import FIRST_BLOCK_FORM, INT8, INT16, PANEL
from triolet.kernels.interface import Routing

ROW_BLOCK_BYTES = 400_000  # of arranged rows, which should stay in L2 while the panels stream by
FEWEST_BLOCK_ROWS = 48  # below this, streaming the panels again costs more than L2 misses do
STREAM_AHEAD = 2048  # bytes to prefetch ahead when a panel is read only once

OUT, OUTPUTS, OUT_WIDTH, BIAS = range(COMMON, COMMON + 4)
WEIGHTS, PANELS, PANEL_BYTES, GROUPS, CHUNKS, PLANE, SCALES = range(COMMON + 4, COMMON + 11)


def matmul(
    out: Tensor, x: Tensor, matrix: Panels, routing: Routing | None, arranged: Tensor
) -> list[Operation]:
    rows, row_bytes, is_integer = out.shape[0], arranged_row_bytes(matrix), matrix.form >= INT8
    tallest = TARGET.integer_rows if is_integer and matrix.form != INT16 else TARGET.float_rows
    experts, panels, panel_bytes = matrix.data.shape
    if routing is None:
        parts = ceil_div(rows, max(FEWEST_BLOCK_ROWS, ROW_BLOCK_BYTES // row_bytes))
        longest, starts, pairs = ceil_div(rows, parts), None, None
    else:
        parts, longest = min(experts, rows), routing.experts.shape[0]
        starts, pairs = routing.starts, routing.pairs
    common = arranged, row_bytes, rows, parts, tallest, experts, starts, pairs
    result = out, matrix.outputs, out.stride(0), matrix.bias
    weights = matrix.data, panels, panel_bytes, matrix.groups, matrix.group // LANES
    arguments = (*common, *result, *weights, matrix.plane, matrix.scales)
    if matrix.form == INT16:
        multiply, scratch = compiled(_multiply_int16), longest * LINE
    else:
        multiply, scratch = compiled(_multiply, matrix.form), 4 * tallest * PANEL
    return [
        arrange(common, x, matrix, rows, parts, ceil_div(longest, tallest)),
        Operation(multiply, parts * panels, arguments, scratch),
    ]


def _multiply(form: int) -> Task:
    is_block, in_planes = form >= FIRST_BLOCK_FORM, form in SCALE_BYTES
    one_pass = TARGET.integer_rows if in_planes else TARGET.rows_in_one_pass
    lead, scale_bytes = STREAM_AHEAD // (PLANES if in_planes else 1), SCALE_BYTES.get(form, 0)

    def task(args: Pointer, index: int, scratch: int) -> None:
        out, outputs = args[OUT], args[OUTPUTS]
        panels, panel_bytes, plane = args[PANELS], args[PANEL_BYTES], args[PLANE]
        groups, chunks, width = args[GROUPS], args[CHUNKS], args[OUT_WIDTH]
        expert, base, rows = part_at(args, index // panels)
        if rows == 0:
            return
        panel, tiles = index % panels, (rows + args[TALLEST] - 1) // args[TALLEST]
        weights, column = args[WEIGHTS] + (expert * panels + panel) * panel_bytes, panel * PANEL
        bias = args[BIAS] + 4 * (expert * panels * PANEL + column)
        prefetch(pointer(bias, np.float32), 2 * PANEL)
        prefetch(pointer(bias, np.float32), 2 * PANEL + LANES)
        # The tiles share the fetching of the next panel, so that memory is busy all the time.
        passes = tiles * (1 if (rows + tiles - 1) // tiles <= one_pass else 2)
        pace = (63 + passes) // passes
        ahead = weights + (lead if passes == 1 else panel_bytes)
        is_direct = column + PANEL <= outputs and not args[PAIRS]
        first = base
        for tile in range(tiles):
            height = base + rows * (tile + 1) // tiles - first
            x = args[ARRANGED] + first * args[ROW_BYTES]
            target = out + 4 * (first * width + column) if is_direct else scratch
            stride = 4 * (width if is_direct else PANEL)
            if is_block:
                block_tile(form, target, stride, x, height, weights, groups, bias, ahead, pace)
            elif in_planes:
                own = args[SCALES] + (expert * panels + panel) * groups * scale_bytes
                integer_tile(
                    form, target, stride, x, height, weights, groups, bias, ahead, pace, plane, own
                )
            else:
                float_tile(
                    form, target, stride, x, height, weights, groups, chunks, bias, ahead, pace
                )
            for row in range(0 if is_direct else height):
                result = row_of(out, pair_at(args, first + row), width)
                for half in (0, LANES):
                    vector = load(pointer(scratch, np.float32), row * PANEL + half)
                    store_before(result, column + half, outputs, vector)
            ahead += panel_bytes // tiles
            first += height

    return task


def _multiply_int16() -> Task:
    group_lines = LONG_GROUP // 2 // PLANES  # in each plane

    def task(args: Pointer, index: int, scratch: int) -> None:
        panels, lines, plane = args[PANELS], args[PANEL_BYTES] // (4 * PANEL), args[PLANE]
        expert, base, rows = part_at(args, index // panels)
        if rows == 0:
            return
        panel, tiles = index % panels, (rows + args[TALLEST] - 1) // args[TALLEST]
        (lowest, taller), pace = divmod(rows, tiles), (63 + tiles) // tiles
        share = pace * LINE // 64  # of each line's bytes, that one tile fetches
        # The tiles share the fetching of the next group.
        lead = STREAM_AHEAD // PLANES + group_lines * (LINE - share)
        sums, biases = pointer(scratch, np.float32), row_of(args[BIAS], expert, panels * PANEL)
        scales = row_of(args[SCALES], expert, panels * PANEL)
        weights = args[WEIGHTS] + (expert * panels + panel) * args[PANEL_BYTES]
        for column in range(panel * PANEL, (panel + 1) * PANEL, STRIP):
            for lane in range(column, column + STRIP, LANES):
                prefetch(biases, lane)
                prefetch(scales, lane)
            for place in range(0, rows * STRIP, LANES):
                store(sums, place, simd.splat(0.0))
            groups = args[ARRANGED] + base * ROW_GROUP_BYTES
            for line in range(0, lines, group_lines):
                count, first = min(group_lines, lines - line), 0
                for tile in range(tiles):
                    height, x = lowest + (tile < taller), groups + first * ROW_GROUP_BYTES
                    into, ahead = scratch + first * LINE, weights + lead + tile * count * share
                    int16_tile(into, x, height, weights, count, ahead, pace, plane)
                    for row in range(first, first + height if line + count == lines else 0):
                        own = row_of(args[OUT], pair_at(args, base + row), args[OUT_WIDTH])
                        for lane in range(column, column + STRIP, LANES):
                            total = load(sums, row * STRIP + lane - column)
                            vector = simd.fma(total, load(scales, lane), load(biases, lane))
                            store_before(own, lane, args[OUTPUTS], vector)
                    first += height
                weights += count * LINE
                groups += args[ROWS] * ROW_GROUP_BYTES

    return task
