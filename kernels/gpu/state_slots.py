"""What the kernels of recurrent layers share: finding their sequences, states and snapshots.

One program has a part of a sequence's state from its first row to its last. So no program reads
what another writes, even where the source is the target.
"""

import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.ragged import locate
from triolet.kernels.interface import BatchLayout

LONG_AT_ONCE = 8  # sequences. If a step has more long ones, programs take several


def slots_of(layout: BatchLayout) -> tuple[Tensor, ...]:
    slots = layout.states
    assert slots is not None
    return layout.span_starts, slots.sources, slots.targets, slots.snapshots


@triton.jit  # type: ignore[untyped-decorator]
def find_long(
    span_starts: tl.tensor,
    spans: tl.tensor,
    index: tl.tensor,
    FEWEST_ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Of the sequences with so many rows, this one's first row and end. Past the last, 0 and 0."""
    lane = tl.arange(0, LANES)
    starts = tl.load(span_starts + lane, lane < spans, 0)
    is_long = tl.load(span_starts + lane + 1, lane < spans, 0) - starts >= FEWEST_ROWS
    span, _ = locate(is_long.to(tl.int32), index)
    first = tl.load(span_starts + span, span < spans, 0)
    return first, tl.load(span_starts + span + 1, span < spans, 0)


@triton.jit  # type: ignore[untyped-decorator]
def next_snapshot(snapshots: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The first of these rows that has a snapshot, or `end`."""
    found = end
    while begin < found:
        row = begin + tl.arange(0, 1024)
        found = tl.min(tl.where(tl.load(snapshots + row, row < end, -1) >= 0, row, end), 0)
        begin += 1024
    return found


@triton.jit  # type: ignore[untyped-decorator]
def load_state(part: tl.tensor, slot: tl.tensor, where: tl.tensor, SLOT: tl.constexpr) -> tl.tensor:
    """`part` points into the first slot, which has SLOT elements. Slot -1 holds zeros."""
    # Not `where & (slot >= 0)`: the interpreter broadcasts a comparison in the wrong type.
    return tl.load(part + slot.to(tl.int64) * SLOT, tl.where(where, slot, -1) >= 0, 0.0)


@triton.jit  # type: ignore[untyped-decorator]
def store_state(
    part: tl.tensor, slot: tl.tensor, state: tl.tensor, where: tl.tensor, SLOT: tl.constexpr
) -> None:
    if slot >= 0:
        tl.store(part + slot.to(tl.int64) * SLOT, state, where)
