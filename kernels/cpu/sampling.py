"""`SamplePlan` on the CPU. Thresholds are found by bisection, so nothing is sorted."""

import math

import numpy as np
from torch import Tensor

from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.native import as_float, pointer, shifted
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, load, load_before, store
from triolet.kernels.interface import LOWEST_LOGPROB, SamplePlan, Samples

LOGITS, SIZE, TOKENS, LOGPROBS, WIDTH = range(5)
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM, FORCED, WANTED, MASK_INDEX, MASKS = range(5, 14)
EDIT_STARTS, EDIT_TOKENS, EDIT_SHIFTS, REPETITION_PENALTY = range(14, 18)
BIAS_INDEX, BIAS_STARTS, BIAS_TOKENS, BIAS_VALUES = range(18, 22)

BITS_OF_ONE = 0x3F800000  # floats from 0 to 1 rise with their bits


def sample(out: Samples, logits: Tensor, plan: SamplePlan) -> Operation:
    rows, size = logits.shape
    arguments = (
        *(logits, size, out.tokens, out.logprobs, out.tokens.shape[1]),
        *(plan.temperature, plan.top_k, plan.top_p, plan.min_p, plan.uniform),
        *(plan.forced, plan.logprobs, plan.mask_index, plan.masks),
        *(plan.edit_starts, plan.edit_tokens, plan.edit_shifts, plan.repetition_penalty),
        *(plan.bias_index, plan.bias_starts, plan.bias_tokens, plan.bias_values),
    )
    return Operation(compiled(_sample), rows, arguments, 4 * (size + LANES))


@inline
def _peak(values: Pointer, size: int) -> float:
    """The largest value, or NaN if one is NaN."""
    peaks = poison = simd.splat(-np.inf)
    for start in range(0, size, LANES):
        vector = load_before(values, start, size, -np.inf)
        peaks = simd.larger(vector, peaks)
        poison += simd.smaller(0.0, vector)  # stays at -inf unless it meets a NaN
    return np.nan if np.isnan(simd.total(poison)) else simd.largest(peaks)


@inline
def _adjust(args: Pointer, row: int, adjusted: Pointer, logits: Pointer, size: int) -> None:
    mask_index = pointer(args[MASK_INDEX], np.int32)[row]
    mask = pointer(args[MASKS] + 4 * mask_index * ((size + 31) // 32), np.uint16)
    for start in range(0, size, LANES):
        vector = load_before(logits, start, size, -np.inf)
        if mask_index >= 0:
            vector = simd.keep_bits(vector, mask[start // LANES], -np.inf)
        store(adjusted, start, vector)
    starts = pointer(args[EDIT_STARTS], np.int32)
    penalty = pointer(args[REPETITION_PENALTY], np.float32)[row]
    for edit in range(starts[row], starts[row + 1]):
        token = pointer(args[EDIT_TOKENS], np.int32)[edit]
        old, shift = adjusted[token], pointer(args[EDIT_SHIFTS], np.float32)[edit]
        adjusted[token] = (old / penalty if old > 0 else old * penalty) + shift


@inline
def _add_bias(args: Pointer, bias: int, adjusted: Pointer) -> None:
    starts = pointer(args[BIAS_STARTS], np.int32)
    for entry in range(starts[bias], starts[bias + 1]):
        token = pointer(args[BIAS_TOKENS], np.int32)[entry]
        adjusted[token] = adjusted[token] + pointer(args[BIAS_VALUES], np.float32)[entry]


@inline
def _first_at_least(values: Pointer, size: int, floor: float) -> int:
    start = 0
    while simd.largest(load_before(values, start, size, -np.inf)) < floor:
        start += LANES
    while values[start] < floor:
        start += 1
    return start


@inline
def _measure(weights: Pointer, size: int, floor: float, counting: bool) -> float:
    """The number, or the sum, of the weights that reach `floor`."""
    sums = simd.splat(0.0)
    for start in range(0, size, LANES):
        vector = load(weights, start)
        sums += simd.if_less(vector, floor, 0.0, simd.splat(1.0) if counting else vector)
    return float(simd.total(sums))


@inline
def _highest_floor(weights: Pointer, size: int, needed: float, counting: bool) -> float:
    """The highest floor at which `_measure` still gives `needed`."""
    low, high = 0, BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _measure(weights, size, as_float(middle), counting) >= needed:
            low = middle
        else:
            high = middle - 1
    return float(as_float(low))


@inline
def _draw(args: Pointer, row: int, weights: Pointer, size: int, peak: float) -> int:
    temperature = pointer(args[TEMPERATURE], np.float32)[row]
    for start in range(0, size, LANES):
        store(weights, start, simd.exp((load(weights, start) - peak) / temperature))
    top_k, top_p = pointer(args[TOP_K], np.int32)[row], pointer(args[TOP_P], np.float32)[row]
    floor = _highest_floor(weights, size, float(top_k), True) if top_k else 0.0
    if top_p < 1:
        needed = top_p * _measure(weights, size, floor, False)
        floor = max(floor, _highest_floor(weights, size, needed, False))
    floor = max(floor, float(pointer(args[MIN_P], np.float32)[row]))

    kept = 0.0
    for start in range(0, size, LANES):
        vector = simd.if_less(load(weights, start), floor, 0.0, load(weights, start))
        store(weights, start, vector)
        kept += simd.total(vector)
    # The same sum again: it ends at `kept`, so it passes the goal in a vector that has weight.
    goal, running, start = pointer(args[UNIFORM], np.float32)[row] * kept, 0.0, 0
    while running + simd.total(load(weights, start)) <= goal:
        running += simd.total(load(weights, start))
        start += LANES
    chosen = start
    for token in range(start, start + LANES):
        if weights[token] > 0 and running <= goal:
            chosen, running = token, running + weights[token]
    return chosen


@inline
def _score(
    tokens: Pointer, logprobs: Pointer, wanted: int, logits: Pointer, size: int, peak: float
) -> None:
    """Entry 0 is the chosen token's; entries 1 to `wanted` become the likeliest, by insertion."""
    sums, found = simd.splat(0.0), 0
    for start in range(0, size, LANES):
        vector = load_before(logits, start, size, -np.inf)
        sums += simd.exp(vector - peak)
        if wanted == 0 or (found == wanted and simd.largest(vector) <= logprobs[wanted]):
            continue
        for token in range(start, min(start + LANES, size)):
            if found == wanted and logits[token] <= logprobs[wanted]:
                continue
            place = found = min(found + 1, wanted)
            while place > 1 and logprobs[place - 1] < logits[token]:
                tokens[place], logprobs[place] = tokens[place - 1], logprobs[place - 1]
                place -= 1
            tokens[place], logprobs[place] = token, logits[token]
    logprobs[0] = logits[tokens[0]]
    normaliser = peak + math.log(float(simd.total(sums)))
    for place in range(found + 1):
        logprobs[place] = max(logprobs[place] - normaliser, LOWEST_LOGPROB)


def _sample() -> Task:
    def task(args: Pointer, row: int, scratch: int) -> None:
        size = args[SIZE]
        logits = adjusted = row_of(args[LOGITS], row, size)
        tokens = shifted(pointer(args[TOKENS], np.int32), row * args[WIDTH])
        starts, is_random = (
            pointer(args[EDIT_STARTS], np.int32),
            row_of(args[TEMPERATURE], row, 1)[0] > 0,
        )
        is_edited = starts[row] < starts[row + 1] or pointer(args[MASK_INDEX], np.int32)[row] >= 0
        bias = pointer(args[BIAS_INDEX], np.int32)[row]
        is_edited |= bias >= 0
        peak = raw_peak = _peak(logits, size)
        if is_random or is_edited:
            adjusted = pointer(scratch, np.float32)
            _adjust(args, row, adjusted, logits, size)
            if bias >= 0:
                _add_bias(args, bias, adjusted)
            peak = _peak(adjusted, size) if is_edited else peak
        if not (np.isfinite(peak) and np.isfinite(raw_peak)):
            tokens[0] = -1
            return
        forced, wanted = pointer(args[FORCED], np.int32)[row], pointer(args[WANTED], np.int32)[row]
        if forced >= 0:
            tokens[0] = forced
        elif is_random:
            tokens[0] = _draw(args, row, adjusted, size, peak)
        else:
            tokens[0] = _first_at_least(adjusted, size, peak)
        if wanted >= 0:
            _score(tokens, row_of(args[LOGPROBS], row, args[WIDTH]), wanted, logits, size, raw_peak)

    return task
