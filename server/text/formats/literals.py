"""Turns values as Python or Gemma 4 writes them into JSON, as they arrive."""

import json
import re

from triolet.server.text.formats.cursor import Cursor, Emit, Reading
from triolet.server.text.formats.patterns import SPACE

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPES = dict(zip("ntrbf\\'\"/\n", [*"\n\t\r\b\f\\'\"/", ""], strict=True))
_VALUE_LETTER, _KEY_LETTER = r"""[^][(){}<,:='"\n]""", r"""[^(){}<,:='"\n]"""
_DIGITS = {"x": 2, "u": 4, "U": 8}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read_literal(cursor: Cursor, emit: Emit, raw_quote: str = "") -> Reading[bool]:
    """From an opening bracket to its closing one. Outermost round ones hold keyword arguments.
    Nothing is escaped between two of `raw_quote`. False if the value breaks off."""
    closers: list[str] = []
    comma = ""  # held back, since one may trail
    char = ""
    while True:
        at_key = char in ("(", "{", ",") and closers[-1] == "}"
        yield from cursor.skip()
        cursor.cut()
        char = yield from cursor.peek()
        is_raw = bool(raw_quote) and (yield from cursor.exactly(raw_quote))
        if not is_raw and char in ("", "<"):
            return False
        if char not in ",)]}":
            emit(comma)
        comma = ""
        if is_raw:
            cursor.cut()
            emit('"')
            yield from cursor.pass_on(lambda text: emit(quoted(text)[1:-1]), raw_quote, spaces="")
            if not (yield from cursor.exactly(raw_quote)):
                return False
            emit('"')
        elif word := (yield from cursor.word(_KEY_LETTER if at_key else _VALUE_LETTER)).strip():
            is_key = (yield from cursor.peek()) in (":", "=")
            value = _CONSTANTS.get(word, word)
            emit(value if not is_key and _SCALAR.fullmatch(value) else quoted(word))
        elif (char := (yield from cursor.next())) in ("'", '"'):
            if not (yield from _string(cursor, emit, char)):
                return False
        elif char in ("(", "[", "{"):
            pair = "{}" if char == "{" or (char == "(" and not closers) else "[]"
            emit(pair[0])
            closers.append(pair[1])
        elif char in (")", "]", "}") and closers:
            emit(closers.pop())
        elif char == ",":
            comma = ", "
        elif char in (":", "="):
            emit(": ")
        if not closers:
            cursor.cut()
            return True


def _string(cursor: Cursor, emit: Emit, quote: str) -> Reading[bool]:
    emit('"')
    while char := (yield from cursor.next()):
        if char == "\\":
            emit((yield from _escape(cursor)))
        elif char == quote and (quote == '"' or (yield from _ends_value(cursor))):
            emit('"')
            return True
        else:
            emit(quoted(char)[1:-1])
        cursor.cut()
    cursor.cut()
    return False


def _ends_value(cursor: Cursor) -> Reading[bool]:
    """Some templates leave an apostrophe unescaped, and so their models do."""
    start = cursor.place
    yield from cursor.skip(SPACE)
    following = yield from cursor.peek()
    cursor.rewind(start)
    return following in ",:)]}"


def _escape(cursor: Cursor) -> Reading[str]:
    kind, digits = (yield from cursor.next()), ""
    while len(digits) < _DIGITS.get(kind, 0) and re.match(
        "[0-9a-fA-F]", (yield from cursor.peek())
    ):
        digits += yield from cursor.next()
    if len(digits) == _DIGITS.get(kind) and (code := int(digits, 16)) < 0x110000:
        return json.dumps(chr(code))[1:-1]  # as an escape, since it may be half of a pair
    return quoted(_ESCAPES.get(kind, f"\\{kind}{digits}"))[1:-1]


def as_json(text: str) -> tuple[str, object] | None:
    """A whole value in JSON's or Python's spelling: its JSON, and what that stands for."""
    text = text.strip()
    if (value := _loaded(_CONSTANTS.get(text, text))) or not text.startswith(("[", "{")):
        return value
    cursor, pieces = Cursor(), list[str]()
    cursor.text, cursor.ended = text, True
    next(read_literal(cursor, pieces.append), None)
    cursor.shelve()
    return None if cursor.text else _loaded("".join(pieces))


def _loaded(text: str) -> tuple[str, object] | None:
    try:
        return text, json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None


def _refuse(constant: str) -> None:
    raise ValueError(constant)
