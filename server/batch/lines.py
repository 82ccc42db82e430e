"""Reads a batch file a request at a time, in whatever encoding an editor saved it."""

import codecs
import hashlib
import io
import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TextIO

import attrs

MAX_LINE = 2**25  # characters
PIECE = 2**16

# What may stand between requests: commas, comments, and a fence that was copied with them.
_GAP = re.compile(r"[\s,\ufeff]++|(?://|#).*+|```[a-z]*+")
# An array of objects, or an object whose first key is on a later line, as jq prints it.
_NOT_LINES = re.compile(f"(?:{_GAP.pattern})*+" + r'(\[\s*(\{|\]\s*\Z)|\{[ \t]*\n\s*")')

_BAD_BYTES = "\udcff"  # a lone surrogate, which fails the line that holds it and no other
codecs.register_error("triolet-mark", lambda error: (_BAD_BYTES, getattr(error, "end", 0)))


class BatchError(Exception):
    """The run cannot start, or cannot go on."""


@attrs.frozen
class Line:
    """One request. An array's items are numbered from 1, and `start` says where each begins."""

    number: int
    text: str
    start: int = attrs.Factory(lambda self: self.number, takes_self=True)

    @property
    def json_text(self) -> str:
        return self.text.removesuffix(",")  # of a line that was cut from an array

    @property
    def digest(self) -> int:
        content = f"{self.number} {self.text}".encode(errors="surrogatepass")
        return int.from_bytes(hashlib.sha256(content).digest()[:8])


def read_lines(path: Path) -> Generator[Line, None, None]:
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
        raw.seek(0)
        with io.TextIOWrapper(raw, encoding, "triolet-mark") as file:
            is_lines = _is_lines(file)
            file.seek(0)
            yield from _lines(file) if is_lines else _Items(file, path)


def _is_lines(file: TextIO) -> bool:
    if (opening := _NOT_LINES.match(file.read(PIECE))) is None:
        return True
    # An array that ends on its own line, with requests below it, is just a bad first line.
    file.seek(0)
    file.read(opening.start(1))
    end = ""
    while (piece := file.readline(PIECE)) and not end.endswith("\n"):
        end = end[-64:] + piece
    return end.rstrip().endswith("]") and (piece + file.read(PIECE)).lstrip().startswith("{")


def _lines(file: TextIO) -> Iterator[Line]:
    """All but blank ones. One that is too long comes cut to a character past the limit."""
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), start=1):
        rest = text
        while rest and not rest.endswith("\n"):
            rest = file.readline(MAX_LINE)
        # Files that were joined have byte-order marks in the middle.
        if content := text.lstrip("\ufeff").strip():
            yield Line(number, text if len(text) > MAX_LINE else content)


class _Items:
    """The items of arrays, or values one after another, with about one in memory at a time.

    After a syntax error nobody can tell where the next item begins, so that ends the run.
    """

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at = "", 0
        self._line = 1  # of the character at `_at`

    def __iter__(self) -> Iterator[Line]:
        number, in_array = 0, False
        while mark := self._next_mark():
            if mark == ("]" if in_array else "["):
                in_array = not in_array
                self._move_to(self._at + 1)
            else:
                number, start = number + 1, self._line
                yield Line(number, self._item(), start)
        if in_array:
            raise BatchError(f"{self._path} ends before its array does; is it cut short?")

    def _next_mark(self) -> str:
        while True:
            # First, so that the end of what has been read cannot hide a fence or a comment.
            if len(self._text) - self._at < PIECE:
                self._read_more()
            if (gap := _GAP.match(self._text, self._at)) is None:
                return self._text[self._at : self._at + 1]
            if gap.end() < len(self._text) or not self._read_more():
                self._move_to(gap.end())

    def _item(self) -> str:
        """Written afresh, so that its digest does not depend on how the file is indented."""
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
                is_text = self._text.find(_BAD_BYTES, self._at, end) < 0
                self._move_to(end)
                text = json.dumps(value, ensure_ascii=False)
                # Half a character that was an escape stays one, as it would on a line.
                return text.encode(errors="backslashreplace").decode() if is_text else text
            except json.JSONDecodeError as error:
                cause, place = error.msg.removesuffix(" at"), error.pos
                # It may only be that the rest has not been read. No other token is this long.
                is_cut = cause.startswith("Unterminated") or len(self._text) - place < 16
                if is_cut and len(self._text) - self._at > MAX_LINE:
                    cause, place = f"a request is longer than {MAX_LINE} characters", self._at
                elif is_cut and self._read_more():
                    continue
                self._move_to(place)
            except (RecursionError, ValueError):
                cause = "a request nests too deeply, or has too long a number"
            raise BatchError(f"cannot read the JSON in {self._path} at line {self._line}: {cause}")

    def _read_more(self) -> bool:
        # As much again, so that a long item is parsed only a few times.
        if more := self._file.read(max(PIECE, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._at, place)
        self._at = place
