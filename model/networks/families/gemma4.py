"""The text part of Gemma 4: dense, with experts, and the small ones with per-layer embeddings."""

from typing import Any

from attrs import evolve

from triolet.model.errors import unsupported
from triolet.model.networks.architecture import Architecture, Experts, LayerConfig, TensorNames
from triolet.model.networks.families.common import (
    in_wrapper,
    like_llama,
    require,
    skipping,
    windows_by_type,
    with_attention_bias,
    with_experts,
    with_head_norms,
)

_NAMES = TensorNames(
    roots=("model.", "model.language_model.", ""),
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
    layer_scale="layer_scalar",
    router="router.proj",
    expert_scales="router.per_expert_scale",
    expert_gate_up=("experts.{}.gate_proj", "experts.{}.up_proj"),
    expert_down="experts.{}.down_proj",
)


def gemma4_text(config: Any) -> Architecture:
    require(config, "use_bidirectional_attention", "vision")  # which leaves text causal
    if varying := set(config.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
        raise unsupported("per_layer_config", min(varying))
    if config.hidden_size_per_layer_input:
        require(config, "vocab_size_per_layer_input", config.vocab_size)
    arch = like_llama(config.per_layer_config[0], windows_by_type(config), "hidden_activation")
    arch = evolve(
        with_attention_bias(arch),
        config=config,
        layers=tuple(_layer(config, index, each.window) for index, each in enumerate(arch.layers)),
        names=_NAMES,
        layer_embedding_size=config.hidden_size_per_layer_input or 0,
        value_norm=True,
        overflows_float16=True,
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=config.final_logit_softcapping,
    )
    for index, layer in enumerate(arch.layers):
        if layer.kv_source is not None:  # checkpoints keep what such a layer has no use for
            arch = skipping(arch, rf"\blayers\.{index}\.self_attn\.[kv]_(proj|norm)\.")
    if config.enable_moe_block:
        experts = Experts(
            count=config.num_experts,
            chosen=config.top_k_experts,
            inner_size=config.moe_intermediate_size,
            renormalise=True,
            beside_mlp=True,
        )
        arch = with_experts(arch, experts)
    return with_head_norms(arch)


def gemma4(config: Any) -> Architecture:
    towers = "vision_tower", "audio_tower", "embed_vision", "embed_audio"
    arch = in_wrapper(gemma4_text(config.text_config), config.tie_word_embeddings, *towers)
    marks = config.image_token_id, config.audio_token_id, config.video_token_id
    padding, vocabulary = config.text_config.pad_token_id, range(arch.vocab_size)
    if padding is None or padding not in vocabulary:
        return arch
    return evolve(arch, read_as=tuple((m, padding) for m in marks if m and m in vocabulary))


def _layer(config: Any, index: int, window: int | None) -> LayerConfig:
    """The last layers read the keys and values of the latest other layer of their kind."""
    kinds, own, source = config.layer_types, config.per_layer_config[index], None
    if index >= (first := len(kinds) - config.num_kv_shared_layers):
        source = max((at for at in range(first) if kinds[at] == kinds[index]), default=None)
        if source is None:
            raise unsupported("num_kv_shared_layers", config.num_kv_shared_layers)
        theirs = config.per_layer_config[source]
        if (own.head_dim, own.num_key_value_heads) != (theirs.head_dim, theirs.num_key_value_heads):
            raise ValueError("layers that share keys and values differ in their sizes")
    is_wide = source is not None and config.use_double_wide_mlp
    return LayerConfig(
        scale=1.0,
        window=window,
        rotary_key=kinds[index],
        kv_source=source,
        keys_are_values=config.attention_k_eq_v and kinds[index] == "full_attention",
        head_size=own.head_dim,
        kv_heads=own.num_key_value_heads,
        inner_size=config.intermediate_size * (1 + is_wide),
    )
