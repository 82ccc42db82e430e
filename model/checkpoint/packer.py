"""Reads one rank's norms and linear layers, and has the kernels pack them."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import Kernels, Norm, Quantized
from triolet.kernels.plain import dequantize
from triolet.model.checkpoint.adapter_reader import AdapterReader
from triolet.model.checkpoint.linear_reader import LinearReader, Weight, WeightSlice
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.step import Adapted, Matrix, Projection
from triolet.model.options import Quantization
from triolet.model.quantization.quantize import quantize_for
from triolet.model.quantization.regroup import stack


def as_floats(weight: Weight) -> Tensor:
    return dequantize(weight) if isinstance(weight, Quantized) else weight


def units_of(heads: Sequence[int], size: int, first: int = 0, stride: int = 0) -> list[int]:
    """The indices of `size` units in each head. Head 0's begin at `first`, and each next head's
    `stride` later, which is `size` by default."""
    return [first + head * (stride or size) + unit for head in heads for unit in range(size)]


def scaled(span: range, size: int) -> range:
    return range(span.start * size, span.stop * size)


@attrs.frozen
class Packer:
    """Every name that it is given is under `prefix`."""

    arch: Architecture
    linears: LinearReader
    kernels: Kernels[Any, Any]
    dtype: torch.dtype | None  # None keeps each tensor's own
    quantization: Quantization | None
    prefix: str = ""
    adapters: AdapterReader | None = None

    def under(self, prefix: str) -> "Packer":
        return attrs.evolve(self, prefix=f"{self.prefix}{prefix}.")

    def unquantized(self) -> "Packer":
        """For small matrices whose errors would cost much, such as a router's."""
        return attrs.evolve(self, quantization=None)

    def floats(self, name: str, *shape: int) -> Tensor:
        stored = self.linears.source.read(self.prefix + name, shape)
        return stored.to(self.kernels.device, torch.float32, copy=True)

    def norm(self, name: str, width: int | None = None) -> Norm:
        arch, width = self.arch, width or self.arch.hidden_size
        bias = self.floats(f"{name}.bias", width) if arch.norm_bias else None
        return Norm(self.floats(f"{name}.weight", width) + arch.norm_offset, arch.norm_eps, bias)

    def optional_norm(self, name: str | None, width: int | None = None) -> Norm | None:
        return None if name is None else self.norm(name, width)

    def slice(
        self, name: str, outputs: int, own: Sequence[int] | None = None, inputs: int | None = None
    ) -> WeightSlice:
        """Some or all outputs of a layer, which by default reads the hidden state."""
        inputs, rows = inputs or self.arch.hidden_size, range(outputs) if own is None else own
        return WeightSlice(self.prefix + name, outputs, inputs, rows, range(inputs))

    def column_parallel(
        self, names: Sequence[str], outputs: Sequence[tuple[int, range]]
    ) -> list[WeightSlice]:
        """Layers that read the hidden state, each with its outputs: how many, and this rank's.

        Where one name stands for them all, its tensor stacks them.
        """
        if len(names) == len(outputs):
            return [self.slice(name, *each) for name, each in zip(names, outputs, strict=True)]
        parts, start, total = [], 0, sum(count for count, _ in outputs)
        for count, own in outputs:
            parts.append(self.slice(names[0], total, range(start + own.start, start + own.stop)))
            start += count
        return parts

    def row_parallel(self, name: str, inputs: int, own: range, bias: bool = False) -> Projection:
        """A layer that writes the hidden state, from this rank's inputs."""
        size = self.arch.hidden_size
        return self.project([WeightSlice(self.prefix + name, size, inputs, range(size), own)], bias)

    def project(self, parts: Sequence[WeightSlice], has_bias: bool = False) -> Projection:
        return self.pack(parts, *self.read(parts, has_bias))

    def read(
        self, parts: Sequence[WeightSlice], has_bias: bool
    ) -> tuple[list[Weight], list[Tensor | None]]:
        biases = [self.linears.bias(part, has_bias) for part in parts]
        if parts[0].columns.start:  # the ranks' products are summed, so only the first adds it
            biases = [None] * len(parts)
        return [self.linears.weight(part) for part in parts], biases

    def pack(
        self,
        parts: Sequence[WeightSlice],
        weights: Sequence[Weight],
        biases: Sequence[Tensor | None],
    ) -> Projection:
        widths = [len(w.codes if isinstance(w, Quantized) else w) for w in weights]
        weights = [self.convert(weight) for weight in weights]
        if (stacked := stack(weights)) is None:
            matrices = map(self.kernels.pack, weights, biases)
            return tuple(zip(map(self.adapted, matrices, parts), widths, strict=True))
        given = [bias for bias in biases if bias is not None]
        matrix = self.kernels.pack(stacked, torch.cat(given) if given else None)
        return ((self.adapted(matrix, *parts), sum(widths)),)

    def adapted(self, matrix: Matrix, *parts: WeightSlice) -> Matrix | Adapted:
        terms = self.adapters and self.adapters.terms(parts)
        return Adapted(matrix, terms) if terms else matrix

    def convert(self, weight: Weight) -> Weight:
        """To the type or the quantization that was asked for."""
        if isinstance(weight, Quantized):
            return weight
        if self.quantization is not None:
            return quantize_for(self.kernels, weight, self.quantization)
        return weight.to(self.dtype or weight.dtype)
