"""The fused small operations. Each program has one row, so no result depends on the batch."""

import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.interface import Activation, Attention, BatchLayout, Norm
from triolet.kernels.plain_attention import PlainCache

COLUMNS_TILE = 1024


def look_up(
    out: Tensor,
    table: Tensor,
    indices: Tensor,
    factor: float = 1.0,
    scales: Tensor | None = None,  # [groups, the table's rows], if it holds int8 codes
    group: int = 0,
) -> None:
    rows, width = out.shape
    _look_up[rows, triton.cdiv(width, COLUMNS_TILE)](
        *(out, table, indices, scales, float(factor)),
        WIDTH=width,
        STORED=table.stride(0),
        SCALES_WIDTH=0 if scales is None else scales.stride(0),
        GROUP=group,
        TILE=COLUMNS_TILE,
        enable_fp_fusion=True,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _look_up(
    out: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    scales: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    STORED: tl.constexpr,
    SCALES_WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    index, inside = tl.load(indices + row).to(tl.int64), column < WIDTH
    value = tl.load(table + index * STORED + column, inside, 0).to(tl.float32)
    if scales is not None:
        value *= tl.load(scales + column // GROUP * SCALES_WIDTH + index, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, value * factor, inside)


def soft_cap(logits: Tensor, cap: float) -> None:
    rows, width = logits.shape
    _soft_cap[rows, triton.cdiv(width, COLUMNS_TILE)](
        logits, float(cap), WIDTH=width, TILE=COLUMNS_TILE, enable_fp_fusion=True
    )


@triton.jit  # type: ignore[untyped-decorator]
def _soft_cap(logits: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    place = logits + tl.program_id(0).to(tl.int64) * WIDTH + column
    ratio = tl.load(place, column < WIDTH, 0.0) / cap
    fade = tl.exp(-2 * tl.abs(ratio))
    tanh = tl.where(ratio < 0, fade - 1, 1 - fade) / (1 + fade)
    # Near zero that difference cancels, and the series is exact.
    square = tl.minimum(ratio * ratio, 1.0)
    series = ratio * (1 + square * (-1 / 3 + square * (2 / 15)))
    tl.store(place, cap * tl.where(tl.abs(ratio) < 0.1, series, tanh), column < WIDTH)


def norm(out: Tensor, x: Tensor, norm: Norm, residual: Tensor | None) -> None:
    rows, width = x.shape
    tile = triton.next_power_of_2(width)
    _norm[(rows,)](
        *(out, x, residual, norm.weight, norm.bias, float(norm.eps)),
        WIDTH=width,
        TILE=tile,
        enable_fp_fusion=True,
        num_warps=min(16, max(1, tile // 512)),
    )


@triton.jit  # type: ignore[untyped-decorator]
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    column = tl.arange(0, TILE)
    place, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    value = tl.load(x + place, inside, 0.0).to(tl.float32)
    if residual is not None:
        both = value + tl.load(residual + place, inside, 0.0).to(tl.float32)
        stored = both.to(residual.dtype.element_ty)
        tl.store(residual + place, stored, inside)
        value = stored.to(tl.float32)
    if bias is not None:
        value = tl.where(inside, value - tl.sum(value, 0) / WIDTH, 0.0)
    value *= tl.rsqrt(tl.sum(value * value, 0) / WIDTH + eps)
    value *= tl.load(weight + column, inside, 0.0)
    if bias is not None:
        value += tl.load(bias + column, inside, 0.0)
    tl.store(out + place, value, inside)


def activate(out: Tensor, x: Tensor, activation: Activation) -> None:
    rows, width = out.shape
    _activate[rows, triton.cdiv(width, COLUMNS_TILE)](
        out,
        x,
        WIDTH=width,
        X_WIDTH=x.shape[1],
        KIND=activation,
        TILE=COLUMNS_TILE,
        enable_fp_fusion=True,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    source, inside = x + row * X_WIDTH + column, column < WIDTH
    value = tl.load(source, inside, 0.0).to(tl.float32)
    # Both are x * sigmoid(something), since 1 + tanh(u) = 2 sigmoid(2u).
    inner = value
    if KIND == "gelu_tanh":
        inner = 1.5957691216057308 * value * (1 + 0.044715 * value * value)
    value /= 1 + tl.exp(tl.minimum(-inner, 88.0))
    if X_WIDTH != WIDTH:
        value *= tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, value, inside)


def rotate_and_store(
    qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
) -> None:
    norms = [
        part
        for norm in (attention.query_norm, attention.key_norm)
        for part in ((norm.weight, float(norm.eps)) if norm else (None, 0.0))
    ]
    lines = triton.next_power_of_2(attention.heads // attention.kv_heads)
    depth = triton.next_power_of_2(attention.head_size)
    _rotate_and_store[len(qkv), attention.kv_heads](
        *(qkv, cache.keys, cache.values, layout.positions, layout.slots, attention.rotary, *norms),
        HEADS=attention.heads,
        KV_HEADS=attention.kv_heads,
        HEAD_SIZE=attention.head_size,
        ROTATED=0 if attention.rotary is None else attention.rotary.shape[1],
        LINES=lines,
        DEPTH=depth,
        enable_fp_fusion=True,
        num_warps=min(8, max(1, lines * depth // 256)),
    )


@triton.jit  # type: ignore[untyped-decorator]
def _turned(
    heads: tl.tensor,
    where: tl.tensor,
    depth: tl.tensor,
    rotary: tl.tensor,
    position: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tl.tensor:
    """Heads, normalised and rotated. Each element loads its partner, so nothing is shuffled."""
    HALF: tl.constexpr = ROTATED // 2
    is_low, turns = depth < HALF, depth < ROTATED
    other = tl.where(is_low, depth + HALF, depth - HALF)
    value = tl.load(heads + depth, where, 0.0).to(tl.float32)
    partner = tl.load(heads + other, where & turns, 0.0).to(tl.float32)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(value * value, 1) / HEAD_SIZE + eps)[:, None]
        value *= inverse * tl.load(weight + depth, depth < HEAD_SIZE, 0.0)
        partner *= inverse * tl.load(weight + other, turns, 0.0)
    if rotary is not None:
        angles = rotary + position * ROTATED + tl.minimum(depth, other)
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + HALF, turns, 0.0)
        value = value * cos + partner * tl.where(is_low, -sin, sin)
    return value


@triton.jit  # type: ignore[untyped-decorator]
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    query_weight: tl.tensor,
    query_eps: tl.tensor,
    key_weight: tl.tensor,
    key_eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line, depth = tl.arange(0, LINES)[:, None], tl.arange(0, DEPTH)[None, :]
    own, in_head = qkv + row * (HEADS + 2 * KV_HEADS) * HEAD_SIZE, depth < HEAD_SIZE
    position = tl.load(positions + row).to(tl.int64)

    queries, where = own + (kv_head * GROUP + line) * HEAD_SIZE, (line < GROUP) & in_head
    turned = _turned(
        queries, where, depth, rotary, position, query_weight, query_eps, HEAD_SIZE, ROTATED
    )
    tl.debug_barrier()  # another thread may not yet have read its partner
    tl.store(queries + depth, turned, where)

    key = own + (HEADS + kv_head) * HEAD_SIZE
    turned_key = _turned(
        key, in_head, depth, rotary, position, key_weight, key_eps, HEAD_SIZE, ROTATED
    )
    place = (tl.load(slots + row).to(tl.int64) * KV_HEADS + kv_head) * HEAD_SIZE + depth
    tl.store(keys + place, turned_key, in_head)
    tl.store(values + place, tl.load(key + KV_HEADS * HEAD_SIZE + depth, in_head), in_head)
