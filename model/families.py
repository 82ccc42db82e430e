"""Reads config.json into an `Architecture`."""

from typing import Any

from transformers import AutoConfig

from triolet.kernels.interface import Activation
from triolet.model.architecture import Architecture
from triolet.model.errors import LoadError, one_line

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def describe(given: dict[str, Any]) -> Architecture:
    if (model_type := given.get("model_type")) != "llama":
        raise LoadError(f"the architecture {model_type!r} is not supported; Triolet runs llama")
    if given.get("quantization_config"):
        raise LoadError("quantization_config in config.json is not supported")
    try:
        config: Any = AutoConfig.for_model(**given)
    except Exception as error:
        raise LoadError(f"config.json is not valid: {one_line(error)}") from error
    if config.hidden_act not in _ACTIVATIONS:
        raise LoadError(f"hidden_act {config.hidden_act!r} in config.json is not supported")
    return Architecture(
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        activation=_ACTIVATIONS[config.hidden_act],
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
