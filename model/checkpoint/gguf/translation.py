"""What a GGUF file amounts to in transformers' terms."""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

from triolet.model.checkpoint.gguf.header import Header
from triolet.model.networks.pipeline import Pipeline

Layout = Callable[[Any, Header], Any]  # from an architecture, to one that reads this file


@attrs.frozen
class Origin:
    """Where one of transformers' tensors comes from. The fields apply in order."""

    name: str  # in the file
    expert: int | None = None  # an index into its first axis
    rows: Tensor | None = None  # for each index of the first axis, the stored one that it is
    # Of the whole tensor, as float32. A matrix that needs this cannot stay packed.
    convert: Callable[[Tensor], Tensor] | None = None
    shape: tuple[int, ...] | None = None  # if `convert` changes it


@attrs.frozen
class Translation:
    header: Header  # with the tensors that `origins` name
    config: dict[str, Any]  # as config.json would be
    origins: dict[str, Origin]  # by transformers' names
    pipeline: Pipeline | None = None  # of a model that gives vectors
    layout: Layout | None = None
