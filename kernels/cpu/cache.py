"""Keeps a compiled kernel on disk. Whatever happens to the file costs at most a compilation.

It stands in for Numba's cache, which raises at a short file or a full disk, and would run machine
code that has a hole in it.
"""

import contextlib
import hashlib
import logging
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import attrs
import llvmlite
import numba
from numba.core import compiler, serialize

logger = logging.getLogger("triolet.kernels")

UNWRITABLE = "Kernels will compile at every start; set TRIOLET_CACHE_DIR (%s)"
_UNREADABLE = "Compiling again what cannot be read from the kernel cache (%s: %s)"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_warned: set[str] = set()


def warn_once(message: str, *details: object) -> None:
    """What befalls one kernel's file has usually befallen them all."""
    if message not in _warned:
        _warned.add(message)
        logger.warning(message, *details)


@attrs.frozen
class KernelCache:
    """One file: a checksum, then a pickle. Numba calls the two public methods."""

    folder: Path
    function: Any

    def load_overload(self, signature: Any, context: Any) -> Any:
        path = self._path(context.codegen())
        try:
            data = _read(path)
            # Readying Numba's compiler takes half a second, and imports SciPy. Cached code needs
            # none of it but the runtime, and that only if it allocates.
            if b"NRT_" in data:
                context.refresh()
            return compiler.CompileResult._rebuild(context, *pickle.loads(data))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:  # unpickling may raise anything
            warn_once(_UNREADABLE, path, error)
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses that hold only in this process
            return
        try:
            _write(self._path(result.codegen), serialize.dumps(result._reduce()))
        except OSError as error:
            warn_once(UNWRITABLE, f"{self.folder}: {error.strerror}")

    def _path(self, codegen: Any) -> Path:
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        tools = repr((versions, codegen.magic_tuple(), self.function.__module__)).encode()
        constants = serialize.dumps([c.cell_contents for c in self.function.__closure__ or ()])
        key = hashlib.sha256(tools + constants).hexdigest()[:16]
        return self.folder / f"{self.function.__qualname__}-{key}"


def _read(path: Path) -> bytes:
    content = path.read_bytes()
    checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if hashlib.sha256(data).digest() != checksum:
        raise ValueError("the file is damaged")
    return data


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, because another process may be starting too.
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(hashlib.sha256(data).digest() + data)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
