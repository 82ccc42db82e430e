"""The layers that keep a state for each sequence. A task takes one part of one sequence's state.

Rows are taken one at a time, and nothing but the state passes from one to the next. So it makes no
difference to any bit where a sequence is cut into steps.
"""

import numpy as np
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.native import pointer, shifted
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, load_before, store_before
from triolet.kernels.interface import BatchLayout

CHANNELS_PER_TASK = 512

# The arguments that such an operation begins with, and how many they are.
STATES, SLOT_FLOATS, SPAN_STARTS, SOURCES, TARGETS, SNAPSHOTS, REPEATS, COMMON = range(8)


def common(layout: BatchLayout, states: Tensor) -> tuple[Tensor | int, ...]:
    slots = layout.states
    assert slots is not None
    columns = slots.sources, slots.targets, slots.snapshots, slots.repeats
    return states, states.stride(0), layout.span_starts, *columns


@inline
def entry(args: Pointer, column: int, index: int) -> int:
    return int(pointer(args[column], np.int32)[index])


@inline
def state_in(args: Pointer, slot: int, offset: int) -> Pointer:
    return shifted(row_of(args[STATES], slot, args[SLOT_FLOATS]), offset)


@inline
def copy_columns(
    out: Pointer, out_stride: int, x: Pointer, stride: int, rows: int, columns: int
) -> None:
    for row in range(rows):
        for start in range(0, columns, LANES):
            vector = load_before(shifted(x, row * stride), start, columns, 0.0)
            store_before(shifted(out, row * out_stride), start, columns, vector)


def convolve(
    out: Tensor, x: Tensor, taps: Tensor, layout: BatchLayout, states: Tensor
) -> Operation:
    length, channels = taps.shape
    parts = ceil_div(channels, CHANNELS_PER_TASK)
    arguments = (*common(layout, states), out, x, x.stride(0), taps, length, channels, parts)
    return Operation(compiled(_convolve), (len(layout.span_starts) - 1) * parts, arguments)


def _convolve() -> Task:
    OUT, X, X_STRIDE, TAPS, LENGTH, CHANNELS, PARTS = range(COMMON, COMMON + 7)

    def task(args: Pointer, index: int, _: int) -> None:
        span, offset = index // args[PARTS], index % args[PARTS] * CHANNELS_PER_TASK
        first, end = entry(args, SPAN_STARTS, span), entry(args, SPAN_STARTS, span + 1)
        if first == end:
            return
        length, channels = args[LENGTH], args[CHANNELS]
        width, taps = min(CHANNELS_PER_TASK, channels - offset), row_of(args[TAPS], offset, 1)
        source, target = entry(args, SOURCES, first), entry(args, TARGETS, end - 1)
        state = state_in(args, target, offset)
        if source < 0:
            for tap in range(length):
                for start in range(0, width, LANES):
                    store_before(shifted(state, tap * channels), start, width, simd.splat(0.0))
        elif source != target:
            copy_columns(state, channels, state_in(args, source, offset), channels, length, width)

        for row in range(first, end):
            x = shifted(row_of(args[X], row, args[X_STRIDE]), offset)
            out = shifted(row_of(args[OUT], row, channels), offset)
            shift = 1 - entry(args, REPEATS, row)
            for start in range(0, width, LANES):
                sums = simd.splat(0.0)
                for tap in range(length):
                    later = shifted(state, (tap + shift) * channels) if tap + shift < length else x
                    vector = load_before(later, start, width, 0.0)
                    store_before(shifted(state, tap * channels), start, width, vector)
                    weights = load_before(shifted(taps, tap * channels), start, width, 0.0)
                    sums = simd.fma(vector, weights, sums)
                store_before(out, start, width, sums / (simd.exp(0.0 - sums) + 1.0))
            snapshot = entry(args, SNAPSHOTS, row)
            if snapshot >= 0:
                kept = state_in(args, snapshot, offset)
                copy_columns(kept, channels, state, channels, length, width)

    return task
