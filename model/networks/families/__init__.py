"""Reads config.json into an `Architecture`. Each family says how it differs from Llama."""

from collections.abc import Callable
from typing import Any

from attrs import evolve
from transformers import AutoConfig

from triolet.model.errors import LoadError, one_line, unsupported
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.families import gemma, gpt2, llama, mistral, phi, qwen
from triolet.model.networks.rotary import check_rotary
from triolet.model.quantization.formats import read_format

FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3_text,
    "gpt2": gpt2.gpt2,
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
}


def describe(given: dict[str, Any]) -> Architecture:
    if not isinstance(model_type := given.get("model_type"), str) or model_type not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise LoadError(f"the architecture {model_type!r} is not supported; Triolet runs {known}")
    if given.get("is_causal") is False:
        raise unsupported("is_causal", False)
    if given.get("per_layer_config"):
        raise unsupported("per_layer_config", given["per_layer_config"])
    try:
        arch = FAMILIES[model_type](AutoConfig.for_model(**given))
        _check_sizes(arch)
        check_rotary(arch)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"config.json is not valid: {one_line(error)}") from error
    return evolve(arch, format=read_format(given.get("quantization_config")))


def _check_sizes(arch: Architecture) -> None:
    """The kernels trust these, and would read outside their arrays."""
    sizes = [arch.vocab_size, arch.hidden_size, arch.inner_size, arch.heads, arch.kv_heads]
    sizes += [arch.head_size, arch.max_positions, len(arch.layers)]
    sizes += [layer.window for layer in arch.layers if layer.window is not None]
    if arch.experts is not None and any(layer.has_experts for layer in arch.layers):
        sizes += [arch.experts.chosen, arch.experts.inner_size]
        if arch.experts.chosen > arch.experts.count:
            raise ValueError("num_experts_per_tok is more than the number of experts")
    if min(sizes) < 1:
        raise ValueError("every size, count and window must be 1 or more")
    if arch.heads % arch.kv_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
