"""Compiles kernels to C functions, through a cache on disk."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numba
from numba import types
from numba.core.ccallback import CFunc

from triolet.kernels import block_forms, interface
from triolet.kernels.cpu.cache import UNWRITABLE, KernelCache, warn_once

Pointer: TypeAlias = Any
Task: TypeAlias = Callable[[Pointer, int, int], None]
"""`task(arguments, index, scratch)` does one independent piece of an operation.

The arguments are an array of int64. Each kernel names its slots in capitals, in the order in which
its `Operation` lists them."""

F = TypeVar("F", bound=Callable[..., Any])

_TASK_SIGNATURE = (types.CPointer(types.int64), types.int64, types.int64), types.void


def inline(function: F) -> F:
    """A helper that only kernels can call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    compiled: F = numba.njit(error_model="numpy", **options)(function)
    return compiled


@cache
def _cache_folder() -> Path | None:
    # A kernel changes with any helper that it inlines, not only with the file that defines it.
    sources = sorted(Path(__file__).parent.glob("*.py"))
    sources += [Path(interface.__file__), Path(block_forms.__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    if chosen := os.environ.get("TRIOLET_CACHE_DIR"):
        return Path(chosen, digest)
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except RuntimeError as error:
        warn_once(UNWRITABLE, error)
        return None
    return Path(home, "triolet", digest)


@cache
def compiled(build: Callable[..., Task], *variant: object) -> Any:
    """The C function for `build(*variant)`. It stays loaded for the life of the process."""
    task = build(*variant)
    # Each variant gets a cache file and a symbol of its own.
    task.__qualname__ = "_".join(
        [build.__name__, *(getattr(v, "__name__", str(v)) for v in variant)]
    )
    # What `numba.cfunc` does, which offers no choice of cache.
    function: Any = CFunc(task, _TASK_SIGNATURE, locals={}, options={"error_model": "numpy"})
    if (folder := _cache_folder()) is not None:
        function._cache = KernelCache(folder, task)
    function.compile()
    return function
