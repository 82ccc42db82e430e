"""What most families share: Llama's sizes, under the names that their configs give them."""

from typing import Any

from attrs import evolve

from triolet.kernels.interface import Activation
from triolet.model.errors import unsupported
from triolet.model.networks.architecture import Architecture, LayerConfig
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
    config: Any, windows: list[int | None], activation: str = "hidden_act"
) -> Architecture:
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
        activation=read_activation(config, activation),
        tied_embeddings=config.tie_word_embeddings,
    )


def windows_by_type(config: Any) -> list[int | None]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    if unknown := set(config.layer_types) - windows.keys():
        raise unsupported("layer_types", min(unknown))
    return [windows[kind] for kind in config.layer_types]


def with_attention_bias(arch: Architecture) -> Architecture:
    bias = arch.config.attention_bias
    return evolve(arch, qkv_bias=bias, attention_out_bias=bias)
