"""DeepSeek-V3 and R1, Kimi K2, and the text part of Kimi K2.5."""

import math
from typing import Any

from attrs import evolve

from triolet.model.errors import unsupported
from triolet.model.networks.architecture import Architecture, Experts, Latents
from triolet.model.networks.families.common import (
    in_wrapper,
    like_llama,
    require,
    skipping,
    with_attention_bias,
    with_experts,
    with_names,
)


def deepseek_v3(config: Any) -> Architecture:
    require(config, "num_key_value_heads", config.num_attention_heads)
    arch = with_attention_bias(like_llama(config, [None] * config.num_hidden_layers))
    head_size = config.qk_nope_head_dim + config.qk_rope_head_dim
    scale = head_size**-0.5 * _yarn_gain(config.rope_parameters) ** 2
    arch = evolve(arch, layers=tuple(evolve(layer, scale=scale) for layer in arch.layers))
    return evolve(
        with_deepseek_experts(arch),
        head_size=head_size,
        latents=Latents(
            query_rank=config.q_lora_rank,
            kv_rank=config.kv_lora_rank,
            rotated_size=config.qk_rope_head_dim,
            value_size=config.v_head_dim,
            interleaved=bool(config.rope_interleave),
        ),
    )


def kimi_k25(config: Any) -> Architecture:
    if (kind := config.text_config.model_type) not in ("deepseek_v3", "kimi_k2"):
        raise unsupported("text_config's model_type", kind)
    # transformers saves the layers as "blocks".
    arch = with_names(deepseek_v3(config.text_config), layers=("layers.{}", "blocks.{}"))
    return in_wrapper(arch, config.tie_word_embeddings, "vision_tower", "mm_projector")


def with_deepseek_experts(arch: Architecture) -> Architecture:
    """Sigmoid scores, a choice by groups, and shared experts. GLM-4 has them too."""
    config: Any = arch.config
    # The checkpoints' own code reads these, and transformers does not.
    require(config, "scoring_func", "sigmoid")
    require(config, "topk_method", "noaux_tc")
    require(config, "moe_layer_freq", 1)
    experts = Experts(
        count=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        inner_size=config.moe_intermediate_size,
        renormalise=bool(config.norm_topk_prob),
        scoring="sigmoid",
        groups=config.n_group,
        chosen_groups=config.topk_group,
        scale=config.routed_scaling_factor,
        shared_size=config.moe_intermediate_size * config.n_shared_experts,
    )
    count = len(arch.layers)
    arch = with_names(
        with_experts(arch, experts, range(config.first_k_dense_replace, count)),
        choice_bias="mlp.gate.e_score_correction_bias",
        shared_expert="mlp.shared_experts",
    )
    # Layers for multi-token prediction are numbered after the model's own.
    for index in range(count, count + (getattr(config, "num_nextn_predict_layers", 0) or 0)):
        arch = skipping(arch, rf"\blayers\.{index}\.")
    return arch


def _yarn_gain(parameters: dict[str, Any]) -> float:
    """Of queries and of keys: of all their elements, not only the rotated ones."""
    strength = parameters.get("mscale_all_dim")
    if parameters["rope_type"] == "default" or not strength:
        return 1.0
    return float(1 + 0.1 * strength * math.log(max(1, parameters["factor"])))
