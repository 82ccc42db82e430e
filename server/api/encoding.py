"""Writes JSON a piece at a time, so that a large reply neither stalls the loop nor exists whole."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import attrs

from triolet.server.common.threads import check_cancelled

SLICE = 2**16  # characters: a few milliseconds of serializing
_BATCH = 16

LazyText = str | Iterator[str]
"""An iterator is only run when the reply has room for it, and in the order of the reply."""

# ASCII, because some clients split lines at U+2028 and U+0085.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


@attrs.frozen
class Items:
    """An array of small values, which may be made as they are written."""

    values: Iterable[Any]


@attrs.frozen
class RawJson:
    """A value that is JSON already, in slices."""

    slices: tuple[str, ...]


def encode_once(value: Any) -> RawJson:
    """For a client's value that a reply repeats. Runs off the event loop."""
    outbox, slices = Outbox(), []
    outbox.put(json_pieces(value))
    while outbox:
        check_cancelled()
        slices.append(outbox.take().decode())
    return RawJson(tuple(slices))


def json_pieces(value: Any) -> Iterator[str]:
    """Keys are strings. An iterator is an array, whose items are made one at a time."""
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield "," * (index > 0)
            yield from json_pieces(key)
            yield ":"
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, item in enumerate(value):
            yield "," * (index > 0)
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, Items):
        yield "["
        values, comma = iter(value.values), ""
        while batch := list(islice(values, _BATCH)):
            yield comma + to_json(batch)[1:-1]
            comma = ","
        yield "]"
    elif isinstance(value, RawJson):
        yield from value.slices
    elif isinstance(value, str) and len(value) > SLICE:
        yield '"'
        for start in range(0, len(value), SLICE):
            yield to_json(value[start : start + SLICE])[1:-1]
        yield '"'
    else:
        yield to_json(value)


class Outbox:
    """Text that waits to be written, and is taken a slice at a time."""

    def __init__(self) -> None:
        self.held = 0  # about how many bytes
        self._texts: deque[tuple[LazyText, int]] = deque()

    def __bool__(self) -> bool:
        return bool(self._texts)

    def put(self, text: LazyText, held: int = 0) -> None:
        """`held` is the memory that an iterator keeps alive."""
        held = len(text) if isinstance(text, str) else held
        self._texts.append((text, held))
        self.held += held

    def take(self) -> bytes:
        pieces, size = [], 0
        while self._texts and size < SLICE:
            text, held = self._texts[0]
            for piece in (text,) if isinstance(text, str) else text:
                pieces.append(piece)
                if (size := size + len(piece)) >= SLICE and piece is not text:
                    break
            else:
                self._texts.popleft()
                self.held -= held
        return "".join(pieces).encode()
