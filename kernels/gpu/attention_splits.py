"""Shares a step's keys among attention's programs, and merges what the splits found."""

import triton
import triton.language as tl

from triolet.kernels.gpu.ragged import between, locate


@triton.jit  # type: ignore[untyped-decorator]
def measure(
    positions: tl.tensor,
    span_starts: tl.tensor,
    spans: tl.tensor,
    shares: tl.tensor,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
    FEWEST_ROWS: tl.constexpr,
    MOST_ROWS: tl.constexpr,
    FEWEST_KEYS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_N: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each sequence's rows, tiles, and splits of a tile. Another launch's sequences have none."""
    span = tl.arange(0, LANES)
    first = tl.load(span_starts + span, span < spans, 0)
    rows = tl.load(span_starts + span + 1, span < spans, 0) - first
    rows = tl.where((rows >= FEWEST_ROWS) & (rows <= MOST_ROWS), rows, 0)
    length = tl.load(positions + first, rows > 0, 0) + rows
    if WINDOW:
        length = tl.minimum(length, WINDOW)
    tiles, turns = (rows + TILE_ROWS - 1) // TILE_ROWS, (length + TILE_N - 1) // TILE_N
    share = (tl.sum(tiles * turns, 0) + shares - 1) // shares
    share = tl.maximum(share, (FEWEST_KEYS + TILE_N - 1) // TILE_N)
    return rows, tiles, (turns + share - 1) // share


@triton.jit  # type: ignore[untyped-decorator]
def splits_of(span: tl.tensor, rows: tl.tensor, splits: tl.tensor) -> tuple[tl.tensor, ...]:
    """A sequence's splits, and where its partial results begin: one for each row and split."""
    lane = tl.arange(0, rows.shape[0])
    earlier = tl.where((lane < span) & (splits > 1), rows * splits, 0)
    return tl.sum(tl.where(lane == span, splits, 0), 0), tl.sum(earlier, 0)


@triton.jit(do_not_specialize=["spans", "shares"])  # type: ignore[untyped-decorator]
def merge_splits(
    out: tl.tensor,
    means: tl.tensor,
    logs: tl.tensor,
    positions: tl.tensor,
    span_starts: tl.tensor,
    spans: tl.tensor,
    shares: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
    FEWEST_ROWS: tl.constexpr,
    MOST_ROWS: tl.constexpr,
    FEWEST_KEYS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_N: tl.constexpr,
    GROUP: tl.constexpr,  # the heads of a program
    LINES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    rows, _, all_splits = measure(
        positions, span_starts, spans, shares,
        WINDOW, LANES, FEWEST_ROWS, MOST_ROWS, FEWEST_KEYS, TILE_ROWS, TILE_N,
    )  # fmt: skip
    split_rows = tl.where(all_splits > 1, rows, 0)
    line, depth = tl.arange(0, LINES), tl.arange(0, DEPTH)
    head = tl.program_id(0) * GROUP + tl.minimum(line, GROUP - 1)
    for index in between(tl.program_id(1), tl.sum(split_rows, 0), tl.num_programs(1)):
        span, within = locate(split_rows, index)
        splits, partials = splits_of(span, rows, all_splits)
        peak, total = tl.full([LINES], -1e30, tl.float32), tl.zeros([LINES], tl.float32)
        mixed = tl.zeros([LINES, DEPTH], tl.float32)
        for begin in between(0, splits, AT_ONCE):
            split = begin + tl.arange(0, AT_ONCE)[None, :]
            place = (partials + within * splits + split) * HEADS + head[:, None]
            log = tl.load(logs + place, split < splits, float("-inf"))
            mean = tl.load(
                means + place[:, :, None] * DEPTH + depth, (split < splits)[:, :, None], 0.0
            )
            new_peak = tl.maximum(peak, tl.max(log, 1))
            weights, fade = tl.exp2(log - new_peak[:, None]), tl.exp2(peak - new_peak)
            mixed = mixed * fade[:, None] + tl.sum(mean * weights[:, :, None], 1)
            peak, total = new_peak, total * fade + tl.sum(weights, 1)
        row = (tl.load(span_starts + span) + within).to(tl.int64)
        target = out + ((row * HEADS + head) * VALUE_SIZE)[:, None] + depth
        tl.store(target, mixed / total[:, None], (line < GROUP)[:, None] & (depth < VALUE_SIZE))
