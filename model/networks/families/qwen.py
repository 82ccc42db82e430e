"""Qwen1.5, 2, 2.5 and 3, dense and with experts, and the text part of Qwen3-VL."""

from typing import Any

from attrs import evolve

from triolet.model.networks.architecture import Architecture, Experts
from triolet.model.networks.families.common import (
    in_wrapper,
    like_llama,
    windows_by_type,
    with_attention_bias,
    with_experts,
    with_head_norms,
    with_names,
)


def qwen2(config: Any) -> Architecture:
    return evolve(like_llama(config, windows_by_type(config)), qkv_bias=True)


def qwen2_moe(config: Any) -> Architecture:
    arch = evolve(qwen2(config), qkv_bias=config.qkv_bias)
    shared = config.shared_expert_intermediate_size
    return with_qwen_experts(arch, config.norm_topk_prob, sparse_layers(config), shared)


def qwen3(config: Any) -> Architecture:
    return like_qwen3(like_llama(config, windows_by_type(config)))


def qwen3_moe(config: Any) -> Architecture:
    arch = like_qwen3(like_llama(config, [config.sliding_window] * config.num_hidden_layers))
    return with_qwen_experts(arch, config.norm_topk_prob, sparse_layers(config))


def qwen3_vl(config: Any) -> Architecture:
    """In text, a token's three rotary positions are equal, so M-RoPE is plain RoPE."""
    text = config.text_config
    arch = like_qwen3(like_llama(text, [None] * text.num_hidden_layers))
    return in_wrapper(arch, config.tie_word_embeddings, "visual")


def qwen3_vl_moe(config: Any) -> Architecture:
    return with_qwen_experts(qwen3_vl(config), True, sparse_layers(config.text_config))


def like_qwen3(arch: Architecture) -> Architecture:
    return with_head_norms(with_attention_bias(arch))


def sparse_layers(config: Any) -> set[int]:
    step = config.decoder_sparse_step
    every = range(step - 1, config.num_hidden_layers if config.num_experts > 0 else 0, step)
    return set(every) - set(config.mlp_only_layers)


def with_qwen_experts(
    arch: Architecture, renormalise: bool, sparse: set[int] | None, shared_size: int = 0
) -> Architecture:
    config: Any = arch.config
    experts = Experts(
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        inner_size=config.moe_intermediate_size,
        renormalise=renormalise,
        shared_size=shared_size,
    )
    arch = with_names(arch, shared_expert_gate="mlp.shared_expert_gate")
    return with_experts(arch, experts, sparse)
