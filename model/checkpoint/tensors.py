"""Tensors by name: from safetensors files one at a time, or made up."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import attrs
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.interface import Quantized
from triolet.model.checkpoint.json_files import read_json, refuse_lfs_pointer
from triolet.model.errors import LoadError, one_line

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
GPTQ_FILE = "quantize_config.json"

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}

Shape = tuple[int, ...]
Types = tuple[torch.dtype, ...]


def unknown_tensor(name: str) -> LoadError:
    return LoadError(f"the checkpoint has a tensor that its config does not: {name}")


class TensorSource(Protocol):
    @property
    def dtype(self) -> torch.dtype:
        """The type in which most of the weights are stored."""

    @property
    def unread(self) -> set[str]: ...

    def shape_of(self, name: str) -> Shape | None: ...

    def read(
        self, name: str, shape: Shape, part: tuple[slice, ...] = (), dtypes: Types = FLOATS
    ) -> Tensor:
        """A slice of a tensor, or all of it. It may be mapped from the file, so copy what stays."""


@runtime_checkable
class PackedSource(Protocol):
    """A `TensorSource` that knows for itself how each matrix is quantized."""

    is_quantized: bool

    def read_packed(self, name: str, shape: Shape, rows: slice, columns: range) -> Quantized | None:
        """None if that part can be read only as floats."""


def shard_names(folder: Path) -> list[str]:
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise LoadError(f"{folder / INDEX_FILE} has no weight_map")
    names = sorted({str(name) for name in weight_map.values()})
    if outside := [name for name in names if Path(name).name != name]:
        raise LoadError(f"{folder / INDEX_FILE} names a file outside its folder: {outside[0]}")
    return names


def weight_files(folder: Path) -> list[str]:
    """The files that hold the tensors. They need not be there yet."""
    if (folder / SINGLE_FILE).exists():  # as for transformers: an index beside it is stale
        return [SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        return shard_names(folder)
    if (folder / GPTQ_FILE).exists():  # AutoGPTQ named the file itself
        given = read_json(folder / GPTQ_FILE)
        usual = f"gptq_model-{given.get('bits')}bit-{given.get('group_size')}g"
        return [Path(f"{given.get('model_file_base_name') or usual}.safetensors").name]
    return [SINGLE_FILE]


def stored_bytes(folder: Path) -> int:
    return sum((folder / file).stat().st_size for file in weight_files(folder))


def tensor_names(folder: Path) -> list[str] | None:
    """None if only a download would tell."""
    files = weight_files(folder)
    if all((folder / file).exists() for file in files):
        return sorted(StoredTensors(folder).unread)
    if (folder / INDEX_FILE).exists():
        return list(read_json(folder / INDEX_FILE)["weight_map"])
    return None


@attrs.frozen
class _Entry:
    path: Path
    shape: Shape
    dtype: str


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        refuse_lfs_pointer(path)
        with safe_open(path, "pt") as file:
            yield file
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror or one_line(error)}") from error
    except SafetensorError as error:
        raise LoadError(f"{path} is truncated or damaged: {one_line(error)}") from error


class StoredTensors:
    """The tensors in a folder's safetensors files."""

    def __init__(self, folder: Path, files: list[str] | None = None) -> None:
        files = files or weight_files(folder)
        if not any((folder / file).exists() for file in (*files, INDEX_FILE)):
            raise LoadError(f"{folder} has no {SINGLE_FILE}; Triolet does not unpickle .bin files")
        self._entries: dict[str, _Entry] = {}
        for path in (folder / name for name in files):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    view = file.get_slice(name)
                    self._entries[name] = _Entry(path, tuple(view.get_shape()), view.get_dtype())
        self.unread = set(self._entries)
        floats = [entry for entry in self._entries.values() if _TYPES.get(entry.dtype) in FLOATS]
        if not floats:
            raise LoadError(f"{folder} holds no bfloat16, float16 or float32 weights")
        self.dtype = _TYPES[max(floats, key=lambda e: torch.Size(e.shape).numel()).dtype]

    def shape_of(self, name: str) -> Shape | None:
        return self._entries[name].shape if name in self._entries else None

    def read(
        self, name: str, shape: Shape, part: tuple[slice, ...] = (), dtypes: Types = FLOATS
    ) -> Tensor:
        if (entry := self._entries.get(name)) is None:
            raise LoadError(f"the checkpoint lacks the tensor {name}")
        if entry.shape != shape:
            raise LoadError(f"{name} has shape {entry.shape}, but config.json implies {shape}")
        if _TYPES.get(entry.dtype) not in dtypes:
            raise LoadError(f"{name} is stored as {entry.dtype}, which is not supported")
        self.unread.discard(name)
        # Opened anew each time: pages of a file that stays mapped would count as a second copy.
        with _open(entry.path) as file:
            tensor: Tensor = file.get_slice(name)[part] if part else file.get_tensor(name)
        return tensor

    def read_all(self) -> dict[str, Tensor]:
        """For many small tensors, where opening the file for each would take most of the time."""
        tensors: dict[str, Tensor] = {}
        for name, entry in self._entries.items():
            if _TYPES.get(entry.dtype) not in FLOATS:
                raise LoadError(f"{name} is stored as {entry.dtype}, which is not supported")
        for path in {entry.path for entry in self._entries.values()}:
            with _open(path) as file:
                tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return tensors


class DummyTensors:
    """Small random weights that depend only on their names."""

    PERIOD = 1_000_003  # repeating a few values is far quicker than drawing billions

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.unread: set[str] = set()

    def shape_of(self, name: str) -> Shape | None:
        return None

    def read(
        self, name: str, shape: Shape, part: tuple[slice, ...] = (), dtypes: Types = FLOATS
    ) -> Tensor:
        if len(shape) == 1:
            return torch.full(shape, 0.0 if name.endswith("bias") else 1.0, dtype=self.dtype)[part]
        count = torch.Size(shape).numel()
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = 0.02 * torch.randn(min(count, self.PERIOD), generator=generator)
        return values.to(self.dtype).repeat(ceil_div(count, self.PERIOD))[:count].view(shape)[part]
