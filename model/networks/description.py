"""What the loader needs to know of a model, whichever implementation runs it."""

from typing import Protocol

from transformers import PreTrainedConfig

from triolet.model.quantization.formats import QuantizationFormat


class ModelDescription(Protocol):
    """An `Architecture`, or a `ModuleDescription`. Either is made from config.json alone."""

    @property
    def config(self) -> PreTrainedConfig: ...

    @property
    def format(self) -> QuantizationFormat | None: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def layer_parameters(self) -> int: ...

    @property
    def table_parameters(self) -> int:
        """In the embeddings and the output layer."""

    @property
    def attention_cost(self) -> float:
        """The arithmetic of one row attending to one position, over that of the row's matmuls."""

    @property
    def overflows_float16(self) -> bool: ...
