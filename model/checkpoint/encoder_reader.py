"""Reads a checkpoint into an `Encoder`, a layer at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import Attention, Kernels, Norm, Quantized
from triolet.model.checkpoint.head_reader import read_norm
from triolet.model.checkpoint.linear_reader import LinearReader, Weight, WeightSlice
from triolet.model.checkpoint.tensors import TensorSource, unknown_tensor
from triolet.model.networks.encoders.architecture import EncoderArchitecture
from triolet.model.networks.encoders.network import EncoderLayer, TextEncoder
from triolet.model.networks.pipeline import LayerNorm
from triolet.model.networks.rotary import plain_rotary_table
from triolet.model.networks.step import Matrix, Projection
from triolet.model.options import Quantization
from triolet.model.quantization.quantize import quantize_for
from triolet.model.quantization.regroup import stack


def pack_matrix(
    kernels: Kernels[Any, Any],
    weight: Weight,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    quantization: Quantization | None,
) -> Matrix:
    if isinstance(weight, Quantized):
        return kernels.pack(weight, bias)
    if quantization is not None:
        return kernels.pack(quantize_for(kernels, weight, quantization), bias)
    return kernels.pack(weight.to(dtype or weight.dtype), bias)


@attrs.frozen
class LayerReader:
    """Reads norms and linear layers, from under one prefix."""

    source: TensorSource
    kernels: Kernels[Any, Any]
    root: str
    dtype: torch.dtype | None
    quantization: Quantization | None

    def norm(self, name: str, width: int, eps: float, bias: bool = True) -> Norm:
        layer = LayerNorm(name=self.root + name, width=width, eps=eps, bias=bias)
        return read_norm(self.source, self.kernels, layer)

    def matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        """Floats, unless a GGUF file has it in blocks."""
        whole = WeightSlice(self.root + name, outputs, inputs, range(outputs), range(inputs))
        return LinearReader(self.source, None).weight(whole)

    def project(
        self, names: Sequence[str], outputs: int, inputs: int, bias: bool = True
    ) -> Projection:
        """Layers that read one input and have `outputs` together, stacked if they are alike."""
        each = outputs // len(names)
        weights = [self.matrix(name, each, inputs) for name in names]
        biases = [self.source.read(f"{self.root}{name}.bias", (each,)) for name in names if bias]
        pack = partial(pack_matrix, self.kernels, dtype=self.dtype, quantization=self.quantization)
        if (stacked := stack(weights)) is None:
            return tuple((pack(*pair), each) for pair in zip_longest(weights, biases))
        return ((pack(stacked, torch.cat(biases) if bias else None), outputs),)


class EncoderReader:
    def __init__(
        self,
        arch: EncoderArchitecture,
        source: TensorSource,
        kernels: Kernels[Any, Any],
        dtype: torch.dtype | None,  # None keeps each tensor's own
        quantization: Quantization | None,
    ) -> None:
        self._arch, self._names, self._source, self._kernels = arch, arch.names, source, kernels
        self._dtype, self._quantization = dtype, quantization
        roots, table = arch.names.roots, f"{arch.names.embedding}.weight"
        self.root = next((root for root in roots if source.shape_of(root + table)), roots[0])
        self._layers = LayerReader(source, kernels, self.root, dtype, quantization)
        self._rotary: dict[str, Tensor] = {}

    def read_all(self, check_stop: Callable[[], None]) -> TextEncoder:
        encoder = self.read(range(len(self._arch.layers)), check_stop)
        # Heads for other jobs are left unread, but nothing inside a layer may be.
        inside = self.root + self._names.layer.format("")
        if unknown := [name for name in self._source.unread if name.startswith(inside)]:
            raise unknown_tensor(min(unknown))
        return encoder

    def read(self, indices: Sequence[int], check_stop: Callable[[], None]) -> TextEncoder:
        arch, names, layers = self._arch, self._names, []
        for index in indices:
            check_stop()
            layers.append(self._layer(index))
        table = self._layers.matrix(names.embedding, arch.vocab_size, arch.hidden_size)
        # Four bits cost far more in a table than in a layer.
        rounding: Quantization | None = self._quantization and "int8"
        return TextEncoder(
            width=arch.hidden_size,
            inner_size=arch.inner_size,
            embedding=pack_matrix(self._kernels, table, None, self._dtype, rounding),
            positions=self._positions(),
            embedding_norm=self._norm(names.embedding_norm),
            layers=tuple(layers),
            activation=arch.activation,
            norms_first=names.final_norm is not None,
            final_norm=None if names.final_norm is None else self._norm(names.final_norm),
        )

    def _table(self, name: str, rows: int) -> Tensor:
        return self._source.read(f"{self.root}{name}.weight", (rows, self._arch.hidden_size))

    def _positions(self) -> Matrix | None:
        """A row for each token type and position, so that one look-up adds both."""
        arch, names = self._arch, self._names
        if names.positions is None:
            return None
        table = self._table(names.positions, arch.table_positions).float()
        if names.token_types is not None:
            table = (self._table(names.token_types, arch.token_types)[:, None] + table).flatten(
                0, 1
            )
        return self._kernels.pack(table)

    def _norm(self, name: str) -> Norm:
        arch = self._arch
        return self._layers.norm(name, arch.hidden_size, arch.norm_eps, arch.norm_bias)

    def _layer(self, index: int) -> EncoderLayer:
        arch, names, own = self._arch, self._names, self._names.layer.format(index) + "."
        size, inner = arch.hidden_size, arch.inner_size
        # Where norms come first, the embedding's serves the first layer.
        has_norm = index > 0 or names.final_norm is None
        qkv = [own + name for name in names.qkv]
        return EncoderLayer(
            attention=self._attention(index),
            attention_norm=self._norm(own + names.attention_norm) if has_norm else None,
            qkv=self._layers.project(qkv, 3 * size, size, arch.attention_bias),
            attention_out=self._layers.project(
                [own + names.attention_out], size, size, arch.attention_bias
            ),
            mlp_norm=self._norm(own + names.mlp_norm),
            up=self._layers.project(
                [own + names.up], (1 + arch.gated) * inner, size, arch.mlp_bias
            ),
            down=self._layers.project([own + names.down], size, inner, arch.mlp_bias),
        )

    def _attention(self, index: int) -> Attention:
        arch, layer = self._arch, self._arch.layers[index]
        size, key = arch.hidden_size // arch.heads, layer.rotary_key
        if key is not None and key not in self._rotary:
            config: Any = arch.config
            table = plain_rotary_table(config.rope_parameters[key], size, arch.max_positions)
            self._rotary[key] = table.to(self._kernels.device)
        return Attention(
            heads=arch.heads,
            kv_heads=arch.heads,
            head_size=size,
            scale=layer.scale,
            rotary=None if key is None else self._rotary[key],
            window=layer.window,
        )
