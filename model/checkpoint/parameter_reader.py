"""Reads a checkpoint into `Parameters`, a layer at a time, so that no second copy is ever held."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from triolet.kernels.interface import Attention, Kernels, Norm, Quantized
from triolet.kernels.plain import dequantize
from triolet.model.checkpoint.linear_reader import (
    ACTIVATION_SCALES,
    LinearReader,
    Weight,
    WeightSlice,
)
from triolet.model.checkpoint.tensors import TensorSource, unknown_tensor
from triolet.model.errors import LoadError
from triolet.model.networks.architecture import Experts, LayerConfig
from triolet.model.networks.parameters import Layer, Matrix, Mlp, Parameters, Projection
from triolet.model.networks.rotary import rotary_table
from triolet.model.networks.shard import Shard
from triolet.model.options import Quantization
from triolet.model.quantization.quantize import quantize
from triolet.model.quantization.regroup import alike, stack


class ParameterReader:
    """Reads one rank's slice of each tensor, and has the kernels pack it."""

    def __init__(
        self,
        shard: Shard,
        source: TensorSource,
        kernels: Kernels[Any, Any],
        positions: int,
        dtype: torch.dtype | None = None,  # None keeps each tensor's own
        quantization: Quantization | None = None,
        has_fp8: bool = False,  # the kernels can multiply in FP8
    ) -> None:
        self._shard, self._source, self._kernels = shard, source, kernels
        self._dtype, self._quantization = dtype, quantization
        self._arch = arch = shard.arch
        self._names = names = arch.names
        self._linears = LinearReader(source, arch.format, arch.transposed, has_fp8)
        self._tables = LinearReader(source, arch.format)
        found = (
            root for root in names.roots if source.shape_of(f"{root}{names.final_norm}.weight")
        )
        self._root = next(found, names.roots[0])
        self._kv_bounds: list[Tensor] = []

        @cache
        def rotary(key: str | None) -> Tensor | None:
            table = rotary_table(arch, key, positions)
            return None if table is None else table.to(kernels.device)

        self._rotary = rotary

    def read_all(self, check_stop: Callable[[], None]) -> Parameters:
        parameters = self.read(range(len(self._arch.layers)), check_stop)
        unused = self._names.unused + (f"|{ACTIVATION_SCALES}" if self._arch.format else "")
        if unknown := [name for name in self._source.unread if not re.search(unused, name)]:
            raise unknown_tensor(min(unknown))
        return parameters

    def read(self, indices: Sequence[int], check_stop: Callable[[], None]) -> Parameters:
        arch, names, root = self._arch, self._names, self._root
        embedding, head = self._embedding_and_head()
        positions = None
        if names.positions is not None:
            size = arch.max_positions, arch.hidden_size
            positions = self._kernels.pack(
                self._source.read(f"{root}{names.positions}.weight", size)
            )
        layers = []
        hidden = True if self._shard.rank else None  # None shows the bar only on a terminal
        with tqdm(indices, "Loading", unit="layer", disable=hidden, leave=False) as bar:
            for index in bar:
                check_stop()
                layers.append(
                    self._layer(f"{root}{names.layer.format(index)}.", arch.layers[index])
                )
        return Parameters(
            embedding=embedding,
            positions=positions,
            layers=tuple(layers),
            final_norm=self._norm(root + names.final_norm),
            head=head,
            kv_bound=torch.stack(self._kv_bounds).max(),
        )

    def _embedding_and_head(self) -> tuple[Matrix, Matrix]:
        arch, source = self._arch, self._source

        def read(name: str) -> Weight:
            size = arch.vocab_size, arch.hidden_size
            return self._tables.weight(
                WeightSlice(name, *size, self._shard.vocabulary, range(size[1]))
            )

        def pack(table: Weight) -> Matrix:
            # Four bits cost far more in a table than in a layer.
            return self._kernels.pack(self._convert(table, self._quantization and "int8"))

        name = self._root + self._names.embedding
        stored = [h for h in self._names.heads if any(n.startswith(f"{h}.") for n in source.unread)]
        if arch.tied_embeddings and stored and not source.shape_of(f"{name}.weight"):
            name = stored.pop(0)  # of two tensors that are one, some tools keep only the head
        table = _as_floats(read(name))
        embedding = pack(table)
        if arch.tied_embeddings and not stored:
            return embedding, embedding
        head = read((stored or self._names.heads)[0])
        # transformers, too, unties a stored head that differs from the embedding.
        is_copy = arch.tied_embeddings and isinstance(head, Tensor) and torch.equal(head, table)
        return embedding, embedding if is_copy else pack(head)

    def _layer(self, prefix: str, layer: LayerConfig) -> Layer:
        arch, names, shard = self._arch, self._names, self._shard

        def optional_norm(name: str | None, width: int = arch.hidden_size) -> Norm | None:
            return None if name is None else self._norm(prefix + name, width)

        attention = Attention(
            heads=len(shard.heads),
            kv_heads=len(shard.kv_heads),
            head_size=arch.head_size,
            scale=layer.scale,
            rotary=self._rotary(layer.rotary_key),
            query_norm=optional_norm(names.query_norm, arch.head_size),
            key_norm=optional_norm(names.key_norm, arch.head_size),
            window=layer.window,
            soft_cap=arch.attention_soft_cap,
        )
        queries, keys = (
            (
                total * arch.head_size,
                range(own.start * arch.head_size, own.stop * arch.head_size),
            )
            for total, own in ((arch.heads, shard.heads), (arch.kv_heads, shard.kv_heads))
        )
        attention_norm = self._norm(prefix + names.attention_norm)
        parts = self._column_parallel([prefix + name for name in names.qkv], [queries, keys, keys])
        weights = [self._linears.weight(part) for part in parts]
        biases = [self._linears.bias(part, arch.qkv_bias) for part in parts]
        self._bound_kv(weights[1:], biases[1:], attention_norm, attention.key_norm)
        return Layer(
            attention_norm=attention_norm,
            qkv=self._pack(parts, weights, biases),
            attention=attention,
            attention_out=self._project(
                [self._row_parallel(prefix + names.attention_out, *queries)],
                arch.attention_out_bias,
            ),
            attention_out_norm=optional_norm(names.attention_out_norm),
            mlp_norm=self._norm(prefix + names.mlp_norm),
            mlp=self._experts(prefix, arch.experts)
            if layer.has_experts and arch.experts
            else self._mlp(prefix),
            mlp_out_norm=optional_norm(names.mlp_out_norm),
        )

    def _mlp(self, prefix: str) -> Mlp:
        arch, names = self._arch, self._names
        inner = arch.inner_size, self._shard.inner(arch.inner_size)
        gate_up = self._column_parallel(
            [prefix + n for n in names.gate_up], [inner] * (1 + arch.gated)
        )
        return Mlp(
            gate_up=self._project(gate_up, arch.mlp_bias),
            down=self._project([self._row_parallel(prefix + names.down, *inner)], arch.mlp_bias),
        )

    def _experts(self, prefix: str, experts: Experts) -> Mlp:
        names, hidden = self._names, self._arch.hidden_size
        inner = experts.inner_size, self._shard.inner(experts.inner_size)

        def read(part: WeightSlice) -> Weight:
            self._linears.bias(part, expected=False)
            return self._convert(self._linears.weight(part), self._quantization)

        def pack(weights: Sequence[Weight], outputs: int) -> tuple[Matrix, int]:
            if not alike(weights):
                raise LoadError(f"the experts of {prefix[:-1]} are not all stored in one form")
            return self._kernels.pack_experts(weights), outputs

        pairs, downs = [], []
        for index in range(experts.count):
            own = [prefix + name.format(index) for name in names.expert_gate_up]
            pairs.append([read(part) for part in self._column_parallel(own, [inner, inner])])
            downs.append(read(self._row_parallel(prefix + names.expert_down.format(index), *inner)))
        stacked = [both for pair in pairs if (both := stack(pair)) is not None]
        gate_up: Projection
        if len(stacked) == len(pairs):
            gate_up = (pack(stacked, 2 * len(inner[1])),)
        else:
            gate_up = tuple(pack(half, len(inner[1])) for half in zip(*pairs, strict=True))
        size = experts.count, hidden
        router = self._linears.weight(WeightSlice(prefix + names.router, *size, *map(range, size)))
        return Mlp(
            gate_up=gate_up,
            down=(pack(downs, hidden),),
            router=self._kernels.pack(self._convert(_as_floats(router), None)),
        )

    def _column_parallel(
        self, names: list[str], outputs: list[tuple[int, range]]
    ) -> list[WeightSlice]:
        """Layers that read the hidden state, each with its outputs: how many, and this rank's."""
        inputs, parts, start = self._arch.hidden_size, [], 0
        for index, (count, own) in enumerate(outputs):
            if len(names) == len(outputs):
                parts.append(WeightSlice(names[index], count, inputs, own, range(inputs)))
            else:
                rows, total = range(start + own.start, start + own.stop), sum(n for n, _ in outputs)
                parts.append(WeightSlice(names[0], total, inputs, rows, range(inputs)))
            start += count
        return parts

    def _row_parallel(self, name: str, inputs: int, own: range) -> WeightSlice:
        return WeightSlice(name, self._arch.hidden_size, inputs, range(self._arch.hidden_size), own)

    def _project(self, parts: list[WeightSlice], has_bias: bool) -> Projection:
        biases = [self._linears.bias(part, has_bias) for part in parts]
        if parts[0].columns.start:  # the ranks' products are summed, so only the first adds it
            biases = [None] * len(parts)
        return self._pack(parts, [self._linears.weight(part) for part in parts], biases)

    def _pack(
        self, parts: list[WeightSlice], weights: list[Weight], biases: list[Tensor | None]
    ) -> Projection:
        pack, widths = self._kernels.pack, [len(part.rows) for part in parts]
        weights = [self._convert(weight, self._quantization) for weight in weights]
        if (stacked := stack(weights)) is None:
            return tuple(zip(map(pack, weights, biases), widths, strict=True))
        given = [bias for bias in biases if bias is not None]
        return ((pack(stacked, torch.cat(given) if given else None), sum(widths)),)

    def _convert(self, weight: Weight, quantization: Quantization | None) -> Weight:
        if isinstance(weight, Quantized):
            return weight
        if quantization is not None:
            return quantize(weight.to(self._kernels.device), quantization)
        return weight.to(self._dtype or weight.dtype)

    def _norm(self, name: str, width: int | None = None) -> Norm:
        arch = self._arch

        def read(kind: str) -> Tensor:
            stored = self._source.read(f"{name}.{kind}", (width or arch.hidden_size,))
            return stored.to(self._kernels.device, torch.float32, copy=True)

        bias = read("bias") if arch.norm_bias else None
        return Norm(read("weight") + arch.norm_offset, arch.norm_eps, bias)

    def _bound_kv(
        self, weights: list[Weight], biases: list[Tensor | None], norm: Norm, key_norm: Norm | None
    ) -> None:
        """A normalised row has length sqrt(width) at most, and rotating less than triples it."""
        for stored, bias in zip(weights, biases, strict=True):
            weight = _as_floats(stored).to(norm.weight.device, torch.float32)
            bounds = (weight * norm.weight).norm(dim=1) * weight.shape[1] ** 0.5
            bounds += 0 if norm.bias is None else (weight @ norm.bias).abs()
            bounds += 0 if bias is None else bias.to(bounds.device).abs()
            self._kv_bounds.append(3 * bounds.max())
        if key_norm is not None:
            self._kv_bounds[-2] = 3 * key_norm.weight.abs().max() * len(key_norm.weight) ** 0.5


def _as_floats(weight: Weight) -> Tensor:
    return dequantize(weight) if isinstance(weight, Quantized) else weight
