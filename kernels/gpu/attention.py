"""One ragged paged attention, for prefill and decode alike.

A tile is some rows of one sequence times all the query heads of one KV head, so they share each
load of K and V. If a tile cannot hold so many heads, it has an equal part of them.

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
from triolet.kernels.gpu.attention_loop import LOG2_E, over_keys
from triolet.kernels.gpu.attention_splits import measure, merge_splits, splits_of
from triolet.kernels.gpu.attention_tiles import AttentionTile, AttentionTiles, depth_of, group_of
from triolet.kernels.gpu.card import Card
from triolet.kernels.gpu.kv_codes import form_of, tensors_of
from triolet.kernels.gpu.ragged import ANY_ROWS, lanes_for, locate
from triolet.kernels.gpu.workspace import Workspace
from triolet.kernels.interface import Attention, BatchLayout
from triolet.kernels.plain_attention import PlainCache

MERGED_TILE = 2048  # elements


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
        few = self.tiles.short.lines // group_of(attention, self.tiles.short.lines)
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
        rows, spans, depth = len(qkv), len(layout.span_starts) - 1, depth_of(attention.value_size)
        group = group_of(attention, tile.lines)
        groups, tile_rows = attention.heads // group, tile.lines // group
        # This many programs for each group of heads fill the card.
        full = max(1, max(1, tile.waves) * self.card.processors // groups)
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
            room = self.workspace.size // (2 * tile_rows * attention.heads * (depth + 2) * 4)
            shares = full if most_rows == ANY_ROWS else max(full, min(spans // 2, 4 * full, room))
            # A tile is split only if it is over a share, so there are under two splits a share.
            scratch, size = self.workspace.scratch(), (2 * shares * tile_rows, attention.heads)
            means, logs = (scratch.take(torch.float32, *size, each) for each in (depth, 1))
        programs = likely + full if may_split else min(rows, likely + full)
        shared = out, means, logs, layout.positions, layout.span_starts, spans, shares
        constants = {
            "HEADS": attention.heads,
            "VALUE_SIZE": attention.value_size,
            "DEPTH": depth,
            "WINDOW": attention.window or 0,
            "LANES": lanes_for(spans),
            "FEWEST_ROWS": fewest_rows,
            "MOST_ROWS": most_rows,
            "FEWEST_KEYS": tile.fewest_keys,
            "TILE_ROWS": tile_rows,
            "TILE_N": tile.keys,
            "enable_fp_fusion": True,
            "maxnreg": 255,  # left to itself, ptxas spills in order to fit more blocks
        }
        form, rotated = form_of(cache), attention.head_size - attention.value_size
        _attend[groups, programs](
            *shared,
            *(qkv, *tensors_of(cache), layout.table_starts, layout.tables, attention.sinks),
            layout.ends,
            float(attention.scale),
            **constants,
            QKV_WIDTH=qkv.stride(0),
            GROUP=group,
            KV_HEADS=attention.kv_heads,
            HEAD_SIZE=attention.head_size,
            LATENT=attention.latent > 0,
            FRONT_DEPTH=depth_of(rotated) if rotated else 0,
            FORM="native" if form == "fp8" and self.card.has_fp8 else form,
            SOFT_CAP=float(attention.soft_cap or 0),
            TILE_M=tile.lines,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if may_split:
            merged = group_of(attention, max(1, MERGED_TILE // depth))
            lines = triton.next_power_of_2(merged)
            merge_splits[attention.heads // merged, min(rows, full)](
                *shared,
                **constants,
                GROUP=merged,
                LINES=lines,
                AT_ONCE=max(1, min(16, 8192 // (lines * depth))),
            )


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
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    ends: tl.tensor,
    scale: tl.tensor,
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
    QKV_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,  # the query heads of a tile
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    FRONT_DEPTH: tl.constexpr,  # for the front of a latent key: what is not its value
    FORM: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    TILE_M: tl.constexpr,
) -> None:
    FRONT: tl.constexpr = HEAD_SIZE - VALUE_SIZE
    group, item = tl.program_id(0), tl.program_id(1)
    kv_head, items = group // (HEADS // KV_HEADS // GROUP), item + 1
    while item < items:
        # Measured again for each item, so that it holds no registers during the loop over keys.
        rows, tiles, all_splits = measure(
            positions, span_starts, spans, shares,
            WINDOW, LANES, FEWEST_ROWS, MOST_ROWS, FEWEST_KEYS, TILE_ROWS, TILE_N,
        )  # fmt: skip
        items = tl.sum(tiles * all_splits, 0)
        if item < items:
            span, within = locate(tiles * all_splits, item)
            splits, partials = splits_of(span, rows, all_splits)
            start, end = tl.load(span_starts + span), tl.load(span_starts + span + 1)
            # The last tile has the most keys, so it goes first.
            first = start + ((end - start - 1) // TILE_ROWS - within // splits) * TILE_ROWS
            count, split = tl.minimum(end - first, TILE_ROWS), within % splits
            origin, table = tl.load(positions + first), tables + tl.load(table_starts + first)

            oldest = tl.maximum(origin + 1 - WINDOW, 0) if WINDOW else origin * 0
            length = origin + count
            if ends is not None:
                length = tl.load(ends + first + count - 1)
                if WINDOW:
                    length = tl.minimum(length, origin + count - 1 + WINDOW)
            lowest, highest = oldest // TILE_N, (length + TILE_N - 1) // TILE_N
            turns = (highest - lowest + splits - 1) // splits
            lowest += split * turns
            highest = tl.minimum(highest, lowest + turns)

            line, depth = tl.arange(0, TILE_M), tl.arange(0, DEPTH)[None, :]
            row, head = first + line // GROUP, group * GROUP + line % GROUP
            is_line = line // GROUP < count
            where = is_line[:, None] & (depth < VALUE_SIZE)
            source = (qkv + row.to(tl.int64) * QKV_WIDTH + head * HEAD_SIZE)[:, None]
            own = origin + line // GROUP
            last = own
            if ends is not None:
                last = tl.load(ends + row, is_line, 1) - 1
                if WINDOW:
                    last = tl.minimum(last, own + WINDOW - 1)
            fronts = None
            if FRONT:
                front = tl.arange(0, FRONT_DEPTH)[None, :]
                fronts = tl.load(source + front, is_line[:, None] & (front < FRONT), 0.0)
            # The peak is finite, so a turn that is all hidden changes nothing.
            peak, total = tl.full([TILE_M], -1e30, tl.float32), tl.zeros([TILE_M], tl.float32)
            if sinks is not None:  # a key with no value, before those of the first split
                peak = tl.where(split == 0, tl.maximum(tl.load(sinks + head) * LOG2_E, peak), peak)
                total += (split == 0).to(tl.float32)
            mean, log = over_keys(
                tl.load(source + FRONT + depth, where, 0.0), fronts, own, last,
                peak, total, keys, values, key_scales, value_scales, kv_head, table,
                lowest, highest, oldest, tl.minimum(length, highest * TILE_N), scale,
                KV_HEADS, HEAD_SIZE, VALUE_SIZE, LATENT, FORM, WINDOW, SOFT_CAP, TILE_N,
            )  # fmt: skip
            if splits == 1:
                target = (row.to(tl.int64) * HEADS + head) * VALUE_SIZE
                tl.store(out + target[:, None] + depth, mean, where)
            elif means is not None:
                place = (partials + (row - start) * splits + split) * HEADS + head
                tl.store(means + place[:, None] * DEPTH + depth, mean, is_line[:, None])
                tl.store(logs + place, log, is_line)
        item += tl.num_programs(1)
