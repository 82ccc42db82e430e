"""Paged attention that reads blocks in place. kv_cache.py describes them."""

import numpy as np
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.cpu import kv_cache, simd
from triolet.kernels.cpu.attention_tiles import gain_of, score_tile, value_tile
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.kv_cache import (
    BLOCK_BYTES,
    DEPTH,
    ELEMENT_BYTES,
    HEAD_BYTES,
    HEAD_SIZE,
    HEADS,
    KEY_SCALES,
    KEYS,
    KV_HEADS,
    LARGEST_CODES,
    POSITIONS,
    VALUE_SCALES,
    Cache,
    head_of,
)
from triolet.kernels.cpu.native import (
    address_of,
    as_float,
    flush_denormals,
    pointer,
    restore_denormals,
    shifted,
)
from triolet.kernels.cpu.pool import Argument, Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, load, load_before, store, store_before
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import PANEL
from triolet.kernels.interface import BLOCK_SIZE, Attention, BatchLayout

TALLEST = TARGET.float_rows
NO_WINDOW = 1 << 30
LEAD = 4  # blocks that are fetched ahead, and whose values are multiplied while they are in L1

# The arguments that latent attention shares, after those of the cache, and how many they all are.
OUT, ROWS, TABLE_STARTS, TABLES, WINDOW, SCALE, SOFT_CAP, SINKS, COMMON = range(
    kv_cache.COMMON, kv_cache.COMMON + 9
)


def common(
    out: Tensor, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: Cache
) -> tuple[Argument, ...]:
    window = min(attention.window or NO_WINDOW, NO_WINDOW)
    own = (out, len(qkv), layout.table_starts, layout.tables, window)
    scoring = (float(attention.scale), float(attention.soft_cap or 0), attention.sinks)
    return (*kv_cache.common(qkv, attention, layout, cache), *own, *scoring)


def attend(
    out: Tensor, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: Cache
) -> Operation:
    floats = TALLEST * (LANES + 2 * cache.depth + layout.max_length + 2 * PANEL)
    listed = 2 * ceil_div(layout.max_length, BLOCK_SIZE) + LEAD
    arguments = (*common(out, qkv, attention, layout, cache), layout.ends)
    tasks = attention.kv_heads * len(qkv)
    return Operation(compiled(_attend, cache.form), tasks, arguments, 4 * floats + 8 * listed)


@inline
def run_from(args: Pointer, row: int, longest: int) -> int:
    """A run of one sequence's rows shares each load of K and V. The first row's task does it.

    Returns its length, or 0 if `row` is not the first.
    """
    owners, rows = pointer(args[TABLE_STARTS], np.int32), args[ROWS]
    position = pointer(args[POSITIONS], np.int32)[row]
    if row > 0 and owners[row - 1] == owners[row] and position % longest:
        return 0
    run = 1
    while (position + run) % longest and row + run < rows and owners[row + run] == owners[row]:
        run += 1
    return run


@inline
def table_from(args: Pointer, row: int) -> tuple[Pointer, int]:
    """A row's table from the first block in its window, and its position counted from there."""
    position = pointer(args[POSITIONS], np.int32)[row]
    skipped = max(0, position + 1 - args[WINDOW]) // BLOCK_SIZE
    start = pointer(args[TABLE_STARTS], np.int32)[row] + skipped
    return shifted(pointer(args[TABLES], np.int32), start), position - skipped * BLOCK_SIZE


@inline
def arrange_query(args: Pointer, out: Pointer, height: int, row: int, head: int) -> None:
    source, size = head_of(args, row, head), args[HEAD_SIZE]
    for lane in range(0, size, LANES):
        store(out, lane * height, load_before(source, lane, size, 0.0) * as_float(args[SCALE]))


@inline
def rescale(
    args: Pointer,
    scores: Pointer,
    height: int,
    blocks: int,
    scales: int,
    table: Pointer,
    gain: float,
) -> None:
    """Multiply a tile's scores or shares by their positions' scales; block 0's are at `scales`."""
    for block in range(blocks):
        factors = load(pointer(scales + table[block] * args[BLOCK_BYTES], np.float32), 0) * gain
        for place in range(block * height * LANES, (block + 1) * height * LANES, LANES):
            store(scores, place, load(scores, place) * factors)


@inline
def softmax(
    args: Pointer, scores: Pointer, stride: int, blocks: int, position: int, high: int, head: int
) -> float:
    """Turn one query's scores into shares, zero before its window and from `high` on.

    Returns their sum, with the sink's.
    """
    low, cap = max(0, position + 1 - args[WINDOW]), as_float(args[SOFT_CAP])
    # A position always falls in the same lane, so the order of the sum is fixed by position.
    first, last = low // LANES, (high - 1) // LANES
    if cap:
        for block in range(first, last + 1):
            store(scores, block * stride, simd.soft_capped(load(scores, block * stride), cap))
    for block in (first, last):
        vector, start = load(scores, block * stride), block * LANES
        store(scores, block * stride, simd.keep_lanes(vector, low - start, high - start, -np.inf))
    peaks = simd.splat(-np.inf)
    for block in range(first, last + 1):
        peaks = simd.larger(load(scores, block * stride), peaks)
    peak, sums = simd.largest(peaks), simd.splat(0.0)
    if args[SINKS]:
        sink = pointer(args[SINKS], np.float32)[head]
        peak = max(peak, sink)
        sums = simd.keep_lanes(simd.exp(simd.splat(sink - peak)), 0, 1, 0.0)
    for block in range(first, last + 1):
        shares = simd.exp(load(scores, block * stride) - peak)
        store(scores, block * stride, shares)
        sums += shares
    for block in range(first):
        store(scores, block * stride, simd.splat(0.0))
    for block in range(last + 1, blocks):
        store(scores, block * stride, simd.splat(0.0))
    return simd.total(sums)  # type: ignore[no-any-return]


@inline
def _reach(args: Pointer, row: int) -> int:
    """How many positions a row sees from its own on. `attend` has the ends after `COMMON`."""
    if not args[COMMON]:
        return 1
    ahead = pointer(args[COMMON], np.int32)[row] - pointer(args[POSITIONS], np.int32)[row]
    return min(ahead, args[WINDOW])  # type: ignore[no-any-return]


@inline
def _list_reads(
    args: Pointer, out: Pointer, index: int, blocks: int, run: int, values: int
) -> None:
    """The addresses of a task's keys, of its values, and of the first keys of the next task."""
    keys, block_bytes = args[KEYS] + index // args[ROWS] * args[HEAD_BYTES], args[BLOCK_BYTES]
    table, _ = table_from(args, index % args[ROWS])
    for block in range(blocks):
        out[block] = keys + table[block] * block_bytes
        out[blocks + block] = out[block] + values
    keys = args[KEYS] + (index + run) // args[ROWS] * args[HEAD_BYTES]
    table, position = table_from(args, (index + run) % args[ROWS])
    for block in range(LEAD):
        out[2 * blocks + block] = keys + table[min(block, position // BLOCK_SIZE)] * block_bytes


def _attend(form: int) -> Task:
    size, is_scaled, gain = ELEMENT_BYTES[form], form in LARGEST_CODES, gain_of(form)

    def task(args: Pointer, index: int, scratch: int) -> None:
        kv_head, row = index // args[ROWS], index % args[ROWS]
        head_size, depth, group = args[HEAD_SIZE], args[DEPTH], args[HEADS] // args[KV_HEADS]
        run = run_from(args, row, max(1, TALLEST // group))
        if run == 0:
            return
        if is_scaled:  # a small share times a scale can be denormal
            mode = flush_denormals(0)
        table, position = table_from(args, row)
        length = position + run - 1 + _reach(args, row + run - 1)
        blocks = (length + BLOCK_SIZE - 1) // BLOCK_SIZE
        keys = args[KEYS] + kv_head * args[HEAD_BYTES]
        sums = pointer(scratch, np.float32)
        mixed = shifted(sums, TALLEST * LANES)  # [panel][query][32]
        queries = shifted(mixed, TALLEST * depth)
        scores = shifted(queries, TALLEST * depth)
        reads = pointer(address_of(scores, TALLEST * (blocks + blocks % 2) * LANES), np.int64)
        _list_reads(args, reads, index, blocks, run, depth * BLOCK_SIZE * size)

        for first in range(0, run * group, TALLEST):
            height = min(TALLEST, run * group - first)
            for query in range(height):
                head = kv_head * group + (first + query) % group
                own = shifted(queries, query * LANES)
                arrange_query(args, own, height, row + (first + query) // group, head)
            for block in range(0, blocks, 2):
                score_tile(
                    form,
                    address_of(scores, block * height * LANES),
                    address_of(queries, 0),
                    height,
                    (head_size + LANES - 1) // LANES,
                    reads[block],
                    reads[min(block + 1, blocks - 1)],
                    reads[block + LEAD],
                    reads[block + LEAD + 1],
                )
            if is_scaled:
                rescale(args, scores, height, blocks, keys + KEY_SCALES, table, gain)
            for query in range(height):
                later, own = (first + query) // group, shifted(scores, query * LANES)
                head = kv_head * group + (first + query) % group
                at, reach = position + later, _reach(args, row + later)
                sums[query] = softmax(args, own, height * LANES, blocks, at, at + reach, head)
            if is_scaled:
                rescale(args, scores, height, blocks, keys + VALUE_SCALES, table, gain)
            for place in range(0, height * depth, LANES):
                store(mixed, place, simd.splat(0.0))
            for block in range(0, blocks, LEAD):
                for lane in range(0, head_size, PANEL):
                    value_tile(
                        form,
                        address_of(mixed, lane * height),
                        address_of(scores, block * height * LANES),
                        height,
                        min(length - block * BLOCK_SIZE, LEAD * BLOCK_SIZE),
                        lane * BLOCK_SIZE * size,
                        shifted(reads, blocks + block),
                        shifted(reads, blocks + block + LEAD),
                    )
            for query in range(height):
                head = kv_head * group + (first + query) % group
                out = row_of(
                    args[OUT], (row + (first + query) // group) * args[HEADS] + head, head_size
                )
                for lane in range(0, head_size, LANES):
                    vector = load(mixed, (lane // PANEL * height + query) * PANEL + lane % PANEL)
                    store_before(out, lane, head_size, vector / sums[query])
        if is_scaled:
            restore_denormals(mode)

    return task
