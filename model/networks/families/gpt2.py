"""GPT-2."""

from typing import Any

from triolet.model.errors import unsupported
from triolet.model.networks.architecture import Architecture, LayerConfig, TensorNames
from triolet.model.networks.families.common import (
    read_activation,
)


def gpt2(config: Any) -> Architecture:
    if config.add_cross_attention:
        raise unsupported("add_cross_attention", True)
    head_size = config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    return Architecture(
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        inner_size=config.n_inner or 4 * config.n_embd,
        layers=tuple(
            LayerConfig(scale=scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1))
            for index in range(config.n_layer)
        ),
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        max_positions=config.n_positions,
        norm_eps=config.layer_norm_epsilon,
        activation=read_activation(config, "activation_function"),
        tied_embeddings=config.tie_word_embeddings,
        names=TensorNames(
            roots=("transformer.", ""),
            embedding="wte",
            positions="wpe",
            final_norm="ln_f",
            layers=("h.{}",),
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            gate_up=("mlp.c_fc",),
            down="mlp.c_proj",
            unused=r"\.attn\.(masked_)?bias$",  # stored causal masks
        ),
        gated=False,
        transposed=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        norm_bias=True,
        rotated_share=0.0,
    )
