"""SmolLM3. Some of its layers have no rotary angles."""

from typing import Any

from attrs import evolve

from triolet.model.networks.architecture import Architecture
from triolet.model.networks.families.common import like_llama, windows_by_type, with_attention_bias


def smollm3(config: Any) -> Architecture:
    arch = with_attention_bias(like_llama(config, windows_by_type(config)))
    layers = (
        evolve(layer, rotates=bool(config.no_rope_layers[index]))  # despite its name, 1 rotates
        for index, layer in enumerate(arch.layers)
    )
    return evolve(arch, layers=tuple(layers), mlp_bias=config.mlp_bias)
