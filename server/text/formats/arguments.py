"""The ways in which a call's arguments are written. Each is read into JSON, as it arrives."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs

from triolet.server.text.formats.cursor import Cursor, Emit, Reading
from triolet.server.text.formats.literals import as_json, quoted, read_literal
from triolet.server.text.formats.parameters import OTHERS, QUOTED, Types, type_of
from triolet.server.text.formats.patterns import KEY, SPACE, fill

CDATA = "<![CDATA[", "]]>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)


@attrs.frozen
class JsonArguments:
    name: ClassVar[str] = "JSON"
    start: ClassVar[str] = "{"
    texts: ClassVar[tuple[str, ...]] = ()

    def render(self, arguments: Mapping[str, Any]) -> str:
        return _json(arguments)

    def read(self, cursor: Cursor, emit: Emit, types: Mapping[str, Types]) -> Reading[bool]:
        yield from cursor.skip()
        cursor.cut()
        return (yield from cursor.value(emit))


@attrs.frozen
class LiteralArguments:
    """`(city="Oslo")`, or Gemma 4's `{city:<|"|>Oslo<|"|>}`."""

    brackets: str = "()"
    assign: str = "="
    comma: str = ", "
    raw_quote: str = ""  # around a string in which nothing is escaped, at any depth
    sorts_keys: bool = False

    @property
    def name(self) -> str:
        return "Pythonic" if self.brackets == "()" else "bare-key"

    @property
    def start(self) -> str:
        return self.brackets[0]

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.raw_quote,)

    def render(self, arguments: Mapping[str, Any]) -> str:
        return self._entries(arguments).join(self.brackets)

    def _entries(self, values: Mapping[str, Any]) -> str:
        keys = sorted(values, key=str.lower) if self.sorts_keys else values
        return self.comma.join(f"{key}{self.assign}{self._value(values[key])}" for key in keys)

    def _value(self, value: Any) -> str:
        if not self.raw_quote or not isinstance(value, str | list | Mapping):
            return _json(value)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._value, value))}]"
        if isinstance(value, str):
            return f"{self.raw_quote}{value}{self.raw_quote}"
        return f"{{{self._entries(value)}}}"

    def read(self, cursor: Cursor, emit: Emit, types: Mapping[str, Types]) -> Reading[bool]:
        return (yield from read_literal(cursor, emit, self.raw_quote))


@attrs.frozen
class TaggedArguments:
    """Each value is bare text between two tags. The schema tells a string from the rest."""

    name: ClassVar[str] = "tagged"
    opener: str  # a pattern with the key
    closer: str
    other_opener: str = ""  # for a value that is no string, where the format tells them apart
    prints_python: bool = False  # lists and objects, in place of JSON
    has_cdata: bool = False  # XML's way to hold a string that has tags or line breaks

    @property
    def start(self) -> str:
        return self.opener.partition(KEY)[0]

    @property
    def texts(self) -> tuple[str, ...]:
        return self.opener, self.closer, self.other_opener

    @property
    def padding(self) -> tuple[str, str]:
        """The space on each side of a value that is no part of it."""
        before = self.opener[len(self.opener.rstrip(SPACE)) :]
        return before, self.closer[: -len(self.closer.lstrip(SPACE))]

    def render(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            f"{fill(self.opener, key=key)}{value}{self.closer}"
            if isinstance(value, str)
            else f"{fill(self.other_opener or self.opener, key=key)}{_json(value)}{self.closer}"
            for key, value in arguments.items()
        )

    def read(self, cursor: Cursor, emit: Emit, types: Mapping[str, Types]) -> Reading[bool]:
        comma = ""
        emit("{")
        while True:
            if key := (yield from cursor.match(self.opener)):
                allowed = types.get(key, types.get(OTHERS, frozenset()))
                if self.other_opener and QUOTED not in allowed:
                    allowed = frozenset(["string"])
            elif self.other_opener and (key := (yield from cursor.match(self.other_opener))):
                allowed = frozenset([QUOTED])
            else:
                break
            emit(f"{comma}{quoted(key)}: ")
            comma = ", "
            if not (yield from self._value(cursor, emit, allowed)):
                return False
        start = cursor.place
        yield from cursor.skip()
        is_whole = bool((yield from cursor.peek()))  # or more arguments may have been coming
        cursor.rewind(start)
        emit("}" * is_whole)
        return is_whole

    def _value(self, cursor: Cursor, emit: Emit, allowed: Types) -> Reading[bool]:
        (before, after), closer = self.padding, self.closer.strip(SPACE)
        yield from cursor.exactly(before)
        cursor.cut()
        pieces: list[str] = []
        streams = allowed == {"string"}
        emit('"' * streams)
        add: Emit = (lambda text: emit(quoted(text)[1:-1])) if streams else pieces.append
        if self.has_cdata and (yield from cursor.exactly(CDATA[0])):
            cursor.cut()
            yield from cursor.pass_on(add, CDATA[1], spaces="")
            yield from cursor.exactly(CDATA[1])
            cursor.cut()
        is_whole = yield from cursor.pass_on(add, after + closer, closer, spaces="")
        yield from cursor.take(closer)
        cursor.cut()
        emit('"' * is_whole if streams else _typed("".join(pieces), allowed))
        return is_whole


def _typed(text: str, allowed: Types) -> str:
    if (read := as_json(text)) is None:
        return quoted(text)
    spelling, kind = read[0], type_of(read[1])
    if allowed and "string" not in allowed:
        return spelling
    fits = QUOTED in allowed if kind == "string" else kind in allowed or not allowed
    return spelling if fits else quoted(text)


Arguments = JsonArguments | LiteralArguments | TaggedArguments
