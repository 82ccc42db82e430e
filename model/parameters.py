"""Reads a checkpoint's tensors into the form in which the transformer uses them."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor
from tqdm import tqdm

from triolet.kernels.interface import Attention, Kernels, Norm
from triolet.model.architecture import Architecture
from triolet.model.errors import LoadError
from triolet.model.options import Quantization
from triolet.model.quantizing import quantize_int8
from triolet.model.rotary import rotary_table
from triolet.model.weights import TensorSource

Matrix = Any  # whatever the back end packed

_HARMLESS_ENDINGS = ("rotary_emb.inv_freq",)


@attrs.frozen(kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    attention_out: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


@attrs.frozen(kw_only=True)
class Parameters:
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    kv_bound: float  # no key or value can be larger, whatever the input


@attrs.define
class ParameterReader:
    architecture: Architecture
    source: TensorSource
    kernels: Kernels[Any, Any]
    dtype: torch.dtype | None  # None keeps each tensor's own
    quantization: Quantization | None
    _kv_bound: float = attrs.field(default=0.0, init=False)

    def read(self, positions: int, check_stop: Callable[[], None]) -> Parameters:
        shape = self.architecture
        attention = Attention(
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            scale=shape.head_size**-0.5,
            rotary=rotary_table(shape, positions).to(self.kernels.device),
        )
        embedding, head = self._tables()
        layers = []
        # disable=None shows the bar only on a terminal.
        with tqdm(range(shape.layers), "Loading", unit="layer", disable=None, leave=False) as bar:
            for index in bar:
                check_stop()
                layers.append(self._layer(f"model.layers.{index}", attention))
        final_norm = self._norm("model.norm")
        if unknown := sorted(n for n in self.source.unread if not n.endswith(_HARMLESS_ENDINGS)):
            raise LoadError(f"the checkpoint has a tensor that its config does not: {unknown[0]}")
        return Parameters(
            embedding=embedding,
            layers=tuple(layers),
            final_norm=final_norm,
            head=head,
            kv_bound=self._kv_bound,
        )

    def _tables(self) -> tuple[Matrix, Matrix]:
        shape = self.architecture.vocab_size, self.architecture.hidden_size
        table = self.source.read("model.embed_tokens.weight", shape)
        embedding = self._pack(table)
        if self.architecture.tied_embeddings and "lm_head.weight" not in self.source.unread:
            return embedding, embedding
        head = self.source.read("lm_head.weight", shape)
        return embedding, embedding if torch.equal(head, table) else self._pack(head)

    def _layer(self, prefix: str, attention: Attention) -> Layer:
        shape = self.architecture
        hidden, inner = shape.hidden_size, shape.intermediate_size
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        attention_norm = self._norm(f"{prefix}.input_layernorm")
        projections = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        qkv, bias = self._stack(f"{prefix}.self_attn", projections, hidden, shape.attention_bias)
        self._bound_kv(qkv[queries:], bias, attention_norm)
        out = self._stack(f"{prefix}.self_attn", {"o_proj": hidden}, queries, shape.attention_bias)
        gated = {"gate_proj": inner, "up_proj": inner}
        return Layer(
            attention_norm=attention_norm,
            qkv=self._pack(qkv, bias),
            attention=attention,
            attention_out=self._pack(*out),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm"),
            gate_up=self._pack(*self._stack(f"{prefix}.mlp", gated, hidden, shape.mlp_bias)),
            down=self._pack(
                *self._stack(f"{prefix}.mlp", {"down_proj": hidden}, inner, shape.mlp_bias)
            ),
        )

    def _stack(
        self, prefix: str, outputs: dict[str, int], inputs: int, has_bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Projections of the same input, as one matrix and one bias."""

        def stacked(kind: str, *rest: int) -> Tensor:
            read = self.source.read
            return torch.cat([read(f"{prefix}.{n}.{kind}", (o, *rest)) for n, o in outputs.items()])

        return stacked("weight", inputs), stacked("bias") if has_bias else None

    def _pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        if self.quantization == "int8":
            return self.kernels.pack(quantize_int8(weight), bias)
        return self.kernels.pack(weight.to(self.dtype or weight.dtype), bias)

    def _norm(self, name: str) -> Norm:
        weight = self.source.read(f"{name}.weight", (self.architecture.hidden_size,))
        weight = weight.to(self.kernels.device, torch.float32, copy=True)
        return Norm(weight, self.architecture.norm_eps)

    def _bound_kv(self, weight: Tensor, bias: Tensor | None, norm: Norm) -> None:
        # A normalised row has length sqrt(width) at most, and rotating gains sqrt(2) at most.
        longest = float((weight * norm.weight.cpu()).norm(dim=1).max())
        offset = 0.0 if bias is None else float(bias.abs().max())
        self._kv_bound = max(self._kv_bound, 2**0.5 * (longest * weight.shape[1] ** 0.5 + offset))
