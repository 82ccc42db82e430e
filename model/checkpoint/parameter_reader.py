"""Reads a checkpoint into `Parameters`, a layer at a time, so that no second copy is ever held."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from tqdm import tqdm

from triolet.kernels.interface import Kernels, Quantized
from triolet.model.checkpoint.adapter_reader import AdapterReader
from triolet.model.checkpoint.attention_reader import AttentionReader
from triolet.model.checkpoint.delta_net_reader import read_delta_net
from triolet.model.checkpoint.linear_reader import (
    ACTIVATION_SCALES,
    LinearReader,
    Weight,
    WeightSlice,
)
from triolet.model.checkpoint.mlp_reader import read_feed_forward
from triolet.model.checkpoint.packer import Packer, as_floats
from triolet.model.checkpoint.tensors import TensorSource, unknown_tensor
from triolet.model.networks.layers.embedding import Embedding, LayerEmbeddings, LayerInput
from triolet.model.networks.parameters import Layer, Mixer, Parameters
from triolet.model.networks.shard import Shard
from triolet.model.networks.step import Matrix
from triolet.model.options import Quantization


def _for_lookup(table: Weight) -> Weight:
    """The kernels can look a token up in only some quantized forms."""
    stays = isinstance(table, Quantized) and (table.blocks is not None or table.rounds_inputs)
    return table if stays else as_floats(table)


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
        adapters: AdapterReader | None = None,
    ) -> None:
        self._shard, self._source, self._kernels = shard, source, kernels
        self._arch = arch = shard.arch
        self._names = names = arch.names
        self._root = self._first_found(names.roots, lambda root: root + names.final_norm)
        self._layer_name = self._first_found(
            names.layers, lambda layer: f"{self._root}{layer.format(0)}.{names.attention_norm}"
        )
        linears = LinearReader(source, arch.format, arch.transposed, has_fp8)
        self._packer = Packer(arch, linears, kernels, dtype, quantization, self._root, adapters)
        self._attentions = AttentionReader(arch, positions, kernels.device)

    def read_all(self, check_stop: Callable[[], None]) -> Parameters:
        parameters = self.read(range(len(self._arch.layers)), check_stop)
        unused = self._names.unused + (f"|{ACTIVATION_SCALES}" if self._arch.format else "")
        if unknown := [name for name in self._source.unread if not re.search(unused, name)]:
            raise unknown_tensor(min(unknown))
        if self._packer.adapters is not None:
            self._packer.adapters.check_all_used()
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
        owners = [index for index in indices if arch.layers[index].kv_source is None]
        layers = []
        hidden = True if self._shard.rank else None  # None shows the bar only on a terminal
        with tqdm(indices, "Loading", unit="layer", disable=hidden, leave=False) as bar:
            for index in bar:
                check_stop()
                source = arch.layers[index].kv_source
                layers.append(self._layer(index, owners.index(index if source is None else source)))
        return Parameters(
            embedding=Embedding(embedding, self._shard.vocabulary, arch.embedding_scale),
            layer_embeddings=self._layer_embeddings(),
            positions=positions,
            layers=tuple(layers),
            final_norm=self._packer.norm(names.final_norm),
            head=head,
            kv_bound=self._attentions.kv_bound,
            adapters=self._packer.adapters.pool() if self._packer.adapters else None,
        )

    def _first_found(self, spellings: Sequence[str], norm_of: Callable[[str], str]) -> str:
        found = (each for each in spellings if self._source.shape_of(f"{norm_of(each)}.weight"))
        return next(found, spellings[0])

    def _table_slice(self, name: str, width: int) -> WeightSlice:
        return WeightSlice(name, self._arch.vocab_size, width, self._shard.vocabulary, range(width))

    def _read_table(self, name: str, width: int) -> Weight:
        return LinearReader(self._source, self._arch.format).weight(self._table_slice(name, width))

    def _pack_table(self, table: Weight) -> Matrix:
        # Four bits cost far more in a table than in a layer.
        packer = attrs.evolve(self._packer, quantization=self._packer.quantization and "int8")
        return self._kernels.pack(packer.convert(table))

    def _embedding_and_head(self) -> tuple[Matrix, Matrix]:
        arch, source = self._arch, self._source
        name = self._root + self._names.embedding
        stored = [h for h in self._names.heads if any(n.startswith(f"{h}.") for n in source.unread)]
        if arch.tied_embeddings and stored and not source.shape_of(f"{name}.weight"):
            name = stored.pop(0)  # of two tensors that are one, some tools keep only the head
        table = _for_lookup(self._read_table(name, arch.hidden_size))
        embedding = self._pack_table(table)
        if arch.tied_embeddings and not stored:
            return embedding, self._adapted_head(embedding, table)
        head = self._read_table((stored or self._names.heads)[0], arch.hidden_size)
        # transformers, too, unties a stored head that differs from the embedding.
        is_copy = (
            arch.tied_embeddings
            and isinstance(head, Tensor)
            and torch.equal(head, as_floats(table))
        )
        return embedding, self._adapted_head(embedding if is_copy else self._pack_table(head), head)

    def _adapted_head(self, matrix: Matrix, stored: Weight) -> Matrix:
        part, adapters = self._table_slice("lm_head", self._arch.hidden_size), self._packer.adapters
        if adapters is not None and adapters.has_head_copies:
            tolerance = 0.5 if isinstance(stored, Quantized) else 0.01  # of a row's length
            adapters.check_head(part, as_floats(stored), tolerance)
        return self._packer.adapted(matrix, part)

    def _layer_embeddings(self) -> LayerEmbeddings | None:
        arch, packer = self._arch, self._packer
        if not (size := arch.layer_embedding_size):
            return None
        width = len(arch.layers) * size
        table = _for_lookup(self._read_table(f"{self._root}embed_tokens_per_layer", width))
        norm = packer.norm("per_layer_projection_norm", size)
        return LayerEmbeddings(
            embedding=Embedding(self._pack_table(table), self._shard.vocabulary, size**0.5),
            projection=packer.project([packer.slice("per_layer_model_projection", width)]),
            # The same as dividing the norm's input by sqrt(hidden size).
            norm=attrs.evolve(norm, eps=norm.eps * arch.hidden_size),
        )

    def _layer(self, index: int, cache_index: int) -> Layer:
        names, layer = self._names, self._arch.layers[index]
        packer = self._packer.under(self._layer_name.format(index))
        shard = attrs.evolve(self._shard, arch=self._arch.of(layer))
        mixer_norm = packer.norm(names.attention_norm)
        mixer: Mixer
        if layer.delta_net is None:
            mixer = self._attentions.read(packer, shard, layer, mixer_norm)
        else:
            mixer = read_delta_net(packer.under("linear_attn"), shard, layer.delta_net)
        return Layer(
            mixer_norm=mixer_norm,
            mixer=mixer,
            cache_index=cache_index,
            mixer_out_norm=packer.optional_norm(names.attention_out_norm),
            mlp_norm=packer.norm(names.mlp_norm),
            mlp=read_feed_forward(packer, shard, layer),
            mlp_out_norm=packer.optional_norm(names.mlp_out_norm),
            input=self._layer_input(packer, index),
            scale=1.0 if names.layer_scale is None else float(packer.floats(names.layer_scale, 1)),
        )

    def _layer_input(self, packer: Packer, index: int) -> LayerInput | None:
        """It is small, so every rank holds all of it."""
        if not (size := self._arch.layer_embedding_size):
            return None
        out = packer.slice("per_layer_projection", self._arch.hidden_size, inputs=size)
        return LayerInput(
            columns=slice(index * size, (index + 1) * size),
            gate=packer.project([packer.slice("per_layer_input_gate", size)]),
            activation=self._arch.activation,
            out=packer.project([out]),
            out_norm=packer.norm("post_per_layer_input_norm"),
        )
