"""Qwen1.5, 2, 2.5 and 3, dense and with experts."""

from typing import Any

from attrs import evolve

from triolet.model.networks.architecture import Architecture, Experts, TensorNames
from triolet.model.networks.families.common import (
    like_llama,
    windows_by_type,
    with_attention_bias,
)

_HEAD_NORMS = TensorNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")


def qwen2(config: Any) -> Architecture:
    return evolve(like_llama(config, windows_by_type(config)), qkv_bias=True)


def qwen3(config: Any) -> Architecture:
    arch = like_llama(config, windows_by_type(config))
    return evolve(with_attention_bias(arch), names=_HEAD_NORMS)


def qwen3_moe(config: Any) -> Architecture:
    arch = like_llama(config, [config.sliding_window] * config.num_hidden_layers)
    step = config.decoder_sparse_step
    sparse = set(range(step - 1, len(arch.layers), step)) - set(config.mlp_only_layers)
    return evolve(
        with_attention_bias(arch),
        layers=tuple(
            evolve(layer, has_experts=config.num_experts > 0 and index in sparse)
            for index, layer in enumerate(arch.layers)
        ),
        names=_HEAD_NORMS,
        experts=Experts(
            count=config.num_experts,
            chosen=config.num_experts_per_tok,
            inner_size=config.moe_intermediate_size,
            renormalise=config.norm_topk_prob,
        ),
    )
