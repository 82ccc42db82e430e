"""The causal convolution of a recurrent layer, whose state is a sequence's latest inputs."""

import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.elementwise import sigmoid
from triolet.kernels.gpu.ragged import between, lanes_for
from triolet.kernels.gpu.state_slots import (
    LONG_AT_ONCE,
    find_long,
    load_state,
    next_snapshot,
    slots_of,
    store_state,
)
from triolet.kernels.interface import BatchLayout

ROW_CHANNELS = 512  # of a program that has one row
TILE_ROWS, TILE_CHANNELS = 64, 64  # of one that has a longer sequence


def convolve(out: Tensor, x: Tensor, taps: Tensor, layout: BatchLayout, states: Tensor) -> None:
    assert layout.states is not None
    (count, channels), spans = taps.shape, len(layout.span_starts) - 1
    shared = out, x, taps, states, *slots_of(layout)
    constants = {
        "X_WIDTH": x.stride(0),
        "CHANNELS": channels,
        "TAPS": count,
        "TAP_LANES": triton.next_power_of_2(count),
        "enable_fp_fusion": True,
    }
    _convolve_row[triton.cdiv(channels, ROW_CHANNELS), spans](
        *shared, layout.states.repeats, **constants, TILE=ROW_CHANNELS
    )
    if not layout.decoding:
        _convolve_rows[triton.cdiv(channels, TILE_CHANNELS), min(spans, LONG_AT_ONCE)](
            *shared,
            spans,
            **constants,
            LANES=lanes_for(spans),
            TILE_ROWS=TILE_ROWS,
            TILE=TILE_CHANNELS,
            maxnreg=255,  # left to itself, ptxas spills in order to fit more blocks
            num_warps=8,
        )


@triton.jit  # type: ignore[untyped-decorator]
def _inputs(
    x: tl.tensor,  # at the sequence's first row
    states: tl.tensor,
    source: tl.tensor,
    row: tl.tensor,  # within the sequence. The rows before its first are in its state
    channel: tl.tensor,
    wanted: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    row = tl.where(wanted, row, 0)
    new = tl.load(x + row.to(tl.int64) * X_WIDTH + channel, wanted & (row >= 0), 0.0)
    old = load_state(states + (TAPS + row) * CHANNELS + channel, source, row < 0, TAPS * CHANNELS)
    return tl.where(row < 0, old, new.to(tl.float32))


@triton.jit  # type: ignore[untyped-decorator]
def _outputs(
    x: tl.tensor,
    taps: tl.tensor,
    states: tl.tensor,
    source: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """One chain of multiply-adds, so that a row has the same bits in both kernels."""
    total = tl.zeros(wanted.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = row + (tap + 1 - TAPS)
        value = _inputs(x, states, source, earlier, channel, wanted, X_WIDTH, CHANNELS, TAPS)
        weight = tl.load(taps + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
        total = tl.fma(value, tl.broadcast_to(weight, value.shape), total)
    return total * sigmoid(total)


@triton.jit  # type: ignore[untyped-decorator]
def _convolve_row(
    out: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    states: tl.tensor,
    span_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    snapshots: tl.tensor,
    repeats: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_LANES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first = tl.load(span_starts + tl.program_id(1))
    if tl.load(span_starts + tl.program_id(1) + 1) != first + 1:
        return
    channel = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    tap, inside = tl.arange(0, TAP_LANES)[:, None], channel < CHANNELS
    x += first.to(tl.int64) * X_WIDTH
    source, row = tl.load(sources + first), -tl.load(repeats + first)  # a repeat is in the state
    value = _outputs(x, taps, states, source, row, channel, inside, X_WIDTH, CHANNELS, TAPS)
    kept = inside & (tap < TAPS)
    state = _inputs(x, states, source, row + 1 - TAPS + tap, channel, kept, X_WIDTH, CHANNELS, TAPS)
    target, snapshot = tl.load(targets + first), tl.load(snapshots + first)
    tl.store(out + first.to(tl.int64) * CHANNELS + channel, value, inside)
    tl.debug_barrier()  # another thread may not yet have read the source
    own = states + tap * CHANNELS + channel
    store_state(own, target, state, kept, TAPS * CHANNELS)
    store_state(own, snapshot, state, kept, TAPS * CHANNELS)


@triton.jit(do_not_specialize=["spans"])  # type: ignore[untyped-decorator]
def _convolve_rows(
    out: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    states: tl.tensor,
    span_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    snapshots: tl.tensor,
    spans: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_LANES: tl.constexpr,
    LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    tap, index = tl.arange(0, TAP_LANES)[:, None], tl.program_id(1)
    own, kept = states + tap * CHANNELS + channel, (channel < CHANNELS) & (tap < TAPS)
    first, end = find_long(span_starts, spans, index, 2, LANES)
    while first < end:
        given, source = x + first.to(tl.int64) * X_WIDTH, tl.load(sources + first)
        for begin in between(0, end - first, TILE_ROWS):
            row = begin + tl.arange(0, TILE_ROWS)[:, None]
            wanted = (row < end - first) & (channel < CHANNELS)
            value = _outputs(
                given, taps, states, source, row, channel, wanted, X_WIDTH, CHANNELS, TAPS
            )
            tl.store(out + (first + row).to(tl.int64) * CHANNELS + channel, value, wanted)

        latest = end - first - TAPS + tap
        last = _inputs(given, states, source, latest, channel, kept, X_WIDTH, CHANNELS, TAPS)
        marked = next_snapshot(snapshots, first, end)
        while marked < end:
            latest = marked + 1 - first - TAPS + tap
            state = _inputs(given, states, source, latest, channel, kept, X_WIDTH, CHANNELS, TAPS)
            tl.debug_barrier()  # another thread may not yet have read the source
            store_state(own, tl.load(snapshots + marked), state, kept, TAPS * CHANNELS)
            marked = next_snapshot(snapshots, marked + 1, end)
        tl.debug_barrier()
        store_state(own, tl.load(targets + end - 1), last, kept, TAPS * CHANNELS)
        index += tl.num_programs(1)
        first, end = find_long(span_starts, spans, index, 2, LANES)
