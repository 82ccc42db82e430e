"""Reads the layers that follow a pooling."""

from pathlib import Path
from typing import Any

import attrs
import torch

from triolet.kernels.interface import Kernels, Norm
from triolet.model.checkpoint.linear_reader import LinearReader, WeightSlice
from triolet.model.checkpoint.packer import as_floats
from triolet.model.checkpoint.tensors import StoredTensors, TensorSource
from triolet.model.errors import LoadError
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.description import ModelDescription
from triolet.model.networks.pipeline import Dense, LayerNorm, LogitScore, Pipeline
from triolet.model.networks.pooling_head import Linear, PoolingHead


@attrs.frozen
class HeadReader:
    """They are small, so none is quantized."""

    arch: ModelDescription
    source: TensorSource
    folder: Path
    kernels: Kernels[Any, Any]
    root: str = ""  # the prefix of the model's own tensors

    def read(self, pipeline: Pipeline) -> PoolingHead:
        layers: list[Linear | Norm] = []
        width = self.arch.hidden_size * len(pipeline.pooling)
        for layer in pipeline.head:
            if isinstance(layer, Dense):
                layers.append(self._dense(layer))
                width = layer.outputs
            elif isinstance(layer, LogitScore):
                layers.append(Linear(((self.kernels.pack(self._difference(layer)), 1),), None))
                width = 1
            elif isinstance(layer, LayerNorm):
                layers.append(read_norm(self._source_of(layer), self.kernels, layer))
            else:  # a root mean square is the length over the root of the width
                weight = torch.full((width,), width**-0.5, device=self.kernels.device)
                layers.append(Norm(weight, 1e-24 / width))
        return PoolingHead(layers, width)

    def _source_of(self, layer: Dense | LayerNorm) -> TensorSource:
        has_own = layer.folder and isinstance(self.source, StoredTensors)
        return StoredTensors(self.folder / layer.folder) if has_own else self.source

    def _dense(self, layer: Dense) -> Linear:
        source, name = self._source_of(layer), layer.name.format(root=self.root)
        weight = source.read(f"{name}.weight", (layer.outputs, layer.inputs))
        bias = source.read(f"{name}.bias", (layer.outputs,)) if layer.bias else None
        return Linear(((self.kernels.pack(weight, bias), layer.outputs),), layer.activation)

    def _difference(self, score: LogitScore) -> torch.Tensor:
        """Of two rows of the output layer, which may be the embedding."""
        arch = self.arch
        assert isinstance(arch, Architecture)
        names = [*arch.names.heads, *(root + arch.names.embedding for root in arch.names.roots)]
        name = next((each for each in names if self.source.shape_of(f"{each}.weight")), names[0])
        linears, size = LinearReader(self.source, arch.format), arch.hidden_size

        def row(token: int) -> torch.Tensor:
            if token >= arch.vocab_size:
                raise LoadError(f"the LogitScore names token {token}, which the model lacks")
            part = WeightSlice(name, arch.vocab_size, size, range(token, token + 1), range(size))
            return as_floats(linears.weight(part)).float()

        return row(score.true_token) - (0 if score.false_token is None else row(score.false_token))


def read_norm(source: TensorSource, kernels: Kernels[Any, Any], layer: LayerNorm) -> Norm:
    def floats(name: str, oldest_name: str) -> torch.Tensor:
        is_old = source.shape_of(f"{layer.name}.{oldest_name}")  # as in Google's own BERT
        stored = source.read(f"{layer.name}.{oldest_name if is_old else name}", (layer.width,))
        return stored.to(kernels.device, torch.float32, copy=True)

    weight = floats("weight", "gamma")
    return Norm(
        weight, layer.eps, floats("bias", "beta") if layer.bias else torch.zeros_like(weight)
    )
