"""Paged attention that reads blocks in place.

One head's share of a block is its keys as `[depth][16 positions]`, then its values as panels of
`[16 positions][32]`: both in the order in which a tile reads them. The depth is padded to 32.
"""

import attrs
import numpy as np
import torch
from torch import Tensor

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.cpu import simd
from triolet.kernels.cpu.attention_tiles import score_tile, value_tile
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.memory import allocate
from triolet.kernels.cpu.native import address_of, as_float, pointer, shifted
from triolet.kernels.cpu.packing import FORM_OF
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import normalise, row_of
from triolet.kernels.cpu.simd import LANES, load, load_before, store, store_before
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.cpu.tiles import ELEMENT_BYTES, FLOAT16, PANEL
from triolet.kernels.interface import BLOCK_SIZE, Attention, BatchLayout

assert BLOCK_SIZE == LANES  # a block's scores are one vector

TALLEST = TARGET.float_rows
NO_WINDOW = 1 << 30

# The arguments that both operations begin with, and how many they are.
QKV, HEADS, KV_HEADS, HEAD_SIZE, DEPTH, CACHE, HEAD_BYTES, POSITIONS, COMMON = range(9)


@attrs.frozen
class Cache:
    form: int
    depth: int
    data: Tensor  # bytes, [kv heads, blocks, bytes of a block]


def new_cache(blocks: int, attention: Attention, dtype: torch.dtype) -> Cache:
    form, depth = FORM_OF[dtype], round_up(attention.head_size, PANEL)
    block_bytes = 2 * depth * BLOCK_SIZE * ELEMENT_BYTES[form]
    data = allocate(attention.kv_heads * blocks * block_bytes)
    return Cache(form, depth, data.view(attention.kv_heads, blocks, block_bytes))


def _common(
    qkv: Tensor, attention: Attention, layout: BatchLayout, cache: Cache
) -> tuple[Tensor | int, ...]:
    sizes = attention.heads, attention.kv_heads, attention.head_size, cache.depth
    return qkv, *sizes, cache.data, cache.data.stride(0), layout.positions


@inline
def _head_of(args: Pointer, row: int, head: int) -> Pointer:
    heads = args[HEADS] + 2 * args[KV_HEADS]
    return row_of(args[QKV], row * heads + head, args[HEAD_SIZE])


def rotate_and_store(
    qkv: Tensor, attention: Attention, layout: BatchLayout, cache: Cache
) -> Operation:
    rotary, query_norm, key_norm = attention.rotary, attention.query_norm, attention.key_norm
    own = (
        layout.slots,
        qkv.shape[0],
        rotary,
        0 if rotary is None else rotary.shape[1],
        *((query_norm.weight, float(query_norm.eps)) if query_norm else (None, 0)),
        *((key_norm.weight, float(key_norm.eps)) if key_norm else (None, 0)),
    )
    tasks = ceil_div(qkv.shape[0], BLOCK_SIZE)
    arguments = (*_common(qkv, attention, layout, cache), *own)
    return Operation(compiled(_rotate_and_store, cache.form), tasks, arguments, 4 * cache.depth)


@inline
def _rotate(head: Pointer, angles: Pointer, half: int) -> None:
    upper = shifted(head, half)
    for start in range(0, half, LANES):
        cos = load_before(angles, start, half, 0.0)
        sin = load_before(shifted(angles, half), start, half, 0.0)
        low, high = load_before(head, start, half, 0.0), load_before(upper, start, half, 0.0)
        store_before(head, start, half, low * cos - high * sin)
        store_before(upper, start, half, high * cos + low * sin)


def _rotate_and_store(form: int) -> Task:
    SLOTS, ROWS, ROTARY, ROTARY_WIDTH = range(COMMON, COMMON + 4)
    QUERY_NORM, QUERY_EPS, KEY_NORM, KEY_EPS = range(COMMON + 4, COMMON + 8)
    element, size = np.uint16 if form == FLOAT16 else np.float32, ELEMENT_BYTES[form]

    def task(args: Pointer, index: int, scratch: int) -> None:
        heads, kv_heads, head_size, depth = (
            args[HEADS],
            args[KV_HEADS],
            args[HEAD_SIZE],
            args[DEPTH],
        )
        rotary, width = args[ROTARY], args[ROTARY_WIDTH]
        converted = pointer(scratch, element)
        # Neighbouring rows write to the same lines of keys, so one thread takes a run of them.
        for row in range(index * BLOCK_SIZE, min((index + 1) * BLOCK_SIZE, args[ROWS])):
            angles = row_of(rotary, pointer(args[POSITIONS], np.int32)[row], width)
            for head in range(heads + kv_heads):
                values, is_query = _head_of(args, row, head), head < heads
                weight = args[QUERY_NORM if is_query else KEY_NORM]
                if weight:
                    eps = as_float(args[QUERY_EPS if is_query else KEY_EPS])
                    normalise(values, values, head_size, weight, 0, eps)
                _rotate(values, angles, width // 2)
            slot = pointer(args[SLOTS], np.int32)[row]
            start, place = slot // BLOCK_SIZE * 2 * depth * BLOCK_SIZE * size, slot % BLOCK_SIZE
            for head in range(kv_heads):
                block = pointer(args[CACHE] + head * args[HEAD_BYTES] + start, element)
                key = _head_of(args, row, heads + head)
                value = _head_of(args, row, heads + kv_heads + head)
                for lane in range(0, head_size, LANES):
                    store(converted, lane, load_before(key, lane, head_size, 0.0))
                    panel = (depth + lane // PANEL * PANEL) * BLOCK_SIZE
                    vector = load_before(value, lane, head_size, 0.0)
                    store(block, panel + place * PANEL + lane % PANEL, vector)
                for lane in range(head_size):
                    block[lane * BLOCK_SIZE + place] = converted[lane]

    return task


def attend(
    out: Tensor, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: Cache
) -> Operation:
    rows = qkv.shape[0]
    window = min(attention.window or NO_WINDOW, NO_WINDOW)
    own = (out, rows, layout.table_starts, layout.tables, window)
    scaling = (float(attention.scale), float(attention.soft_cap or 0))
    floats = TALLEST * (LANES + PANEL + cache.depth + layout.max_length + 2 * PANEL)
    arguments = (*_common(qkv, attention, layout, cache), *own, *scaling)
    return Operation(
        compiled(_attend, cache.form), attention.kv_heads * rows, arguments, 4 * floats
    )


@inline
def _softmax(scores: Pointer, stride: int, blocks: int, low: int, high: int, cap: float) -> float:
    """Turn one query's scores into shares, zero outside `low` up to `high`. Returns their sum."""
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
    for block in range(first, last + 1):
        shares = simd.exp(load(scores, block * stride) - peak)
        store(scores, block * stride, shares)
        sums += shares
    for block in range(first):
        store(scores, block * stride, simd.splat(0.0))
    for block in range(last + 1, blocks):
        store(scores, block * stride, simd.splat(0.0))
    return simd.total(sums)  # type: ignore[no-any-return]


def _attend(form: int) -> Task:
    OUT, ROWS, TABLE_STARTS, TABLES, WINDOW, SCALE, SOFT_CAP = range(COMMON, COMMON + 7)
    size = ELEMENT_BYTES[form]

    def task(args: Pointer, index: int, scratch: int) -> None:
        rows, window = args[ROWS], args[WINDOW]
        kv_head, row = index // rows, index % rows
        head_size, depth, group = args[HEAD_SIZE], args[DEPTH], args[HEADS] // args[KV_HEADS]
        owners, position = (
            pointer(args[TABLE_STARTS], np.int32),
            pointer(args[POSITIONS], np.int32)[row],
        )

        # A run of one sequence's rows shares each load of K and V. The first row's task does it.
        longest = max(1, TALLEST // group)
        if row > 0 and owners[row - 1] == owners[row] and position % longest:
            return
        run = 1
        while (position + run) % longest and row + run < rows and owners[row + run] == owners[row]:
            run += 1

        skipped = max(0, position + 1 - window) // BLOCK_SIZE
        table = shifted(pointer(args[TABLES], np.int32), owners[row] + skipped)
        position -= skipped * BLOCK_SIZE
        blocks = (position + run + BLOCK_SIZE - 1) // BLOCK_SIZE
        keys, block_bytes = args[CACHE] + kv_head * args[HEAD_BYTES], 2 * depth * BLOCK_SIZE * size
        sums = pointer(scratch, np.float32)
        mixed = shifted(sums, TALLEST * LANES)
        queries = shifted(mixed, TALLEST * PANEL)
        scores = shifted(queries, TALLEST * depth)

        for first in range(0, run * group, TALLEST):
            height = min(TALLEST, run * group - first)
            for query in range(height):
                head = kv_head * group + (first + query) % group
                source = _head_of(args, row + (first + query) // group, head)
                for lane in range(0, head_size, LANES):
                    scaled = load_before(source, lane, head_size, 0.0) * as_float(args[SCALE])
                    store(queries, lane * height + query * LANES, scaled)
            for block in range(0, blocks, 2):
                score_tile(
                    form,
                    address_of(scores, block * height * LANES),
                    address_of(queries, 0),
                    height,
                    (head_size + LANES - 1) // LANES,
                    keys + table[block] * block_bytes,
                    keys + table[min(block + 1, blocks - 1)] * block_bytes,
                    keys + table[min(block + 2, blocks - 1)] * block_bytes,
                    keys + table[min(block + 3, blocks - 1)] * block_bytes,
                )
            for query in range(height):
                end, own = position + (first + query) // group + 1, shifted(scores, query * LANES)
                cap = as_float(args[SOFT_CAP])
                sums[query] = _softmax(own, height * LANES, blocks, max(0, end - window), end, cap)
            for lane in range(0, head_size, PANEL):
                values = keys + (depth + lane) * BLOCK_SIZE * size
                into, shares = address_of(mixed, 0), address_of(scores, 0)
                value_tile(form, into, shares, height, position + run, values, block_bytes, table)
                for query in range(height):
                    head = kv_head * group + (first + query) % group
                    place = (row + (first + query) // group) * args[HEADS] + head
                    for half in (0, LANES):
                        vector = load(mixed, query * PANEL + half) / sums[query]
                        store_before(
                            row_of(args[OUT], place, head_size), lane + half, head_size, vector
                        )

    return task
