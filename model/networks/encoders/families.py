"""Reads config.json into an `EncoderArchitecture`. Each family says how it differs from BERT."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from attrs import evolve
from transformers import AutoConfig

from triolet.kernels.interface import Activation
from triolet.model.errors import LoadError, one_line, unsupported
from triolet.model.networks.architecture import LayerConfig
from triolet.model.networks.encoders.architecture import EncoderArchitecture, EncoderNames
from triolet.model.networks.families.common import read_activation, require
from triolet.model.networks.pipeline import Dense, LayerNorm


def _activation(config: Any, setting: str) -> Activation:
    own: dict[str, Activation] = {"gelu": "gelu", "relu": "relu"}
    return own.get(getattr(config, setting)) or read_activation(config, setting)


def _classifier(config: Any, first: str, activation: Activation, last: str) -> tuple[Dense, ...]:
    size = config.hidden_size
    return (
        Dense(name=first, inputs=size, outputs=size, activation=activation),
        Dense(name=last, inputs=size, outputs=config.num_labels),
    )


def _like_bert(config: Any, **own: Any) -> EncoderArchitecture:
    require(config, "position_embedding_type", "absolute")
    for setting in ("is_decoder", "add_cross_attention", "is_causal"):
        require(config, setting, False)
    layer = LayerConfig(scale=(config.hidden_size // config.num_attention_heads) ** -0.5)
    return EncoderArchitecture(
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        layers=(layer,) * config.num_hidden_layers,
        table_positions=config.max_position_embeddings,
        **own,
    )


def bert(config: Any) -> EncoderArchitecture:
    return _like_bert(
        config,
        inner_size=config.intermediate_size,
        token_types=config.type_vocab_size,
        activation=_activation(config, "hidden_act"),
        norm_eps=config.layer_norm_eps,
        classifier=_classifier(config, "{root}pooler.dense", "tanh", "classifier"),
    )


def roberta(config: Any) -> EncoderArchitecture:
    return evolve(
        bert(config),
        padding_token=int(config.pad_token_id),
        names=EncoderNames(roots=("", "roberta.")),
        classifier=_classifier(config, "classifier.dense", "tanh", "classifier.out_proj"),
    )


def distilbert(config: Any) -> EncoderArchitecture:
    names = EncoderNames(
        roots=("", "distilbert."),
        token_types=None,
        layer="transformer.layer.{}",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    return _like_bert(
        config,
        inner_size=config.hidden_dim,
        activation=_activation(config, "activation"),
        norm_eps=1e-12,
        names=names,
        classifier=_classifier(config, "pre_classifier", "relu", "classifier"),
    )


def modernbert(config: Any) -> EncoderArchitecture:
    require(config, "classifier_pooling", "cls", "mean")
    names = EncoderNames(
        roots=("", "model."),
        embedding="embeddings.tok_embeddings",
        positions=None,
        token_types=None,
        embedding_norm="embeddings.norm",
        final_norm="final_norm",
        layer="layers.{}",
        qkv=("attn.Wqkv",),
        attention_out="attn.Wo",
        attention_norm="attn_norm",
        up="mlp.Wi",
        down="mlp.Wo",
        mlp_norm="mlp_norm",
    )
    activation = _activation(config, "classifier_activation")
    first, last = _classifier(config, "head.dense", activation, "classifier")
    norm = LayerNorm(
        name="head.norm", width=config.hidden_size, eps=config.norm_eps, bias=config.norm_bias
    )
    config.position_embedding_type = None  # older configs say "absolute", and nothing reads it
    arch = _like_bert(
        config,
        inner_size=config.intermediate_size,
        activation=_activation(config, "hidden_activation"),
        gated=True,
        norm_eps=config.norm_eps,
        norm_bias=config.norm_bias,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        names=names,
        classifier_pooling=config.classifier_pooling,
        classifier=(evolve(first, bias=config.classifier_bias), norm, last),
    )
    windows = {"full_attention": None, "sliding_attention": config.local_attention // 2 + 1}
    for kind in config.layer_types:
        if (rope := config.rope_parameters[kind]["rope_type"]) != "default":
            raise unsupported("rope_type", rope)
    layers = [evolve(arch.layers[0], window=windows[k], rotary_key=k) for k in config.layer_types]
    return evolve(arch, layers=tuple(layers))


ENCODERS: dict[str, Callable[[Any], EncoderArchitecture]] = {
    "bert": bert,
    "camembert": roberta,
    "distilbert": distilbert,
    "modernbert": modernbert,
    "roberta": roberta,
    "xlm-roberta": roberta,
}


def describe_encoder(given: dict[str, Any]) -> EncoderArchitecture:
    if (model_type := str(given.get("model_type"))) not in ENCODERS:
        known = ", ".join(ENCODERS)
        raise LoadError(f"the architecture {model_type!r} is not among our own encoders: {known}")
    try:
        arch = ENCODERS[model_type](AutoConfig.for_model(**deepcopy(given)))
        _check_sizes(arch)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"config.json is not valid: {one_line(error)}") from error
    return arch


def _check_sizes(arch: EncoderArchitecture) -> None:
    """The kernels trust these, and would read outside their arrays."""
    sizes = [arch.vocab_size, arch.hidden_size, arch.inner_size, arch.heads, len(arch.layers)]
    sizes += [arch.max_positions, arch.token_types, 1 + (arch.padding_token or 0)]
    if min(*sizes, *(layer.window for layer in arch.layers if layer.window is not None), 1) < 1:
        raise ValueError("every size, count and window must be 1 or more")
    if arch.hidden_size % (arch.heads * (1 if arch.names.positions else 2)):
        raise ValueError("hidden_size does not suit num_attention_heads")
