"""A model's shape: all that the one transformer needs to know of a family."""

from typing import Literal

import attrs
from transformers import PreTrainedConfig

from triolet.kernels.interface import Activation, ClampedSwiglu
from triolet.model.quantization.formats import QuantizationFormat


@attrs.frozen(kw_only=True)
class TensorNames:
    """What a family calls its tensors. The defaults are Llama's."""

    roots: tuple[str, ...] = ("model.", "")  # the first under which the final norm is found
    heads: tuple[str, ...] = ("lm_head",)  # not under the root
    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table, in place of rotary angles
    final_norm: str = "norm"
    layers: tuple[str, ...] = ("layers.{}",)  # the first that is found
    # The rest are inside a layer. Where one name stands for several, its tensor stacks them.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str | None = None
    key_norm: str | None = None
    sinks: str | None = None
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    layer_scale: str | None = None  # one number, which multiplies the layer's result
    router: str = "mlp.gate"
    choice_bias: str | None = None  # added to the router's shares, only to choose by
    expert_scales: str | None = None  # one for each expert's weight
    shared_expert: str = "mlp.shared_expert"
    shared_expert_gate: str | None = None
    expert_gate_up: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    expert_down: str = "mlp.experts.{}.down_proj"
    unused: str = r"\.inv_freq$"  # a pattern for tensors that change nothing


@attrs.frozen(kw_only=True)
class Experts:
    count: int
    chosen: int
    inner_size: int
    renormalise: bool
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0  # of the chosen experts' weights
    bias: bool = False  # the router and the experts have biases
    interleaved: bool = False  # in their stored matrix, gate and up take turns
    shared_size: int = 0  # the inner size of one more expert, which every row goes to
    beside_mlp: bool = False  # Gemma 4: the layer keeps its MLP too, and each has its own norms


@attrs.frozen(kw_only=True)
class Latents:
    """The sizes of latent attention. A head's key is `head_size` wide, and ends in its rotated
    part."""

    query_rank: int | None  # None if queries are not compressed
    kv_rank: int
    rotated_size: int
    value_size: int
    interleaved: bool  # rotated elements pair with their neighbours


@attrs.frozen(kw_only=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of its convolution
    grouped_by_head: bool  # Qwen3-Next: projections are stored fused, a key head after another

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@attrs.frozen
class QueryScaling:
    """Queries are multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


@attrs.frozen(kw_only=True)
class LayerConfig:
    scale: float  # of attention scores
    window: int | None = None
    rotary_key: str | None = None  # where `rope_parameters` has a set for each kind of layer
    rotates: bool = True
    has_experts: bool = False
    delta_net: DeltaNetConfig | None = None  # in place of attention
    kv_source: int | None = None  # an earlier layer, whose keys and values this one reads
    keys_are_values: bool = False  # one projection makes both
    # Where these are not the model's own.
    head_size: int | None = None
    kv_heads: int | None = None
    inner_size: int | None = None


@attrs.frozen(kw_only=True)
class Architecture:
    """A model's sizes and features, read from config.json. It holds no weights."""

    config: PreTrainedConfig  # for the rotary frequencies
    vocab_size: int
    hidden_size: int
    inner_size: int
    layers: tuple[LayerConfig, ...]
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    activation: Activation
    tied_embeddings: bool
    names: TensorNames = TensorNames()
    format: QuantizationFormat | None = None
    experts: Experts | None = None
    latents: Latents | None = None
    swiglu: ClampedSwiglu | None = None  # the experts' activation, in place of `activation`
    layer_embedding_size: int = 0  # Gemma 4: each token has an embedding for each layer too
    read_as: tuple[tuple[int, int], ...] = ()  # tokens, each with the one that is embedded for it
    gated: bool = True
    transposed: bool = False  # matrices are stored as [inputs, outputs]
    qkv_bias: bool = False
    attention_out_bias: bool = False
    attention_gate: bool = False  # each query head is followed by a gate for that head's result
    value_norm: bool = False  # RMSNorm with no weight
    query_scaling: QueryScaling | None = None
    mlp_bias: bool = False
    norm_bias: bool = False
    norm_offset: float = 0.0  # added to each norm's stored weight
    rotated_share: float = 1.0  # of each head
    embedding_scale: float = 1.0
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    overflows_float16: bool = False  # its activations do

    def of(self, layer: LayerConfig) -> "Architecture":
        """The model with that layer's sizes."""
        return attrs.evolve(
            self,
            head_size=self.head_size if layer.head_size is None else layer.head_size,
            kv_heads=self.kv_heads if layer.kv_heads is None else layer.kv_heads,
            inner_size=self.inner_size if layer.inner_size is None else layer.inner_size,
        )

    def one_layer_of_each_kind(self) -> list[int]:
        """Their indices, with those of the layers whose keys and values they read."""
        kinds = {attrs.evolve(layer, scale=1): index for index, layer in enumerate(self.layers)}
        sources = {layer.kv_source for layer in kinds if layer.kv_source is not None}
        return sorted({*kinds.values(), *sources})

    @property
    def table_parameters(self) -> int:
        width = (1 if self.tied_embeddings else 2) * self.hidden_size
        return self.vocab_size * (width + len(self.layers) * self.layer_embedding_size)

    @property
    def layer_parameters(self) -> int:
        """In the matrices, which is nearly all."""
        return self._parameters_with(self.experts.count if self.experts else 0)

    @property
    def active_parameters(self) -> int:
        """Those that one row is multiplied by."""
        return self._parameters_with(self.experts.chosen if self.experts else 0)

    @property
    def attention_cost(self) -> float:
        """The arithmetic of one row attending to one position, over that of the row's matmuls.

        Layers with a window or a state are left out: their share stops growing.
        """
        full = [each for each in self.layers if each.window is None and each.delta_net is None]
        width = sum(2 * self.of(layer).head_size for layer in full)
        if self.latents is not None:
            width = len(full) * (2 * self.latents.kv_rank + self.latents.rotated_size)
        return self.heads * width / self.active_parameters

    def _parameters_with(self, experts: int) -> int:
        """In every layer's matrices, if only so many of its experts are counted."""
        return sum(
            self.of(layer)._mixer_parameters(layer)
            + self.hidden_size * self.of(layer)._mlp_width(layer, experts)
            + self.hidden_size * 3 * self.layer_embedding_size
            for layer in self.layers
        )

    def _mixer_parameters(self, layer: LayerConfig) -> int:
        hidden, heads = self.hidden_size, self.heads
        if (net := layer.delta_net) is not None:
            return hidden * (net.channels + 2 * net.value_heads * (net.value_size + 1))
        if (latents := self.latents) is not None:
            queries, rank = heads * self.head_size, latents.query_rank
            each = self.head_size - latents.rotated_size + latents.value_size
            return (
                (hidden * queries if rank is None else rank * (hidden + queries))
                + hidden * (latents.kv_rank + latents.rotated_size + heads * latents.value_size)
                + latents.kv_rank * heads * each
            )
        kv_heads = self.kv_heads if layer.kv_source is None else 0
        return hidden * self.head_size * ((2 + self.attention_gate) * heads + 2 * kv_heads)

    def _mlp_width(self, layer: LayerConfig, counted: int) -> int:
        dense = (2 + self.gated) * self.inner_size
        if (experts := self.experts) is None or not layer.has_experts:
            return dense
        inner = counted * experts.inner_size + experts.shared_size
        return experts.count + 3 * inner + dense * experts.beside_mlp
