"""Attention's loop over keys: in tiles at fixed positions, with an online softmax in base 2."""

import triton
import triton.language as tl

from triolet.kernels.gpu.kv_codes import widen
from triolet.kernels.gpu.ragged import between
from triolet.kernels.interface import BLOCK_SIZE

PAGE = tl.constexpr(BLOCK_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit  # type: ignore[untyped-decorator]
def over_keys(
    queries: tl.tensor,
    fronts: tl.tensor,  # of latent queries, apart from the rest, since 576 is no power of two
    own: tl.tensor,  # each line's position
    last: tl.tensor,  # and the last one that it sees
    peak: tl.tensor,  # the largest score so far
    total: tl.tensor,  # the weight so far, with the peak as 1
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    kv_head: tl.tensor,
    table: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    oldest: tl.tensor,  # slots before this position may hold NaN, which no zero would cancel
    length: tl.tensor,  # and so may those from this one on
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    FORM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    TILE_N: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each line's weighted mean of the values in these turns, and the log of their weight."""
    FRONT: tl.constexpr = HEAD_SIZE - VALUE_SIZE
    DTYPE: tl.constexpr = queries.dtype
    # Scales multiply the scores and the shares, which are far fewer than the codes. A share
    # times a scale would be too small for float16, so there the codes give up a factor.
    UNIT: tl.constexpr = 64 if queries.dtype == tl.float16 else 1
    offset, depth = tl.arange(0, TILE_N), tl.arange(0, queries.shape[1])[None, :]
    keys, values = keys + kv_head * HEAD_SIZE, values + kv_head * HEAD_SIZE
    mixed = tl.zeros(queries.shape, tl.float32)
    # Blocks are looked up a turn ahead. Left to Triton, that would take half of the stages.
    ahead = lowest * TILE_N + offset
    blocks = tl.load(table + ahead // PAGE, ahead < length, 0)
    for turn in between(lowest, highest):
        seen = turn * TILE_N + offset
        slot = blocks.to(tl.int64) * PAGE + offset % PAGE
        blocks = tl.load(table + (seen + TILE_N) // PAGE, seen + TILE_N < length, 0)
        start, is_kept = slot[:, None] * (KV_HEADS * HEAD_SIZE), seen < length
        if WINDOW:
            is_kept &= seen >= oldest
        present = is_kept[:, None] & (depth < VALUE_SIZE)
        key = widen(tl.load(keys + start + FRONT + depth, present, 0), DTYPE, FORM, UNIT)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if FRONT:
            front = tl.arange(0, fronts.shape[1])[None, :]
            stored = tl.load(keys + start + front, is_kept[:, None] & (front < FRONT), 0)
            rotated = widen(stored, DTYPE, FORM, UNIT)
            scores = tl.dot(fronts, tl.trans(rotated), scores, input_precision="ieee")
        if FORM != "float":
            factor = tl.load(key_scales + slot * KV_HEADS + kv_head, is_kept, 0.0) * UNIT
            scores *= factor[None, :]
        if SOFT_CAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1) * (SOFT_CAP * LOG2_E)
        else:
            scores *= scale * LOG2_E
        visible = seen[None, :] <= last[:, None]
        if WINDOW:
            visible &= seen[None, :] > own[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        value, weights = key, shares
        # Triton does not pipeline a load that is widened for two products, so codes load twice.
        if not LATENT or FORM != "float":
            value = widen(tl.load(values + start + depth, present, 0), DTYPE, FORM, UNIT)
        if FORM != "float":
            factor = tl.load(value_scales + slot * KV_HEADS + kv_head, is_kept, 0.0) * UNIT
            weights *= factor[None, :]
        mixed = tl.dot(weights.to(DTYPE), value, mixed * fade[:, None], input_precision="ieee")
        peak, total = new_peak, total * fade + tl.sum(shares, 1)
    total = tl.where(total == 0, 1.0, total)  # a split with no keys; its peak gives it no weight
    return mixed / total[:, None], peak + tl.log2(total)
