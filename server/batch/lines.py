"""Reads a batch file a line at a time, in whatever encoding an editor saved it."""

import codecs
import hashlib
import io
import json
from collections.abc import Generator
from pathlib import Path

import attrs

MAX_LINE = 2**25  # characters

# A lone surrogate, which fails the line that holds it and no other.
codecs.register_error("triolet-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


class BatchError(Exception):
    """The run cannot start, or cannot go on."""


@attrs.frozen
class Line:
    number: int
    text: str

    @property
    def digest(self) -> int:
        content = f"{self.number} {self.text}".encode(errors="surrogatepass")
        return int.from_bytes(hashlib.sha256(content).digest()[:8])


def read_lines(path: Path) -> Generator[Line, None, None]:
    """All but blank ones. One that is too long comes cut to a character past the limit."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
        raw.seek(0)
        with io.TextIOWrapper(raw, encoding, "triolet-mark") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), start=1):
                rest = text
                while rest and not rest.endswith("\n"):
                    rest = file.readline(MAX_LINE)
                # Files that were joined have byte-order marks in the middle.
                if content := text.lstrip("\ufeff").strip():
                    yield Line(number, text if len(text) > MAX_LINE else content)
