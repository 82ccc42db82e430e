"""Sends rows to experts, and sums what comes back."""

import numpy as np
from torch import Tensor

from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled
from triolet.kernels.cpu.native import pointer, shifted
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, load_before, store, store_before
from triolet.kernels.interface import Routing


def route(out: Routing, scores: Tensor, renormalise: bool) -> list[Operation]:
    (rows, experts), chosen = scores.shape, out.experts.shape[1]
    choosing = (scores, experts, out.experts, out.weights, chosen, renormalise)
    return [
        Operation(compiled(_choose), rows, choosing, 4 * (2 * experts + LANES)),
        Operation(compiled(_sort), 1, (out.experts, rows * chosen, out.pairs, out.starts, experts)),
    ]


def _choose() -> Task:
    SCORES, EXPERTS, BEST, WEIGHTS, CHOSEN, RENORMALISE = range(6)

    def task(args: Pointer, row: int, scratch: int) -> None:
        experts, chosen = args[EXPERTS], args[CHOSEN]
        scores, weights = row_of(args[SCORES], row, experts), row_of(args[WEIGHTS], row, chosen)
        best = shifted(pointer(args[BEST], np.int32), row * chosen)
        taken, shares = pointer(scratch, np.int32), pointer(scratch + 4 * experts, np.float32)
        for expert in range(experts):
            taken[expert] = 0
        # Even NaN scores give different experts, which the matmuls count on.
        for rank in range(chosen):
            leader = -1
            for expert in range(experts):
                if not taken[expert] and (leader < 0 or scores[expert] > scores[leader]):
                    leader = expert
            best[rank], taken[leader] = leader, 1
        sums = simd.splat(0.0)
        for start in range(0, experts, LANES):
            vector = simd.exp(load_before(scores, start, experts, -np.inf) - scores[best[0]])
            store(shares, start, vector)
            sums += vector
        kept = np.float32(0)
        for rank in range(chosen):
            kept += shares[best[rank]]
        for rank in range(chosen):
            weights[rank] = shares[best[rank]] / (kept if args[RENORMALISE] else simd.total(sums))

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
