"""A GGUF file's tensors, under transformers' names."""

import logging
import math
import mmap

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from triolet.kernels.interface import Quantized
from triolet.model.checkpoint.gguf import blocks
from triolet.model.checkpoint.gguf.header import Header, TensorInfo
from triolet.model.checkpoint.gguf.translation import Origin
from triolet.model.checkpoint.tensors import FLOATS, Shape, Types
from triolet.model.errors import LoadError

logger = logging.getLogger("triolet.model")

_FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_WIDENED = torch.float16


class GgufTensors:
    def __init__(self, header: Header, origins: dict[str, Origin]) -> None:
        self._stored, self._origins = header.tensors, origins
        self.unread = set(origins)
        largest = max(header.tensors.values(), key=lambda info: math.prod(info.shape))
        self.dtype = _FLOATS.get(largest.type, _WIDENED)
        self.is_quantized = any(info.type not in _FLOATS for info in header.tensors.values())

    def loaded_bytes(self) -> int:
        """About what the weights will take, those that must be widened included."""
        return sum(info.size for info in self._stored.values()) + _extra_bytes(self._widened())

    def warn_of_widening(self) -> None:
        if wide := self._widened():
            logger.warning(
                "Tensors of type %s are widened to 16 bits, so each step reads %.1f MiB more.",
                ", ".join(sorted({info.type.name for info in wide})),
                _extra_bytes(wide) / 2**20,
            )

    def _widened(self) -> list[TensorInfo]:
        converted = {origin.name for origin in self._origins.values() if origin.convert}
        return [
            info
            for name, info in self._stored.items()
            if info.type not in _FLOATS and (info.type not in blocks.READERS or name in converted)
        ]

    def shape_of(self, name: str) -> Shape | None:
        if (origin := self._origins.get(name)) is None:
            return None
        shape = self._stored[origin.name].shape[origin.expert is not None :]
        return origin.shape or (shape if origin.rows is None else (len(origin.rows), *shape[1:]))

    def read(
        self, name: str, shape: Shape, part: tuple[slice, ...] = (), dtypes: Types = FLOATS
    ) -> Tensor:
        origin, info = self._find(name, shape)
        if origin.convert is not None:
            values = origin.convert(self._floats(origin, info, slice(None)).float())[part]
            return values if info.type == Type.F32 else values.to(self.dtype)
        rows, *others = part or (slice(None),)
        return self._floats(origin, info, rows)[(slice(None), *others)]

    def read_packed(self, name: str, shape: Shape, rows: slice, columns: range) -> Quantized | None:
        origin, info = self._find(name, shape)
        if origin.convert is not None or info.type not in blocks.READERS:
            return None
        return blocks.unpack(_bytes_of(origin, info, rows), info.type, columns)

    def _find(self, name: str, shape: Shape) -> tuple[Origin, TensorInfo]:
        if (origin := self._origins.get(name)) is None:
            raise LoadError(f"the file lacks the tensor that transformers calls {name}")
        if (found := self.shape_of(name)) != shape:
            raise LoadError(f"{origin.name} has shape {found}, but the header implies {shape}")
        self.unread.discard(name)
        return origin, self._stored[origin.name]

    def _floats(self, origin: Origin, info: TensorInfo, rows: slice) -> Tensor:
        if len(info.shape) == 1 + (origin.expert is not None):  # its first axis is inside a row
            whole = _widen(_bytes_of(Origin(origin.name, origin.expert), info, slice(None)), info)
            return (whole if origin.rows is None else whole[origin.rows])[rows]
        return _widen(_bytes_of(origin, info, rows), info)


def _extra_bytes(widened: list[TensorInfo]) -> int:
    return sum(math.prod(info.shape) * _WIDENED.itemsize - info.size for info in widened)


def _bytes_of(origin: Origin, info: TensorInfo, rows: slice) -> Tensor:
    # Mapped anew each time: pages of a file that stays mapped would count as a second copy.
    try:
        with info.path.open("rb") as file:
            start = info.offset - info.offset % mmap.ALLOCATIONGRANULARITY
            length = info.offset - start + info.size
            data = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {info.path}: {error}") from error
    stored = torch.frombuffer(data, dtype=torch.uint8, offset=info.offset - start)
    stored = stored.view(*info.shape[:-1], info.row_bytes)
    stored = stored if origin.expert is None else stored[origin.expert]
    return stored[rows] if origin.rows is None else stored[origin.rows[rows]]


def _widen(stored: Tensor, info: TensorInfo) -> Tensor:
    if info.type in _FLOATS:
        return stored.view(_FLOATS[info.type])
    try:
        values = torch.from_numpy(np.asarray(gguf.dequantize(stored.numpy(), info.type)))
    except NotImplementedError:
        raise LoadError(f"the gguf package cannot read tensors of type {info.type.name}") from None
    return values if info.type in blocks.READERS else values.to(_WIDENED)
