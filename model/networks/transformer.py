"""The forward pass over a ragged batch. It only calls kernels, so any back end can replay it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triolet.kernels.interface import AdapterRows, BatchLayout, Kernels
from triolet.model.networks.network import CacheSpec
from triolet.model.networks.parameters import Parameters
from triolet.model.networks.shard import Shard
from triolet.model.networks.step import Step
from triolet.model.parallel.collectives import TensorParallelGroup


class Transformer:
    """One rank's decoder-only transformer. `forward` and then `project` turn tokens into logits.

    A step's rows are the new tokens of all its sequences, end to end, with no batch dimension.
    The parts of a layer are in layers/.
    """

    def __init__(
        self,
        shard: Shard,
        parameters: Parameters,
        kernels: Kernels[Any, Any],
        max_rows: int,
        max_logit_rows: int,
        group: TensorParallelGroup | None = None,
    ) -> None:
        self.arch = arch = shard.arch
        self.parameters = parameters
        self.kernels = kernels
        self.group = group
        self._shard = shard
        self._max_rows = max_rows
        self._buffers: dict[tuple[str, int], Tensor] = {}
        size = max_logit_rows, arch.vocab_size
        self.logits = torch.empty(size, dtype=torch.float32, device=kernels.device)
        self._read_as = torch.arange(arch.vocab_size, dtype=torch.int32, device=kernels.device)
        for token, other in arch.read_as:
            self._read_as[token] = other

    @property
    def cache_specs(self) -> list[CacheSpec]:
        specs = (layer.mixer.cache_spec for layer in self.parameters.layers)
        return [spec for spec in specs if spec is not None]

    def forward(self, tokens: Tensor, layout: BatchLayout, caches: Sequence[Any]) -> None:
        """Add each row to the caches, and keep its last hidden state."""
        kernels, parameters = self.kernels, self.parameters
        step = self._step(len(tokens), layout.adapters)
        residual = step.buffer("residual", self.arch.hidden_size)  # [rows, hidden]
        hidden = step.buffer("hidden", self.arch.hidden_size)  # [rows, hidden]
        # Each norm also adds the branch before it to the residual.
        norms = [*(layer.mixer_norm for layer in parameters.layers), parameters.final_norm]

        if self.arch.read_as:
            given, tokens = tokens, step.buffer("tokens", 1, torch.int32)[:, 0]
            kernels.call(partial(_look_up, tokens, self._read_as, given))
        parameters.embedding.forward(step, residual, tokens)
        if (images := parameters.images) is not None:
            images.replace(step, residual, layout)
        if parameters.axial_angles is not None:
            layout = parameters.axial_angles.apply(step, layout)
        if parameters.layer_embeddings is not None:
            layer_inputs = parameters.layer_embeddings.forward(step, tokens, residual)
        if parameters.positions is None:
            kernels.norm(hidden, residual, norms[0])
        else:
            kernels.embed(hidden, parameters.positions, layout.positions)
            kernels.norm(hidden, hidden, norms[0], residual)

        for done, (layer, next_norm) in enumerate(
            zip(parameters.layers, norms[1:], strict=True), 1
        ):
            layer.mixer.forward(step, hidden, layout, caches[layer.cache_index])
            if layer.mixer_out_norm is not None:
                kernels.norm(hidden, hidden, layer.mixer_out_norm)
            kernels.norm(hidden, hidden, layer.mlp_norm, residual)

            layer.mlp.forward(step, hidden, residual)
            if layer.mlp_out_norm is not None:
                kernels.norm(hidden, hidden, layer.mlp_out_norm)
            if layer.input is not None:
                kernels.add(residual, residual, hidden)
                layer.input.forward(step, hidden, residual, layer_inputs)

            if images is not None:
                images.add(step, hidden, layout, done)
            if layer.scale == 1:
                kernels.norm(hidden, hidden, next_norm, residual)
            else:
                kernels.add(residual, residual, hidden, layer.scale)
                kernels.norm(hidden, residual, next_norm)

    def project(self, rows: Tensor, adapters: AdapterRows | None = None) -> None:
        """Fill the first rows of `logits`, from these rows of the latest `forward`."""
        kernels, own, logits = self.kernels, self._shard.vocabulary, self.logits[: len(rows)]
        # [logit rows, hidden] -> [logit rows, vocabulary], of which this rank has some columns
        self._step(len(rows), adapters).matmul(
            logits[:, own.start : own.stop], self.last_states(rows), self.parameters.head
        )
        if self.group is not None:
            shares = [Shard(self.arch, r, self.group.size) for r in range(self.group.size)]
            kernels.call(
                partial(self.group.all_gather, logits, [share.vocabulary for share in shares])
            )
        if self.arch.logit_soft_cap:
            kernels.soft_cap(logits, self.arch.logit_soft_cap)

    def last_states(self, rows: Tensor) -> Tensor:
        """The normed hidden states of these rows of the latest `forward`."""
        size = self.arch.hidden_size
        chosen = self._step(len(rows)).buffer("chosen", size)
        self.kernels.gather(chosen, self._step(self._max_rows).buffer("hidden", size), rows)
        return chosen

    def _step(self, rows: int, adapters: AdapterRows | None = None) -> Step:
        return Step(self.kernels, self.group, self._buffers, self._max_rows, rows, adapters)


def _look_up(out: Tensor, table: Tensor, indices: Tensor) -> None:
    torch.index_select(table, 0, indices, out=out)
