"""The forward pass over a ragged batch. It only calls kernels, so any back end can replay it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triolet.kernels.interface import BatchLayout, Kernels, Norm, Routing, RoutingRule
from triolet.model.networks.network import CacheSpec
from triolet.model.networks.parameters import Layer, Matrix, Mlp, Parameters, Projection, width_of
from triolet.model.networks.shard import Shard
from triolet.model.parallel.collectives import TensorParallelGroup


class Transformer:
    """One rank's decoder-only transformer. `forward` and then `project` turn tokens into logits.

    A step's rows are the new tokens of all its sequences, end to end, with no batch dimension.
    Heads and inner sizes in the shapes below are this rank's share.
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

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [layer.attention for layer in self.parameters.layers]

    def forward(self, tokens: Tensor, layout: BatchLayout, caches: Sequence[Any]) -> None:
        """Write each row's K and V to the caches, and keep its last hidden state."""
        kernels, parameters, size = self.kernels, self.parameters, self.arch.hidden_size
        residual = self._buffer("residual", len(tokens), size)  # [rows, hidden]
        hidden = self._buffer("hidden", len(tokens), size)  # [rows, hidden]
        # Each norm also adds the branch before it to the residual.
        norms = [*(layer.attention_norm for layer in parameters.layers), parameters.final_norm]

        self._embed(residual, tokens)
        if parameters.positions is None:
            kernels.norm(hidden, residual, norms[0])
        else:
            kernels.embed(hidden, parameters.positions, layout.positions)
            kernels.norm(hidden, hidden, norms[0], residual)
        for layer, cache, next_norm in zip(parameters.layers, caches, norms[1:], strict=True):
            self._attention(hidden, layer, layout, cache)
            self._end_branch(hidden, layer.attention_out_norm)
            kernels.norm(hidden, hidden, layer.mlp_norm, residual)

            (self._mlp if layer.mlp.router is None else self._experts)(hidden, layer.mlp)
            self._end_branch(hidden, layer.mlp_out_norm)
            kernels.norm(hidden, hidden, next_norm, residual)

    def project(self, rows: Tensor) -> None:
        """Fill the first rows of `logits`, from these rows of the latest `forward`."""
        kernels, size, own = self.kernels, self.arch.hidden_size, self._shard.vocabulary
        chosen, logits = self._buffer("chosen", len(rows), size), self.logits[: len(rows)]
        # [logit rows, hidden] -> [logit rows, vocabulary], of which this rank has some columns
        kernels.gather(chosen, self._buffer("hidden", self._max_rows, size), rows)
        kernels.matmul(logits[:, own.start : own.stop], chosen, self.parameters.head)
        if self.group is not None:
            shares = [Shard(self.arch, r, self.group.size) for r in range(self.group.size)]
            kernels.call(
                partial(self.group.all_gather, logits, [share.vocabulary for share in shares])
            )
        if self.arch.logit_soft_cap:
            kernels.soft_cap(logits, self.arch.logit_soft_cap)

    def _embed(self, out: Tensor, tokens: Tensor) -> None:
        table, scale, own = (
            self.parameters.embedding,
            self.arch.embedding_scale,
            self._shard.vocabulary,
        )
        if self.group is None:
            return self.kernels.embed(out, table, tokens, scale)
        local = self._buffer("local tokens", len(tokens), 1, torch.int32)[:, 0]

        def localise() -> None:
            local.copy_((tokens - own.start).clamp_(0, len(own) - 1))

        def drop_foreign() -> None:
            out.masked_fill_((local + own.start != tokens)[:, None], 0)

        self.kernels.call(localise)
        self.kernels.embed(out, table, local, scale)
        self.kernels.call(drop_foreign)
        self._end_branch(out, None)

    def _attention(self, hidden: Tensor, layer: Layer, layout: BatchLayout, cache: Any) -> None:
        kernels, attention, rows = self.kernels, layer.attention, len(hidden)
        qkv = self._buffer("qkv", rows, width_of(layer.qkv))
        attended = self._buffer("attended", rows, attention.heads * attention.head_size)
        _apply(kernels.matmul, qkv, hidden, layer.qkv)  # [rows, (heads + 2 kv_heads) * head_size]
        layout = layout.of(attention)
        kernels.rotate_and_store(qkv, attention, layout, cache)
        kernels.attend(attended, qkv, attention, layout, cache)  # [rows, heads * head_size]
        _apply(kernels.matmul, hidden, attended, layer.attention_out)  # [rows, hidden]

    def _mlp(self, hidden: Tensor, mlp: Mlp) -> None:
        kernels, rows, width = self.kernels, len(hidden), width_of(mlp.gate_up)
        gate_up = self._buffer("gate and up", rows, width)
        activated = self._buffer("activated", rows, width // (1 + self.arch.gated))
        _apply(kernels.matmul, gate_up, hidden, mlp.gate_up)  # [rows, 2 * inner], if gated
        kernels.activate(activated, gate_up, self.arch.activation)  # [rows, inner]
        _apply(kernels.matmul, hidden, activated, mlp.down)  # [rows, hidden]

    def _experts(self, hidden: Tensor, mlp: Mlp) -> None:
        kernels, experts, rows = self.kernels, self.arch.experts, len(hidden)
        assert experts is not None
        chosen, width = experts.chosen, width_of(mlp.gate_up)

        def of_pairs(name: str, each: int) -> Tensor:
            return self._buffer(name, rows, chosen * each).view(rows * chosen, each)

        scores = self._buffer("scores", rows, experts.count, torch.float32)
        routing = Routing(
            experts=self._buffer("experts", rows, chosen, torch.int32),
            weights=self._buffer("weights", rows, chosen, torch.float32),
            pairs=self._buffer("pairs", rows, chosen, torch.int32).flatten(),
            starts=self._buffer("starts", 1, experts.count + 1, torch.int32)[0],
        )
        gate_up, activated = of_pairs("gate and up", width), of_pairs("activated", width // 2)
        outputs = of_pairs("outputs", self.arch.hidden_size)
        multiply = partial(kernels.expert_matmul, routing=routing)

        kernels.matmul(scores, hidden, mlp.router)  # [rows, experts]
        kernels.route(routing, scores, RoutingRule(renormalise=experts.renormalise))
        _apply(multiply, gate_up, hidden, mlp.gate_up)  # [rows * chosen, 2 * inner]
        kernels.activate(activated, gate_up, self.arch.activation)  # [rows * chosen, inner]
        _apply(multiply, outputs, activated, mlp.down)  # [rows * chosen, hidden]
        kernels.combine(hidden, outputs, routing)  # [rows, hidden]

    def _end_branch(self, hidden: Tensor, norm: Norm | None) -> None:
        """After a row-parallel layer, each rank has only its term of the sum."""
        if self.group is not None:
            self.kernels.call(partial(self.group.all_reduce, hidden))
        if norm is not None:
            self.kernels.norm(hidden, hidden, norm)

    def _buffer(self, name: str, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Made at its full height by the first step, and at the same address ever after."""
        if (whole := self._buffers.get((name, width))) is None:
            kind, device = dtype or self.kernels.dtype, self.kernels.device
            whole = torch.zeros(self._max_rows, width, dtype=kind, device=device)
            self._buffers[name, width] = whole
        return whole[:rows]


def _apply(
    multiply: Callable[[Tensor, Tensor, Matrix], None], out: Tensor, x: Tensor, parts: Projection
) -> None:
    start = 0
    for matrix, outputs in parts:
        multiply(out if len(parts) == 1 else out[:, start : start + outputs], x, matrix)
        start += outputs
