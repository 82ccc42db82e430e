"""One ragged paged attention, for prefill and decode alike.

A tile is some rows of one sequence times all the query heads of one KV head, so they share each
load of K and V. Keys are taken in tiles at fixed positions, with an online softmax in base 2.

Only the device knows the lengths, so each program works out the same list of items and takes its
own. An item is a tile with all its keys, or with one split of them if they are more than a fair
share of the step's. A second launch merges the splits.
"""

import attrs
import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.gpu.attention_tiles import AttentionTile, AttentionTiles, depth_of
from triolet.kernels.gpu.card import Card
from triolet.kernels.gpu.ragged import between, locate
from triolet.kernels.gpu.workspace import Workspace
from triolet.kernels.interface import BLOCK_SIZE, Attention, BatchLayout
from triolet.kernels.plain_attention import PlainCache

PAGE = tl.constexpr(BLOCK_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)
ANY_ROWS = 2**30
FEWEST_LANES = 256  # so that one compiled kernel serves any usual number of sequences


@attrs.frozen
class PagedAttention:
    """With `fixed`, one tile serves every row unsplit, so its sums have one order in any batch."""

    card: Card
    workspace: Workspace
    tiles: AttentionTiles
    fixed: bool = False

    def __call__(
        self, out: Tensor, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
    ) -> None:
        few = self.tiles.short.lines // (attention.heads // attention.kv_heads)
        given = out, qkv, attention, layout, cache
        if self.fixed:
            return self._launch(*given, self.tiles.tall, 1, ANY_ROWS)
        self._launch(*given, self.tiles.short, 1, few)
        if not layout.decoding:
            self._launch(*given, self.tiles.tall, few + 1, ANY_ROWS)

    def _launch(
        self,
        out: Tensor,
        qkv: Tensor,
        attention: Attention,
        layout: BatchLayout,
        cache: PlainCache,
        tile: AttentionTile,
        fewest_rows: int,
        most_rows: int,
    ) -> None:
        """Attend for the sequences that have from `fewest_rows` to `most_rows` rows."""
        rows, spans, depth = len(qkv), len(layout.span_starts) - 1, depth_of(attention)
        group = attention.heads // attention.kv_heads
        tile_rows = tile.lines // group
        # This many programs for each KV head fill the card.
        full = max(1, max(1, tile.waves) * self.card.processors // attention.kv_heads)
        # The grid is for the items that are likely. If there are more, programs take several.
        if layout.decoding:
            likely = spans
        else:
            likely = ceil_div(rows, tile_rows) if most_rows == ANY_ROWS else min(spans, full)
        longest = min(layout.max_length, attention.window or layout.max_length)
        may_split = tile.waves > 0 and not self.fixed and longest > tile.fewest_keys
        shares, means, logs = 1, None, None
        if may_split:
            # Finer in a large batch, where a long item may be the last to start.
            shares = full if most_rows == ANY_ROWS else max(full, min(spans // 2, 4 * full))
            # A tile is split only if it is over a share, so there are under two splits a share.
            scratch, size = self.workspace.scratch(), (2 * shares * tile_rows, attention.heads)
            means, logs = (scratch.take(torch.float32, *size, each) for each in (depth, 1))
        programs = likely + full if may_split else min(rows, likely + full)
        shared = out, means, logs, layout.positions, layout.span_starts, spans, shares
        constants = {
            "HEADS": attention.heads,
            "KV_HEADS": attention.kv_heads,
            "HEAD_SIZE": attention.head_size,
            "DEPTH": depth,
            "WINDOW": attention.window or 0,
            "LANES": max(FEWEST_LANES, triton.next_power_of_2(spans)),
            "FEWEST_ROWS": fewest_rows,
            "MOST_ROWS": most_rows,
            "FEWEST_KEYS": tile.fewest_keys,
            "TILE_ROWS": tile_rows,
            "TILE_N": tile.keys,
            "enable_fp_fusion": True,
            "maxnreg": 255,  # left to itself, ptxas spills in order to fit more blocks
        }
        _attend[attention.kv_heads, programs](
            *shared,
            *(qkv, cache.keys, cache.values, layout.table_starts, layout.tables),
            float(attention.scale),
            **constants,
            SOFT_CAP=float(attention.soft_cap or 0),
            TILE_M=tile.lines,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if may_split:
            lines = triton.next_power_of_2(group)
            _merge[attention.kv_heads, min(rows, full)](
                *shared, **constants, LINES=lines, AT_ONCE=max(1, min(16, 8192 // (lines * depth)))
            )


@triton.jit  # type: ignore[untyped-decorator]
def _measure(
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
def _splits_of(span: tl.tensor, rows: tl.tensor, splits: tl.tensor) -> tuple[tl.tensor, ...]:
    """A sequence's splits, and where its partial results begin: one for each row and split."""
    lane = tl.arange(0, rows.shape[0])
    earlier = tl.where((lane < span) & (splits > 1), rows * splits, 0)
    return tl.sum(tl.where(lane == span, splits, 0), 0), tl.sum(earlier, 0)


@triton.jit(do_not_specialize=["spans", "shares"])  # type: ignore[untyped-decorator]
def _attend(
    out: tl.tensor,
    means: tl.tensor,  # [partial results, heads, depth]: the mean of a split's values
    logs: tl.tensor,  # [partial results, heads]: the log of its weight
    positions: tl.tensor,
    span_starts: tl.tensor,
    spans: tl.tensor,
    shares: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
    FEWEST_ROWS: tl.constexpr,
    MOST_ROWS: tl.constexpr,
    FEWEST_KEYS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_N: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    TILE_M: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, item = tl.program_id(0), tl.program_id(1)
    items = item + 1
    while item < items:
        # Measured again for each item, so that it holds no registers during the loop over keys.
        rows, tiles, all_splits = _measure(
            positions, span_starts, spans, shares,
            WINDOW, LANES, FEWEST_ROWS, MOST_ROWS, FEWEST_KEYS, TILE_ROWS, TILE_N,
        )  # fmt: skip
        items = tl.sum(tiles * all_splits, 0)
        if item < items:
            span, within = locate(tiles * all_splits, item)
            splits, partials = _splits_of(span, rows, all_splits)
            start, end = tl.load(span_starts + span), tl.load(span_starts + span + 1)
            # The last tile has the most keys, so it goes first.
            first = start + ((end - start - 1) // TILE_ROWS - within // splits) * TILE_ROWS
            count, split = tl.minimum(end - first, TILE_ROWS), within % splits
            origin, table = tl.load(positions + first), tables + tl.load(table_starts + first)

            lowest, highest = origin * 0, (origin + count + TILE_N - 1) // TILE_N
            if WINDOW:
                lowest = tl.maximum(origin + 1 - WINDOW, 0) // TILE_N
            turns = (highest - lowest + splits - 1) // splits
            lowest += split * turns
            highest = tl.minimum(highest, lowest + turns)

            line, depth = tl.arange(0, TILE_M), tl.arange(0, DEPTH)[None, :]
            row, head = first + line // GROUP, kv_head * GROUP + line % GROUP
            is_line = line // GROUP < count
            where = is_line[:, None] & (depth < HEAD_SIZE)
            source = (row.to(tl.int64) * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE
            mean, log = _over_keys(
                tl.load(qkv + source[:, None] + depth, where, 0.0), origin + line // GROUP,
                keys + kv_head * HEAD_SIZE, values + kv_head * HEAD_SIZE, table,
                lowest, highest, tl.minimum(origin + count, highest * TILE_N), scale,
                KV_HEADS, HEAD_SIZE, WINDOW, SOFT_CAP, TILE_N,
            )  # fmt: skip
            if splits == 1:
                target = (row.to(tl.int64) * HEADS + head) * HEAD_SIZE
                tl.store(out + target[:, None] + depth, mean, where)
            elif means is not None:
                place = (partials + (row - start) * splits + split) * HEADS + head
                tl.store(means + place[:, None] * DEPTH + depth, mean, is_line[:, None])
                tl.store(logs + place, log, is_line)
        item += tl.num_programs(1)


@triton.jit  # type: ignore[untyped-decorator]
def _over_keys(
    queries: tl.tensor,
    own: tl.tensor,  # each line's position
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    length: tl.tensor,  # later slots may hold NaN, which no zero would cancel
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    TILE_N: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each line's weighted mean of the values in these turns, and the log of their weight."""
    offset, depth = tl.arange(0, TILE_N), tl.arange(0, queries.shape[1])[None, :]
    peak = tl.full(own.shape, -1e30, tl.float32)  # finite, so a turn all hidden changes nothing
    total, mixed = tl.zeros(own.shape, tl.float32), tl.zeros(queries.shape, tl.float32)
    # Blocks are looked up a turn ahead. Left to Triton, that would take half of the stages.
    ahead = lowest * TILE_N + offset
    blocks = tl.load(table + ahead // PAGE, ahead < length, 0)
    for turn in between(lowest, highest):
        seen = turn * TILE_N + offset
        slot = blocks.to(tl.int64) * PAGE + offset % PAGE
        blocks = tl.load(table + (seen + TILE_N) // PAGE, seen + TILE_N < length, 0)
        place = slot[:, None] * (KV_HEADS * HEAD_SIZE) + depth
        present = (seen < length)[:, None] & (depth < HEAD_SIZE)
        key = tl.load(keys + place, present, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if SOFT_CAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1) * (SOFT_CAP * LOG2_E)
        else:
            scores *= scale * LOG2_E
        visible = seen[None, :] <= own[:, None]
        if WINDOW:
            visible &= seen[None, :] > own[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        value = tl.load(values + place, present, 0.0).to(queries.dtype)
        mixed = tl.dot(shares.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
        peak, total = new_peak, total * fade + tl.sum(shares, 1)
    total = tl.where(total == 0, 1.0, total)  # a split with no keys; its peak gives it no weight
    return mixed / total[:, None], peak + tl.log2(total)


@triton.jit(do_not_specialize=["spans", "shares"])  # type: ignore[untyped-decorator]
def _merge(
    out: tl.tensor,
    means: tl.tensor,
    logs: tl.tensor,
    positions: tl.tensor,
    span_starts: tl.tensor,
    spans: tl.tensor,
    shares: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
    FEWEST_ROWS: tl.constexpr,
    MOST_ROWS: tl.constexpr,
    FEWEST_KEYS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_N: tl.constexpr,
    LINES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    rows, _, all_splits = _measure(
        positions, span_starts, spans, shares,
        WINDOW, LANES, FEWEST_ROWS, MOST_ROWS, FEWEST_KEYS, TILE_ROWS, TILE_N,
    )  # fmt: skip
    split_rows = tl.where(all_splits > 1, rows, 0)
    line, depth = tl.arange(0, LINES), tl.arange(0, DEPTH)
    head = tl.program_id(0) * GROUP + tl.minimum(line, GROUP - 1)
    for index in between(tl.program_id(1), tl.sum(split_rows, 0), tl.num_programs(1)):
        span, within = locate(split_rows, index)
        splits, partials = _splits_of(span, rows, all_splits)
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
        target = out + ((row * HEADS + head) * HEAD_SIZE)[:, None] + depth
        tl.store(target, mixed / total[:, None], (line < GROUP)[:, None] & (depth < HEAD_SIZE))
