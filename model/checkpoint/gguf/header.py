"""Reads what a GGUF file says of itself. Every count is checked against the file's size first.

The gguf package's reader makes an array for each token, which takes seconds on a large vocabulary.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any

import attrs
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from triolet.arithmetic import round_up
from triolet.model.checkpoint.gguf_search import split_names
from triolet.model.errors import LoadError

MOST_ENTRIES = 2**17  # keys, or tensors; real files have a few thousand
MOST_ITEMS = 2**23  # in all arrays together; real files have about a million
MOST_TEXT_BYTES = 2**26  # some files hold a whole tokenizer.json as one string

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@attrs.frozen
class TensorInfo:
    path: Path
    offset: int
    shape: tuple[int, ...]  # in torch's order
    type: GGMLQuantizationType

    @property
    def row_bytes(self) -> int:
        block, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block * size

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@attrs.frozen
class Header:
    path: Path
    metadata: dict[str, Any] = attrs.field(repr=False)  # an array is a list
    tensors: dict[str, TensorInfo] = attrs.field(repr=False)


def read_header(path: Path) -> Header:
    """Of a file, or of all the files of the split set that it begins."""
    first = _read_one(path)
    if type(count := first.metadata.get("split.count", 0)) is not int:
        raise LoadError(f"{path} is damaged: split.count is no integer")
    if count in (0, 1):
        return first
    paths = [path.with_name(name) for name in split_names(path.name)]
    if len(paths) != count:
        raise LoadError(f"{path} is one of {count} files; name them as in NAME-00001-of-00002.gguf")
    if path != paths[0]:
        first = _read_one(paths[0])
    tensors = dict(first.tensors)
    for other in paths[1:]:
        own = _read_one(other).tensors
        if twice := own.keys() & tensors.keys():
            raise LoadError(f"{other} repeats {min(twice)[:80]!r}, which an earlier file has")
        tensors |= own
        if len(tensors) > MOST_ENTRIES:
            raise LoadError(f"the files of {path} have more than {MOST_ENTRIES:,} tensors")
    return attrs.evolve(first, tensors=tensors)


def _read_one(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return _Parser(data).header(path)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except struct.error as error:
        raise LoadError(f"{path} is truncated: it ends inside its header") from error
    except ValueError as error:
        raise LoadError(f"{path} is truncated or damaged: {error}") from error


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at, self._items_left = data, 0, MOST_ITEMS

    def header(self, path: Path) -> Header:
        magic, version = self._take("4sI")
        if magic != b"GGUF":
            raise ValueError("it does not begin with GGUF")
        if version not in (2, 3):
            raise LoadError(f"{path} is not little-endian GGUF of version 2 or 3")
        tensors, keys = self._count("tensors", MOST_ENTRIES), self._count("keys", MOST_ENTRIES)
        metadata = {self._string(): self._value() for _ in range(keys)}
        entries = {self._string(): self._tensor(path) for _ in range(tensors)}
        if len(entries) < tensors:
            raise ValueError("two tensors have the same name")
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ValueError("general.alignment is no positive integer")
        start = round_up(self._at, alignment)
        end = max((start + each.offset + each.size for each in entries.values()), default=0)
        if end > len(self._data):
            raise ValueError(f"its tensors need {end:,} bytes, and it has {len(self._data):,}")
        if entries and start + sum(each.size for each in entries.values()) > end:
            raise ValueError("its tensors overlap")
        placed = {name: attrs.evolve(e, offset=start + e.offset) for name, e in entries.items()}
        return Header(path, metadata, placed)

    def _take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _count(self, what: str, most: int) -> int:
        count: int = _LENGTH.unpack_from(self._data, self._at)[0]
        self._at += _LENGTH.size
        if count > most or count > len(self._data) - self._at:
            raise ValueError(f"its header claims {count:,} {what}")
        return count

    def _string(self) -> str:
        length = self._count("bytes of text", MOST_TEXT_BYTES)
        self._at += length
        return self._data[self._at - length : self._at].decode(errors="replace")

    def _value(self) -> Any:
        (kind,) = self._take("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        (kind,), count = self._take("I"), self._count("items in an array", self._items_left)
        self._items_left -= count
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _SCALARS:
            raise ValueError(f"a value has the unknown type {kind}")
        return list(self._take(f"{count}{_SCALARS[kind]}"))

    def _tensor(self, path: Path) -> TensorInfo:
        (axes,) = self._take("I")
        if not 1 <= axes <= 4:
            raise ValueError(f"a tensor has {axes} axes")
        *sizes, kind, offset = self._take(f"{axes}QIQ")
        if kind not in GGML_QUANT_SIZES:
            raise LoadError(f"{path} has a tensor of type {kind}, which the gguf package lacks")
        if not all(sizes) or sizes[0] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"a tensor of shape {sizes} is empty, or ends inside a block")
        return TensorInfo(path, offset, tuple(sizes[::-1]), GGMLQuantizationType(kind))
