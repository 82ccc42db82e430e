"""The gated delta rule. A task is one value head of one sequence.

The columns of a state do not depend on each other. So a strip of them is brought into the L1 cache,
and stays there for all of the sequence's rows. A row goes over it once: it updates the strip, reads
its own output, and reads what the next row's key recalls. Queries and keys are used as they are,
and their norms are applied to the sums.
"""

import numpy as np
from torch import Tensor

from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.native import (
    flush_denormals,
    pointer,
    prefetch,
    restore_denormals,
    shifted,
)
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.recurrence import (
    COMMON,
    REPEATS,
    SNAPSHOTS,
    SOURCES,
    SPAN_STARTS,
    TARGETS,
    common,
    copy_columns,
    entry,
    state_in,
)
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, Vector, load, load_before, store, store_before
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.interface import BatchLayout, DeltaRule

# A strip is two vectors wide where their sums fit the registers. If not, the compiler drops all
# that concerns the second.
IS_DOUBLE = TARGET.wide
STRIP = 2 * LANES if IS_DOUBLE else LANES

OUT, QKV, QKV_STRIDE, GATES, GATES_STRIDE, RATES, BIASES = range(COMMON, COMMON + 7)
KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, TASKS = range(COMMON + 7, COMMON + 12)
QUERY_SCALE, KEY_SCALE, DECAY, STRENGTH, FACTORS = range(5)  # a row's factors, and how many


def delta_rule(
    out: Tensor, qkv: Tensor, gates: Tensor, rule: DeltaRule, layout: BatchLayout, states: Tensor
) -> Operation:
    tasks = (len(layout.span_starts) - 1) * rule.value_heads
    tensors = (out, qkv, qkv.stride(0), gates, gates.stride(0), rule.rates, rule.biases)
    sizes = (rule.key_heads, rule.value_heads, rule.key_size, rule.value_size, tasks)
    floats = rule.key_size * STRIP + FACTORS * len(qkv) + LANES
    arguments = (*common(layout, states), *tensors, *sizes)
    return Operation(compiled(_delta_rule), tasks, arguments, 4 * floats)


@inline
def _inverse_norm(x: Pointer, size: int) -> float:
    squares = simd.splat(0.0)
    for start in range(0, size, LANES):
        vector = load_before(x, start, size, 0.0)
        squares = simd.fma(vector, vector, squares)
    return np.float32(1) / np.sqrt(simd.total(squares) + np.float32(1e-6))  # type: ignore[no-any-return]


@inline
def _find_factors(args: Pointer, out: Pointer, row: int, head: int, q: Pointer, k: Pointer) -> None:
    gates, size = row_of(args[GATES], row, args[GATES_STRIDE]), args[KEY_SIZE]
    a = gates[args[HEADS] + head] + pointer(args[BIASES], np.float32)[head]
    softplus = a if a > 20 else np.log1p(np.exp(a))
    out[QUERY_SCALE] = _inverse_norm(q, size) / np.sqrt(np.float32(size))
    out[KEY_SCALE] = _inverse_norm(k, size)
    out[DECAY] = np.exp(pointer(args[RATES], np.float32)[head] * softplus)
    out[STRENGTH] = np.float32(1) / (np.float32(1) + np.exp(-gates[head]))


@inline
def _load_pair(x: Pointer, width: int) -> tuple[Vector, Vector]:
    high = load_before(x, LANES, width, 0.0) if IS_DOUBLE else simd.splat(0.0)
    return load_before(x, 0, width, 0.0), high


@inline
def _store_pair(out: Pointer, width: int, low: Vector, high: Vector) -> None:
    store_before(out, 0, width, low)
    if IS_DOUBLE:
        store_before(out, LANES, width, high)


@inline
def _next_source(args: Pointer, index: int, otherwise: Pointer) -> Pointer:
    """The state that the next task begins with. Decoding would otherwise wait for memory."""
    span, head = (index + 1) // args[HEADS], (index + 1) % args[HEADS]
    if index + 1 < args[TASKS]:
        first = entry(args, SPAN_STARTS, span)
        if first < entry(args, SPAN_STARTS, span + 1) and entry(args, SOURCES, first) >= 0:
            offset = head * args[KEY_SIZE] * args[VALUE_SIZE]
            return state_in(args, entry(args, SOURCES, first), offset)
    return otherwise


def _delta_rule() -> Task:
    def task(args: Pointer, index: int, scratch: int) -> None:
        heads, key_size, value_size = args[HEADS], args[KEY_SIZE], args[VALUE_SIZE]
        span, head, stride = index // heads, index % heads, args[QKV_STRIDE]
        first, end = entry(args, SPAN_STARTS, span), entry(args, SPAN_STARTS, span + 1)
        if first == end:
            return
        mode = flush_denormals(0)  # what a state forgets passes through them
        key_width, key_head = args[KEY_HEADS] * key_size, head // (heads // args[KEY_HEADS])
        queries = row_of(args[QKV], key_head, key_size)
        keys = shifted(queries, key_width)
        values = shifted(row_of(args[QKV], head, value_size), 2 * key_width)
        strip = pointer(scratch, np.float32)
        factors = shifted(strip, key_size * STRIP)
        for row in range(first, end):
            query, key = shifted(queries, row * stride), shifted(keys, row * stride)
            _find_factors(args, shifted(factors, row * FACTORS), row, head, query, key)

        source, repeats = entry(args, SOURCES, first), entry(args, REPEATS, first)
        upcoming = _next_source(args, index, strip)
        for column in range(0, value_size, STRIP):
            width, offset = min(STRIP, value_size - column), head * key_size * value_size + column
            stored = state_in(args, source, offset)
            target = state_in(args, entry(args, TARGETS, end - 1), offset)
            ahead = shifted(upcoming, column * key_size)

            # A row that repeats only reads, by the same chain of sums as the first time.
            probe = shifted(queries if repeats else keys, first * stride)
            read_low = read_high = low = high = simd.splat(0.0)
            for line in range(key_size):
                if source >= 0:
                    low, high = _load_pair(shifted(stored, line * value_size), width)
                prefetch(ahead, line * LANES)
                _store_pair(shifted(strip, line * STRIP), STRIP, low, high)
                read_low = simd.fma(low, probe[line], read_low)
                read_high = simd.fma(high, probe[line], read_high)
            ahead = shifted(ahead, key_size * (STRIP - LANES))

            is_stored = False
            for row in range(first, end):
                own, snapshot = shifted(factors, row * FACTORS), entry(args, SNAPSHOTS, row)
                out_low, out_high = read_low, read_high
                if not repeats:
                    query, key = shifted(queries, row * stride), shifted(keys, row * stride)
                    probe, decay = shifted(keys, min(row + 1, end - 1) * stride), own[DECAY]
                    low, high = _load_pair(shifted(values, row * stride + column), width)
                    faded, gain = decay * own[KEY_SCALE], own[STRENGTH] * own[KEY_SCALE]
                    delta_low = (low - read_low * faded) * gain
                    delta_high = (high - read_high * faded) * gain
                    is_stored = row == end - 1 and width == STRIP and snapshot < 0
                    into, into_stride = (target, value_size) if is_stored else (strip, STRIP)
                    out_low = out_high = read_low = read_high = simd.splat(0.0)
                    for line in range(key_size):
                        k, q, next_k = key[line], query[line], probe[line]
                        low = simd.fma(delta_low, k, load(strip, line * STRIP) * decay)
                        high = simd.fma(delta_high, k, load(strip, line * STRIP + LANES) * decay)
                        prefetch(ahead, line * LANES)
                        store(into, line * into_stride, low)
                        if IS_DOUBLE:
                            store(into, line * into_stride + LANES, high)
                        out_low, out_high = simd.fma(low, q, out_low), simd.fma(high, q, out_high)
                        read_low = simd.fma(low, next_k, read_low)
                        read_high = simd.fma(high, next_k, read_high)
                out = shifted(row_of(args[OUT], row * heads + head, value_size), column)
                _store_pair(out, width, out_low * own[QUERY_SCALE], out_high * own[QUERY_SCALE])
                if snapshot >= 0:
                    kept = state_in(args, snapshot, offset)
                    copy_columns(kept, value_size, strip, STRIP, key_size, width)
            if not is_stored:
                copy_columns(target, value_size, strip, STRIP, key_size, width)
        restore_denormals(mode)

    return task
