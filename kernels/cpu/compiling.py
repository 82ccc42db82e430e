"""Compiles kernels to C functions, through a cache on disk."""

import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numba
from numba import types

from triolet.kernels import interface

logger = logging.getLogger("triolet.kernels")

Pointer: TypeAlias = Any
Task: TypeAlias = Callable[[Pointer, int, int], None]
"""`task(arguments, index, scratch)` does one independent piece of an operation."""

F = TypeVar("F", bound=Callable[..., Any])

_TASK_SIGNATURE = types.void(types.CPointer(types.int64), types.int64, types.int64)
_COMPILING = threading.Lock()


def inline(function: F) -> F:
    """A helper that only kernels can call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    compiled: F = numba.njit(error_model="numpy", **options)(function)
    return compiled


@cache
def _cache_folder() -> str | None:
    # Numba sees a change only in the file that defines a kernel, not in the helpers it inlines.
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(interface.__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(os.environ.get("TRIOLET_CACHE_DIR") or Path(home, "triolet"), digest)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:
        logger.warning("Kernels will compile at every start; set TRIOLET_CACHE_DIR (%s)", error)
        return None
    return str(folder)


@cache
def compiled(build: Callable[..., Task], *variant: object) -> Any:
    """The C function for `build(*variant)`. It stays loaded for the life of the process."""
    folder = _cache_folder()
    task = build(*variant)
    # Each variant gets a cache file and a symbol of its own.
    task.__qualname__ = "_".join(
        [build.__name__, *(getattr(v, "__name__", str(v)) for v in variant)]
    )
    with _COMPILING:
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder or ""
        try:
            return numba.cfunc(_TASK_SIGNATURE, cache=bool(folder), error_model="numpy")(task)
        finally:
            numba.config.CACHE_DIR = previous
