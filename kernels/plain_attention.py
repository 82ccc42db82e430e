"""Paged attention in plain torch, and the cache that the Triton kernels use too."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from triolet.kernels.interface import BLOCK_SIZE, KV_CODES, Attention, BatchLayout, Norm

QUERY_CHUNK = 256  # bounds the scores held at once


@attrs.frozen
class PlainCache:
    """For latent attention, the values are a view of the keys, and share their scales."""

    keys: Tensor  # [slots, kv heads, head size]
    values: Tensor
    key_scales: Tensor | None = None  # float32 [slots, kv heads], if the cache is quantized
    value_scales: Tensor | None = None


def new_cache(
    blocks: int, attention: Attention, dtype: torch.dtype, device: torch.device
) -> PlainCache:
    shape = (1 if attention.latent else 2, blocks * BLOCK_SIZE, attention.kv_heads)
    data = torch.empty(*shape, attention.head_size, dtype=dtype, device=device)
    keys, values = data[0], data[-1, ..., -attention.value_size :]
    if dtype not in KV_CODES:
        return PlainCache(keys, values)
    scales = torch.empty(shape, dtype=torch.float32, device=device)
    return PlainCache(keys, values, scales[0], scales[-1])


def normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)
    return functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps)


def rotate_and_store(
    qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
) -> None:
    heads = qkv.unflatten(1, (-1, attention.head_size))
    queries = _rotate(heads[:, : attention.heads], attention.query_norm, attention, layout)
    if attention.query_scales is not None:
        queries = queries * attention.query_scales[layout.positions, None, None]
    heads[:, : attention.heads] = queries
    if attention.queries_only:
        return
    keys, values = heads[:, attention.heads :].chunk(2, dim=1)
    keys = _rotate(keys, attention.key_norm, attention, layout)
    values = values if attention.value_norm is None else normalise(values, attention.value_norm)
    _write(cache.keys, cache.key_scales, layout.slots, keys)
    _write(cache.values, cache.value_scales, layout.slots, values)


def store_latents(x: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache) -> None:
    keys = _rotate(x[:, None], None, attention, layout)
    rotated, latents = keys[..., : -attention.latent], keys[..., -attention.latent :]
    latents = latents if attention.key_norm is None else normalise(latents, attention.key_norm)
    _write(cache.keys, cache.key_scales, layout.slots, torch.cat([rotated, latents], dim=-1))


def attend(
    out: Tensor, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
) -> None:
    queries = qkv[:, : attention.heads * attention.head_size]
    queries = queries.unflatten(1, (attention.kv_heads, -1, attention.head_size))
    tables, counts = layout.table_starts.unique_consecutive(return_counts=True)
    first, ends = 0, layout.positions + 1 if layout.ends is None else layout.ends
    for table, count in zip(tables.tolist(), counts.tolist(), strict=True):
        origin = int(layout.positions[first])
        window = attention.window or max(origin + count, int(ends[first + count - 1]))
        end = min(int(ends[first + count - 1]), origin + count - 1 + window)
        seen = torch.arange(max(0, origin + 1 - window), end, device=qkv.device)
        slots = layout.tables[table + seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE
        keys = _read(cache.keys, cache.key_scales, slots)
        values = _read(cache.values, cache.value_scales, slots)
        for start in range(first, first + count, QUERY_CHUNK):
            rows = slice(start, min(start + QUERY_CHUNK, first + count))
            scores = torch.einsum("qhgd,khd->hgqk", queries[rows].float(), keys) * attention.scale
            if (cap := attention.soft_cap) is not None:
                scores = cap * (scores / cap).tanh()
            age = layout.positions[rows, None] - seen
            is_hidden = (seen >= ends[rows, None]) | (age.abs() >= window)
            scores = scores.masked_fill(is_hidden, -torch.inf)
            if attention.sinks is not None:
                sinks = attention.sinks.view(attention.kv_heads, -1, 1, 1)
                scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], dim=3)
            shares = scores.softmax(-1)[..., : len(seen)]
            out[rows] = torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1)
        first += count


def _write(data: Tensor, scales: Tensor | None, slots: Tensor, heads: Tensor) -> None:
    if scales is not None:
        largest = KV_CODES[data.dtype]
        scales[slots] = scale = heads.float().abs().amax(dim=-1) / largest
        heads = (heads / scale.clamp(min=1e-30)[..., None]).clamp(-largest, largest)
        heads = heads.round() if data.dtype == torch.int8 else heads
        data.view(torch.uint8)[slots] = heads.to(data.dtype).view(torch.uint8)
    else:
        data[slots] = heads.to(data.dtype)


def _read(data: Tensor, scales: Tensor | None, slots: Tensor) -> Tensor:
    if scales is None:
        return data[slots].float()
    return data.view(torch.uint8)[slots].view(data.dtype).float() * scales[slots][..., None]


def _rotate(heads: Tensor, norm: Norm | None, attention: Attention, layout: BatchLayout) -> Tensor:
    heads = heads.float() if norm is None else normalise(heads, norm)
    if attention.rotary is None:
        return heads
    cos, sin = attention.rotary[layout.positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
