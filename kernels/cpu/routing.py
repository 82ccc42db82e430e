"""Sends rows to experts, and sums what comes back."""

import numpy as np
from torch import Tensor

from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.native import pointer, shifted
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, load_before, store, store_before
from triolet.kernels.interface import Routing, RoutingRule


def route(out: Routing, scores: Tensor, rule: RoutingRule) -> list[Operation]:
    (rows, experts), chosen = scores.shape, out.experts.shape[1]
    choosing = (scores, experts, out.experts, out.weights, chosen, rule.renormalise)
    ranking = (rule.scales, rule.bias, rule.groups, rule.chosen_groups)
    scratch = 4 * (5 * experts + LANES)
    return [
        Operation(compiled(_choose, rule.scoring), rows, (*choosing, *ranking), scratch),
        Operation(compiled(_sort), 1, (out.experts, rows * chosen, out.pairs, out.starts, experts)),
    ]


@inline
def _take_best(best: Pointer, chosen: int, merits: Pointer, count: int, taken: Pointer) -> None:
    """Even NaN merits give different indices, which the matmuls count on."""
    for index in range(count):
        taken[index] = 0
    for rank in range(chosen):
        leader = -1
        for index in range(count):
            if not taken[index] and (leader < 0 or merits[index] > merits[leader]):
                leader = index
        best[rank], taken[leader] = leader, 1


@inline
def _sum_of_best_two(merits: Pointer, count: int) -> float:
    first = second = np.float32(-np.inf)
    for index in range(count):
        first, second = max(first, merits[index]), max(second, min(first, merits[index]))
    return first + second  # type: ignore[return-value]


def _choose(scoring: str) -> Task:
    SCORES, EXPERTS, BEST, WEIGHTS, CHOSEN, RENORMALISE = range(6)
    SCALES, BIAS, GROUPS, CHOSEN_GROUPS = range(6, 10)
    is_sigmoid = scoring == "sigmoid"

    def task(args: Pointer, row: int, scratch: int) -> None:
        experts, chosen = args[EXPERTS], args[CHOSEN]
        scores, weights = row_of(args[SCORES], row, experts), row_of(args[WEIGHTS], row, chosen)
        best = shifted(pointer(args[BEST], np.int32), row * chosen)
        taken, shares = pointer(scratch, np.int32), row_of(scratch, 4, experts)
        if is_sigmoid:
            merits, group_merits = row_of(scratch, 2, experts), row_of(scratch, 3, experts)
            for start in range(0, experts, LANES):
                vector = simd.sigmoid(load_before(scores, start, experts, 0.0))
                store(shares, start, vector)
                if args[BIAS]:
                    vector += load_before(pointer(args[BIAS], np.float32), start, experts, 0.0)
                store_before(merits, start, experts, vector)
            groups, size = args[GROUPS], experts // args[GROUPS]
            if args[CHOSEN_GROUPS] < groups:
                for group in range(groups):
                    group_merits[group] = _sum_of_best_two(shifted(merits, group * size), size)
                _take_best(
                    shifted(taken, experts), args[CHOSEN_GROUPS], group_merits, groups, taken
                )
                for group in range(groups):
                    for expert in range(0 if taken[group] else size):
                        merits[group * size + expert] = -np.inf
            _take_best(best, chosen, merits, experts, taken)
            whole = np.float32(1)
        else:
            _take_best(best, chosen, scores, experts, taken)
            sums = simd.splat(0.0)
            for start in range(0, experts, LANES):
                vector = simd.exp(load_before(scores, start, experts, -np.inf) - scores[best[0]])
                store(shares, start, vector)
                sums += vector
            whole = simd.total(sums)
        if args[RENORMALISE]:
            whole = np.float32(1e-20)  # sigmoids can all round to zero
            for rank in range(chosen):
                whole += shares[best[rank]]
        for rank in range(chosen):
            weights[rank] = shares[best[rank]] / whole
            if args[SCALES]:
                weights[rank] *= pointer(args[SCALES], np.float32)[best[rank]]

    return task


def _sort() -> Task:
    EXPERT_OF, COUNT, PAIRS, STARTS, EXPERTS = range(5)

    def task(args: Pointer, _: int, __: int) -> None:
        expert_of, count, experts = pointer(args[EXPERT_OF], np.int32), args[COUNT], args[EXPERTS]
        pairs, starts = pointer(args[PAIRS], np.int32), pointer(args[STARTS], np.int32)
        for expert in range(experts + 1):
            starts[expert] = 0
        for pair in range(count):
            starts[expert_of[pair]] += 1
        for expert in range(experts):
            starts[expert + 1] += starts[expert]
        # Each entry is now its expert's end; filling backwards brings it down to the start.
        for pair in range(count - 1, -1, -1):
            starts[expert_of[pair]] -= 1
            pairs[starts[expert_of[pair]]] = pair

    return task


def combine(out: Tensor, x: Tensor, routing: Routing) -> Operation:
    rows, chosen = routing.weights.shape
    return Operation(compiled(_combine), rows, (out, x, out.shape[1], routing.weights, chosen))


def _combine() -> Task:
    OUT, X, WIDTH, WEIGHTS, CHOSEN = range(5)

    def task(args: Pointer, row: int, _: int) -> None:
        width, weights, chosen = args[WIDTH], pointer(args[WEIGHTS], np.float32), args[CHOSEN]
        for start in range(0, width, LANES):
            sums = simd.splat(0.0)
            for pair in range(row * chosen, (row + 1) * chosen):
                vector = load_before(row_of(args[X], pair, width), start, width, 0.0)
                sums = simd.fma(vector, weights[pair], sums)
            store_before(row_of(args[OUT], row, width), start, width, sums)

    return task
