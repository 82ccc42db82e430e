"""Phi-3 and 4."""

from typing import Any

from attrs import evolve

from triolet.model.networks.architecture import Architecture, TensorNames
from triolet.model.networks.families.common import (
    like_llama,
)


def phi3(config: Any) -> Architecture:
    return evolve(
        like_llama(config, [config.sliding_window] * config.num_hidden_layers),
        names=TensorNames(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",)),
        rotated_share=config.rope_parameters["partial_rotary_factor"],
    )
