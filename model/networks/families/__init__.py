"""Reads config.json into an `Architecture`. Each family says how it differs from Llama."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from attrs import evolve
from transformers import AutoConfig

from triolet.model.errors import LoadError, one_line, unsupported
from triolet.model.networks.architecture import Architecture, Experts
from triolet.model.networks.families import (
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    idefics,
    llama,
    ministral,
    mistral,
    phi,
    qwen,
    qwen3_5,
    smollm,
)
from triolet.model.networks.rotary import check_rotary
from triolet.model.quantization.formats import read_format

FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3_text,
    "gemma4": gemma4.gemma4,
    "gemma4_text": gemma4.gemma4_text,
    "glm4_moe": glm.glm4_moe,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "idefics3": idefics.idefics3,
    "kimi_k2": deepseek.deepseek_v3,
    "kimi_k25": deepseek.kimi_k25,
    "llama": llama.llama,
    "ministral3": ministral.ministral3,
    "mistral": mistral.mistral,
    "mistral3": ministral.mistral3,
    "mixtral": mistral.mixtral,
    "phi3": phi.phi3,
    "qwen2": qwen.qwen2,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen3": qwen.qwen3,
    "qwen3_5": qwen3_5.qwen3_5,
    "qwen3_5_moe": qwen3_5.qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe_text,
    "qwen3_5_text": qwen3_5.qwen3_5_text,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl_moe,
    "smollm3": smollm.smollm3,
    "smolvlm": idefics.idefics3,
}
_READ_AS = {"kimi_k2": "deepseek_v3"}  # transformers has no config of that name


def describe(given: dict[str, Any]) -> Architecture:
    if not isinstance(model_type := given.get("model_type"), str) or model_type not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise LoadError(f"the architecture {model_type!r} is not supported; Triolet runs {known}")
    for part in (given, given.get("text_config")):
        if isinstance(part, dict):
            _refuse_general_settings(part, model_type)
    try:
        settings = deepcopy(given) | {"model_type": _READ_AS.get(model_type, model_type)}
        arch = FAMILIES[model_type](AutoConfig.for_model(**settings))
        _check_sizes(arch)
        check_rotary(arch)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"config.json is not valid: {one_line(error)}") from error
    return evolve(arch, format=read_format(given.get("quantization_config")))


def _refuse_general_settings(given: dict[str, Any], model_type: str) -> None:
    """transformers takes these in any family's config."""
    if given.get("is_causal") is False:
        raise unsupported("is_causal", False)
    if given.get("per_layer_config") and not model_type.startswith("gemma4"):
        raise unsupported("per_layer_config", given["per_layer_config"])


def _check_sizes(arch: Architecture) -> None:
    """The kernels trust these, and would read outside their arrays."""
    sizes = [arch.vocab_size, arch.hidden_size, arch.heads, arch.max_positions, len(arch.layers)]
    sizes.append(1 + arch.layer_embedding_size)
    kinds = set(arch.layers)
    nets = {layer.delta_net for layer in kinds if layer.delta_net is not None}
    experts = arch.experts if any(layer.has_experts for layer in kinds) else None
    for layer in kinds:
        own = arch.of(layer)
        sizes += [own.inner_size, own.kv_heads, own.head_size]
        sizes += [] if layer.window is None else [layer.window]
    for net in nets:
        sizes += [net.key_heads, net.value_heads, net.key_size, net.value_size, net.taps]
    if (latents := arch.latents) is not None:
        sizes += [latents.kv_rank, latents.value_size, latents.rotated_size]
        sizes += [arch.head_size - latents.rotated_size]
        sizes += [] if latents.query_rank is None else [latents.query_rank]
    if arch.query_scaling is not None:
        sizes.append(arch.query_scaling.period)
    if experts is not None:
        sizes += [experts.chosen, experts.inner_size, 1 + experts.shared_size]
        sizes += [experts.groups, experts.chosen_groups]
    if min(sizes) < 1:
        raise ValueError("every size, count and window must be 1 or more")
    if any(arch.heads % arch.of(layer).kv_heads for layer in kinds):
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
    if any(net.value_heads % net.key_heads for net in nets):
        raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
    if experts is not None:
        _check_routing(experts)


def _check_routing(experts: Experts) -> None:
    each, left_over = divmod(experts.count, experts.groups)
    if experts.chosen > experts.count:
        raise ValueError("num_experts_per_tok is more than the number of experts")
    if experts.groups > 1 and (left_over or each < 2):
        raise ValueError("n_group does not divide the experts into groups of two or more")
    if experts.chosen_groups > experts.groups or experts.chosen > each * experts.chosen_groups:
        raise ValueError("topk_group does not suit n_group and num_experts_per_tok")
