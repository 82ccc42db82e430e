"""Builds a very long string in short calls, between which other threads can run.

One emoji makes every character of a string four bytes wide, so a body can become 128 MiB. Just
touching that much new memory takes a quarter of a second, and `str.join` holds the GIL throughout.
"""

import codecs
import ctypes
from collections.abc import Sequence
from ctypes import PYFUNCTYPE, c_ssize_t, c_uint32, c_void_p, py_object

LONG = 2**22  # characters
_PIECE = 2**18

# By address, because a string may be filled only while nothing else refers to it.
_new = PYFUNCTYPE(c_void_p, c_ssize_t, c_uint32)(("PyUnicode_New", ctypes.pythonapi))
_copy = PYFUNCTYPE(c_ssize_t, c_void_p, c_ssize_t, py_object, c_ssize_t, c_ssize_t)(
    ("PyUnicode_CopyCharacters", ctypes.pythonapi)
)
_release = PYFUNCTYPE(None, c_void_p)(("Py_DecRef", ctypes.pythonapi))


def join(pieces: Sequence[str]) -> str:
    if (length := sum(map(len, pieces))) < LONG:
        return "".join(pieces)
    widest = max(0 if piece.isascii() else ord(max(piece)) for piece in pieces)
    address, at = _new(length, widest), 0
    try:
        for piece in pieces:
            at += _copy(address, at, piece, 0, len(piece))
        joined: str = ctypes.cast(address, py_object).value
        return joined
    finally:
        _release(address)


def decode(data: bytes | bytearray) -> str:
    """UTF-8, less any byte-order mark."""
    data = data[len(codecs.BOM_UTF8) :] if data.startswith(codecs.BOM_UTF8) else data
    if len(data) < LONG:
        return data.decode()
    parts = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
    return join(list(codecs.iterdecode(map(bytes, parts), "utf-8")))
