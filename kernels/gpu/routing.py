"""Chooses each row's experts, sorts the pairs by expert, and sums the experts' outputs."""

import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.elementwise import sigmoid
from triolet.kernels.gpu.ragged import between
from triolet.kernels.interface import Routing, RoutingRule

SCORES_TILE, PAIRS_TILE, COLUMNS_TILE = 512, 2048, 1024


def route(out: Routing, scores: Tensor, rule: RoutingRule) -> None:
    (rows, experts), chosen = scores.shape, out.experts.shape[1]
    groups = rule.groups if rule.chosen_groups < rule.groups else 1
    run_lanes = triton.next_power_of_2(experts // groups)
    lanes = triton.next_power_of_2(groups) * run_lanes
    tile_rows = max(1, SCORES_TILE // lanes)
    _choose[(triton.cdiv(rows, tile_rows),)](
        *(out.experts, out.weights, scores, rule.bias, rule.scales, rows),
        EXPERTS=experts,
        CHOSEN=chosen,
        SCORING=rule.scoring,
        RENORMALISE=rule.renormalise,
        GROUPS=groups,
        CHOSEN_GROUPS=rule.chosen_groups,
        RUN_LANES=run_lanes,
        LANES=lanes,
        TILE_ROWS=tile_rows,
        enable_fp_fusion=True,
    )
    _sort_pairs[(experts,)](
        *(out.pairs, out.starts, out.experts, rows * chosen),
        TILE=PAIRS_TILE,
        enable_fp_fusion=True,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def _choose(
    experts: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    RUN_LANES: tl.constexpr,  # for each group
    LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    expert = tl.arange(0, LANES)[None, :]
    RUN: tl.constexpr = EXPERTS // GROUPS
    if GROUPS > 1 and RUN < RUN_LANES:  # a group's spare lanes count as the last experts
        within = expert % RUN_LANES
        expert = tl.where(within < RUN, expert // RUN_LANES * RUN + within, LANES - 1)
    exists = expert < EXPERTS
    merit = tl.load(scores + row * EXPERTS + expert, (row < rows) & exists, 0.0)
    if SCORING == "sigmoid":
        merit = sigmoid(merit)
        share = merit
        if bias is not None:
            merit += tl.load(bias + expert, exists, 0.0)
    score = tl.where(exists, merit, float("-inf"))
    # NaN counts as the best, so that even a row of padding gets experts that exist and differ.
    merit = tl.where(score == score, score, float("inf"))
    if SCORING == "softmax":
        share = tl.exp(score - tl.max(merit, 1)[:, None])
    if GROUPS > 1:
        merit = _in_best_groups(merit, CHOSEN_GROUPS, RUN_LANES)
    rank = tl.full([TILE_ROWS, LANES], CHOSEN, tl.int32)
    for choice in tl.static_range(CHOSEN):
        is_free = rank == CHOSEN
        best = tl.max(tl.where(is_free, merit, float("-inf")), 1)[:, None]
        taken = tl.min(tl.where(is_free & (merit == best), expert, LANES), 1)[:, None]
        rank = tl.where(expert == taken, choice, rank)
    if RENORMALISE:
        share = tl.where(rank < CHOSEN, share, 0.0)
    if SCORING == "softmax":
        share /= tl.sum(share, 1)[:, None]
    elif RENORMALISE:  # sigmoids can all round to zero
        share /= tl.sum(share, 1)[:, None] + 1e-20
    if scales is not None:
        share *= tl.load(scales + expert, exists, 0.0)
    pair, is_pair = row * CHOSEN + rank, (row < rows) & (rank < CHOSEN)
    tl.store(experts + pair, expert, is_pair)
    tl.store(weights + pair, share, is_pair)


@triton.jit  # type: ignore[untyped-decorator]
def _in_best_groups(
    merit: tl.tensor, CHOSEN_GROUPS: tl.constexpr, RUN_LANES: tl.constexpr
) -> tl.tensor:
    """The merits, with -inf outside the groups whose two best have the largest sums."""
    runs = tl.reshape(merit, [merit.shape[0], merit.shape[1] // RUN_LANES, RUN_LANES])
    best = tl.max(runs, 2)
    is_best = runs == best[:, :, None]
    second = tl.max(tl.where(is_best, float("-inf"), runs), 2)
    worth = best + tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, best, second)
    group = tl.arange(0, runs.shape[1])
    own, other = worth[:, :, None], worth[:, None, :]
    beats = (other > own) | ((other == own) & (group[None, None, :] < group[None, :, None]))
    is_chosen = tl.sum(beats.to(tl.int32), 2) < CHOSEN_GROUPS
    return tl.reshape(tl.where(is_chosen[:, :, None], runs, float("-inf")), merit.shape)


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _sort_pairs(
    pairs: tl.tensor, starts: tl.tensor, experts: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    """A counting sort. Each expert's program reads every pair, so none waits for another."""
    own, offset = tl.program_id(0), tl.arange(0, TILE)
    lower = tl.zeros([TILE], tl.int32)
    for begin in between(0, count, TILE):
        pair = begin + offset
        lower += (tl.load(experts + pair, pair < count, own) < own).to(tl.int32)
    place = tl.sum(lower, 0)
    tl.store(starts + own, place)
    for begin in between(0, count, TILE):
        pair = begin + offset
        is_own = tl.load(experts + pair, pair < count, -1) == own
        tl.store(pairs + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        place += tl.sum(is_own.to(tl.int32), 0)
    tl.store(starts + own + 1, place, own == tl.num_programs(0) - 1)


def combine(out: Tensor, x: Tensor, routing: Routing) -> None:
    rows, width = out.shape
    _combine[rows, triton.cdiv(width, COLUMNS_TILE)](
        *(out, x, routing.weights),
        WIDTH=width,
        CHOSEN=routing.weights.shape[1],
        TILE=COLUMNS_TILE,
        enable_fp_fusion=True,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _combine(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = row * CHOSEN + choice
        term = tl.load(x + pair * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        total += term * tl.load(weights + pair)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
