"""The language model of Idefics3 and SmolVLM."""

from typing import Any

from triolet.model.networks.architecture import Architecture
from triolet.model.networks.families.common import in_wrapper, require, with_names
from triolet.model.networks.families.llama import llama


def idefics3(config: Any) -> Architecture:
    require(config.text_config, "model_type", "llama")
    arch = llama(config.text_config)
    arch = in_wrapper(arch, config.tie_word_embeddings, "vision_model", "connector")
    return with_names(arch, roots=("model.text_model.",))
