"""Gemma 2, and the text part of Gemma 3."""

from typing import Any

from attrs import evolve

from triolet.model.errors import unsupported
from triolet.model.networks.architecture import Architecture, TensorNames
from triolet.model.networks.families.common import (
    in_wrapper,
    like_llama,
    windows_by_type,
    with_attention_bias,
    with_head_norms,
)


def gemma2(config: Any) -> Architecture:
    if config.use_bidirectional_attention:
        raise unsupported("use_bidirectional_attention", True)
    arch = with_attention_bias(like_llama(config, windows_by_type(config), "hidden_activation"))
    scale = config.query_pre_attn_scalar**-0.5
    return evolve(
        arch,
        layers=tuple(evolve(layer, scale=scale) for layer in arch.layers),
        names=TensorNames(
            attention_out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        ),
        norm_offset=1.0,
        overflows_float16=True,
        embedding_scale=config.hidden_size**0.5,
        attention_soft_cap=config.attn_logit_softcapping,
        logit_soft_cap=config.final_logit_softcapping,
    )


def gemma3_text(config: Any) -> Architecture:
    arch = gemma2(config)
    kinds = zip(arch.layers, config.layer_types, strict=True)
    return evolve(
        with_head_norms(arch),
        layers=tuple(evolve(layer, rotary_key=kind) for layer, kind in kinds),
        attention_soft_cap=None,  # transformers reads the setting, and does not apply it
    )


def gemma3(config: Any) -> Architecture:
    """The language model of a checkpoint that also has a vision tower."""
    arch = gemma3_text(config.text_config)
    arch = in_wrapper(arch, arch.tied_embeddings, "vision_tower", "multi_modal_projector")
    return evolve(arch, logit_soft_cap=None)  # nor this one, in such a model
