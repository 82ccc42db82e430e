"""Llama, and SmolLM2."""

from typing import Any

from attrs import evolve

from triolet.model.networks.architecture import Architecture
from triolet.model.networks.families.common import (
    like_llama,
    with_attention_bias,
)


def llama(config: Any) -> Architecture:
    arch = like_llama(config, [None] * config.num_hidden_layers)
    return evolve(with_attention_bias(arch), mlp_bias=config.mlp_bias)
