"""Mistral and Mixtral."""

from typing import Any

from attrs import evolve

from triolet.model.networks.architecture import Architecture, Experts, TensorNames
from triolet.model.networks.families.common import (
    like_llama,
    windows_by_type,
)


def mistral(config: Any) -> Architecture:
    if getattr(config, "layer_types", None):  # transformers then builds a Ministral
        return like_llama(config, windows_by_type(config))
    return like_llama(config, [config.sliding_window] * config.num_hidden_layers)


def mixtral(config: Any) -> Architecture:
    arch = like_llama(config, [config.sliding_window] * config.num_hidden_layers)
    expert = "block_sparse_moe.experts.{}"
    return evolve(
        arch,
        layers=tuple(evolve(layer, has_experts=True) for layer in arch.layers),
        names=TensorNames(
            router="block_sparse_moe.gate",
            expert_gate_up=(f"{expert}.w1", f"{expert}.w3"),
            expert_down=f"{expert}.w2",
        ),
        experts=Experts(
            count=config.num_local_experts,
            chosen=config.num_experts_per_tok,
            inner_size=config.intermediate_size,
            renormalise=True,
        ),
    )
