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
from triolet.kernels.interface import (
    BAD_WORD_TOKENS,
    BLOCK_SIZE,
    LOWEST_LOGPROB,
    ROW_PLAN,
    History,
    SamplePlan,
    Samples,
    word_of,
)

LOGITS, SIZE, TOKENS, LOGPROBS, WIDTH, PLANS, MASKS = range(7)
BIAS_STARTS, BIAS_TOKENS, BIAS_VALUES, HISTORY, TABLES, BAD_WORDS, RANKS = range(7, 14)

# A row's plan.
PLAN_BYTES = ROW_PLAN.itemsize
TEMPERATURE, TOP_K, TOP_P, MIN_P = map(word_of, ("temperature", "top_k", "top_p", "min_p"))
UNIFORM, FORCED, WANTED = map(word_of, ("uniform", "forced", "logprobs"))
MASK, BIAS, SEEN_START, SEEN_END = map(word_of, ("mask", "bias", "seen_start", "seen_end"))
REPETITION, PRESENCE, FREQUENCY = map(word_of, ("repetition", "presence", "frequency"))
PROMPT_LENGTH, TABLE_START = map(word_of, ("prompt_length", "table_start"))
WORDS_START, WORDS_END = map(word_of, ("words_start", "words_end"))

BITS_OF_ONE = 0x3F800000  # floats from 0 to 1 rise with their bits


def store_tokens(tokens: Tensor, slots: Tensor, latest: Tensor, history: Tensor) -> Operation:
    arguments = tokens, tokens.shape[0], slots, latest, latest.stride(0), history
    return Operation(compiled(_store_tokens), 1, arguments)


def _store_tokens() -> Task:
    own, rows, slots, latest, width, history = range(6)

    def task(args: Pointer, _: int, scratch: int) -> None:
        tokens = pointer(args[own], np.int32)
        for row in range(args[rows]):
            if tokens[row] < 0:
                sampled = pointer(args[latest], np.int32)[(-1 - tokens[row]) * args[width]]
                tokens[row] = max(sampled, 0)
            pointer(args[history], np.int32)[pointer(args[slots], np.int32)[row]] = tokens[row]

    return task


def sample(out: Samples, logits: Tensor, plan: SamplePlan, history: History) -> Operation:
    rows, size = logits.shape
    arguments = (
        *(logits, size, out.tokens, out.logprobs, out.tokens.shape[1], plan.rows, plan.masks),
        *(plan.bias_starts, plan.bias_tokens, plan.bias_values, history.tokens, history.tables),
        *(plan.bad_words, out.ranks),
    )
    # The adjusted logits, and then a count for each token.
    return Operation(compiled(_sample), rows, arguments, 8 * (size + LANES))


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
def _copy_allowed(args: Pointer, index: int, adjusted: Pointer, logits: Pointer, size: int) -> None:
    mask = pointer(args[MASKS] + 4 * index * ((size + 31) // 32), np.uint16)
    for start in range(0, size, LANES):
        vector = load_before(logits, start, size, -np.inf)
        if index >= 0:
            vector = simd.keep_bits(vector, mask[start // LANES], -np.inf)
        store(adjusted, start, vector)


@inline
def _token_at(args: Pointer, plan: Pointer, position: int) -> int:
    block = pointer(args[TABLES], np.int32)[plan[TABLE_START] + position // BLOCK_SIZE]
    return int(pointer(args[HISTORY], np.int32)[block * BLOCK_SIZE + position % BLOCK_SIZE])


@inline
def _penalise(
    args: Pointer, plan: Pointer, floats: Pointer, adjusted: Pointer, counts: Pointer
) -> None:
    """Only the counts of the tokens that were seen are ever set or read."""
    for position in range(plan[SEEN_START], plan[SEEN_END]):
        counts[_token_at(args, plan, position)] = 0
    for position in range(max(plan[SEEN_START], plan[PROMPT_LENGTH]), plan[SEEN_END]):
        counts[_token_at(args, plan, position)] += 1
    for position in range(plan[SEEN_START], plan[SEEN_END]):
        token = _token_at(args, plan, position)
        if counts[token] < 0:
            continue
        old = adjusted[token]
        adjusted[token] = old / floats[REPETITION] if old > 0 else old * floats[REPETITION]
        if counts[token] > 0:
            adjusted[token] -= floats[PRESENCE] + counts[token] * floats[FREQUENCY]
        counts[token] = -1  # done


@inline
def _add_bias(args: Pointer, bias: int, adjusted: Pointer) -> None:
    starts = pointer(args[BIAS_STARTS], np.int32)
    for entry in range(starts[bias], starts[bias + 1]):
        token = pointer(args[BIAS_TOKENS], np.int32)[entry]
        adjusted[token] = adjusted[token] + pointer(args[BIAS_VALUES], np.float32)[entry]


@inline
def _forbid_words(args: Pointer, plan: Pointer, adjusted: Pointer) -> None:
    end = plan[SEEN_END]
    for index in range(plan[WORDS_START], plan[WORDS_END]):
        word, back = shifted(pointer(args[BAD_WORDS], np.int32), index * BAD_WORD_TOKENS), 1
        while back < BAD_WORD_TOKENS and end - back >= plan[PROMPT_LENGTH]:
            if word[back] != _token_at(args, plan, end - back):
                break
            back += 1
        if back == BAD_WORD_TOKENS or word[back] < 0:
            adjusted[word[0]] = -np.inf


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
def _draw(plan: Pointer, floats: Pointer, weights: Pointer, size: int, peak: float) -> int:
    temperature = floats[TEMPERATURE]
    for start in range(0, size, LANES):
        store(weights, start, simd.exp((load(weights, start) - peak) / temperature))
    top_k, top_p = plan[TOP_K], floats[TOP_P]
    floor = _highest_floor(weights, size, float(top_k), True) if top_k else 0.0
    if top_p < 1:
        needed = top_p * _measure(weights, size, floor, False)
        floor = max(floor, _highest_floor(weights, size, needed, False))
    floor = max(floor, float(floats[MIN_P]))

    kept = 0.0
    for start in range(0, size, LANES):
        vector = simd.if_less(load(weights, start), floor, 0.0, load(weights, start))
        store(weights, start, vector)
        kept += simd.total(vector)
    # The same sum again: it ends at `kept`, so it passes the goal in a vector that has weight.
    goal, running, start = floats[UNIFORM] * kept, 0.0, 0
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


@inline
def _rank(logits: Pointer, size: int, token: int) -> int:
    counts, own = simd.splat(0.0), logits[token]
    for start in range(0, size, LANES):
        counts += simd.if_less(load_before(logits, start, size, -np.inf), own, 0.0, simd.splat(1.0))
    return min(int(simd.total(counts)), size)  # at -inf, the lanes past the end count too


def _sample() -> Task:
    def task(args: Pointer, row: int, scratch: int) -> None:
        size = args[SIZE]
        logits = adjusted = row_of(args[LOGITS], row, size)
        tokens = shifted(pointer(args[TOKENS], np.int32), row * args[WIDTH])
        plan = pointer(args[PLANS] + row * PLAN_BYTES, np.int32)
        floats = pointer(args[PLANS] + row * PLAN_BYTES, np.float32)  # the same words
        is_random, bias = floats[TEMPERATURE] > 0, plan[BIAS]
        is_edited = plan[SEEN_START] < plan[SEEN_END] or plan[MASK] >= 0 or bias >= 0
        is_edited = is_edited or plan[WORDS_START] < plan[WORDS_END]
        peak = raw_peak = _peak(logits, size)
        if is_random or is_edited:
            adjusted = pointer(scratch, np.float32)
            _copy_allowed(args, plan[MASK], adjusted, logits, size)
            _penalise(args, plan, floats, adjusted, pointer(scratch + 4 * (size + LANES), np.int32))
            if bias >= 0:
                _add_bias(args, bias, adjusted)
            _forbid_words(args, plan, adjusted)
            peak = _peak(adjusted, size) if is_edited else peak
        if not (np.isfinite(peak) and np.isfinite(raw_peak)):
            tokens[0] = -2 if np.isfinite(raw_peak) and peak == -np.inf else -1
            return
        forced, wanted = plan[FORCED], plan[WANTED]
        if forced >= 0:
            tokens[0] = forced
        elif is_random:
            tokens[0] = _draw(plan, floats, adjusted, size, peak)
        else:
            tokens[0] = _first_at_least(adjusted, size, peak)
        if wanted >= 0:
            _score(tokens, row_of(args[LOGPROBS], row, args[WIDTH]), wanted, logits, size, raw_peak)
            pointer(args[RANKS], np.int32)[row] = _rank(logits, size, tokens[0])

    return task
