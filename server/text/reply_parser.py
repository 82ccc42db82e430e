"""Splits a reply into reasoning, text and tool calls as it comes.

The parser is one generator that yields when it needs more text. It decides nothing on what has
not arrived, so where the text was cut makes no difference to the result.
"""

import json
import secrets
from collections.abc import Callable, Generator
from typing import TypeVar

from triolet.server.common.output import ToolCall
from triolet.server.text.detokenizer import start_of_partial
from triolet.server.text.template import ReplyFormat, Thinking
from triolet.server.text.tools import AllowedCalls

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = " \t\r\n"
_ARGUMENT_KEYS = ("arguments", "parameters")
_LONGEST_NAME = 256


class _Cursor:
    """Text that is still arriving. What has been read stays until it is cut off."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def cut(self) -> str:
        read, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        return read

    def peek(self) -> Reading[str]:
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip(self, characters: str = _SPACE) -> Reading[None]:
        while (char := (yield from self.peek())) and char in characters:
            self.at = len(self.text) - len(self.text[self.at :].lstrip(characters))

    def take(self, marker: str) -> Reading[bool]:
        """Read the marker and any space before it, or else nothing."""
        start = self.at
        yield from self.skip()
        while not self.text.startswith(marker, self.at):
            if self.ended or not marker.startswith(self.text[self.at : self.at + len(marker)]):
                self.at = start
                return False
            yield
        self.at += len(marker)
        return True

    def pass_on(self, emit: Callable[[str], None], marker: str | None = None) -> Reading[bool]:
        """Emit all up to the marker and the space before it, or up to the end if none comes."""
        spaces: list[str] = []  # set aside, so that a long run of them is not read again and again
        while marker is None or marker not in self.text:
            waiting = None if self.ended else marker
            self.at = start_of_partial(self.text, waiting) if waiting else len(self.text)
            read = self.cut()
            if (certain := read.rstrip(_SPACE) if waiting else read) or not waiting:
                emit("".join([*spaces, certain]))
                spaces.clear()
            spaces.append(read[len(certain) :])
            if self.ended:
                return False
            yield
        self.text = "".join([*spaces, self.text])
        self.at = len(self.text[: self.text.index(marker)].rstrip(_SPACE))
        emit(self.cut())
        return True

    def value(self, emit: Callable[[str], None] | None = None) -> Reading[bool]:
        """Read one JSON value, by its brackets and quotes alone. False if it breaks off."""
        depth, in_string, escaped = 0, False, False
        while char := (yield from self.peek()):
            if not in_string and (char == "<" or (depth == 0 and char in ",}]" + _SPACE)):
                return depth == 0
            self.at += 1
            if emit is not None:
                emit(char)
                self.cut()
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
        start = self.at
        return self.text[start : self.at] if (yield from self.value()) else ""


class ReplyParser:
    """`feed` it a reply's text, and `take` the reasoning, text and tool calls that are certain."""

    def __init__(self, reply_format: ReplyFormat, structured: bool) -> None:
        self.thinking = False
        self.called = False  # there was a call, and the last one was written to its end
        self.afterword = ""  # text that followed a call; it is held so that the order is fixed
        self._structured = structured
        self._cursor = _Cursor()
        self._reasoning = self._text = ""
        self._pieces: list[ToolCall] = []
        self._count = 0
        self._reading = self._reply(reply_format)
        next(self._reading, None)

    def feed(self, text: str, *, last: bool = False) -> None:
        self._cursor.text += text
        self._cursor.ended = last
        next(self._reading, None)

    def take(self) -> tuple[str, str, tuple[ToolCall, ...]]:
        """The reasoning, text and pieces of calls that have become certain since the last time."""
        taken = self._reasoning, self._text, tuple(self._pieces)
        self._reasoning = self._text = ""
        self._pieces.clear()
        return taken

    def _add_reasoning(self, text: str) -> None:
        self._reasoning += text

    def _add_text(self, text: str) -> None:
        if self._count:
            self.afterword += text
        else:
            self._text += text

    def _open_call(self, name: str) -> None:
        self._pieces.append(ToolCall(self._count, f"call_{secrets.token_hex(12)}", name, ""))
        self._count += 1
        self.called = False

    def _add_arguments(self, text: str) -> None:
        if self._pieces:
            last = self._pieces[-1]
            self._pieces[-1] = ToolCall(last.index, last.id, last.name, last.arguments + text)
        else:
            self._pieces.append(ToolCall(self._count - 1, "", "", text))

    def _reply(self, reply_format: ReplyFormat) -> Reading[None]:
        cursor, calls = self._cursor, reply_format.calls
        if reply_format.thinking is not None:
            yield from self._thought(reply_format.thinking)
        if calls is not None and (calls.format.bare or self._structured):
            # Inside an answer, what looks like a call is part of the answer.
            while (yield from self._calls(calls)):
                pass
        elif calls is not None:
            while (yield from cursor.pass_on(self._add_text, calls.format.opener)):
                yield from self._calls(calls)
        yield from cursor.pass_on(self._add_text)
        if self.afterword.isspace():
            self.afterword = ""

    def _thought(self, thinking: Thinking) -> Reading[None]:
        cursor = self._cursor
        if not thinking.begun and not (yield from cursor.take(thinking.opener)):
            return
        self.thinking = True
        yield from cursor.skip("\n")
        cursor.cut()
        yield from cursor.pass_on(self._add_reasoning, thinking.closer)
        yield from cursor.take(thinking.closer)
        self.thinking = False
        yield from cursor.skip("\n")
        cursor.cut()

    def _calls(self, calls: AllowedCalls) -> Reading[bool]:
        """Read what one opener begins. What turns out to be no call is given back as text."""
        cursor, format, before = self._cursor, calls.format, self._count
        if not (yield from cursor.take(format.opener)) and not format.bare:
            return False
        if format.after_name is not None:
            yield from self._named_call(*format.after_name)
        else:
            listed = format.listed and (yield from cursor.take("["))
            while (yield from self._object_call(calls)) and listed:
                if (yield from cursor.take("]")) or not (yield from cursor.take(",")):
                    cursor.cut()
                    break
        if self._count > before and (yield from cursor.take(format.closer or ";")):
            cursor.cut()
        self._add_text(cursor.cut())
        return self._count > before

    def _named_call(self, id_marker: str, arguments_marker: str) -> Reading[None]:
        cursor = self._cursor
        name = yield from self._word()
        if (yield from cursor.take(id_marker)):
            yield from self._word()
        if name and (yield from cursor.take(arguments_marker)):
            self._open_call(name)
            yield from cursor.skip()
            cursor.cut()
            self.called = yield from cursor.value(self._add_arguments)

    def _word(self) -> Reading[str]:
        cursor = self._cursor
        yield from cursor.skip()
        start = cursor.at
        while cursor.at - start < _LONGEST_NAME and (yield from cursor.peek()) not in "[" + _SPACE:
            cursor.at += 1
        return cursor.text[start : cursor.at]

    def _object_call(self, calls: AllowedCalls) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}` in any order. Arguments stream after a name."""
        cursor, bare = self._cursor, calls.format.bare
        name: str | None = None
        early: str | None = None  # arguments that could not be streamed
        opened = closed = False
        more = yield from cursor.take("{")
        while more and not (closed := (yield from cursor.take("}"))):
            yield from cursor.skip(_SPACE + ",")
            if (yield from cursor.peek()) != '"':
                break
            key = _string((yield from cursor.raw_value()))
            if not (yield from cursor.take(":")):
                break
            if bare and not opened and key not in ("name", "type", *_ARGUMENT_KEYS):
                return False
            yield from cursor.skip()
            if key in _ARGUMENT_KEYS and name and not opened and (yield from cursor.peek()) == "{":
                self._open_call(name)
                opened = True
                cursor.cut()
                more = self.called = yield from cursor.value(self._add_arguments)
            elif not (raw := (yield from cursor.raw_value())):
                break
            elif key == "name" and name is None:
                name = _string(raw)
                if bare and not any(tool.name == name for tool in calls.tools):
                    return False
            elif key in _ARGUMENT_KEYS:
                early = "{}" if raw == "null" else _string(raw) or raw  # some models quote them
        if not opened and name and (early or (closed and not bare)):
            self._open_call(name)
            self._add_arguments(early or "{}")
            opened = self.called = True
        if opened:
            cursor.cut()
        return opened


def _string(raw: str) -> str | None:
    try:
        return json.loads(raw).encode().decode() if raw.startswith('"') else None
    except ValueError:  # a lone surrogate is one too
        return None
