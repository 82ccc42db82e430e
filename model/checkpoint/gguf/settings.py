"""The keys of a GGUF file that describe its network, each checked as it is read."""

import math
import reprlib
from typing import Any

import attrs
import numpy as np
from torch import Tensor

from triolet.model.checkpoint.gguf.header import Header
from triolet.model.checkpoint.gguf.tensors import GgufTensors
from triolet.model.checkpoint.gguf.translation import Origin
from triolet.model.errors import LoadError


@attrs.frozen
class Settings:
    """Keys are given without the architecture's name. One with no default must be there."""

    header: Header
    architecture: str
    _asked: set[str] = attrs.field(factory=set, init=False)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(name := f"{self.architecture}.{key}")
        return self.header.metadata.get(name, default)

    def has(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.header.metadata

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, list) and len(set(value)) == 1:  # the same for each layer
            value = value[0]
        if type(value) is not int or value < least:
            raise self.refusal(key, f"an integer of {least} or more")
        return value

    def number(self, key: str, default: float | None = None, may_be_zero: bool = False) -> float:
        value = self.get(key, default)
        is_number = type(value) in (int, float) and 0 <= value < 1e38
        if not is_number or not (value or may_be_zero):
            raise self.refusal(key, "a positive number")
        return float(str(np.float32(value)))  # the decimal that was rounded to 32 bits

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.refusal(key, "true or false")
        return value

    def each_layer(self, key: str, layers: int, default: list[int] | None = None) -> list[int]:
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * layers
        if len(values) != layers or not all(isinstance(each, int) for each in values):
            raise self.refusal(key, f"a value for each of {layers} layers")
        return values

    def require(self, key: str, *allowed: Any) -> None:
        """For a key that a file may leave out."""
        if self.get(key, allowed[0]) not in allowed:
            raise self.refusal(key, " or ".join(map(repr, allowed)))

    def ignore(self, *keys: str) -> None:
        self._asked.update(f"{self.architecture}.{key}" for key in keys)

    def check_all_read(self) -> None:
        """A key that nothing asked for may be one that changes the result."""
        for name in self.header.metadata:
            if name.startswith(f"{self.architecture}.") and name not in self._asked:
                raise LoadError(f"the GGUF setting {name!r} is not supported")

    def refusal(self, key: str, wanted: str) -> LoadError:
        name = f"{self.architecture}.{key}"
        if not self.has(key):
            return LoadError(f"the GGUF file lacks {name}")
        return LoadError(f"{name} is {reprlib.repr(self.get(key))}, but must be {wanted}")

    def stores(self, tensor: str) -> bool:
        return tensor in self.header.tensors

    def shape(self, tensor: str, axes: int = 2) -> tuple[int, ...]:
        if (info := self.header.tensors.get(tensor)) is None:
            raise LoadError(f"the GGUF file lacks the tensor {tensor}")
        if len(info.shape) != axes:
            raise LoadError(f"{tensor} has {len(info.shape)} axes, but must have {axes}")
        return info.shape

    def check_shape(self, tensor: str, *implied: int) -> None:
        if (found := self.shape(tensor, len(implied))) != implied:
            raise LoadError(f"{tensor} has shape {found}, but the header implies {implied}")

    def read(self, tensor: str, *shape: int) -> Tensor:
        self.check_shape(tensor, *shape)
        return GgufTensors(self.header, {tensor: Origin(tensor)}).read(tensor, shape).float()

    def factors(self, tensor: str, count: int) -> list[float]:
        values: list[float] = self.read(tensor, count).tolist()
        if not all(0 < value < math.inf for value in values):
            raise LoadError(f"{tensor} holds a factor that is not a positive number")
        return values
