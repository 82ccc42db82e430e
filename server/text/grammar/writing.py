"""Writes the llguidance grammar of a reply: reasoning first, then an answer or tool calls."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from triolet.server.common.json_limits import MAX_GRAMMAR_CHARACTERS
from triolet.server.text.grammar.parts import answer_part, literal, schema_part
from triolet.server.text.grammar.process import GrammarRefused
from triolet.server.text.template import PLAIN, ReplyFormat, Thinking
from triolet.server.text.tools import AllowedCalls, Tool

_ANY = "/(?s:.*)/"
_SOME = "/(?s:.+)/"


class _Writer:
    """`token_of` gives the id of a marker that is a token which no text can match."""

    def __init__(self, reply_format: ReplyFormat, token_of: Callable[[str], int | None]) -> None:
        self.rules: list[str] = []
        self.parts: list[dict[str, Any]] = []
        self._size = 0
        self._reply_format = reply_format
        self._token_of = token_of

    def part(self, grammar: dict[str, Any]) -> str:
        self.parts.append(grammar | {"name": f"part{len(self.parts)}"})
        return f"@{self.parts[-1]['name']}"

    def _marker(self, text: str) -> str:
        return literal(text) if (token := self._token_of(text)) is None else f"<[{token}]>"

    def _terminal(self, expression: str) -> str:
        self.rules.append(f"{(name := f'TEXT{len(self.rules)}')}: {expression}")
        return name

    def _without(self, marker: str, also: str = "") -> str:
        # The parser reads text, so a marker that is spelled out must count here as well.
        return self._terminal(f"{_SOME} & ~({_ANY} {literal(marker)} {_ANY}){also}")

    def _through(self, marker: str, before: str = "", also: str = "") -> str:
        """Any text, up to and including the first marker."""
        if self._token_of(marker) is not None:
            return f"{before} {self._without(marker, also)}? {self._marker(marker)}"
        text = self._terminal(f"({before} {_ANY} {literal(marker)}){also}")
        self.rules.append(f"{(name := f'through{len(self.rules)}')}[lazy]: {text}")
        return name

    def thought(self, thinking: Thinking) -> str:
        if thinking.begun:
            return f"{self._through(thinking.closer)} /\\n{{1,2}}/?"
        opener = self._marker(thinking.opener)
        if self._token_of(thinking.opener) is None and self._token_of(thinking.closer) is None:
            return f"({self._through(thinking.closer, before=opener)} /\\n{{1,2}}/?)?"
        return f"({opener} {self._through(thinking.closer)} /\\n{{1,2}}/?)?"

    def calls(self, calls: AllowedCalls, answer: str | None) -> str:
        format = calls.format
        self.rules.append(f"call: {' | '.join(self._call(calls, tool) for tool in calls.tools)}")
        opener = self._marker(format.opener)
        if format.listed:
            rest = '" "? "[" call (", " call)* "]"' if calls.parallel else '" "? "[" call "]"'
        elif format.bare:
            rest = 'call ("; " call)*' if calls.parallel else "call"
            opener = "" if self._token_of(format.opener) is None else f"{opener}?"
        else:
            one = f'"\\n"? call "\\n"? {self._marker(format.closer)}' if format.closer else "call"
            between = '"\\n"?' if format.closer else ""
            rest = f"{one} ({between} {opener} {one})*" if calls.parallel else one
        if calls.required:
            return f"{opener} {rest}"
        if answer is not None:
            return f"({answer} | {opener} {rest})"
        also = ""
        if (thinking := self._reply_format.thinking) is not None and not thinking.begun:
            also = f" & ~(/\\s*/ {literal(thinking.opener)} {_ANY})"
        if format.bare:
            start = f'/\\s*/ ("{{" | {literal(format.opener)})'
            return f"({self._terminal(f'{_SOME} & ~({start} {_ANY}){also}')}? | {opener} {rest})"
        text, lead = self._without(format.opener, also), self._through(format.opener, also=also)
        return f"({text}? | {lead} {rest})"

    def _call(self, calls: AllowedCalls, tool: Tool) -> str:
        format = calls.format
        schema = tool.schema if tool.strict or calls.required else '{"type": "object"}'
        self._size += len(schema)
        _check_size(self._size)
        arguments = self.part(schema_part(schema, lenient=not tool.strict))
        if format.after_name is not None:
            call_id, before = map(self._marker, format.after_name)
            return f"{literal(tool.name)} ({call_id} /[A-Za-z0-9]{{9}}/)? {before} {arguments}"
        head = literal(f'{{"name": "{tool.name}", "{format.arguments_key}": ')
        call_id = '/, "id": "[A-Za-z0-9]{9}"/?' if format.listed else ""
        return f'{head} {arguments} {call_id} "}}"'


def write_grammar(
    structure: Mapping[str, Any] | None,
    reply_format: ReplyFormat,
    token_of: Callable[[str], int | None],
) -> str:
    """A JSON array of llguidance's grammars, of which the first is the whole reply's."""
    if structure is not None and reply_format == PLAIN:
        parts = [answer_part(structure)]
    else:
        writer = _Writer(reply_format, token_of)
        body = None if structure is None else writer.part(answer_part(structure))
        if reply_format.calls is not None:
            body = writer.calls(reply_format.calls, body)
        thought = "" if reply_format.thinking is None else writer.thought(reply_format.thinking)
        lark = "\n".join([f"start: {thought} {body}", *writer.rules])
        parts = [{"lark_grammar": lark}, *writer.parts]
    _check_size(len(grammar := json.dumps(parts)))
    return grammar


def _check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise GrammarRefused(f"the grammar has more than {MAX_GRAMMAR_CHARACTERS} characters")
