"""Writes the llguidance grammar of a reply: reasoning first, then an answer or tool calls."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from triolet.server.text.call_formats import PYTHON_TAG, CallFormat, Thinking
from triolet.server.text.formats.arguments import JsonArguments
from triolet.server.text.formats.patterns import ANY, NAME
from triolet.server.text.formats.reply_format import PLAIN, ReplyFormat
from triolet.server.text.grammar.arguments import ArgumentsWriter
from triolet.server.text.grammar.parts import answer_part, literal
from triolet.server.text.grammar.rules import (
    ANYTHING,
    SOMETHING,
    Rules,
    check_size,
    either,
    lacking,
)
from triolet.server.text.tools import AllowedCalls, Tool


class _Writer:
    def __init__(self, reply_format: ReplyFormat, token_of: Callable[[str], int | None]) -> None:
        self.rules = Rules((*reply_format.markers, PYTHON_TAG), token_of)
        self._format = reply_format
        self._arguments: dict[tuple[str, bool], str] = {}  # tools that are not enforced share one

    def thought(self, thinking: Thinking) -> str:
        rules, opener, closer = self.rules, thinking.opener.strip(), thinking.closer.strip()
        gap = r"/\n{1,2}/?"
        if thinking.begun:
            return f"{rules.through(closer)} {gap}"
        if rules.has_token(opener) or self._format.wrapping is not None:
            lead = rules.pattern(thinking.opener[: thinking.opener.index(opener)], loose=True)
            return f"({lead} {rules.pattern(opener)} {rules.through(closer)} {gap})?"
        # Free text may come in its place, and the lexer must be able to follow both at once.
        text = rf"(/\n{{0,2}}/ {literal(opener)} {ANYTHING})"
        return f"({rules.through(closer, text, may_be_empty=False)} {gap})?"

    def wrapped(self, text: str) -> str:
        if (wrapping := self._format.wrapping) is None:
            return text
        closer = self.rules.pattern(wrapping.closer)
        return f"{self._text_opener()} {text} {either([f'{closer} {self._resumer()}', ''])}"

    def _resumer(self) -> str:
        wrapping = self._format.wrapping
        return either([self.rules.pattern(wrapping.resumer if wrapping else ""), ""])

    def _text_opener(self) -> str:
        if (wrapping := self._format.wrapping) is None or wrapping.begun:
            return ""
        return either(self.rules.pattern(each, loose=True) for each in wrapping.openers)

    def calls(self, calls: AllowedCalls, answer: str | None) -> str:
        rules, format = self.rules, calls.format
        call = rules.rule(" | ".join(self._call(calls, tool) for tool in calls.tools))
        more = ""
        if calls.parallel and format.between is not None:
            between, found, next_call = format.between.partition(format.opener or "\0")
            if found and between[-1:].strip():  # a model may start each call on a new line
                between += "\n"
            more = f"({rules.pattern(between + found + next_call, loose=True)} {call})*"
        ending = f"{more} {rules.pattern(format.after, loose=True)}"
        whole = f"{rules.pattern(format.before, loose=True)} {call} {ending}"
        if format.bare and rules.is_token(PYTHON_TAG):
            whole = f"{rules.pattern(PYTHON_TAG)}? {whole}"
        if calls.required:
            return whole
        if answer is not None:
            return either([self.wrapped(answer), whole])
        if format.bare:
            opener = "".join(format.head.partition(":")[:2])  # the brace and the first key
            rest = either(self._call(calls, tool, opener) for tool in calls.tools)
        else:
            opener = format.opener
            remainder = format.before.partition(opener)[2] if opener else ""
            rest = f"{rules.pattern(remainder, loose=True)} {call}"
        return self._text_or_calls(format, whole, opener, f"{rest} {ending}")

    def _text_or_calls(self, format: CallFormat, whole: str, opener: str, rest: str) -> str:
        """`rest` is what follows `opener`, if calls can begin in the middle of text."""
        rules, thinking, wrapping = self.rules, self._format.thinking, self._format.wrapping
        closer = wrapping.closer if wrapping else ""
        free = f"{ANYTHING}{lacking([opener, closer])}"
        starts = [thinking.opener.strip()] if thinking and not thinking.begun else []
        if format.bare:
            # The parser would take these for a call too.
            free += (
                rf' & ~({ANYTHING} /\{{[\s,]*"(name|type|arguments|parameters)"\s*:/ {ANYTHING})'
            )
        elif not opener and wrapping is None and format.before.strip():
            starts.append(format.before.strip())
        free += "".join(rf" & ~(/\s*/ {literal(start)} {ANYTHING})" for start in starts)
        text = f"{rules.terminal(f'{free} & {SOMETHING}')}?"
        options = [text]
        if opener:
            options.append(f"{rules.through(opener, f'({free})')} {rest}")
        if format.bare and rules.is_token(PYTHON_TAG):
            options.append(f"{text} {rules.pattern(PYTHON_TAG)} {rules.pattern(opener)} {rest}")
        if wrapping is None:
            return either(options if opener else [text, whole])
        if closer:
            options.append(f"{rules.through(closer, f'({free})')} {self._resumer()} ({whole})?")
        return either([f"{self._text_opener()} {either(options)}", whole])

    def _call(self, calls: AllowedCalls, tool: Tool, written: str = "") -> str:
        rules, format = self.rules, calls.format
        schema = tool.schema if tool.strict or calls.required else '{"type": "object"}'
        if isinstance(format.arguments, JsonArguments):
            arguments = rules.json(schema, tool.strict)
        elif (arguments := self._arguments.get((schema, tool.strict), "")) == "":
            writer = ArgumentsWriter(rules, format.arguments, schema, tool.strict)
            arguments = self._arguments[schema, tool.strict] = rules.rule(writer.write(tool.name))
        # All tools share the text around a name, which Harmony has twenty ways to write.
        endings: dict[str, list[str]] = {}
        for each in (format.head, *format.other_heads):
            lead, _, ending = each.removeprefix(written).partition(NAME)
            endings.setdefault(lead, []).append(rules.pattern(ending, name=tool.name))
        heads = [
            f"{rules.rule(rules.pattern(lead))} {literal(tool.name)} {rules.rule(either(each))}"
            for lead, each in endings.items()
        ]
        tail = rules.pattern(format.tail, loose=True)
        if format.keys is not None and ANY in format.tail:
            tail = either([tail, '"}"'])  # the id is optional
        return f"{either(heads)} {arguments} {tail}"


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
        answer = None if structure is None else writer.rules.part(answer_part(structure))
        if reply_format.calls is not None:
            body = writer.calls(reply_format.calls, answer)
        else:
            body = writer.wrapped(answer or ANYTHING)
        thought = "" if reply_format.thinking is None else writer.thought(reply_format.thinking)
        lark = "\n".join([f"start: {thought} {body}", *writer.rules.lines])
        parts = [{"lark_grammar": lark}, *writer.rules.parts]
    check_size(len(grammar := json.dumps(parts)))
    return grammar
