"""OpenAI's gpt-oss."""

from typing import Any

from attrs import evolve

from triolet.kernels.interface import ClampedSwiglu
from triolet.model.networks.architecture import Architecture, Experts, TensorNames
from triolet.model.networks.families.common import (
    like_llama,
    windows_by_type,
    with_attention_bias,
    with_experts,
)


def gpt_oss(config: Any) -> Architecture:
    experts = Experts(
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        inner_size=config.intermediate_size,
        renormalise=True,
        bias=True,
        interleaved=True,
    )
    return evolve(
        with_experts(with_attention_bias(like_llama(config, windows_by_type(config))), experts),
        names=TensorNames(
            sinks="self_attn.sinks",
            router="mlp.router",
            expert_gate_up=("mlp.experts.{}.gate_up_proj",),
        ),
        swiglu=ClampedSwiglu(
            alpha=getattr(config, "swiglu_alpha", 1.702), limit=getattr(config, "swiglu_limit", 7.0)
        ),
        overflows_float16=True,
    )
