"""The gated delta rule a row at a time, with the state in registers and in float32."""

import triton
import triton.language as tl

from triolet.kernels.gpu.elementwise import sigmoid
from triolet.kernels.gpu.ragged import between
from triolet.kernels.gpu.state_slots import load_state, store_state


@triton.jit  # type: ignore[untyped-decorator]
def read_gates(
    gates: tl.tensor,  # at the head's b
    rate: tl.tensor,
    bias: tl.tensor,
    wanted: tl.tensor,
    VALUE_HEADS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """How strongly a row writes to the state, and the log of the state's decay before that."""
    b = tl.load(gates, wanted, 0.0).to(tl.float32)
    a = tl.load(gates + VALUE_HEADS, wanted, 0.0).to(tl.float32) + bias
    small = tl.exp(-tl.abs(a))
    # Adding 1 would round a tiny number away, and there the series is exact.
    log = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return sigmoid(b), rate * (tl.maximum(a, 0.0) + log)


@triton.jit  # type: ignore[untyped-decorator]
def delta_rows(
    out: tl.tensor,
    qkv: tl.tensor,
    states: tl.tensor,
    span_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    snapshots: tl.tensor,
    repeats: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    MOST_ROWS: tl.constexpr,  # longer sequences are another launch's
    TILE: tl.constexpr,
) -> None:
    """A program has some columns of one head's state, for one sequence."""
    first = tl.load(span_starts + tl.program_id(1))
    end = tl.load(span_starts + tl.program_id(1) + 1)
    if (end == first) | (end - first > MOST_ROWS):
        return
    TILES: tl.constexpr = (VALUE_SIZE + TILE - 1) // TILE
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    SLOT: tl.constexpr = VALUE_HEADS * KEY_SIZE * VALUE_SIZE
    head, depth = tl.program_id(0) // TILES, tl.arange(0, DEPTH)[:, None]
    column = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)[None, :]
    in_key, in_value = depth < KEY_SIZE, column < VALUE_SIZE
    own, kept = states + (head * KEY_SIZE + depth) * VALUE_SIZE + column, in_key & in_value
    source, is_new = tl.load(sources + first), tl.load(repeats + first) == 0
    state = load_state(own, source, kept, SLOT)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    target = tl.load(targets + end - 1)
    for offset in between(0, end - first):
        row = first.to(tl.int64) + offset
        given = qkv + row * QKV_WIDTH
        place = given + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + depth
        query = tl.load(place, in_key, 0.0).to(tl.float32)
        key = tl.load(place + KEYS, in_key, 0.0).to(tl.float32)
        value = tl.load(given + 2 * KEYS + head * VALUE_SIZE + column, in_value, 0.0)
        strength, log = read_gates(gates + row * GATES_WIDTH + head, rate, bias, True, VALUE_HEADS)
        snapshot = tl.load(snapshots + row)

        key *= tl.rsqrt(tl.sum(key * key, 0, keep_dims=True) + 1e-6)
        faded = state * tl.exp(log)
        change = strength * (value.to(tl.float32) - tl.sum(key * faded, 0, keep_dims=True))
        state = tl.where(is_new, faded + key * change, state)
        factor = tl.rsqrt((tl.sum(query * query, 0, keep_dims=True) + 1e-6) * KEY_SIZE)
        result = tl.sum(query * state, 0, keep_dims=True) * factor
        tl.store(out + (row * VALUE_HEADS + head) * VALUE_SIZE + column, result, in_value)
        store_state(own, snapshot, state, kept, SLOT)
    store_state(own, target, state, kept, SLOT)
