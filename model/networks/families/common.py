"""What most families share: Llama's sizes, under the names that their configs give them."""

from collections.abc import Container
from typing import Any

from attrs import evolve

from triolet.kernels.interface import Activation
from triolet.model.errors import unsupported
from triolet.model.networks.architecture import Architecture, Experts, LayerConfig
from triolet.model.networks.rotary import longest_context

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_activation(config: Any, setting: str) -> Activation:
    if (name := getattr(config, setting)) not in _ACTIVATIONS:
        raise unsupported(setting, name)
    return _ACTIVATIONS[name]


def like_llama(
    config: Any,
    windows: list[int | None],
    activation: str = "hidden_act",
    inner: str = "intermediate_size",
) -> Architecture:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Architecture(
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        inner_size=getattr(config, inner),
        layers=tuple(LayerConfig(scale=head_size**-0.5, window=window) for window in windows),
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        max_positions=longest_context(config),
        norm_eps=config.rms_norm_eps,
        activation=read_activation(config, activation),
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
    )


def windows_by_type(config: Any) -> list[int | None]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    if unknown := set(config.layer_types) - windows.keys():
        raise unsupported("layer_types", min(unknown))
    return [windows[kind] for kind in config.layer_types]


def with_attention_bias(arch: Architecture) -> Architecture:
    bias = arch.config.attention_bias
    return evolve(arch, qkv_bias=bias, attention_out_bias=bias)


def with_head_norms(arch: Architecture) -> Architecture:
    return with_names(arch, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")


def with_names(arch: Architecture, **names: Any) -> Architecture:
    return evolve(arch, names=evolve(arch.names, **names))


def with_experts(
    arch: Architecture, experts: Experts, sparse: Container[int] | None = None
) -> Architecture:
    """In the layers whose indices are in `sparse`, or in all."""
    layers = (
        evolve(layer, has_experts=sparse is None or index in sparse)
        for index, layer in enumerate(arch.layers)
    )
    return evolve(arch, layers=tuple(layers), experts=experts)


def skipping(arch: Architecture, pattern: str) -> Architecture:
    """Tensors whose names match are left unread."""
    return with_names(arch, unused=f"{arch.names.unused}|{pattern}")


def require(config: Any, setting: str, *allowed: Any) -> None:
    """For a setting that a config may leave out."""
    if (value := getattr(config, setting, None)) is not None and value not in allowed:
        raise unsupported(setting, value)


def in_wrapper(arch: Architecture, tied_embeddings: bool, *towers: str) -> Architecture:
    """The language model of a checkpoint that also has those modules for images or sound."""
    return with_names(
        skipping(
            evolve(arch, tied_embeddings=tied_embeddings), rf"^(model\.)?({'|'.join(towers)})\."
        ),
        roots=("model.language_model.", "language_model.model.", "model."),
        heads=("lm_head", "language_model.lm_head"),
    )
