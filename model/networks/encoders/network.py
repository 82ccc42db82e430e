"""An encoder's forward pass over texts that lie end to end, with no padding."""

from collections.abc import Sequence
from typing import Any, Protocol

import attrs
from torch import Tensor

from triolet.kernels.interface import Activation, Attention, BatchLayout, Norm
from triolet.model.networks.step import Matrix, Projection, Step


@attrs.frozen(kw_only=True)
class TextRows:
    """Some rows of a step: whole texts, or a run of one long text's tokens."""

    tokens: Tensor
    token_types: Tensor
    table_rows: Tensor  # in the table of positions and token types
    layout: BatchLayout
    # What one pass leaves for the next.
    states: Tensor  # [rows, width]
    qkv: Tensor  # [rows, 3 * width]; only its queries are read again
    caches: Sequence[Any]  # layers take turns with them


class EncoderNetwork(Protocol):
    """Our encoder, or a module of transformers. It holds nothing per text."""

    @property
    def passes(self) -> int:
        """Each must have run on all of a text's rows before the next runs on any."""

    @property
    def width(self) -> int: ...

    @property
    def attention(self) -> Attention | None:
        """The shape of what its caches hold, if it needs any."""

    def run_pass(self, number: int, step: Step, rows: TextRows) -> None:
        """After the last pass, `rows.states` has the output."""


@attrs.frozen(kw_only=True)
class EncoderLayer:
    attention: Attention
    attention_norm: Norm | None
    qkv: Projection
    attention_out: Projection
    mlp_norm: Norm
    up: Projection
    down: Projection


@attrs.frozen(kw_only=True)
class Encoder:
    """An `EncoderNetwork` that only calls kernels, so any back end can replay it.

    Only attention reads other rows. So a pass runs from one layer's attention up to the next one's.
    """

    width: int
    inner_size: int
    embedding: Matrix
    positions: Matrix | None
    embedding_norm: Norm
    layers: tuple[EncoderLayer, ...]
    activation: Activation
    final_norm: Norm | None  # with one, a norm comes before each branch, and not after

    @property
    def passes(self) -> int:
        return len(self.layers) + 1

    @property
    def attention(self) -> Attention:
        return self.layers[0].attention

    def run_pass(self, number: int, step: Step, rows: TextRows) -> None:
        kernels, states, branch = step.kernels, rows.states, step.buffer("branch", self.width)
        if number:
            self._finish_layer(number - 1, step, rows, branch)
        else:
            kernels.embed(states, self.embedding, rows.tokens)
            if self.positions is not None:
                kernels.embed(branch, self.positions, rows.table_rows)
            added = None if self.positions is None else branch
            kernels.norm(states, states, self.embedding_norm, added)
        if number == len(self.layers):
            if self.final_norm is not None:
                kernels.norm(states, states, self.final_norm)
            return
        layer, cache = self.layers[number], rows.caches[number % len(rows.caches)]
        if self.final_norm is not None and layer.attention_norm is not None:
            kernels.norm(branch, states, layer.attention_norm)
            states = branch
        step.linear(rows.qkv, states, layer.qkv)
        kernels.rotate_and_store(rows.qkv, layer.attention, rows.layout, cache)

    def _finish_layer(self, index: int, step: Step, rows: TextRows, branch: Tensor) -> None:
        kernels, layer, states = step.kernels, self.layers[index], rows.states
        mixed = step.buffer("mixed", self.width)  # [rows, heads * head size]
        cache = rows.caches[index % len(rows.caches)]
        kernels.attend(mixed, rows.qkv, layer.attention, rows.layout, cache)
        step.linear(branch, mixed, layer.attention_out)
        if self.final_norm is None:
            assert layer.attention_norm is not None
            kernels.norm(states, states, layer.attention_norm, branch)
            self._mlp(step, layer, branch, states)
            kernels.norm(states, states, layer.mlp_norm, branch)
        else:
            kernels.norm(branch, branch, layer.mlp_norm, states)
            self._mlp(step, layer, branch, branch)
            kernels.add(states, states, branch)

    def _mlp(self, step: Step, layer: EncoderLayer, out: Tensor, x: Tensor) -> None:
        inner = up = step.linear("up", x, layer.up)  # [rows, inner], or twice that if it is gated
        if up.shape[1] > self.inner_size:
            inner = step.buffer("inner", self.inner_size)
        step.kernels.activate(inner, up, self.activation)
        step.linear(out, inner, layer.down)
