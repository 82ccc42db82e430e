"""Ministral 3, and the text part of it and of Mistral Small 3.1 and later."""

from typing import Any

from attrs import evolve

from triolet.model.errors import unsupported
from triolet.model.networks.architecture import Architecture, QueryScaling
from triolet.model.networks.families.common import in_wrapper, like_llama, require


def ministral3(config: Any) -> Architecture:
    rope = config.rope_parameters
    scaling = QueryScaling(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    return evolve(_mistral(config), query_scaling=scaling)


def mistral3(config: Any) -> Architecture:
    families, text = {"mistral": _mistral, "ministral3": ministral3}, config.text_config
    if text.model_type not in families:
        raise unsupported("text_config's model_type", text.model_type)
    arch = families[text.model_type](text)
    return in_wrapper(arch, config.tie_word_embeddings, "vision_tower", "multi_modal_projector")


def _mistral(config: Any) -> Architecture:
    require(config, "layer_types")  # transformers would give every layer the same window
    return like_llama(config, [config.sliding_window] * config.num_hidden_layers)
