"""Tables of embeddings: the usual one, and Gemma 4's for each layer."""

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import Activation, Norm
from triolet.model.networks.step import Matrix, Projection, Step, width_of


@attrs.frozen
class Embedding:
    table: Matrix
    vocabulary: range  # the rows that this rank holds
    scale: float

    def forward(self, step: Step, out: Tensor, tokens: Tensor) -> None:
        kernels, own = step.kernels, self.vocabulary
        if step.group is None:
            return kernels.embed(out, self.table, tokens, self.scale)
        local = step.buffer("local tokens", 1, torch.int32)[:, 0]

        def localise() -> None:
            local.copy_((tokens - own.start).clamp_(0, len(own) - 1))

        def drop_foreign() -> None:
            out.masked_fill_((local + own.start != tokens)[:, None], 0)

        kernels.call(localise)
        kernels.embed(out, self.table, local, self.scale)
        kernels.call(drop_foreign)
        step.all_reduce(out)


@attrs.frozen(kw_only=True)
class LayerEmbeddings:
    """An input for each layer: part of a second table's row, plus a projection of the first's."""

    embedding: Embedding
    projection: Projection
    norm: Norm

    def forward(self, step: Step, tokens: Tensor, embedded: Tensor) -> Tensor:
        inputs = step.buffer("layer inputs", width_of(self.projection))  # [rows, layers * size]
        self.embedding.forward(step, inputs, tokens)
        projected = step.linear("projected embedding", embedded, self.projection)
        by_layer = projected.view(-1, len(self.norm.weight))  # [rows * layers, size]
        step.kernels.norm(by_layer, by_layer, self.norm)
        step.kernels.add(inputs, inputs, projected, 0.5**0.5)
        return inputs


@attrs.frozen(kw_only=True)
class LayerInput:
    """A layer's third branch, which lets in its share of the `LayerEmbeddings`."""

    columns: slice
    gate: Projection
    activation: Activation
    out: Projection
    out_norm: Norm

    def forward(self, step: Step, hidden: Tensor, residual: Tensor, inputs: Tensor) -> None:
        gated = step.linear("layer gates", residual, self.gate)  # [rows, size]
        step.kernels.gate(gated, inputs[:, self.columns], gated, self.activation)
        step.linear(hidden, gated, self.out)  # [rows, hidden]
        step.kernels.norm(hidden, hidden, self.out_norm)
