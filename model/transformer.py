"""The forward pass over a ragged batch. It only calls kernels, so any back end can replay it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triolet.kernels.interface import Kernels, Layout
from triolet.model.architecture import Architecture
from triolet.model.parameters import Parameters


class Transformer:
    def __init__(
        self,
        architecture: Architecture,
        parameters: Parameters,
        kernels: Kernels[Any, Any],
        max_rows: int,
        max_logit_rows: int,
    ) -> None:
        self.architecture = shape = architecture
        self.parameters = parameters
        self.kernels = kernels

        def buffer(rows: int, width: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
            return torch.empty(rows, width, dtype=dtype, device=kernels.device)

        self._residual = buffer(max_rows, shape.hidden_size)
        self._hidden = buffer(max_rows, shape.hidden_size)
        self._qkv = buffer(max_rows, shape.qkv_size)
        self._attended = buffer(max_rows, shape.heads * shape.head_size)
        self._gate_up = buffer(max_rows, 2 * shape.intermediate_size)
        self._activated = buffer(max_rows, shape.intermediate_size)
        self._chosen = buffer(max_logit_rows, shape.hidden_size)
        self.logits = buffer(max_logit_rows, shape.vocab_size, torch.float32)

    def new_caches(self, blocks: int, dtype: torch.dtype) -> list[Any]:
        layers = self.parameters.layers
        return [self.kernels.new_cache(blocks, layer.attention, dtype) for layer in layers]

    def forward(self, tokens: Tensor, layout: Layout, caches: Sequence[Any]) -> None:
        """Write each row's K and V to the caches, and keep its last hidden state."""
        kernels, parameters, rows = self.kernels, self.parameters, len(tokens)
        residual, hidden = self._residual[:rows], self._hidden[:rows]
        qkv, attended = self._qkv[:rows], self._attended[:rows]
        gate_up, activated = self._gate_up[:rows], self._activated[:rows]
        # Each norm also adds the branch before it to the residual.
        norms = [*(layer.attention_norm for layer in parameters.layers), parameters.final_norm]

        kernels.embed(residual, parameters.embedding, tokens)
        kernels.norm(hidden, residual, norms[0])
        for layer, cache, next_norm in zip(parameters.layers, caches, norms[1:], strict=True):
            kernels.matmul(qkv, hidden, layer.qkv)
            kernels.rotate_and_store(qkv, layer.attention, layout, cache)
            kernels.attend(attended, qkv, layer.attention, layout, cache)
            kernels.matmul(hidden, attended, layer.attention_out)
            kernels.norm(hidden, hidden, layer.mlp_norm, residual)

            kernels.matmul(gate_up, hidden, layer.gate_up)
            kernels.activate(activated, gate_up, self.architecture.activation)
            kernels.matmul(hidden, activated, layer.down)
            kernels.norm(hidden, hidden, next_norm, residual)

    def project(self, rows: Tensor) -> None:
        """Fill the first rows of `logits`, from these rows of the latest `forward`."""
        chosen = self._chosen[: len(rows)]
        self.kernels.gather(chosen, self._hidden, rows)
        self.kernels.matmul(self.logits[: len(rows)], chosen, self.parameters.head)
