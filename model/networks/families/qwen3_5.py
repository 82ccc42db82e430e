"""Qwen3-Next, and the text part of Qwen3.5 and 3.6. Most of their layers are gated delta nets."""

from typing import Any

from attrs import evolve

from triolet.model.errors import unsupported
from triolet.model.networks.architecture import Architecture, DeltaNetConfig
from triolet.model.networks.families.common import (
    in_wrapper,
    like_llama,
    require,
    skipping,
    with_names,
)
from triolet.model.networks.families.qwen import like_qwen3, sparse_layers, with_qwen_experts


def qwen3_next(config: Any) -> Architecture:
    arch = _hybrid(config, grouped_by_head=True)
    shared = config.shared_expert_intermediate_size
    return with_qwen_experts(arch, config.norm_topk_prob, sparse_layers(config), shared)


def qwen3_5_text(config: Any) -> Architecture:
    return _hybrid(config)


def qwen3_5_moe_text(config: Any) -> Architecture:
    arch = _hybrid(config, inner="moe_intermediate_size")
    return with_qwen_experts(arch, True, None, config.shared_expert_intermediate_size)


def qwen3_5(config: Any) -> Architecture:
    return _wrapped(qwen3_5_text(config.text_config), config)


def qwen3_5_moe(config: Any) -> Architecture:
    return _wrapped(qwen3_5_moe_text(config.text_config), config)


def _wrapped(arch: Architecture, config: Any) -> Architecture:
    return in_wrapper(arch, config.tie_word_embeddings or arch.tied_embeddings, "visual")


def _hybrid(
    config: Any, grouped_by_head: bool = False, inner: str = "intermediate_size"
) -> Architecture:
    require(config, "hidden_act", "silu", "swish")  # the convolution's too
    require(config, "output_gate_type", "silu", "swish")
    require(config, "attn_output_gate", True)
    net = DeltaNetConfig(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        grouped_by_head=grouped_by_head,
    )
    nets = {"full_attention": None, "linear_attention": net}
    if unknown := set(config.layer_types) - nets.keys():
        raise unsupported("layer_types", min(unknown))
    arch = like_qwen3(like_llama(config, [None] * config.num_hidden_layers, inner=inner))
    kinds = zip(arch.layers, config.layer_types, strict=True)
    arch = evolve(
        arch,
        layers=tuple(evolve(layer, delta_net=nets[kind]) for layer, kind in kinds),
        attention_gate=True,
        norm_offset=1.0,
        rotated_share=config.rope_parameters.get("partial_rotary_factor", 1.0),
    )
    # A text model that was cut from a wrapper keeps the wrapper's names.
    arch = with_names(arch, roots=("model.", "model.language_model.", ""))
    return skipping(arch, r"^mtp\.|^model\.visual\.")
