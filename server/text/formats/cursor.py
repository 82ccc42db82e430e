"""Reads text that is still arriving. A reader is a generator that yields when it needs more."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from triolet.server.text.detokenizer import start_of_partial
from triolet.server.text.formats.patterns import ANY, HOLES, KEY, NAME, SPACE, atoms

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

_LONGEST_WORD = 256
_WORDS = {NAME: r"[\w.:/-]", ANY: r"[\w.:-]", KEY: r'[^<>"\n]'}


class Cursor:
    """What has been read can be read again until it is cut off."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False
        self._at = self._start = 0  # in `text`: what is next, and the first that is not cut off
        self._behind: list[str] = []  # read and not cut off; apart, so that it is not copied
        self._shelved = 0

    @property
    def place(self) -> int:
        """How much has been read since the last cut."""
        return self._shelved + self._at - self._start

    def shelve(self) -> None:
        if read := self.text[self._start : self._at]:
            self._behind.append(read)
            self._shelved += len(read)
        self.text, self._at, self._start = self.text[self._at :], 0, 0

    def rewind(self, place: int) -> None:
        if place < self._shelved:
            pieces = [self.text[self._start :]]
            while place < self._shelved:
                pieces.append(self._behind.pop())
                self._shelved -= len(pieces[-1])
            self.text, self._start = "".join(reversed(pieces)), 0
        self._at = self._start + place - self._shelved

    def cut(self) -> str:
        read = "".join([*self._behind, self.text[self._start : self._at]])
        self._behind, self._shelved, self._start = [], 0, self._at
        return read

    def peek(self) -> Reading[str]:
        while self._at == len(self.text) and not self.ended:
            yield
        return self.text[self._at : self._at + 1]

    def next(self) -> Reading[str]:
        char = yield from self.peek()
        self._at += len(char)
        return char

    def skip(self, characters: str = SPACE) -> Reading[None]:
        while (char := (yield from self.peek())) and char in characters:
            self._at += 1

    def word(self, letter: str) -> Reading[str]:
        letters: list[str] = []
        while len(letters) < _LONGEST_WORD and re.match(letter, char := (yield from self.peek())):
            letters.append(char)
            self._at += 1
        return "".join(letters)

    def exactly(self, marker: str) -> Reading[bool]:
        while not self.text.startswith(marker, self._at):
            if self.ended or not marker.startswith(self.text[self._at : self._at + len(marker)]):
                return False
            yield
        self._at += len(marker)
        return True

    def take(self, marker: str) -> Reading[bool]:
        """Read the marker and any space before it, or else nothing."""
        start = self.place
        yield from self.skip()
        if not (found := (yield from self.exactly(marker))):
            self.rewind(start)
        return found

    def sees(self, pattern: str) -> Reading[bool]:
        start = self.place
        found = yield from self.match(pattern)
        self.rewind(start)
        return found is not None

    def match(self, pattern: str, *, partly: bool = False) -> Reading[str | None]:
        """Read the pattern, and give the name or key in it. If it breaks off, read nothing, or
        with `partly` as much as fits."""
        start, held, parts = self.place, "", atoms(pattern)
        for atom, following in zip(parts, (*parts[1:], " "), strict=False):
            if atom in HOLES:
                yield from self.skip()
                word = yield from self.word(_WORDS[atom])
                if not following[0].isalnum() and following in word:  # as the colon of `name:0` is
                    kept = word.rindex(following)
                    self.rewind(self.place - len(word) + kept)
                    word = word[:kept]
                held, fits = held if atom == ANY else word.rstrip(), bool(word)
            else:
                fits = yield from self.take(atom)
            if not fits:
                self.rewind(self.place if partly else start)
                return None
        return held

    def pass_on(self, emit: Emit, *markers: str, spaces: str = SPACE) -> Reading[bool]:
        """Emit all up to the first marker and the spaces before it, or to the end if none comes."""
        while True:
            found = _any_of(markers).search(self.text, self._at)
            stop = found.start() if found else len(self.text)
            for marker in () if self.ended else markers:
                # One that may still be completed comes first, if it starts earlier.
                if self._at <= (partial := start_of_partial(self.text, marker)) < stop:
                    stop, found = partial, None
            is_over = self.ended and not found
            if certain := self.text[self._at : stop].rstrip("" if is_over else spaces):
                self._at += len(certain)
            if certain or is_over:
                emit(self.cut())
            self._at = stop
            if found:
                self.rewind(0)
            if found or is_over:
                return bool(found)
            yield

    def value(self, emit: Emit | None = None) -> Reading[bool]:
        """Read one JSON value, by its brackets and quotes alone. False if it breaks off."""
        depth, in_string, escaped = 0, False, False
        while char := (yield from self.peek()):
            if not in_string and (char == "<" or (depth == 0 and char in ",}]" + SPACE)):
                return depth == 0
            self._at += 1
            if emit is not None:
                emit(self.cut())
            if in_string:
                in_string, escaped = escaped or char != '"', not escaped and char == "\\"
            else:
                in_string = char == '"'
                depth += (char in "{[") - (char in "}]")
            if depth == 0 and not in_string and char in '"}]':
                return True
        return False

    def raw_value(self) -> Reading[str]:
        yield from self.skip()
        start = self.place
        if not (yield from self.value()):
            return ""
        size = self.place - start
        self.rewind(start)
        self._at += size
        return self.text[self._at - size : self._at]


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")
