"""Attention of many heads on one KV head, whose values are a part of its keys.

A task has several tiles of queries, which take turns at each piece of the cache while it is in L1.
Keys are stored as scores need them, so a piece of values is transposed first, once for all tiles.
"""

import numpy as np
from torch import Tensor

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.cpu import simd
from triolet.kernels.cpu.attention import (
    COMMON,
    OUT,
    ROWS,
    TALLEST,
    arrange_query,
    common,
    rescale,
    run_from,
    softmax,
    table_from,
)
from triolet.kernels.cpu.attention_tiles import gain_of, latent_tile, score_tile, transpose
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.kv_cache import (
    BLOCK_BYTES,
    DEPTH,
    ELEMENT_BYTES,
    HEAD_SIZE,
    HEADS,
    KEY_SCALES,
    KEYS,
    LARGEST_CODES,
    LATENT,
    Cache,
)
from triolet.kernels.cpu.native import (
    address_of,
    flush_denormals,
    pointer,
    prefetch,
    restore_denormals,
    shifted,
)
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, load, store, store_before
from triolet.kernels.cpu.tiles import PANEL
from triolet.kernels.interface import BLOCK_SIZE, Attention, BatchLayout

MOST_QUERIES = 48  # of a task. They and their sums should stay in L2
FEWEST_QUERIES = 8  # below this, a task mostly transposes
PIECE_BLOCKS = 8  # a panel of their values is 16 KB


def attend_latents(
    out: Tensor, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: Cache, threads: int
) -> Operation:
    heads, rows = attention.heads, len(qkv)
    queries = min(MOST_QUERIES, max(FEWEST_QUERIES, ceil_div(rows * heads, threads)))
    parts, longest = ceil_div(heads, queries), max(1, queries // heads)
    each = 1 + 2 * cache.depth + round_up(layout.max_length, 2 * BLOCK_SIZE)
    floats = PIECE_BLOCKS * BLOCK_SIZE * PANEL + MOST_QUERIES * each
    arguments = (*common(out, qkv, attention, layout, cache), parts, longest)
    return Operation(compiled(_attend_latents, cache.form), parts * rows, arguments, 4 * floats)


@inline
def _tile(count: int, tiles: int, tile: int) -> tuple[int, int]:
    """Its first query and its height. Heights differ by one at most."""
    first = count * tile // tiles
    return first, count * (tile + 1) // tiles - first


def _attend_latents(form: int) -> Task:
    PARTS, LONGEST = range(COMMON, COMMON + 2)
    line_bytes, is_scaled, gain = LANES * ELEMENT_BYTES[form], form in LARGEST_CODES, gain_of(form)

    def task(args: Pointer, index: int, scratch: int) -> None:
        part, row = index // args[ROWS], index % args[ROWS]
        run = run_from(args, row, args[LONGEST])
        if run == 0:
            return
        mode = flush_denormals(0)  # a small share times a scale can be one
        first_head, heads = _tile(args[HEADS], args[PARTS], part)
        size, latent, depth = args[HEAD_SIZE], args[LATENT], args[DEPTH]
        keys, block_bytes = args[KEYS], args[BLOCK_BYTES]
        table, position = table_from(args, row)
        count, length = run * heads, position + run
        tiles, blocks = (count + TALLEST - 1) // TALLEST, (length + BLOCK_SIZE - 1) // BLOCK_SIZE
        padded = (blocks + blocks % 2) * BLOCK_SIZE
        values = pointer(scratch, np.float32)
        sums = shifted(values, PIECE_BLOCKS * BLOCK_SIZE * PANEL)
        queries = shifted(sums, MOST_QUERIES)
        mixed = shifted(queries, count * depth)  # [panel][query][32]
        scores = shifted(mixed, count * depth)

        for tile in range(tiles):
            first, height = _tile(count, tiles, tile)
            for query in range(first, first + height):
                own = shifted(queries, first * depth + (query - first) * LANES)
                arrange_query(args, own, height, row + query // heads, first_head + query % heads)
        for block in range(0, blocks, 2):
            for tile in range(tiles):
                first, height = _tile(count, tiles, tile)
                score_tile(
                    form,
                    address_of(scores, first * padded + block * height * LANES),
                    address_of(queries, first * depth),
                    height,
                    (size + LANES - 1) // LANES,
                    keys + table[block] * block_bytes,
                    keys + table[min(block + 1, blocks - 1)] * block_bytes,
                    keys + table[min(block + 2, blocks - 1)] * block_bytes,
                    keys + table[min(block + 3, blocks - 1)] * block_bytes,
                )
        for tile in range(tiles):
            first, height = _tile(count, tiles, tile)
            shares = shifted(scores, first * padded)
            if is_scaled:
                rescale(args, shares, height, blocks, keys + KEY_SCALES, table, gain)
            for query in range(first, first + height):
                own, end = shifted(shares, (query - first) * LANES), position + query // heads + 1
                head = first_head + query % heads
                sums[query] = softmax(args, own, height * LANES, blocks, end - 1, end, head)
            if is_scaled:
                rescale(args, shares, height, blocks, keys + KEY_SCALES, table, gain)

        for place in range(0, count * depth, LANES):
            store(mixed, place, simd.splat(0.0))
        for start in range(0, blocks, PIECE_BLOCKS):
            for lane in range(0, latent, PANEL):
                for block in range(start, min(start + PIECE_BLOCKS, blocks)):
                    lines = keys + (size - latent + lane) * line_bytes
                    into = address_of(values, (block - start) * BLOCK_SIZE * PANEL)
                    transpose(form, into, lines + table[block] * block_bytes)
                    ahead = lines + table[min(block + PIECE_BLOCKS, blocks - 1)] * block_bytes
                    for offset in range(0, PANEL * line_bytes // 4, LANES):
                        prefetch(pointer(ahead, np.float32), offset)
                for tile in range(tiles):
                    first, height = _tile(count, tiles, tile)
                    latent_tile(
                        address_of(mixed, lane * count + first * PANEL),
                        address_of(scores, first * padded + start * height * LANES),
                        height,
                        min(length - start * BLOCK_SIZE, PIECE_BLOCKS * BLOCK_SIZE),
                        address_of(values, 0),
                    )
        for query in range(count):
            place = (row + query // heads) * args[HEADS] + first_head + query % heads
            for lane in range(0, latent, LANES):
                vector = load(mixed, (lane // PANEL * count + query) * PANEL + lane % PANEL)
                store_before(row_of(args[OUT], place, latent), lane, latent, vector / sums[query])
        restore_denormals(mode)

    return task
