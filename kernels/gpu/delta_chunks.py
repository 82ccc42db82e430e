"""The gated delta rule a chunk of rows at a time, as matrix products.

In a chunk that starts with state S, let g be the running sum of the log decays, D[i, j] be
exp(g[i] - g[j]) for j <= i, and b the strengths. What the rows add to the state solves a triangular
system, whose inverse does not depend on S:

    solver  = inverse(I + b * D * (K @ K.T), with that product taken below the diagonal)
    changes = solver @ (b * (V - exp(g) * K @ S))
    out     = exp(g) * Q @ S + (D * (Q @ K.T)) @ changes
    S       = exp(g[-1]) * S + K.T @ (exp(g[-1] - g) * changes)

So one launch prepares every chunk at once, and a second carries each state through them. Chunks are
cut from the step's rows with no regard for sequences or snapshots. The second launch masks the rows
that it does not want: a diagonal block of a triangular inverse is the inverse of that block.
"""

import triton
import triton.language as tl

from triolet.kernels.gpu.delta_rows import read_gates
from triolet.kernels.gpu.ragged import between
from triolet.kernels.gpu.state_slots import find_long, load_state, next_snapshot, store_state

LOWEST_LOG = tl.constexpr(-30.0)  # as good as no state left, and keeps a running sum precise


@triton.jit  # type: ignore[untyped-decorator]
def _normalise(place: tl.tensor, where: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    value = tl.load(place, where, 0.0).to(tl.float32)
    value *= tl.rsqrt((tl.sum(value * value, 1, keep_dims=True) + 1e-6) * FACTOR)
    unit = value.to(place.dtype.element_ty)
    tl.store(place, unit, where)
    return unit


@triton.jit  # type: ignore[untyped-decorator]
def _inverse(below: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Of I + below, by doubling the diagonal blocks. A series in its powers would cancel badly."""
    i, j = tl.arange(0, below.shape[0])[:, None], tl.arange(0, below.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -below, 0.0))
    size = 2
    while size < below.shape[0]:
        links = tl.where((i ^ j >= size) & (i ^ j < 2 * size), below, 0.0)
        linked = tl.dot(inverse, links, input_precision=PRECISION)
        inverse -= tl.dot(linked, inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["spans"])  # type: ignore[untyped-decorator]
def prepare_chunks(
    solvers: tl.tensor,  # [chunks, value heads, CHUNK, CHUNK]
    readers: tl.tensor,  # likewise: D * (Q @ K.T)
    terms: tl.tensor,  # float32 [chunks, value heads, 2, CHUNK]: g, then b
    qkv: tl.tensor,  # its queries and keys are normalised in place
    gates: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    span_starts: tl.tensor,
    spans: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    chunk, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line, depth = tl.arange(0, CHUNK), tl.arange(0, DEPTH)[None, :]
    i, j, row = line[:, None], line[None, :], chunk * CHUNK + line
    is_row = row < tl.load(span_starts + spans)
    place = qkv + row[:, None] * QKV_WIDTH + key_head * KEY_SIZE + depth
    where = is_row[:, None] & (depth < KEY_SIZE)
    queries = _normalise(place, where, KEY_SIZE)
    keys = _normalise(place + KEY_HEADS * KEY_SIZE, where, 1)
    matches = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
    overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
    for member in range(GROUP):
        head = key_head * GROUP + member
        strength, log = read_gates(
            gates + row * GATES_WIDTH + head, tl.load(rates + head), tl.load(biases + head),
            is_row, VALUE_HEADS,
        )  # fmt: skip
        # A NaN must reach its own sequence and no other. So it is kept out of the sums and the
        # inverse, and stays in the row's strength or key.
        strength = tl.where(log == log, strength, log)
        running = tl.cumsum(tl.where(log > LOWEST_LOG, log, LOWEST_LOG), 0)
        decay = tl.exp(tl.where(j <= i, running[:, None] - running[None, :], float("-inf")))
        own = chunk * VALUE_HEADS + head
        tl.store(terms + own * (2 * CHUNK) + line, running)
        tl.store(terms + own * (2 * CHUNK) + CHUNK + line, strength)
        square = (own * CHUNK + i) * CHUNK + j
        tl.store(readers + square, tl.where(matches == matches, matches * decay, 0.0))
        below = strength[:, None] * overlaps * decay
        below = tl.where((j < i) & (below == below), below, 0.0)
        tl.store(solvers + square, _inverse(below, PRECISION))


@triton.jit(do_not_specialize=["spans"])  # type: ignore[untyped-decorator]
def scan_chunks(
    out: tl.tensor,
    qkv: tl.tensor,
    states: tl.tensor,
    span_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    snapshots: tl.tensor,
    solvers: tl.tensor,
    readers: tl.tensor,
    terms: tl.tensor,
    spans: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    FEWEST_ROWS: tl.constexpr,
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program has some columns of one head's state."""
    TILES: tl.constexpr = (VALUE_SIZE + TILE - 1) // TILE
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    SLOT: tl.constexpr = VALUE_HEADS * KEY_SIZE * VALUE_SIZE
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    head, index = tl.program_id(0) // TILES, tl.program_id(1)
    line, depth = tl.arange(0, CHUNK), tl.arange(0, DEPTH)
    column = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)[None, :]
    own = states + (head * KEY_SIZE + depth[:, None]) * VALUE_SIZE + column
    kept = (depth[:, None] < KEY_SIZE) & (column < VALUE_SIZE)
    begin, end = find_long(span_starts, spans, index, FEWEST_ROWS, LANES)
    while begin < end:
        state = load_state(own, tl.load(sources + begin), kept, SLOT)
        while begin < end:  # as far as the next snapshot
            stop = next_snapshot(snapshots, begin, end - 1) + 1
            for chunk in between(begin // CHUNK, (stop + CHUNK - 1) // CHUNK):
                top = begin * 0 + chunk * CHUNK
                row = (top + line)[:, None]
                is_row = (row >= begin) & (row < stop)
                given = qkv + row.to(tl.int64) * QKV_WIDTH
                place = given + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + depth[None, :]
                in_key, in_value = (
                    is_row & (depth[None, :] < KEY_SIZE),
                    is_row & (column < VALUE_SIZE),
                )
                queries, keys = tl.load(place, in_key, 0.0), tl.load(place + KEYS, in_key, 0.0)
                values = tl.load(given + 2 * KEYS + head * VALUE_SIZE + column, in_value, 0.0)
                prepared = (top // CHUNK).to(tl.int64) * VALUE_HEADS + head
                square = (prepared * CHUNK + line[:, None]) * CHUNK + line[None, :]
                solver, reader = tl.load(solvers + square), tl.load(readers + square)
                sums = terms + prepared * (2 * CHUNK)
                running = tl.load(sums + line)[:, None]
                strength = tl.load(sums + CHUNK + line)[:, None]
                before = tl.load(sums + begin - top - 1, begin > top, 0.0)
                after = tl.load(sums + tl.minimum(stop - top, CHUNK) - 1)

                faded = tl.exp(tl.minimum(running - before, 0.0))
                rounded = state.to(DTYPE)
                recalled = faded * tl.dot(keys, rounded, input_precision=PRECISION)
                errors = tl.where(is_row, strength * (values.to(tl.float32) - recalled), 0.0)
                changes = tl.dot(solver, errors.to(DTYPE), input_precision=PRECISION)
                result = faded * tl.dot(queries, rounded, input_precision=PRECISION)
                result = tl.dot(reader, changes.to(DTYPE), result, input_precision=PRECISION)
                target = out + (row.to(tl.int64) * VALUE_HEADS + head) * VALUE_SIZE + column
                tl.store(target, result, in_value)
                lasting = (changes * tl.exp(tl.minimum(after - running, 0.0))).to(DTYPE)
                state *= tl.exp(after - before)
                state = tl.dot(tl.trans(keys), lasting, state, input_precision=PRECISION)
            store_state(own, tl.load(snapshots + stop - 1), state, kept, SLOT)
            begin = stop
        store_state(own, tl.load(targets + end - 1), state, kept, SLOT)
        index += tl.num_programs(1)
        begin, end = find_long(span_starts, spans, index, FEWEST_ROWS, LANES)
