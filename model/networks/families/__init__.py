"""Reads config.json into an `Architecture`. Each family says how it differs from Llama."""

from collections.abc import Callable
from typing import Any

from attrs import evolve
from transformers import AutoConfig

from triolet.kernels.interface import Activation
from triolet.model.errors import LoadError, one_line, unsupported
from triolet.model.networks.architecture import Architecture, Experts, LayerConfig, TensorNames
from triolet.model.networks.rotary import check_rotary, longest_context
from triolet.model.quantization.formats import read_format

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_HEAD_NORMS = TensorNames(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")


def _activation(config: Any, setting: str) -> Activation:
    if (name := getattr(config, setting)) not in _ACTIVATIONS:
        raise unsupported(setting, name)
    return _ACTIVATIONS[name]


def _common(config: Any, windows: list[int | None], activation: str = "hidden_act") -> Architecture:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Architecture(
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        layers=tuple(LayerConfig(scale=head_size**-0.5, window=window) for window in windows),
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        max_positions=longest_context(config),
        norm_eps=config.rms_norm_eps,
        activation=_activation(config, activation),
        tied_embeddings=config.tie_word_embeddings,
    )


def _windows_by_type(config: Any) -> list[int | None]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    if unknown := set(config.layer_types) - windows.keys():
        raise unsupported("layer_types", min(unknown))
    return [windows[kind] for kind in config.layer_types]


def _with_attention_bias(arch: Architecture) -> Architecture:
    bias = arch.config.attention_bias
    return evolve(arch, qkv_bias=bias, attention_out_bias=bias)


def _llama(config: Any) -> Architecture:
    arch = _common(config, [None] * config.num_hidden_layers)
    return evolve(_with_attention_bias(arch), mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> Architecture:
    if getattr(config, "layer_types", None):  # transformers then builds a Ministral
        return _common(config, _windows_by_type(config))
    return _common(config, [config.sliding_window] * config.num_hidden_layers)


def _qwen2(config: Any) -> Architecture:
    return evolve(_common(config, _windows_by_type(config)), qkv_bias=True)


def _qwen3(config: Any) -> Architecture:
    arch = _common(config, _windows_by_type(config))
    return evolve(_with_attention_bias(arch), names=_HEAD_NORMS)


def _phi3(config: Any) -> Architecture:
    return evolve(
        _common(config, [config.sliding_window] * config.num_hidden_layers),
        names=TensorNames(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",)),
        rotated_share=config.rope_parameters["partial_rotary_factor"],
    )


def _gemma2(config: Any) -> Architecture:
    if config.use_bidirectional_attention:
        raise unsupported("use_bidirectional_attention", True)
    arch = _with_attention_bias(_common(config, _windows_by_type(config), "hidden_activation"))
    scale = config.query_pre_attn_scalar**-0.5
    return evolve(
        arch,
        layers=tuple(evolve(layer, scale=scale) for layer in arch.layers),
        names=TensorNames(
            attention_out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        ),
        norm_offset=1.0,
        overflows_float16=True,
        embedding_scale=config.hidden_size**0.5,
        attention_soft_cap=config.attn_logit_softcapping,
        logit_soft_cap=config.final_logit_softcapping,
    )


def _gemma3_text(config: Any) -> Architecture:
    arch = _gemma2(config)
    kinds = zip(arch.layers, config.layer_types, strict=True)
    return evolve(
        arch,
        layers=tuple(evolve(layer, rotary_key=kind) for layer, kind in kinds),
        names=evolve(arch.names, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"),
        attention_soft_cap=None,  # transformers reads the setting, and does not apply it
    )


def _gemma3(config: Any) -> Architecture:
    """The language model of a checkpoint that also has a vision tower."""
    arch = _gemma3_text(config.text_config)
    names = evolve(
        arch.names,
        roots=("language_model.model.", "model.language_model."),
        heads=("lm_head", "language_model.lm_head"),
        unused=rf"{arch.names.unused}|^(model\.)?(vision_tower|multi_modal_projector)\.",
    )
    return evolve(arch, names=names, logit_soft_cap=None)  # nor this one, in such a model


def _mixtral(config: Any) -> Architecture:
    arch = _common(config, [config.sliding_window] * config.num_hidden_layers)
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


def _qwen3_moe(config: Any) -> Architecture:
    arch = _common(config, [config.sliding_window] * config.num_hidden_layers)
    step = config.decoder_sparse_step
    sparse = set(range(step - 1, len(arch.layers), step)) - set(config.mlp_only_layers)
    return evolve(
        _with_attention_bias(arch),
        layers=tuple(
            evolve(layer, has_experts=config.num_experts > 0 and index in sparse)
            for index, layer in enumerate(arch.layers)
        ),
        names=_HEAD_NORMS,
        experts=Experts(
            count=config.num_experts,
            chosen=config.num_experts_per_tok,
            inner_size=config.moe_intermediate_size,
            renormalise=config.norm_topk_prob,
        ),
    )


def _gpt2(config: Any) -> Architecture:
    if config.add_cross_attention:
        raise unsupported("add_cross_attention", True)
    head_size = config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    return Architecture(
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        inner_size=config.n_inner or 4 * config.n_embd,
        layers=tuple(
            LayerConfig(scale=scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1))
            for index in range(config.n_layer)
        ),
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        max_positions=config.n_positions,
        norm_eps=config.layer_norm_epsilon,
        activation=_activation(config, "activation_function"),
        tied_embeddings=config.tie_word_embeddings,
        names=TensorNames(
            roots=("transformer.", ""),
            embedding="wte",
            positions="wpe",
            final_norm="ln_f",
            layer="h.{}",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            gate_up=("mlp.c_fc",),
            down="mlp.c_proj",
            unused=r"\.attn\.(masked_)?bias$",  # stored causal masks
        ),
        gated=False,
        transposed=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        norm_bias=True,
        rotated_share=0.0,
    )


FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3_text,
    "gpt2": _gpt2,
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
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
