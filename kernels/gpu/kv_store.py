"""Normalises and rotates a step's queries and keys, and writes keys and values to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.kv_codes import form_of, store_head, tensors_of
from triolet.kernels.interface import Attention, BatchLayout, Norm
from triolet.kernels.plain_attention import PlainCache

QUERIES_TILE = 1024  # elements


def _arguments_of(*norms: Norm | None) -> list[Tensor | float | None]:
    return [x for norm in norms for x in ((norm.weight, float(norm.eps)) if norm else (None, 0.0))]


def _rotated(attention: Attention) -> int:
    return 0 if attention.rotary is None else attention.rotary.shape[1]


def rotate_and_store(
    qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
) -> None:
    width, group = attention.head_size, attention.heads // attention.kv_heads
    if attention.queries_only and attention.query_norm is None and attention.query_scales is None:
        width = _rotated(attention)  # the rest, which is most of a latent head, stays as it is
    if not width:
        return
    depth = triton.next_power_of_2(width)
    if attention.queries_only:
        group = min(attention.heads, max(1, QUERIES_TILE // depth))
    lines = triton.next_power_of_2(group)
    _rotate_and_store[len(qkv), triton.cdiv(attention.heads, group)](
        *(qkv, layout.positions, layout.slots, attention.rotary, attention.query_scales),
        *((None,) * 4 if attention.queries_only else tensors_of(cache)),
        *_arguments_of(attention.query_norm, attention.key_norm, attention.value_norm),
        QKV_WIDTH=qkv.stride(0),
        HEADS=attention.heads,
        GROUP=group,
        HEAD_SIZE=attention.head_size,
        WIDTH=width,
        ROTATED=_rotated(attention),
        FORM="float" if attention.queries_only else form_of(cache),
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
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    query_scales: tl.tensor,
    keys: tl.tensor,  # None if there are only queries
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    query_weight: tl.tensor,
    query_eps: tl.tensor,
    key_weight: tl.tensor,
    key_eps: tl.tensor,
    value_weight: tl.tensor,
    value_eps: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the query heads of a program; with keys, those of one KV head
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # the elements of a head that change
    ROTATED: tl.constexpr,
    FORM: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line, depth = tl.arange(0, LINES)[:, None], tl.arange(0, DEPTH)[None, :]
    own, in_head = qkv + row * QKV_WIDTH, depth < WIDTH
    position = tl.load(positions + row).to(tl.int64)

    queries, where = own + (group * GROUP + line) * HEAD_SIZE, (line < GROUP) & in_head
    if HEADS % GROUP:
        where &= group * GROUP + line < HEADS
    turned = _turned(
        queries, where, depth, rotary, position, query_weight, query_eps, HEAD_SIZE, ROTATED
    )
    if query_scales is not None:
        turned *= tl.load(query_scales + position)
    tl.debug_barrier()  # another thread may not yet have read its partner
    tl.store(queries + depth, turned, where)

    if keys is not None:
        KV_HEADS: tl.constexpr = HEADS // GROUP
        head = own + (HEADS + group) * HEAD_SIZE
        key = _turned(
            head, in_head, depth, rotary, position, key_weight, key_eps, HEAD_SIZE, ROTATED
        )
        head += KV_HEADS * HEAD_SIZE
        value = _turned(head, in_head, depth, None, position, value_weight, value_eps, HEAD_SIZE, 0)
        index = tl.load(slots + row).to(tl.int64) * KV_HEADS + group
        store_head(keys, key_scales, index, key, HEAD_SIZE, FORM)
        store_head(values, value_scales, index, value, HEAD_SIZE, FORM)


def store_latents(x: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache) -> None:
    keys, _, scales, _ = tensors_of(cache)
    _store_latents[(len(x),)](
        *(x, layout.positions, layout.slots, attention.rotary, keys, scales),
        *_arguments_of(attention.key_norm),
        X_WIDTH=x.stride(0),
        HEAD_SIZE=attention.head_size,
        LATENT=attention.latent,
        ROTATED=_rotated(attention),
        FORM=form_of(cache),
        DEPTH=triton.next_power_of_2(attention.head_size),
        enable_fp_fusion=True,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _store_latents(
    x: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    X_WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    ROTATED: tl.constexpr,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row, depth = tl.program_id(0).to(tl.int64), tl.arange(0, DEPTH)[None, :]
    position, in_head = tl.load(positions + row).to(tl.int64), depth < HEAD_SIZE
    key = _turned(
        x + row * X_WIDTH, in_head, depth, rotary, position, None, eps, HEAD_SIZE, ROTATED
    )
    if weight is not None:
        within = depth - (HEAD_SIZE - LATENT)
        inverse = tl.rsqrt(tl.sum(tl.where(within >= 0, key * key, 0.0)) / LATENT + eps)
        factor = inverse * tl.load(weight + within, (within >= 0) & in_head, 0.0)
        key = tl.where(within >= 0, key * factor, key)
    store_head(keys, scales, tl.load(slots + row).to(tl.int64), key, HEAD_SIZE, FORM)
