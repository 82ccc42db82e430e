"""The grammar of one tool's arguments, in a format that is not JSON.

Strings, keys and plain containers are written as the format has them. Every other value is left to
llguidance's JSON, which the parser reads in any of these formats.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from triolet.server.text.formats.arguments import LiteralArguments, TaggedArguments
from triolet.server.text.formats.parameters import (
    branches,
    keywords,
    listed,
    needs_quotes,
    outermost,
    properties_of,
    types_of,
)
from triolet.server.text.grammar.keywords import constraints_of
from triolet.server.text.grammar.parts import literal
from triolet.server.text.grammar.process import GrammarRefused
from triolet.server.text.grammar.rules import ANYTHING, Rules, either

_OBJECT = {"type", "properties", "required", "additionalProperties"}
_KINDS = "string", "number", "boolean", "null", "array", "object"
_PYTHON = {"true": "True", "false": "False", "null": "None"}
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
# What every format's parser reads as a key.
_ANY_KEY = r"""/[^\s\x00-\x1f<>"'\\(){}\[\],:=][^\x00-\x1f<>"'\\(){}\[\],:=]{0,254}/"""
_MOST_DEPTH = 32
_MOST_COUNT = 4096  # of a list's items; a larger bound is left to llguidance


def ignored_at_root(given: str, relaxed: str) -> list[str]:
    """Pointers to the root's keywords that an `ArgumentsWriter` does not enforce."""
    if all(keywords(each) <= _OBJECT for each in outermost(json.loads(relaxed))):
        return []
    return [f"#/{key}" for key in constraints_of(json.loads(given), ()) if key not in _OBJECT]


class ArgumentsWriter:
    def __init__(
        self, rules: Rules, syntax: LiteralArguments | TaggedArguments, schema: str, strict: bool
    ) -> None:
        self._rules = rules
        self._syntax = syntax
        self._root = json.loads(schema)
        self._strict = strict
        self._values: dict[str, str] = {}
        self._depth = 0

    def write(self, tool: str) -> str:
        syntax, wholes = self._syntax, outermost(self._root)
        if self._strict and (rest := set().union(*map(keywords, wholes)) - _OBJECT):
            cause = f"in this model's call format, {tool} cannot have {min(rest)} at its root"
            raise GrammarRefused(cause)
        if isinstance(syntax, TaggedArguments):
            gap = "" if syntax.opener[0].isspace() else r"/\n{1,2}/? "
            return gap + either(self._entries(each, self._tagged, "") for each in wholes)
        opener, closer = map(literal, syntax.brackets)
        return f"{opener} {either(self._keywords(each, syntax) for each in wholes)} {closer}"

    def _entries(self, schema: dict[str, Any], entry: Callable[[str, Any], str], comma: str) -> str:
        """Named ones in their order, and then any others that the schema allows."""
        rules, named = self._rules, properties_of(schema)
        others = schema.get("additionalProperties", True)
        given = schema.get("required")
        required = [key for key in given if isinstance(key, str)] if isinstance(given, list) else []
        named = named | {key: others for key in required if key not in named}
        keys, needed = [key for key in named if named[key] is not False], set(required)
        if isinstance(self._syntax, LiteralArguments) and self._syntax.sorts_keys:
            keys.sort(key=str.lower)
        first = later = ""  # what is left, if nothing has been written yet and if something has
        if others is not False:
            unnamed = f" & ~{either(map(literal, named))}" if named else ""
            one = rules.rule(entry(rules.terminal(_ANY_KEY + unnamed), others))
            later = f"({comma} {one})*"
            first = f"({one} {later})?"
        for key in reversed(keys):
            one = rules.rule(entry(literal(key), named[key]))
            if key in needed:
                first, later = f"{one} {later}", rules.rule(f"{comma} {one} {later}")
            else:
                first = rules.rule(either([f"{one} {later}", first]))
                later = rules.rule(f"({comma} {one})? {later}")
        return first

    def _json(self, schema: Any) -> str:
        """With what it refers to."""
        text = json.dumps(schema)
        if '"$ref"' in text:
            shared = {k: self._used(k, text) for k in ("$defs", "definitions") if k in self._root}
            text = json.dumps(schema | shared)
            if text.count('"$ref": "#') > sum(text.count(f'"$ref": "#/{key}/') for key in shared):
                whole = json.dumps({"allOf": [schema], "$defs": {"root": self._root}})
                text = whole.replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self._rules.json(text, self._strict)

    def _used(self, kind: str, text: str) -> Any:
        """The definitions that `text` leads to. Relaxing gives them these names."""
        given = self._root[kind]
        if kind != "$defs" or not all(re.fullmatch(r"d\d+", name) for name in given):
            return given
        used, pending = dict[str, Any](), [text]
        while pending:
            for name in re.findall(r'"#/\$defs/(d\d+)"', pending.pop()):
                if name in given and name not in used:
                    used[name] = given[name]
                    pending.append(json.dumps(given[name]))
        return used

    def _scalar(self, branch: dict[str, Any]) -> str:
        """Templates write Python's constants, and so their models do."""
        values = listed(branch)
        if values is None and keywords(branch) == {"type"}:
            values = _CONSTANTS.get(str(branch["type"]))
        if values and all(isinstance(each, bool | None) for each in values):
            words = [json.dumps(each) for each in values]
            return either(map(literal, [*words, *map(_PYTHON.__getitem__, words)]))
        return self._json(branch)

    def _split(self, schema: Any) -> list[dict[str, Any]]:
        """Its alternatives, so that each is all strings or has none, as far as that can be."""
        found: list[dict[str, Any]] = []
        for branch in branches(schema, self._root):
            if not keywords(branch):
                found += [{"type": kind} for kind in _KINDS]
            elif (values := listed(branch)) and len(types_of(branch)) > 1:
                strings = [each for each in values if isinstance(each, str)]
                others = [each for each in values if not isinstance(each, str)]
                found += [{"enum": each} for each in (strings, others) if each]
            else:
                found.append(branch)
        return found

    def _text(self, branch: dict[str, Any], closer: str, pad: str = "") -> str:
        """A bare string, and what closes it."""
        rules = self._rules
        if (values := listed(branch)) is not None:
            return rules.through(
                closer, either(literal(each + pad) for each in values), may_be_empty=not all(values)
            )
        least, most = branch.get("minLength", 0), branch.get("maxLength", "")
        if not (least or most != ""):
            return rules.through(closer, ANYTHING)
        if type(least) is not int or not (most == "" or type(most) is int):
            raise GrammarRefused("minLength and maxLength must be integers")
        text = f"/(?s:.{{{least},{most}}})/ {literal(pad) if pad else ''}"
        return rules.through(closer, f"({text})", may_be_empty=not (least or pad))

    def _tagged(self, key: str, schema: Any) -> str:
        rules, syntax = self._rules, self._syntax
        assert isinstance(syntax, TaggedArguments)
        (before, after), closer = syntax.padding, syntax.closer.strip()
        options = self._split(schema)
        is_quoted = needs_quotes(branches(schema, self._root))
        strings = [] if is_quoted else [each for each in options if types_of(each) == {"string"}]
        others = [each for each in options if each not in strings]
        is_free = any(keywords(each) == {"type"} for each in strings)

        def entry(opener: str, values: list[str]) -> list[str]:
            head = rules.pattern(opener.rstrip(), key=key, loose=True)
            pad = literal(before) if before else ""
            return [f"{head} {pad} {either(values)}"] * bool(values)

        texts = [self._text(each, closer, after) for each in strings]
        rest = []
        # Where one tag serves both, free text already allows every other value.
        if others and (syntax.other_opener or not is_free):
            value = either(
                self._value(each, LiteralArguments())
                if syntax.prints_python and types_of(each) <= {"array", "object"} and not is_quoted
                else self._scalar(each)
                for each in others
            )
            rest = [f"{value} {rules.pattern(syntax.closer, loose=True)}"]
        if syntax.other_opener:
            return either([*entry(syntax.opener, texts), *entry(syntax.other_opener, rest)])
        return either(entry(syntax.opener, texts + rest))

    def _keywords(self, schema: dict[str, Any], syntax: LiteralArguments) -> str:
        def entry(key: str, value: Any) -> str:
            return f"{key} {literal(syntax.assign)} {self._value(value, syntax)}"

        return self._entries(schema, entry, '"," " "?')

    def _dictionary(self, schema: dict[str, Any], syntax: LiteralArguments) -> str:
        def entry(key: str, value: Any) -> str:
            quoted = either(f"{quote} {key} {quote}" for quote in map(literal, "'\""))
            return f'{quoted} ":" " "? {self._value(value, syntax)}'

        return self._entries(schema, entry, '"," " "?')

    def _value(self, schema: Any, syntax: LiteralArguments) -> str:
        if (name := self._values.get(key := json.dumps(schema))) is None:
            if self._depth > _MOST_DEPTH:
                return self._json(schema)
            name = self._values[key] = self._rules.reserve()
            self._depth += 1
            options = [self._branch(each, syntax) for each in self._split(schema)]
            self._depth -= 1
            self._rules.define(name, either(options))
        return name

    def _branch(self, branch: dict[str, Any], syntax: LiteralArguments) -> str:
        rules, types, used = self._rules, types_of(branch), keywords(branch)
        if types == {"string"} and not needs_quotes([branch]):
            if syntax.raw_quote:
                return f"{rules.pattern(syntax.raw_quote)} {self._text(branch, syntax.raw_quote)}"
            single = [r"/'([^'\\\n]|\\.)*'/"] * (used == {"type"})
            plain = [each for each in listed(branch) or () if not {"'", "\\"} & set(each)]
            return either([self._json(branch), *single, *(literal(f"'{v}'") for v in plain)])
        if types == {"object"} and used <= _OBJECT:
            write = self._keywords if syntax.raw_quote else self._dictionary
            return f'"{{" {write(branch, syntax)} "}}"'
        if types == {"array"} and (items := self._items(branch, syntax)):
            return f'"[" {items} "]"'
        return self._scalar(branch)

    def _items(self, branch: dict[str, Any], syntax: LiteralArguments) -> str:
        least, most = branch.get("minItems", 0), branch.get("maxItems", _MOST_COUNT)
        is_simple = keywords(branch) <= {"type", "items", "minItems", "maxItems"}
        is_counted = type(least) is type(most) is int and 0 <= least <= most <= _MOST_COUNT
        if not (is_simple and is_counted and most and isinstance(branch.get("items", {}), dict)):
            return ""
        item = self._value(branch.get("items", {}), syntax)
        bounds = f"{max(0, least - 1)},{most - 1 if 'maxItems' in branch else ''}"
        more = "" if most == 1 else f'("," " "? {item}){{{bounds}}}'
        return f"({item} {more}){'' if least else '?'}"
