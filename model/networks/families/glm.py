"""GLM-4 MoE: GLM-4.5, 4.6 and 4.7."""

from typing import Any

from attrs import evolve

from triolet.model.networks.architecture import Architecture
from triolet.model.networks.families.common import like_llama, with_head_norms
from triolet.model.networks.families.deepseek import with_deepseek_experts


def glm4_moe(config: Any) -> Architecture:
    arch = with_deepseek_experts(like_llama(config, [None] * config.num_hidden_layers))
    return evolve(
        with_head_norms(arch) if config.use_qk_norm else arch,
        qkv_bias=config.attention_bias,
        rotated_share=config.rope_parameters.get("partial_rotary_factor", 1.0),
    )
