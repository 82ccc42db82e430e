"""A model's shape: all that the one transformer needs to know of a family."""

import attrs
from transformers import PreTrainedConfig

from triolet.kernels.interface import Activation
from triolet.model.quantization.formats import QuantizationFormat


@attrs.frozen(kw_only=True)
class TensorNames:
    """What a family calls its tensors. The defaults are Llama's."""

    roots: tuple[str, ...] = ("model.", "")  # the first under which the final norm is found
    heads: tuple[str, ...] = ("lm_head",)  # not under the root
    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned table, in place of rotary angles
    final_norm: str = "norm"
    layer: str = "layers.{}"
    # The rest are inside a layer. Where one name stands for several, its tensor stacks them.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str | None = None
    key_norm: str | None = None
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    router: str = "mlp.gate"
    expert_gate_up: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    expert_down: str = "mlp.experts.{}.down_proj"
    unused: str = r"\.inv_freq$"  # a pattern for tensors that change nothing


@attrs.frozen(kw_only=True)
class Experts:
    count: int
    chosen: int
    inner_size: int
    renormalise: bool


@attrs.frozen(kw_only=True)
class LayerConfig:
    scale: float  # of attention scores
    window: int | None = None
    rotary_key: str | None = None  # where `rope_parameters` has a set for each kind of layer
    has_experts: bool = False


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
    gated: bool = True
    transposed: bool = False  # matrices are stored as [inputs, outputs]
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False
    norm_offset: float = 0.0  # added to each norm's stored weight
    rotated_share: float = 1.0  # of each head
    embedding_scale: float = 1.0
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    overflows_float16: bool = False  # its activations do

    @property
    def table_parameters(self) -> int:
        return (1 if self.tied_embeddings else 2) * self.vocab_size * self.hidden_size

    @property
    def layer_parameters(self) -> int:
        """In the matrices, which is nearly all."""
        widths = len(self.layers) * 2 * (self.heads + self.kv_heads) * self.head_size
        for layer in self.layers:
            if self.experts is not None and layer.has_experts:
                widths += self.experts.count * (1 + 3 * self.experts.inner_size)
            else:
                widths += (2 + self.gated) * self.inner_size
        return self.hidden_size * widths

    @property
    def attention_cost(self) -> float:
        """The arithmetic of one row attending to one position, over that of the row's matmuls.

        Layers with a window are left out: their share stops growing.
        """
        used = self.layer_parameters
        if (experts := self.experts) is not None:
            unused = sum(layer.has_experts for layer in self.layers) * (
                experts.count - experts.chosen
            )
            used -= unused * 3 * experts.inner_size * self.hidden_size
        full = sum(layer.window is None for layer in self.layers)
        return full * 2 * self.heads * self.head_size / used
