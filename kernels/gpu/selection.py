"""Finds things in one row of the vocabulary without sorting it. The row is read in tiles."""

import triton
import triton.language as tl

from triolet.kernels import interface
from triolet.kernels.gpu.ragged import between

BITS_OF_ONE = tl.constexpr(0x3F800000)  # floats from 0 to 1 rise with their bits
PIVOTS = tl.constexpr(8)
LOWEST_LOGPROB = tl.constexpr(interface.LOWEST_LOGPROB)


@triton.jit  # type: ignore[untyped-decorator]
def find_peak(logits: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The largest logit, and the first token that has it. A NaN counts as +inf."""
    peaks, owners = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, SIZE, TILE):
        token = start + tl.arange(0, TILE)
        logit = tl.load(logits + token, token < SIZE, float("-inf"))
        logit = tl.where(logit == logit, logit, float("inf"))
        owners = tl.where(logit > peaks, token, owners)
        peaks = tl.maximum(logit, peaks)
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, owners, SIZE), 0)


@triton.jit  # type: ignore[untyped-decorator]
def highest_floor(
    weights: tl.tensor,
    lowest: tl.tensor,
    needed: tl.tensor,
    COUNTING: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest floor, from `lowest` to 1, at which the number or the sum of the weights that
    reach it is still `needed`.

    Each pass cuts the range in eight. The answer is one of the weights, so the range also shrinks
    to those inside it, and the search ends once they are equal: after about five passes, not ten.
    """
    low = tl.abs(lowest).to(tl.int32, bitcast=True)
    high = low * 0 + BITS_OF_ONE
    while low < high:
        step = (high - low + PIVOTS) // PIVOTS
        pivots = low + tl.arange(0, PIVOTS) * step
        measures = tl.zeros([PIVOTS], tl.float32)
        least, most = tl.zeros([TILE], tl.int32) + high, tl.zeros([TILE], tl.int32) + low
        for start in range(0, SIZE, TILE):
            token = start + tl.arange(0, TILE)
            weight = tl.load(weights + token, token < SIZE, -1.0)
            bits = weight.to(tl.int32, bitcast=True)
            least = tl.where(bits >= low, tl.minimum(least, bits), least)
            most = tl.where(bits <= high, tl.maximum(most, bits), most)
            reaches = bits[None, :] >= pivots[:, None]
            if COUNTING:
                measures += tl.sum(tl.where(reaches, 1.0, 0.0), 1)
            else:
                measures += tl.sum(tl.where(reaches, weight[None, :], 0.0), 1)
        best = tl.max(tl.where((measures >= needed) & (pivots <= high), pivots, low), 0)
        low, high = tl.maximum(best, tl.min(least, 0)), tl.minimum(best + step - 1, tl.max(most, 0))
    return low.to(tl.float32, bitcast=True)


@triton.jit  # type: ignore[untyped-decorator]
def _first_past(weights: tl.tensor, goal: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Where the running sum passes `goal`, or the last place with weight if it rounds short."""
    place = tl.arange(0, COUNT)
    last = tl.max(tl.where(weights > 0, place, 0), 0)
    return tl.min(tl.where((tl.cumsum(weights, 0) > goal) & (weights > 0), place, last), 0)


@triton.jit  # type: ignore[untyped-decorator]
def draw(
    weights: tl.tensor,
    floor: tl.tensor,
    uniform: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """One of the tokens whose weight reaches `floor`: first its tile, then its place there."""
    lane, tiles, sums = tl.arange(0, TILE), tl.arange(0, TILES), tl.zeros([TILES], tl.float32)
    for start in range(0, SIZE, TILE):
        weight = tl.load(weights + start + lane, start + lane < SIZE, 0.0)
        total = tl.sum(tl.where(weight >= floor, weight, 0.0), 0)
        sums = tl.where(tiles == start // TILE, total, sums)
    goal = uniform * tl.sum(sums, 0)
    tile = _first_past(sums, goal, TILES)
    goal -= tl.sum(tl.where(tiles < tile, sums, 0.0), 0)
    weight = tl.load(weights + tile * TILE + lane, tile * TILE + lane < SIZE, 0.0)
    return tile * TILE + _first_past(tl.where(weight >= floor, weight, 0.0), goal, TILE)


@triton.jit  # type: ignore[untyped-decorator]
def rank_of(
    chosen: tl.tensor, logits: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    own, counts = tl.load(logits + chosen), tl.zeros([TILE], tl.int32)
    for start in range(0, SIZE, TILE):
        token = start + tl.arange(0, TILE)
        logit = tl.load(logits + token, token < SIZE, 0.0)
        counts += tl.where((token < SIZE) & (logit >= own), 1, 0)
    return tl.sum(counts, 0)


@triton.jit  # type: ignore[untyped-decorator]
def score(
    tokens: tl.tensor,
    logprobs: tl.tensor,
    wanted: tl.tensor,
    chosen: tl.tensor,
    logits: tl.tensor,
    peak: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Entry 0 is the chosen token's; entries 1 to `wanted` become the likeliest.

    Each tile's best logit that is not yet taken is kept, so an entry reads only one tile.
    """
    # An infinite logit is raised to this, which leaves -inf to mean that there is none.
    LEAST: tl.constexpr = -3e38
    lane, tiles = tl.arange(0, TILE), tl.arange(0, TILES)
    sums, bests = tl.zeros([TILE], tl.float32), tl.full([TILES], float("-inf"), tl.float32)
    for start in range(0, SIZE, TILE):
        logit = tl.load(logits + start + lane, start + lane < SIZE, float("-inf"))
        sums += tl.exp(logit - peak)
        bests = tl.where(tiles == start // TILE, tl.maximum(tl.max(logit, 0), LEAST), bests)
    normaliser = peak + tl.log(tl.sum(sums, 0))
    tl.store(logprobs, tl.maximum(tl.load(logits + chosen) - normaliser, LOWEST_LOGPROB))

    latest, latest_logit = wanted * 0 - 1, peak  # of equals, the lowest token comes first
    for entry in between(wanted * 0 + 1, wanted + 1):
        best = tl.max(bests, 0)
        tile = tl.min(tl.where(bests == best, tiles, TILES), 0)
        token = tile * TILE + lane
        logit = tl.maximum(tl.load(logits + token, token < SIZE, 0.0), LEAST)
        is_next = (
            (token < SIZE) & (logit == best) & (token > tl.where(best < latest_logit, -1, latest))
        )
        latest, latest_logit = tl.min(tl.where(is_next, token, SIZE), 0), best
        is_left = (token < SIZE) & ((logit < best) | ((logit == best) & (token > latest)))
        bests = tl.where(tiles == tile, tl.max(tl.where(is_left, logit, float("-inf")), 0), bests)
        tl.store(tokens + entry, latest)
        tl.store(logprobs + entry, tl.maximum(best - normaliser, LOWEST_LOGPROB))
