"""Splits a reply into reasoning, text and tool calls as it comes.

The parser is one generator that yields when it needs more text. It decides nothing on what has
not arrived, so where the text was cut makes no difference to the result.
"""

import json
import secrets

from triolet.server.common.output import ToolCall
from triolet.server.text.call_formats import PYTHON_TAG, CallFormat, Thinking
from triolet.server.text.formats.arguments import TaggedArguments
from triolet.server.text.formats.cursor import Cursor, Reading
from triolet.server.text.formats.patterns import MARKER, SPACE, atoms
from triolet.server.text.formats.reply_format import ReplyFormat

_ARGUMENT_KEYS = ("arguments", "parameters")


class ReplyParser:
    """`feed` it a reply's text, and `take` the reasoning, text and tool calls that are certain."""

    def __init__(self, reply_format: ReplyFormat, structured: bool) -> None:
        self.thinking = False
        self.called = False  # there was a call, and the last one was written to its end
        self._format = reply_format
        self._structured = structured
        self._cursor = Cursor()
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._afterword: list[str] = []
        self._pieces: list[tuple[int, str, str, list[str]]] = []
        self._count = 0
        self._reading = self._reply()
        next(self._reading, None)

    @property
    def afterword(self) -> str:
        """Text that followed a call. It is held to the end, so that the order is fixed."""
        text = "".join(self._afterword)
        return "" if text.isspace() else text

    def feed(self, text: str, *, last: bool = False) -> None:
        self._cursor.text += text
        self._cursor.ended = last
        next(self._reading, None)
        self._cursor.shelve()

    def take(self) -> tuple[str, str, tuple[ToolCall, ...]]:
        """The reasoning, text and pieces of calls that have become certain since the last time."""
        calls = tuple(ToolCall(at, id, name, "".join(text)) for at, id, name, text in self._pieces)
        taken = "".join(self._reasoning), "".join(self._text), calls
        for each in (self._reasoning, self._text, self._pieces):
            each.clear()
        return taken

    def _add_text(self, text: str) -> None:
        (self._afterword if self._count else self._text).append(text)

    def _open_call(self, name: str) -> None:
        self._pieces.append((self._count, f"call_{secrets.token_hex(12)}", name, []))
        self._count += 1
        self.called = False
        self._cursor.cut()

    def _add_arguments(self, text: str) -> None:
        if text and not self._pieces:
            self._pieces.append((self._count - 1, "", "", []))
        if text:
            self._pieces[-1][3].append(text)

    def _reply(self) -> Reading[None]:
        thinking, wrapping = self._format.thinking, self._format.wrapping
        if thinking is not None:
            yield from self._thought(thinking, thinking.begun)
        while (yield from self._part()):
            if thinking is not None and wrapping is not None and not self._count:
                yield from self._thought(thinking, begun=False)

    def _thought(self, thinking: Thinking, begun: bool) -> Reading[None]:
        cursor, closer = self._cursor, thinking.closer.strip()
        if not begun and not (yield from cursor.take(thinking.opener.strip())):
            # Some models mark that they did not think by the closer alone.
            if (yield from cursor.take(closer)):
                yield from cursor.skip("\n")
                cursor.cut()
            return
        self.thinking = True
        yield from cursor.skip("\n")
        cursor.cut()
        yield from cursor.pass_on(self._reasoning.append, closer)
        yield from cursor.take(closer)
        self.thinking = False
        yield from cursor.skip("\n")
        cursor.cut()

    def _part(self) -> Reading[bool]:
        """Calls and text, to the reply's end or the closer of wrapped text. True for the latter."""
        cursor, wrapping = self._cursor, self._format.wrapping
        format = self._format.calls.format if self._format.calls else None
        while format is not None and (yield from self._calls(format)):
            pass
        for opener in wrapping.openers if wrapping else ():
            if (yield from cursor.sees(opener)) and (yield from self._take_whole(opener)):
                cursor.cut()
                break
        closers = (wrapping.closer,) if wrapping and wrapping.closer else ()
        openers: tuple[str, ...] = ()
        # Inside an answer, what looks like a call is part of the answer.
        if format is not None and not self._structured:
            openers = ("{", PYTHON_TAG) if format.bare else (format.opener,) * bool(format.opener)
        while (yield from cursor.pass_on(self._add_text, *closers, *openers)):
            if wrapping and closers and (yield from cursor.take(wrapping.closer)):
                yield from cursor.match(wrapping.resumer)
                cursor.cut()
                return True
            if format is not None:
                yield from self._calls(format, gives_back=True)
        return False

    def _take_whole(self, opener: str) -> Reading[bool]:
        """An opener that is a plain word must not be the start of a longer one."""
        cursor = self._cursor
        if not MARKER.search(opener):
            return (yield from cursor.take(opener.lstrip()))
        yield from cursor.match(opener)
        yield from cursor.exactly(opener[len(opener.rstrip()) :])
        return True

    def _calls(self, format: CallFormat, gives_back: bool = False) -> Reading[bool]:
        """Read what one opener begins. If it is no call, it is left unread, or given as text."""
        cursor = self._cursor
        if format.bare:
            yield from cursor.take(PYTHON_TAG)
        begins = (yield from cursor.match(format.before)) is not None
        if not (begins and (yield from self._call(format))):
            if not gives_back:
                cursor.rewind(0)
                return False
            if not cursor.place:
                yield from cursor.take(format.opener)
            self._add_text(cursor.cut())
            return False
        while format.between is not None and (yield from cursor.match(format.between)) is not None:
            if not (yield from self._call(format)):
                cursor.rewind(0)
                break
        yield from cursor.match(format.after, partly=True)
        yield from cursor.match(format.end_token)
        cursor.cut()
        return True

    def _call(self, format: CallFormat) -> Reading[bool]:
        if format.keys is not None:
            return (yield from self._object_call(*format.keys, format.bare))
        cursor, start = self._cursor, self._cursor.place
        for head in (format.head, *format.other_heads):
            name = yield from cursor.match(head)
            is_marked = format.opener or MARKER.search(head)
            if name and (is_marked or self._is_tool(name)) and (yield from self._goes_on(format)):
                self._open_call(name)
                types = self._format.types.get(name, {})
                self.called = yield from format.arguments.read(cursor, self._add_arguments, types)
                yield from cursor.match(format.tail, partly=True)
                cursor.cut()
                return True
            cursor.rewind(start)
        return False

    def _goes_on(self, format: CallFormat) -> Reading[bool]:
        """Whether arguments follow a name, or the end of a call that has none."""
        starts = [format.arguments.start]
        if isinstance(format.arguments, TaggedArguments):
            starts.append(" ".join(atoms(format.tail + format.after)[:1]))
        for start in starts:
            if (yield from self._cursor.sees(start)):
                return True
        return False

    def _is_tool(self, name: str | None) -> bool:
        calls = self._format.calls
        return calls is not None and any(tool.name == name for tool in calls.tools)

    def _object_call(self, name_key: str, arguments_key: str, bare: bool) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}` in any order. Arguments stream after a name."""
        cursor, argument_keys = self._cursor, (arguments_key, *_ARGUMENT_KEYS)
        name: str | None = None
        early: str | None = None  # arguments that could not be streamed
        opened = closed = False
        more = yield from cursor.take("{")
        while more and not (closed := (yield from cursor.take("}"))):
            yield from cursor.skip(SPACE + ",")
            if (yield from cursor.peek()) != '"':
                break
            key = _string((yield from cursor.raw_value()))
            if not (yield from cursor.take(":")):
                break
            if bare and not opened and key not in (name_key, "type", *argument_keys):
                return False
            yield from cursor.skip()
            if key in argument_keys and name and not opened and (yield from cursor.peek()) == "{":
                self._open_call(name)
                opened = True
                more = self.called = yield from cursor.value(self._add_arguments)
            elif not (raw := (yield from cursor.raw_value())):
                break
            elif key == name_key and name is None:
                name = _string(raw)
                if bare and not self._is_tool(name):
                    return False
            elif key in argument_keys:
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
