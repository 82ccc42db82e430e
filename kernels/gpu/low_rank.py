"""Adds adapters' terms: one launch takes rows down to their rank, and another takes them up."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.ragged import between, find_tile, most_tiles
from triolet.kernels.gpu.workspace import Workspace
from triolet.kernels.interface import LOW_RANK_PANEL, AdapterRows, LowRank

TILE_ROWS, TILE_INPUTS, TILE_OUTPUTS = 16, 64, 128
# Few rows make few programs, so each product's inputs are split among several.
SPLITS, MOST_SPLIT_ROWS = 8, 256


def low_rank(
    out: Tensor,
    x: Tensor,
    terms: LowRank,
    adapters: AdapterRows,
    workspace: Workspace,
    deterministic: bool,
) -> None:
    (rows, inputs), (slots, size), layers = x.shape, adapters.weights.shape, len(terms.bounds) - 1
    splits = SPLITS if rows <= MOST_SPLIT_ROWS and not deterministic else 1
    low = workspace.scratch().take(torch.float32, rows, layers, splits, terms.rank)
    tiles = most_tiles(rows, slots, TILE_ROWS)
    pool = adapters.weights, adapters.places, adapters.starts, adapters.rows, size, terms.first
    sizes = {
        "INPUTS": inputs,
        "LAYERS": layers,
        "ALL_LAYERS": adapters.places.shape[1],
        "MOST_RANK": terms.rank,
        "SPLITS": splits,
        "SLOTS": slots,
        "SLOT_LANES": triton.next_power_of_2(slots),
        "TILE_ROWS": TILE_ROWS,
        "PANEL": LOW_RANK_PANEL,
        "enable_fp_fusion": True,
    }
    _down_to_rank[tiles, layers * splits, terms.rank // LOW_RANK_PANEL](
        low, x, *pool, TILE=TILE_INPUTS, **sizes
    )
    _up_from_rank[tiles, layers, triton.cdiv(terms.widest, TILE_OUTPUTS)](
        out, low, terms.bounds, out.stride(0), *pool, TILE=TILE_OUTPUTS, **sizes
    )


@triton.jit(do_not_specialize=["first_layer"])  # type: ignore[untyped-decorator]
def _down_to_rank(
    low: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    slot_size: tl.tensor,
    first_layer: tl.tensor,
    INPUTS: tl.constexpr,
    LAYERS: tl.constexpr,
    ALL_LAYERS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOT_LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PANEL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slot, first, end = find_tile(starts, tl.program_id(0), SLOTS, SLOT_LANES, TILE_ROWS)
    if first >= end:
        return
    layer, split, panel = tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS, tl.program_id(2)
    place = places + 2 * (slot * ALL_LAYERS + first_layer + layer)
    if panel * PANEL >= tl.load(place):
        return
    at, lane = first + tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, PANEL)[None, :]
    row = tl.load(rows + at, at < end, 0).to(tl.int64)
    offset = tl.multiple_of(tl.load(place + 1), PANEL)
    down = weights + slot.to(tl.int64) * slot_size + offset + panel * PANEL * INPUTS
    total = tl.zeros([TILE_ROWS, PANEL], tl.float32)
    for begin in between(split * TILE, INPUTS, SPLITS * TILE):
        depth = begin + tl.arange(0, TILE)
        left = tl.load(x + row * INPUTS + depth[None, :], depth[None, :] < INPUTS, 0.0)
        right = tl.load(down + depth[:, None] * PANEL + lane, depth[:, None] < INPUTS, 0.0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    own = low + ((at * LAYERS + layer) * SPLITS + split) * MOST_RANK
    tl.store(own + panel * PANEL + lane, total, at < end)


@triton.jit(do_not_specialize=["first_layer"])  # type: ignore[untyped-decorator]
def _up_from_rank(
    out: tl.tensor,
    low: tl.tensor,
    bounds: tl.tensor,
    out_stride: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    slot_size: tl.tensor,
    first_layer: tl.tensor,
    INPUTS: tl.constexpr,
    LAYERS: tl.constexpr,
    ALL_LAYERS: tl.constexpr,
    MOST_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOT_LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PANEL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slot, first, end = find_tile(starts, tl.program_id(0), SLOTS, SLOT_LANES, TILE_ROWS)
    if first >= end:
        return
    layer = tl.program_id(1)
    place = places + 2 * (slot * ALL_LAYERS + first_layer + layer)
    rank, begin = tl.load(place), tl.load(bounds + layer)
    width = tl.load(bounds + layer + 1) - begin
    if (rank == 0) | (tl.program_id(2) * TILE >= width):
        return
    at = first + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    offset = tl.multiple_of(tl.load(place + 1) + rank * INPUTS, PANEL)
    up = weights + slot.to(tl.int64) * slot_size + offset
    up += column // PANEL * PANEL * rank + column % PANEL
    own = low + (at * LAYERS + layer) * SPLITS * MOST_RANK
    total = tl.zeros([TILE_ROWS, TILE], tl.float32)
    for start in between(0, rank, PANEL, num_stages=1):
        depth = start + tl.arange(0, PANEL)
        left = tl.zeros([TILE_ROWS, PANEL], tl.float32)
        for split in tl.static_range(SPLITS):
            left += tl.load(own + split * MOST_RANK + depth[None, :], at < end, 0.0)
        right = tl.load(up + depth[:, None] * PANEL, column < width, 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    row = tl.load(rows + at, at < end, 0).to(tl.int64)
    target, is_own = out + row * out_stride + begin + column, (at < end) & (column < width)
    tl.store(target, tl.load(target, is_own, 0.0).to(tl.float32) + total, is_own)
