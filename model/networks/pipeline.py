"""What turns a text into a vector, around the model: prompts, a pooling and a head. No torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import attrs

if TYPE_CHECKING:
    from triolet.kernels.interface import Activation

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@attrs.frozen(kw_only=True)
class Dense:
    name: str  # of its tensors; {root} stands for the prefix of the model's own
    inputs: int
    outputs: int
    bias: bool = True
    activation: "Activation | None" = None
    folder: str = ""  # in which it has weights of its own


@attrs.frozen(kw_only=True)
class LayerNorm:
    name: str
    width: int
    eps: float = 1e-5
    bias: bool = True
    folder: str = ""


@attrs.frozen
class Normalize:
    """To a length of 1."""


@attrs.frozen
class LogitScore:
    """One token's logit, less another's: how a decoder says yes or no."""

    true_token: int
    false_token: int | None


HeadLayer = Dense | LayerNorm | Normalize | LogitScore


@attrs.frozen(kw_only=True)
class Pipeline:
    """As sentence-transformers would run the checkpoint."""

    task: Literal["embed", "classify"]
    pooling: tuple[PoolingMode, ...] = ()  # side by side. None leaves it to the model's classifier
    head: tuple[HeadLayer, ...] = ()
    normalizes: bool = False  # last of all, and so after a request's `dimensions` are cut
    labels: tuple[str, ...] = ()
    activation: Literal["identity", "sigmoid", "softmax"] = "identity"  # of the labels' logits
    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = attrs.Factory(dict)  # by name; one goes before a text
    default_prompt: str = ""
    pools_prompt: bool = True
    # If set, texts go through the chat template: as each message's content, or as a part of it.
    messages: Literal["flat", "structured"] | None = None
    template_options: Mapping[str, Any] = attrs.Factory(dict)

    @property
    def folders(self) -> list[str]:
        """Those that hold weights of the head."""
        layers = [layer for layer in self.head if isinstance(layer, Dense | LayerNorm)]
        return [layer.folder for layer in layers if layer.folder]

    def width_from(self, hidden_size: int) -> int:
        """Of the vector. Raises ValueError if one layer's output does not suit the next."""
        width = hidden_size * len(self.pooling)
        for layer in self.head:
            if isinstance(layer, Dense | LayerNorm):
                taken = layer.inputs if isinstance(layer, Dense) else layer.width
                if taken != width:
                    raise ValueError(f"{layer.folder} takes {taken} inputs, and is given {width}")
            if isinstance(layer, Dense | LogitScore):
                width = layer.outputs if isinstance(layer, Dense) else 1
        return width
