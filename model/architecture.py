"""A model's shape: all that the one transformer needs to know of a family."""

import attrs
from transformers import PreTrainedConfig

from triolet.kernels.interface import Activation


@attrs.frozen(kw_only=True)
class Architecture:
    config: PreTrainedConfig  # for the rotary frequencies
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    activation: Activation
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def parameters(self) -> int:
        """In the matrices, which is nearly all."""
        widths = self.qkv_size + self.heads * self.head_size + 3 * self.intermediate_size
        tables = 1 if self.tied_embeddings else 2
        return self.hidden_size * (self.layers * widths + tables * self.vocab_size)
