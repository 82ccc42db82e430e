"""An encoder's forward pass over texts that lie end to end, with no padding."""

from collections.abc import Sequence
from typing import Any, Protocol

import attrs
from torch import Tensor

from triolet.kernels.interface import Activation, Attention, BatchLayout, Norm
from triolet.model.networks.step import Matrix, Projection, Step


@attrs.frozen(kw_only=True)
class EncoderRows:
    """Some rows of a step: whole inputs, or a run of one long input's."""

    layout: BatchLayout
    # What one pass leaves for the next.
    states: Tensor  # [rows, width]
    qkv: Tensor  # [rows, 3 * width]; only its queries are read again
    caches: Sequence[Any]  # layers take turns with them


@attrs.frozen(kw_only=True)
class TextRows(EncoderRows):
    tokens: Tensor
    token_types: Tensor
    table_rows: Tensor  # in the table of positions and token types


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
    """Layers that only call kernels, so any back end can replay them.

    Only attention reads other rows. So a pass runs from one layer's attention up to the next one's.
    """

    width: int
    inner_size: int
    layers: tuple[EncoderLayer, ...]
    activation: Activation
    norms_first: bool  # a norm comes before each branch, and not after

    @property
    def passes(self) -> int:
        return len(self.layers) + 1

    @property
    def attention(self) -> Attention:
        return self.layers[0].attention

    def run_pass(self, number: int, step: Step, rows: EncoderRows) -> None:
        """Before the first, `rows.states` has the input."""
        kernels, states, branch = step.kernels, rows.states, step.buffer("branch", self.width)
        if number:
            self._finish_layer(number - 1, step, rows, branch)
        if number == len(self.layers):
            return
        layer, cache = self.layers[number], rows.caches[number % len(rows.caches)]
        if self.norms_first and layer.attention_norm is not None:
            kernels.norm(branch, states, layer.attention_norm)
            states = branch
        step.linear(rows.qkv, states, layer.qkv)
        kernels.rotate_and_store(rows.qkv, layer.attention, rows.layout.for_rotating, cache)

    def _finish_layer(self, index: int, step: Step, rows: EncoderRows, branch: Tensor) -> None:
        kernels, layer, states = step.kernels, self.layers[index], rows.states
        mixed = step.buffer("mixed", self.width)  # [rows, heads * head size]
        cache = rows.caches[index % len(rows.caches)]
        kernels.attend(mixed, rows.qkv, layer.attention, rows.layout, cache)
        step.linear(branch, mixed, layer.attention_out)
        if not self.norms_first:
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


@attrs.frozen(kw_only=True)
class TextEncoder(Encoder):
    """Our own `EncoderNetwork`."""

    embedding: Matrix
    positions: Matrix | None
    embedding_norm: Norm
    final_norm: Norm | None

    def run_pass(self, number: int, step: Step, rows: EncoderRows) -> None:
        assert isinstance(rows, TextRows)
        kernels, states, placed = step.kernels, rows.states, None
        if not number:
            kernels.embed(states, self.embedding, rows.tokens)
            if self.positions is not None:
                placed = step.buffer("branch", self.width)
                kernels.embed(placed, self.positions, rows.table_rows)
            kernels.norm(states, states, self.embedding_norm, placed)
        super().run_pass(number, step, rows)
        if number == len(self.layers) and self.final_norm is not None:
            kernels.norm(states, states, self.final_norm)
