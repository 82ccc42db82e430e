"""Adds adapters' terms. A task takes a few rows of one adapter down to its rank and back up."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.native import pointer, prefetch, shifted
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, fma, load, load_before, store, store_before
from triolet.kernels.interface import AdapterRows, LowRank

HEIGHT = 8  # rows that a task takes through the weights while those are in its cache
LINES_AHEAD = 96  # of a panel, to prefetch


def low_rank(out: Tensor, x: Tensor, terms: LowRank, adapters: AdapterRows) -> Operation:
    rows, (slots, size), parts = len(x), adapters.weights.shape, len(terms.bounds) - 1
    tiles = min(rows, ceil_div(rows, HEIGHT) + slots)
    places = adapters.places[:, terms.first :]
    pool = adapters.weights, size, places, places.stride(0), slots, adapters.starts, adapters.rows
    return Operation(
        compiled(_low_rank, np.float32 if adapters.weights.dtype == torch.float32 else np.uint16),
        tiles * parts,
        (out, out.stride(0), x, x.shape[1], terms.bounds, parts, *pool),
        4 * HEIGHT * terms.rank,
    )


@inline
def _find_tile(starts: Pointer, slots: int, tile: int) -> tuple[int, int, int]:
    """Its slot, its first place among the sorted rows, and its height; 0 for a spare tile."""
    for slot in range(slots):
        first = starts[slot] + tile * HEIGHT
        if first < starts[slot + 1]:
            return slot, first, min(HEIGHT, starts[slot + 1] - first)
        tile -= (starts[slot + 1] - starts[slot] + HEIGHT - 1) // HEIGHT
    return 0, 0, 0


@inline
def _times_panel(a: Pointer, b: Pointer, panel: Pointer, depth: int) -> tuple[Any, Any]:
    """Two rows times 16 columns. Even and odd depths have a sum each, to hide the latency."""
    a0 = a1 = b0 = b1 = simd.splat(0.0)
    for at in range(0, depth - 1, 2):
        prefetch(panel, (at + LINES_AHEAD) * LANES)
        even, odd = load(panel, at * LANES), load(panel, (at + 1) * LANES)
        a0, a1 = fma(a[at], even, a0), fma(a[at + 1], odd, a1)
        b0, b1 = fma(b[at], even, b0), fma(b[at + 1], odd, b1)
    if depth % 2:
        last = load(panel, (depth - 1) * LANES)
        a0, b0 = fma(a[depth - 1], last, a0), fma(b[depth - 1], last, b0)
    return a0 + a1, b0 + b1


@inline
def _add_to(out: Pointer, column: int, end: int, term: simd.Vector) -> None:
    store_before(out, column, end, load_before(out, column, end, 0.0) + term)


def _low_rank(element: Any) -> Task:
    OUT, OUT_STRIDE, X, INPUTS, BOUNDS, PARTS = range(6)
    WEIGHTS, SLOT_SIZE, PLACES, PLACES_STRIDE, SLOTS, STARTS, ROWS = range(6, 13)

    def task(args: Pointer, index: int, scratch: int) -> None:
        starts, part = pointer(args[STARTS], np.int32), index % args[PARTS]
        slot, first, height = _find_tile(starts, args[SLOTS], index // args[PARTS])
        place = shifted(pointer(args[PLACES], np.int32), slot * args[PLACES_STRIDE] + 2 * part)
        rank, inputs = place[0], args[INPUTS]
        if height == 0 or rank == 0:
            return
        rows, bounds = (
            shifted(pointer(args[ROWS], np.int32), first),
            pointer(args[BOUNDS], np.int32),
        )
        begin, end = bounds[part], bounds[part + 1]
        down = shifted(pointer(args[WEIGHTS], element), slot * args[SLOT_SIZE] + place[1])
        up = shifted(down, rank * inputs)
        for row in range(0, height, 2):
            a, b = rows[row], rows[min(row + 1, height - 1)]
            low_a, low_b = row_of(scratch, row, rank), row_of(scratch, row + 1, rank)
            x_a, x_b = row_of(args[X], a, inputs), row_of(args[X], b, inputs)
            for lane in range(0, rank, LANES):
                sums = _times_panel(x_a, x_b, shifted(down, lane * inputs), inputs)
                store(low_a, lane, sums[0])
                store(low_b, lane, sums[1])
            out_a, out_b = (
                row_of(args[OUT], a, args[OUT_STRIDE]),
                row_of(args[OUT], b, args[OUT_STRIDE]),
            )
            for column in range(begin, end, LANES):
                sums = _times_panel(low_a, low_b, shifted(up, (column - begin) * rank), rank)
                _add_to(out_a, column, end, sums[0])
                if a != b:
                    _add_to(out_b, column, end, sums[1])

    return task
