"""Collects the rules of a Lark grammar for llguidance, and the grammars that it refers to."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from triolet.server.common.json_limits import MAX_GRAMMAR_CHARACTERS
from triolet.server.common.threads import check_cancelled
from triolet.server.text.formats.patterns import ANY, KEY, NAME, split
from triolet.server.text.grammar.parts import literal, schema_part
from triolet.server.text.grammar.process import GrammarRefused

ANYTHING = "/(?s:.*)/"
SOMETHING = "/(?s:.+)/"
NOTHING = '""'


def check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise GrammarRefused(f"the grammar has more than {MAX_GRAMMAR_CHARACTERS} characters")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(option.strip() or NOTHING for option in options)})"


def lacking(markers: Iterable[str]) -> str:
    """To follow a terminal. The parser reads text, so a marker that is spelled out counts too."""
    return "".join(f" & ~({ANYTHING} {literal(each)} {ANYTHING})" for each in markers if each)


class Rules:
    """`token_of` gives the id of a marker that is a token which no text can match."""

    def __init__(self, markers: Iterable[str], token_of: Callable[[str], int | None]) -> None:
        self.lines: list[str] = []
        self.parts: list[dict[str, Any]] = []
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0
        self._tokens = {each: token for each in markers if (token := token_of(each)) is not None}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _count(self, text: str) -> None:
        check_cancelled()
        self._size += len(text)
        check_size(self._size)

    def part(self, grammar: dict[str, Any]) -> str:
        self.parts.append(grammar | {"name": f"part{len(self.parts)}"})
        return f"@{self.parts[-1]['name']}"

    def json(self, schema: str, strict: bool) -> str:
        if (key := (f"json {strict}", schema)) not in self._names:
            self._count(schema)
            self._names[key] = self.part(schema_part(schema, lenient=not strict))
        return self._names[key]

    def reserve(self) -> str:
        """A name for a rule that refers to itself."""
        self.lines.append("")
        return f"rule{len(self.lines)}"

    def define(self, name: str, expression: str) -> None:
        self._count(expression)
        self.lines.append(f"{name}: {expression.strip() or NOTHING}")

    def _named(self, kind: str, expression: str, options: str = "") -> str:
        if (kind, expression) not in self._names:
            self._names[kind, expression] = name = f"{kind}{len(self.lines)}"
            self.define(name + options, expression)
        return self._names[kind, expression]

    def rule(self, expression: str) -> str:
        return self._named("group", expression)

    def terminal(self, expression: str) -> str:
        return self._named("TEXT", expression)

    def pattern(self, pattern: str, *, name: str = "", key: str = "", loose: bool = False) -> str:
        """`key` is an expression. If `loose`, spaces may be left out."""
        holes = {NAME: literal(name), KEY: key, ANY: "/[A-Za-z0-9_]{1,40}/"}
        written = []
        for piece in self._token.split(pattern):
            if piece in self._tokens:
                written.append(f"<[{self._tokens[piece]}]>")
                continue
            # One at a time: the lexer cannot go back into a longer text that fails to match.
            for atom in split(piece):
                is_loose = loose and atom.isspace()
                space = f"/[ \\n]{{1,{max(2, len(atom))}}}/?"
                written.append(space if is_loose else holes.get(atom) or literal(atom))
        return " ".join(written)

    def through(self, marker: str, text: str = ANYTHING, *, may_be_empty: bool = True) -> str:
        """The terminal `text`, and the marker, which must not be in it."""
        lead, *rest = self._token.split(marker, maxsplit=1)
        body = f"({text}{lacking([marker])})"
        if not rest:
            return self._named("through", self.terminal(f"{body} {literal(marker)}"), "[lazy]")
        if lead:
            return f"{self.terminal(f'{body} {literal(lead)}')} {self.pattern(''.join(rest))}"
        optional = "?" if may_be_empty else ""
        return f"{self.terminal(f'{body} & {SOMETHING}')}{optional} {self.pattern(marker)}"

    def is_token(self, text: str) -> bool:
        return text in self._tokens

    def has_token(self, text: str) -> bool:
        return bool(self._token.search(text))
