"""An encoder's shape: all that the one encoder needs to know of a family."""

import attrs
from transformers import PreTrainedConfig

from triolet.kernels.interface import Activation
from triolet.model.networks.architecture import LayerConfig
from triolet.model.networks.pipeline import HeadLayer, PoolingMode


@attrs.frozen(kw_only=True)
class EncoderNames:
    """What a family calls its tensors. The defaults are BERT's."""

    roots: tuple[str, ...] = ("", "bert.")  # the first under which the embedding is found
    embedding: str = "embeddings.word_embeddings"
    positions: str | None = "embeddings.position_embeddings"
    token_types: str | None = "embeddings.token_type_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    final_norm: str | None = None  # with one, a norm comes before each branch, and not after
    layer: str = "encoder.layer.{}"
    # The rest are inside a layer.
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


@attrs.frozen(kw_only=True)
class EncoderArchitecture:
    """A `ModelDescription`, read from config.json. It holds no weights."""

    config: PreTrainedConfig
    vocab_size: int
    hidden_size: int
    inner_size: int
    heads: int
    layers: tuple[LayerConfig, ...]
    table_positions: int
    token_types: int = 1
    # RoBERTa: positions count from just past this id, and a token that has it is not counted.
    padding_token: int | None = None
    activation: Activation
    gated: bool = False
    norm_eps: float
    norm_bias: bool = True
    attention_bias: bool = True
    mlp_bias: bool = True
    names: EncoderNames = EncoderNames()
    # Those of its ...ForSequenceClassification.
    classifier_pooling: PoolingMode = "cls"
    classifier: tuple[HeadLayer, ...]

    format = None
    overflows_float16 = False

    @property
    def max_positions(self) -> int:
        return self.table_positions - (0 if self.padding_token is None else self.padding_token + 1)

    @property
    def layer_parameters(self) -> int:
        width = 4 * self.hidden_size + (2 + self.gated) * self.inner_size
        return len(self.layers) * self.hidden_size * width

    @property
    def table_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def attention_cost(self) -> float:
        seen = sum(min(1, 2 * (e.window or 2**30) / self.max_positions) for e in self.layers)
        return 2 * self.hidden_size * seen / self.layer_parameters
