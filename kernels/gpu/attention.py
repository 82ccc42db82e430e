"""One ragged paged attention, for prefill and decode alike.

A tile is some rows of one sequence times all the query heads of one KV head, so they share each
load of K and V. Keys are taken in tiles at fixed positions, with an online softmax in base 2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.ragged import between, find_tile, most_tiles
from triolet.kernels.interface import BLOCK_SIZE, Attention, BatchLayout
from triolet.kernels.plain import PlainCache

PAGE = tl.constexpr(BLOCK_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)
MOST_SPLITS = 16
BUSY_PROGRAMS = 512  # fewer than this leave some of a large card idle


def attend(
    out: Tensor,
    qkv: Tensor,
    attention: Attention,
    layout: BatchLayout,
    cache: PlainCache,
    fixed: bool,
    is_hopper: bool,
) -> None:
    """With `fixed`, one tile shape serves every row, so its sums have one order in any batch."""
    rows, spans = len(qkv), len(layout.span_starts) - 1
    group = attention.heads // attention.kv_heads
    depth = max(16, triton.next_power_of_2(attention.head_size))
    is_deep = depth * qkv.itemsize > 256
    low = max(16, triton.next_power_of_2(group))
    # Only Hopper keeps a tall tile's queries out of the registers.
    tall = max(low, 128 if is_hopper and not is_deep and not fixed else 64)

    def launch(takes: str, tile_m: int, partials: Tensor | None = None) -> None:
        tiles = spans if takes == "single" else most_tiles(rows, spans, tile_m // group)
        _attend[tiles, attention.kv_heads, 1 if partials is None else partials.shape[2]](
            *(out, partials, qkv, cache.keys, cache.values),
            *(layout.positions, layout.table_starts, layout.tables, layout.span_starts, spans),
            float(attention.scale),
            HEADS=attention.heads,
            KV_HEADS=attention.kv_heads,
            HEAD_SIZE=attention.head_size,
            DEPTH=depth,
            WINDOW=attention.window or 0,
            SOFT_CAP=float(attention.soft_cap or 0),
            TAKES=takes,
            TILE_M=tile_m,
            TILE_N=32 if is_deep or (tile_m > 16 and not is_hopper) else 64,
            enable_fp_fusion=True,
            num_warps=8 if tile_m * depth > 8192 else 4,
            num_stages=1 if depth * qkv.itemsize > 512 else 2,
        )

    splits = min(MOST_SPLITS, BUSY_PROGRAMS // (rows * attention.kv_heads))
    splits = min(splits, triton.cdiv(layout.max_length, 64))
    if fixed:
        launch("all", tall)
    elif layout.decoding and splits > 1:
        partials = qkv.new_empty(rows, attention.heads, splits, depth + 4, dtype=torch.float32)
        launch("single", low, partials)
        _merge[(rows * attention.heads,)](
            out,
            partials,
            splits,
            HEAD_SIZE=attention.head_size,
            DEPTH=depth,
            MOST=MOST_SPLITS,
            enable_fp_fusion=True,
        )
    else:
        launch("single", low)
        if not layout.decoding:
            launch("several", tall)


@triton.jit(do_not_specialize=["spans"])  # type: ignore[untyped-decorator]
def _attend(
    out: tl.tensor,
    partials: tl.tensor,  # [rows, heads, splits]: a mean of values, then the log of its weight
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    span_starts: tl.tensor,
    spans: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    TAKES: tl.constexpr,  # sequences with a "single" row, with "several", or "all"
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILE_ROWS: tl.constexpr = TILE_M // GROUP
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    if TAKES == "single":
        first, end = tl.load(span_starts + tile), tl.load(span_starts + tile + 1)
        is_spare = end - first != 1
    else:
        span, first, end = find_tile(span_starts, spans, tile, TILE_ROWS)
        is_spare = first >= end
        if TAKES == "several":
            is_spare = is_spare | (end - tl.load(span_starts + span) == 1)
    if is_spare:
        return

    count = tl.minimum(end - first, TILE_ROWS)
    line, depth = tl.arange(0, TILE_M), tl.arange(0, DEPTH)
    row, head = (first + line // GROUP).to(tl.int64), kv_head * GROUP + line % GROUP
    is_line, in_head = line // GROUP < count, depth < HEAD_SIZE
    where = is_line[:, None] & in_head[None, :]
    source = (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE
    queries = tl.load(qkv + source[:, None] + depth[None, :], where, 0.0)

    origin, table = tl.load(positions + first), tables + tl.load(table_starts + first)
    own = origin + line // GROUP
    lowest, highest = origin * 0, tl.cdiv(origin + count, TILE_N)
    if WINDOW:
        lowest = tl.maximum(origin + 1 - WINDOW, 0) // TILE_N
    if partials is not None:
        share = tl.cdiv(highest - lowest, tl.num_programs(2))
        lowest += tl.program_id(2) * share
        highest = tl.minimum(highest, lowest + share)

    peak = tl.full([TILE_M], -1e30, tl.float32)  # finite, so a tile all hidden changes nothing
    total, mixed = tl.zeros([TILE_M], tl.float32), tl.zeros([TILE_M, DEPTH], tl.float32)
    for index in between(lowest, highest):
        seen = index * TILE_N + tl.arange(0, TILE_N)
        is_written = seen < origin + count  # other slots may hold NaN, which no zero would cancel
        slot = tl.load(table + seen // PAGE, is_written, 0).to(tl.int64) * PAGE + seen % PAGE
        place = ((slot * KV_HEADS + kv_head) * HEAD_SIZE)[:, None] + depth[None, :]
        present = is_written[:, None] & in_head[None, :]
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
    mixed /= total[:, None]
    if partials is None:
        target = (row * HEADS + head) * HEAD_SIZE
        tl.store(out + target[:, None] + depth[None, :], mixed, where)
    else:
        target = ((row * HEADS + head) * tl.num_programs(2) + tl.program_id(2)) * (DEPTH + 4)
        tl.store(partials + target[:, None] + depth[None, :], mixed, is_line[:, None])
        tl.store(partials + target + DEPTH, peak + tl.log2(total), is_line)


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def _merge(
    out: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    head, split, depth = tl.program_id(0).to(tl.int64), tl.arange(0, MOST), tl.arange(0, DEPTH)
    own = partials + (head * splits + split) * (DEPTH + 4)
    logs = tl.load(own + DEPTH, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    means = tl.load(own[:, None] + depth[None, :], (split < splits)[:, None], 0.0)
    mixed = tl.sum(means * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * HEAD_SIZE + depth, mixed, depth < HEAD_SIZE)
