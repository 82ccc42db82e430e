"""Products with packed matrices: first the rows are arranged as tiles, then they are multiplied.

The rows fall into parts, each of which streams through a whole matrix. For a dense matrix the
parts are blocks that fit the cache; for experts, each is the rows of one expert that has any.
"""

import numpy as np
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.cpu import simd
from triolet.kernels.cpu.block_tiles import block_tile
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.float_tiles import float_tile
from triolet.kernels.cpu.int16_tiles import (
    LINE,
    LONG_GROUP,
    ROW_GROUP_BYTES,
    STRIP,
    int16_tile,
    round_group,
)
from triolet.kernels.cpu.integer_tiles import (
    GROUP,
    SCALE_BYTES,
    code_offset,
    integer_tile,
    row_group_bytes,
    run_of,
)
from triolet.kernels.cpu.native import address_of, pointer, prefetch, shifted
from triolet.kernels.cpu.packing import Panels
from triolet.kernels.cpu.planes import PLANES
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, load, load_before, store, store_before
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import FIRST_BLOCK_FORM, FLOAT32, INT8, INT16, PANEL
from triolet.kernels.interface import Routing

ROW_BLOCK_BYTES = 400_000  # of arranged rows, which should stay in L2 while the panels stream by
FEWEST_BLOCK_ROWS = 48  # below this, streaming the panels again costs more than L2 misses do
STREAM_AHEAD = 2048  # bytes to prefetch ahead when a panel is read only once

# The arguments that both operations begin with, and how many they are.
ARRANGED, ROW_BYTES, ROWS, PARTS, TALLEST, EXPERTS, STARTS, PAIRS, COMMON = range(9)
# Those that follow them when rows are arranged, and when they are multiplied.
TILES, X, INPUTS, PAIRS_PER_ROW, ORDER, CODE_OFFSET, X_WIDTH = range(COMMON, COMMON + 7)
OUT, OUTPUTS, WEIGHTS, PANELS = range(COMMON, COMMON + 4)
PANEL_BYTES, GROUPS, CHUNKS, BIAS, OUT_WIDTH, PLANE, SCALES, AHEAD = range(COMMON + 4, COMMON + 12)


def arranged_row_bytes(matrix: Panels) -> int:
    inputs = matrix.groups * matrix.group
    if matrix.form == INT16:
        return ceil_div(inputs, LONG_GROUP) * ROW_GROUP_BYTES
    return inputs // GROUP * row_group_bytes(matrix.form) if matrix.form >= INT8 else 4 * inputs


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
    tiles = ceil_div(longest, tallest)
    common = (arranged, row_bytes, rows, parts, tallest, experts, starts, pairs)
    reading = (matrix.order, code_offset(matrix.form), x.shape[1])
    source = (tiles, x, matrix.inputs, rows // x.shape[0], *reading)
    weights = (matrix.data, panels, panel_bytes, matrix.groups, matrix.group // LANES, matrix.bias)
    product = (
        *common,
        out,
        matrix.outputs,
        *weights,
        out.stride(0),
        matrix.plane,
        matrix.scales,
        512 if matrix.plane else STREAM_AHEAD,
    )
    if matrix.form == INT16:
        arrange = Operation(compiled(_arrange_int16), rows, (*common, *source))
        multiply, scratch = compiled(_multiply_int16), longest * LINE
    else:
        kernel = compiled(_arrange, min(matrix.form, FIRST_BLOCK_FORM) if is_integer else FLOAT32)
        arrange = Operation(kernel, parts * tiles, (*common, *source), 4 * matrix.inputs)
        multiply, scratch = compiled(_multiply, matrix.form), 4 * tallest * PANEL
    return [arrange, Operation(multiply, parts * panels, product, scratch)]


@inline
def _part(args: Pointer, part: int) -> tuple[int, int, int]:
    """Its expert, its first row and its number of rows."""
    if not args[STARTS]:
        first = args[ROWS] * part // args[PARTS]
        return 0, first, args[ROWS] * (part + 1) // args[PARTS] - first
    starts = pointer(args[STARTS], np.int32)
    for expert in range(args[EXPERTS]):
        if starts[expert] < starts[expert + 1]:
            if part == 0:
                return expert, int(starts[expert]), int(starts[expert + 1] - starts[expert])
            part -= 1
    return 0, 0, 0


@inline
def _pair_at(args: Pointer, row: int) -> int:
    return int(pointer(args[PAIRS], np.int32)[row]) if args[PAIRS] else row


@inline
def _quantize_row(
    codes: Pointer, stride: int, x: Pointer, inputs: int, offset: int, for_blocks: bool
) -> None:
    """`stride` counts codes, which are of whichever type the pointer is."""
    for start in range(0, inputs, GROUP):
        low, high = load_before(x, start, inputs, 0.0), load_before(x, start + LANES, inputs, 0.0)
        peak = simd.largest(simd.larger(simd.absolute(low), simd.absolute(high)))
        inverse = np.float32(127) / max(peak, np.float32(1e-30))
        low, high = simd.rounded(low * inverse), simd.rounded(high * inverse)
        code_sum = simd.total(low + high)
        store(codes, 0, simd.larger(low, -127.0))
        store(codes, LANES, simd.larger(high, -127.0))
        # Codes cannot hold a NaN, so it goes on through the scale.
        is_nan, after = np.isnan(code_sum), address_of(codes, GROUP)
        floats, scale = pointer(after, np.float32), peak / np.float32(127)
        floats[0] = code_sum if is_nan else scale
        if for_blocks:
            low_sum = simd.total(low)
            floats[1], floats[2] = scale * code_sum, scale * low_sum
            floats[3] = scale * (code_sum - low_sum)
        else:
            pointer(after, np.int32)[1] = 0 if is_nan else -offset * int(code_sum)
        codes = shifted(codes, stride)


def _arrange(form: int) -> Task:
    is_integer, is_block, group_bytes = (
        form >= INT8,
        form >= FIRST_BLOCK_FORM,
        row_group_bytes(form),
    )
    code, code_bytes = (np.int16, 2) if run_of(form) == 2 else (np.int8, 1)

    def task(args: Pointer, index: int, scratch: int) -> None:
        expert, base, rows = _part(args, index // args[TILES])
        tile, tiles = index % args[TILES], (rows + args[TALLEST] - 1) // args[TALLEST]
        if tile >= tiles:
            return
        # Heights differ by one at most.
        first = base + rows * tile // tiles
        height = base + rows * (tile + 1) // tiles - first
        target, inputs = args[ARRANGED] + first * args[ROW_BYTES], args[INPUTS]
        for row in range(height):
            x = row_of(args[X], _pair_at(args, first + row) // args[PAIRS_PER_ROW], args[X_WIDTH])
            if args[ORDER]:
                order = shifted(pointer(args[ORDER], np.int32), expert * inputs)
                for column in range(inputs):
                    pointer(scratch, np.float32)[column] = x[order[column]]
                x = pointer(scratch, np.float32)
            if is_integer:
                own = pointer(target + row * group_bytes, code)
                stride = height * group_bytes // code_bytes
                _quantize_row(own, stride, x, inputs, args[CODE_OFFSET], is_block)
            else:
                for start in range(0, args[ROW_BYTES] // 4, LANES):
                    vector = load_before(x, start, inputs, 0.0)
                    store(pointer(target, np.float32), start * height + row * LANES, vector)

    return task


def _multiply(form: int) -> Task:
    is_block, in_planes, scale_bytes = (
        form >= FIRST_BLOCK_FORM,
        form in SCALE_BYTES,
        SCALE_BYTES.get(form, 0),
    )
    one_pass = TARGET.integer_rows if in_planes else TARGET.rows_in_one_pass

    def task(args: Pointer, index: int, scratch: int) -> None:
        out, outputs, panels, panel_bytes = (
            args[OUT],
            args[OUTPUTS],
            args[PANELS],
            args[PANEL_BYTES],
        )
        groups, chunks, width = args[GROUPS], args[CHUNKS], args[OUT_WIDTH]
        expert, base, rows = _part(args, index // panels)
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
        ahead = weights + (args[AHEAD] if passes == 1 else panel_bytes)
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
                scales = args[SCALES] + (expert * panels + panel) * groups * scale_bytes
                integer_tile(
                    form,
                    target,
                    stride,
                    x,
                    height,
                    weights,
                    groups,
                    bias,
                    ahead,
                    pace,
                    args[PLANE],
                    scales,
                )
            else:
                float_tile(
                    form, target, stride, x, height, weights, groups, chunks, bias, ahead, pace
                )
            for row in range(0 if is_direct else height):
                own = row_of(out, _pair_at(args, first + row), width)
                for half in (0, LANES):
                    vector = load(pointer(scratch, np.float32), row * PANEL + half)
                    store_before(own, column + half, outputs, vector)
            ahead += panel_bytes // tiles
            first += height

    return task


def _arrange_int16() -> Task:
    """As `[group][row]`, since a group of weights meets every row while it is in L1."""

    def task(args: Pointer, row: int, _: int) -> None:
        x = row_of(args[X], _pair_at(args, row) // args[PAIRS_PER_ROW], args[X_WIDTH])
        target, inputs = args[ARRANGED] + row * ROW_GROUP_BYTES, args[INPUTS]
        for start in range(0, inputs, LONG_GROUP):
            count = min(LONG_GROUP, inputs - start)
            round_group(pointer(target, np.int16), shifted(x, start), count)
            target += args[ROWS] * ROW_GROUP_BYTES

    return task


def _multiply_int16() -> Task:
    group_lines = LONG_GROUP // 2 // PLANES  # in each plane

    def task(args: Pointer, index: int, scratch: int) -> None:
        panels, lines, plane = args[PANELS], args[PANEL_BYTES] // (4 * PANEL), args[PLANE]
        expert, base, rows = _part(args, index // panels)
        if rows == 0:
            return
        panel, tiles = index % panels, (rows + args[TALLEST] - 1) // args[TALLEST]
        (lowest, taller), pace = divmod(rows, tiles), (63 + tiles) // tiles
        share = pace * LINE // 64  # of each line's bytes, that one tile fetches
        # The tiles share the fetching of the next group.
        lead = args[AHEAD] + group_lines * (LINE - share)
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
                        own = row_of(args[OUT], _pair_at(args, base + row), args[OUT_WIDTH])
                        for lane in range(column, column + STRIP, LANES):
                            total = load(sums, row * STRIP + lane - column)
                            vector = simd.fma(total, load(scales, lane), load(biases, lane))
                            store_before(own, lane, args[OUTPUTS], vector)
                    first += height
                weights += count * LINE
                groups += args[ROWS] * ROW_GROUP_BYTES

    return task
