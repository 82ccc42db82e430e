"""Reads and writes a client's JSON under limits, and without holding the GIL for long.

Python's C parser and encoder hold it from start to end, so neither gets a large value.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from triolet.server.common import long_strings
from triolet.server.common.json_slices import parse_in_slices
from triolet.server.common.threads import check_cancelled

MAX_DEPTH = 64
MAX_VALUES = 2**21
MAX_KEYS = 2**19
MAX_CONTAINERS = 2**18
MAX_GRAMMAR_CHARACTERS = 2**20

_SMALL_BYTES = 2**20  # the C parser takes 25 ms at most
_SCAN_BYTES = 2**19


class TooDeep(ValueError):
    pass


class TooLarge(ValueError):
    pass


class JsonReader:
    """The limits on values, keys and containers hold for all that one reader parses."""

    def __init__(self) -> None:
        self._values = self._keys = self._containers = 0

    def parse(self, data: bytes | bytearray | str) -> Any:
        """NaN and infinities pass, so that the field which holds one can be named."""
        raw = data.encode(errors="surrogatepass") if isinstance(data, str) else data
        if len(raw) <= _SMALL_BYTES and (opens := raw.count(b"[") + raw.count(b"{")) <= MAX_DEPTH:
            self._count(raw.count(b","), raw.count(b":"), opens)
        else:
            self._measure(raw)
        text = data if isinstance(data, str) else long_strings.decode(data)
        return json.loads(text) if len(raw) <= _SMALL_BYTES else parse_in_slices(text)

    def _count(self, values: int, keys: int, containers: int) -> None:
        self._values += values
        self._keys += keys
        self._containers += containers
        if self._values >= MAX_VALUES or self._keys > MAX_KEYS or self._containers > MAX_CONTAINERS:
            most = f"{MAX_VALUES} values, {MAX_KEYS} keys or {MAX_CONTAINERS} containers"
            raise TooLarge(f"has over {most}")

    def _measure(self, raw: bytes | bytearray) -> None:
        """Without building anything, a slice at a time."""
        depth, in_string, carried = 0, False, b""
        for start in range(0, len(raw), _SCAN_BYTES):
            check_cancelled()
            part = (carried + raw[start : start + _SCAN_BYTES]).replace(b"\\\\", b"")
            carried = b"\\" if part.endswith(b"\\") else b""
            codes = np.frombuffer(part.replace(b'\\"', b"") + b" ", np.uint8)
            quoted = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
            in_string = bool(quoted[-1])
            bare = codes[~quoted]
            folded = bare | 0x20  # square brackets become braces
            opens = folded[(folded == ord("{")) | (folded == ord("}"))] == ord("{")
            depths = depth + np.cumsum(np.where(opens, 1, -1))
            depth = int(depths[-1]) if len(depths) else depth
            if depths.max(initial=0) > MAX_DEPTH:
                raise TooDeep(f"nests more than {MAX_DEPTH} deep")
            commas, colons = (np.count_nonzero(bare == mark) for mark in b",:")
            self._count(int(commas), int(colons), int(opens.sum()))


def write_json(value: Any, most: int) -> str:
    """Raises `TooLarge` if the text is longer than `most`. A huge value is not written at all."""
    # Each unit of weight takes two characters or more.
    if (
        outweighs(value, most // 2)
        or len(text := json.dumps(value, allow_nan=False, default=dict)) > most
    ):
        raise TooLarge(f"has more than {most} characters")
    return text


def outweighs(value: Any, most: int) -> bool:
    """Whether it has more than `most` values. Those that are slow to write count as several."""
    pending = [value]
    while pending and most >= 0:
        value, most = pending.pop(), most - 1
        if isinstance(value, str):
            most -= len(value) // 8
        elif isinstance(value, float):
            most -= len(repr(value)) // 2
        elif isinstance(value, int):
            most -= value.bit_length() // 8
        elif isinstance(value, Mapping | list | tuple):
            if len(value) > most:
                return True
            pending += [*value, *value.values()] if isinstance(value, Mapping) else value
    return most < 0
