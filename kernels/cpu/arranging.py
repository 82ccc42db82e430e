"""The first half of a matmul: its rows are cut into parts, and arranged as the tiles read them.

Each part streams through a whole matrix. For a dense matrix the parts are blocks that fit the
cache; for experts, each is the rows of one expert that has any.
"""

import numpy as np
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.int16_tiles import LONG_GROUP, ROW_GROUP_BYTES, round_group
from triolet.kernels.cpu.integer_tiles import GROUP, code_offset, row_group_bytes, run_of
from triolet.kernels.cpu.native import address_of, pointer, shifted
from triolet.kernels.cpu.packing import Panels
from triolet.kernels.cpu.pool import Argument, Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, load_before, store
from triolet.kernels.cpu.tiles import FIRST_BLOCK_FORM, FLOAT32, INT8, INT16

# The arguments that both halves begin with, and how many they are.
ARRANGED, ROW_BYTES, ROWS, PARTS, TALLEST, EXPERTS, STARTS, PAIRS, COMMON = range(9)
TILES, X, INPUTS, PAIRS_PER_ROW, ORDER, CODE_OFFSET, X_WIDTH = range(COMMON, COMMON + 7)


def arranged_row_bytes(matrix: Panels) -> int:
    inputs = matrix.groups * matrix.group
    if matrix.form == INT16:
        return ceil_div(inputs, LONG_GROUP) * ROW_GROUP_BYTES
    return inputs // GROUP * row_group_bytes(matrix.form) if matrix.form >= INT8 else 4 * inputs


def arrange(
    common: tuple[Argument, ...], x: Tensor, matrix: Panels, rows: int, parts: int, tiles: int
) -> Operation:
    """No part has more than `tiles`."""
    source = tiles, x, matrix.inputs, rows // x.shape[0], matrix.order
    arguments = (*common, *source, code_offset(matrix.form), x.shape[1])
    if matrix.form == INT16:
        return Operation(compiled(_arrange_int16), rows, arguments)
    form = min(matrix.form, FIRST_BLOCK_FORM) if matrix.form >= INT8 else FLOAT32
    return Operation(compiled(_arrange, form), parts * tiles, arguments, 4 * matrix.inputs)


@inline
def part_at(args: Pointer, part: int) -> tuple[int, int, int]:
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
def pair_at(args: Pointer, row: int) -> int:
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
    is_integer, is_block = form >= INT8, form >= FIRST_BLOCK_FORM
    group_bytes = row_group_bytes(form)
    code, code_bytes = (np.int16, 2) if run_of(form) == 2 else (np.int8, 1)

    def task(args: Pointer, index: int, scratch: int) -> None:
        expert, base, rows = part_at(args, index // args[TILES])
        tile, tiles = index % args[TILES], (rows + args[TALLEST] - 1) // args[TALLEST]
        if tile >= tiles:
            return
        # Heights differ by one at most.
        first = base + rows * tile // tiles
        height = base + rows * (tile + 1) // tiles - first
        target, inputs = args[ARRANGED] + first * args[ROW_BYTES], args[INPUTS]
        for row in range(height):
            x = row_of(args[X], pair_at(args, first + row) // args[PAIRS_PER_ROW], args[X_WIDTH])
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


def _arrange_int16() -> Task:
    """As `[group][row]`, since a group of weights meets every row while it is in L1."""

    def task(args: Pointer, row: int, _: int) -> None:
        x = row_of(args[X], pair_at(args, row) // args[PAIRS_PER_ROW], args[X_WIDTH])
        target, inputs = args[ARRANGED] + row * ROW_GROUP_BYTES, args[INPUTS]
        for start in range(0, inputs, LONG_GROUP):
            count = min(LONG_GROUP, inputs - start)
            round_group(pointer(target, np.int16), shifted(x, start), count)
            target += args[ROWS] * ROW_GROUP_BYTES

    return task
