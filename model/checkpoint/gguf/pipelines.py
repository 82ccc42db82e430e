"""What follows the layers of a file whose output is a vector: its pooling, and any classifier.

A file does not say whether its vectors are normalized. llama-server's are, so ours are too.
"""

from typing import Any

from gguf import PoolingType

from triolet.model.checkpoint.gguf.common import Config
from triolet.model.checkpoint.gguf.settings import Settings
from triolet.model.errors import LoadError
from triolet.model.networks.pipeline import Dense, HeadLayer, LayerNorm, Pipeline, PoolingMode

_SCORES = "cls.output.weight"
_MODES: dict[int, PoolingMode] = {
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "cls",
    PoolingType.LAST: "lasttoken",
}


def of_decoder(settings: Settings, config: Config) -> Pipeline | None:
    """None for a model that only generates."""
    kind = settings.count("pooling_type", PoolingType.NONE.value, least=0)
    if kind == PoolingType.NONE:
        return None
    if kind == PoolingType.LAST:
        return _embedder("lasttoken")
    if kind != PoolingType.RANK:
        raise settings.refusal("pooling_type", "3 or 4: a decoder pools only its last token")
    settings.require("classifier.output_labels", ["yes", "no"])
    settings.check_shape(_SCORES, 2, width := settings.count("embedding_length"))
    score = Dense(name="score", inputs=width, outputs=1, bias=False)
    return Pipeline(
        task="classify",
        pooling=("lasttoken",),
        head=(score,),
        labels=("yes",),
        activation="sigmoid",
        messages="flat",
    )


def of_bert(settings: Settings, config: Config) -> Pipeline:
    has_first, has_scores = settings.stores("cls.weight"), settings.stores(_SCORES)
    if has_first != has_scores:
        raise LoadError(
            "the GGUF file has only half of its classifier, since llama.cpp's converter leaves "
            "out BERT's pooler; use the model's safetensors"
        )
    # Only DistilBERT has no token types.
    activation = "tanh" if settings.stores("token_types.weight") else "relu"
    return _of_encoder(settings, config, PoolingType.CLS, activation)


def of_modern_bert(settings: Settings, config: Config) -> Pipeline:
    width, eps, bias = config["hidden_size"], config["norm_eps"], config["norm_bias"]
    norm = LayerNorm(name="head.norm", width=width, eps=eps, bias=bias)
    return _of_encoder(settings, config, PoolingType.MEAN, "gelu", norm)


def _of_encoder(
    settings: Settings, config: Config, pooling: PoolingType, activation: str, *between: HeadLayer
) -> Pipeline:
    """The last three are the classifier's, where the file does not say."""
    kind = settings.count("pooling_type", PoolingType.NONE.value, least=0)
    if not settings.stores(_SCORES) and kind != PoolingType.RANK:
        settings.ignore("classifier.output_labels", "classifier.pooling_type")
        settings.ignore("classifier.activation")
        return _embedder(_mode(settings, "pooling_type", PoolingType.MEAN))
    width = config["hidden_size"]
    settings.check_shape("cls.weight", width, width)
    settings.require("classifier.activation", activation, "tanh", "gelu", "silu")
    chosen: Any = settings.get("classifier.activation", activation)
    labels = _labels(settings)
    first = Dense(
        name="head.dense",
        inputs=width,
        outputs=width,
        bias=settings.stores("cls.bias"),
        activation=chosen,
    )
    has_bias = settings.stores("cls.output.bias")
    last = Dense(name="classifier", inputs=width, outputs=len(labels), bias=has_bias)
    return Pipeline(
        task="classify",
        pooling=(_mode(settings, "classifier.pooling_type", pooling),),
        head=(first, *between, last),
        labels=labels,
        activation="sigmoid" if len(labels) == 1 else "softmax",
    )


def _embedder(mode: PoolingMode) -> Pipeline:
    return Pipeline(task="embed", pooling=(mode,), normalizes=True)


def _mode(settings: Settings, key: str, default: PoolingType) -> PoolingMode:
    if (kind := settings.count(key, 0, least=0) or default) not in _MODES:
        raise settings.refusal(key, "1 (mean), 2 (first token) or 3 (last token)")
    return _MODES[kind]


def _labels(settings: Settings) -> tuple[str, ...]:
    if (scores := settings.header.tensors.get(_SCORES)) is None:
        raise LoadError(f"the GGUF file lacks the tensor {_SCORES}")
    count, key = scores.shape[0] if len(scores.shape) > 1 else 1, "classifier.output_labels"
    labels = settings.get(key, [f"LABEL_{index}" for index in range(count)])
    if not isinstance(labels, list) or len(labels) != count:
        raise settings.refusal(key, f"a name for each of {count} scores")
    return tuple(map(str, labels))
