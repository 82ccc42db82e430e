"""Reads a layer's attention, plain or latent, and bounds what it could put in its cache."""

from collections.abc import Callable
from functools import cache

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import Attention, Norm
from triolet.model.checkpoint.linear_reader import Weight, WeightSlice
from triolet.model.checkpoint.packer import Packer, as_floats, scaled, units_of
from triolet.model.networks.architecture import Architecture, Latents, LayerConfig
from triolet.model.networks.layers.attention import SelfAttention
from triolet.model.networks.layers.latent_attention import LatentAttention
from triolet.model.networks.rotary import query_scales, rotary_table
from triolet.model.networks.shard import Shard
from triolet.model.networks.step import Projection
from triolet.model.quantization.regroup import take_outputs

LATENT_EPS = 1e-6  # DeepSeek's norms of latents do not take rms_norm_eps
ROTATION_GAIN = 3  # rotating less than triples an element's bound


class AttentionReader:
    """Layers share their tables by position, so one reader serves them all."""

    def __init__(self, arch: Architecture, positions: int, device: torch.device) -> None:
        def on_device(table: Tensor | None) -> Tensor | None:
            return None if table is None else table.to(device)

        @cache
        def rotary(key: str | None, head_size: int) -> Tensor | None:
            return on_device(rotary_table(attrs.evolve(arch, head_size=head_size), key, positions))

        self._rotary: Callable[[str | None, int], Tensor | None] = rotary
        self._query_scales = on_device(query_scales(arch, positions))
        self._bounds = [torch.zeros((), device=device)]

    @property
    def kv_bound(self) -> Tensor:
        """No key or value of the layers read so far can be larger, whatever the input."""
        return ROTATION_GAIN * torch.stack(self._bounds).max()

    def read(
        self, packer: Packer, shard: Shard, layer: LayerConfig, input_norm: Norm
    ) -> SelfAttention | LatentAttention:
        if (latents := shard.arch.latents) is not None:
            return self._latent(packer.under("self_attn"), shard, layer, latents, input_norm)
        arch, names, size = shard.arch, shard.arch.names, shard.arch.head_size
        attention = self._settings(packer, shard, layer)
        parts, gates = _qkv_slices(packer, shard, layer)
        weights, biases = packer.read(parts, arch.qkv_bias)
        norms = attention.key_norm, attention.value_norm
        for part, weight, bias, norm in zip(
            parts[1:], weights[1:], biases[1:], norms, strict=False
        ):
            own = _bound(norm) if norm else _layer_bound(packer, part, weight, bias, input_norm)
            self._bounds.append(own)
        queries = arch.heads * size, scaled(shard.heads, size)
        return SelfAttention(
            qkv=packer.pack(parts, weights, biases),
            attention=attention,
            gate=None if gates is None else packer.project([gates], arch.qkv_bias),
            out=packer.row_parallel(names.attention_out, *queries, arch.attention_out_bias),
        )

    def _settings(self, packer: Packer, shard: Shard, layer: LayerConfig) -> Attention:
        arch, names, size, own = shard.arch, shard.arch.names, shard.arch.head_size, shard.heads
        stores = layer.kv_source is None
        sinks = None if names.sinks is None else packer.floats(names.sinks, arch.heads)
        ones = torch.ones(size, device=packer.kernels.device)
        return Attention(
            heads=len(own),
            kv_heads=len(shard.kv_heads),
            head_size=size,
            scale=layer.scale,
            rotary=self._rotary(layer.rotary_key, size) if layer.rotates else None,
            query_norm=packer.optional_norm(names.query_norm, size),
            key_norm=packer.optional_norm(names.key_norm, size) if stores else None,
            value_norm=Norm(ones, arch.norm_eps) if arch.value_norm and stores else None,
            window=layer.window,
            soft_cap=arch.attention_soft_cap,
            query_scales=self._query_scales,
            sinks=None if sinks is None else sinks[own.start : own.stop].clone(),
            queries_only=not stores,
        )

    def _latent(
        self, packer: Packer, shard: Shard, layer: LayerConfig, latents: Latents, input_norm: Norm
    ) -> LatentAttention:
        arch, heads, rank, rotated = shard.arch, shard.heads, latents.kv_rank, latents.rotated_size
        plain = arch.head_size - rotated
        # The kernels pair element i with i + rotated / 2. A score is the same in any order.
        order = sorted(range(rotated), key=lambda at: at % 2 if latents.interleaved else 0)

        def norm(name: str, width: int) -> Norm:
            return attrs.evolve(packer.norm(name, width), eps=LATENT_EPS)

        def queries(rows: list[int]) -> Projection:
            name = "q_proj" if latents.query_rank is None else "q_b_proj"
            outputs = arch.heads * arch.head_size
            return packer.project([packer.slice(name, outputs, rows, latents.query_rank)])

        query_down = None
        if (query_rank := latents.query_rank) is not None:
            down = packer.project([packer.slice("q_a_proj", query_rank)], arch.qkv_bias)
            query_down = down, norm("q_a_layernorm", query_rank)

        rows = [*(rank + at for at in order), *range(rank)]
        kv_down = packer.slice("kv_a_proj_with_mqa", len(rows), rows)
        (weight,), (bias,) = packer.read([kv_down], arch.qkv_bias)
        kv_norm = norm("kv_a_layernorm", rank)
        self._bounds += [_bound(kv_norm), _layer_bound(packer, kv_down, weight, bias, input_norm)]

        each = plain + latents.value_size
        kv_up = packer.slice("kv_b_proj", arch.heads * each, scaled(heads, each), rank)
        # Groups of quantized inputs do not survive a transpose, so these stay floats.
        (stored,), _ = packer.read([kv_up], has_bias=False)
        up = as_floats(stored).to(packer.dtype or packer.linears.source.dtype).view(-1, each, rank)
        values = arch.heads * latents.value_size, scaled(heads, latents.value_size)
        return LatentAttention(
            query_down=query_down,
            plain_queries=queries(units_of(heads, plain, stride=arch.head_size)),
            rotated_queries=queries([h * arch.head_size + plain + i for h in heads for i in order]),
            kv_down=packer.pack([kv_down], [weight], [bias]),
            key_up=((packer.kernels.pack_experts(list(up[:, :plain].mT.contiguous())), rank),),
            value_up=((packer.kernels.pack_experts(list(up[:, plain:])), latents.value_size),),
            attention=Attention(
                heads=len(heads),
                kv_heads=1,
                head_size=rotated + rank,
                scale=layer.scale,
                rotary=self._rotary(layer.rotary_key, arch.head_size),
                key_norm=kv_norm,
                queries_only=True,
                latent=rank,
            ),
            out=packer.row_parallel("o_proj", *values, arch.attention_out_bias),
        )


def _qkv_slices(
    packer: Packer, shard: Shard, layer: LayerConfig
) -> tuple[list[WeightSlice], WeightSlice | None]:
    """Queries, and any keys and values; and the gates, if there are any."""
    arch, size = shard.arch, shard.arch.head_size
    keys = arch.kv_heads * size, scaled(shard.kv_heads, size)
    outputs = [(arch.heads * size, scaled(shard.heads, size)), keys, keys]
    parts, gates = packer.column_parallel(arch.names.qkv, outputs), None
    if arch.attention_gate:
        parts[0], gates = (
            packer.slice(arch.names.qkv[0], 2 * arch.heads * size, rows)
            for rows in (units_of(shard.heads, size, first, 2 * size) for first in (0, size))
        )
    if layer.keys_are_values:
        parts[2] = parts[1]
    return parts if layer.kv_source is None else parts[:1], gates


def _bound(norm: Norm) -> Tensor:
    """A normalised row has length sqrt(width) at most."""
    bound: Tensor = norm.weight.abs().max() * len(norm.weight) ** 0.5
    return bound


def _layer_bound(
    packer: Packer, part: WeightSlice, weight: Weight, bias: Tensor | None, norm: Norm
) -> Tensor:
    """Of a linear layer's outputs under any adapter, if its input comes from that norm."""
    factors = packer.adapters.factors(part) if packer.adapters else ()
    terms = [b.to(norm.weight.device).abs() @ _output_bounds(a, None, norm) for _, a, b in factors]
    own = _output_bounds(weight, bias, norm).max()
    return own + torch.stack(terms).max() if terms else own


def _output_bounds(stored: Weight, bias: Tensor | None, norm: Norm) -> Tensor:
    bounds = norm.weight.new_empty(len(stored if isinstance(stored, Tensor) else stored.codes))
    # A few rows at a time: large float32 copies are slow, and leave holes in the heap.
    for rows in torch.arange(len(bounds)).split(128):
        weight = as_floats(take_outputs(stored, rows)).to(bounds.device, torch.float32)
        own = (weight * norm.weight).norm(dim=1) * weight.shape[1] ** 0.5
        bounds[rows] = own + (0 if norm.bias is None else (weight @ norm.bias).abs())
    bounds += 0 if bias is None else bias.to(bounds.device).abs()
    return bounds
