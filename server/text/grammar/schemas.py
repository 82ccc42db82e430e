"""Swaps a request's JSON Schemas for the ones that its grammar will enforce."""

import json
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import attrs

from triolet.server.common.json_limits import MAX_GRAMMAR_CHARACTERS
from triolet.server.text.formats.arguments import JsonArguments
from triolet.server.text.formats.parameters import parameter_types
from triolet.server.text.grammar.arguments import ignored_at_root
from triolet.server.text.grammar.compiler import GrammarCompiler
from triolet.server.text.grammar.process import GrammarRefused, SchemaRefused
from triolet.server.text.template import ReplyFormat

MAX_RELAXED = 64  # that a request is told of. `MORE` stands for the rest.
MORE = "..."


@attrs.frozen
class Enforceable:
    structure: Mapping[str, Any] | None
    reply_format: ReplyFormat
    relaxed: tuple[str, ...]  # each a JSON Pointer to a keyword, after its tool's name if any


async def enforceable(
    structure: Mapping[str, Any] | None,
    reply_format: ReplyFormat,
    compiler: GrammarCompiler,
    off_loop: Callable[[Callable[[], Any]], Awaitable[Any]],
) -> Enforceable:
    given: dict[str, tuple[str, bool]] = {}  # by the tool's name, which for the answer is empty
    if structure is not None and "json" in structure:
        given[""] = structure["json"], structure.get("strict", False)
    if (calls := reply_format.calls) is not None:
        given |= {t.name: (t.schema, t.strict) for t in calls.tools if t.strict or calls.required}
    if not given:
        return Enforceable(structure, reply_format, ())
    if sum(len(schema) for schema, _ in given.values()) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarRefused(f"the grammar has more than {MAX_GRAMMAR_CHARACTERS} characters")
    job = {"schemas": list(given.values()), "room": MAX_GRAMMAR_CHARACTERS, "most": MAX_RELAXED + 1}
    try:
        results = await compiler.relax(await off_loop(partial(json.dumps, job)), len(given))
    except SchemaRefused as error:
        if name := list(given)[error.index]:
            raise GrammarRefused(f"in the tool {name}, {error}") from None
        raise
    schemas, relaxed = {}, list[str]()
    for name, (schemas[name], pointers) in zip(given, results, strict=True):
        if name and calls is not None and not isinstance(calls.format.arguments, JsonArguments):
            ignored = await off_loop(partial(ignored_at_root, given[name][0], schemas[name]))
            pointers = list(dict.fromkeys([*pointers, *ignored]))
        relaxed += [name + each for each in pointers[: MAX_RELAXED + 1 - len(relaxed)]]
    if len(relaxed) > MAX_RELAXED:
        relaxed[-1] = MORE
    if "" in schemas:
        structure = {"json": schemas[""]}
    reply_format = await off_loop(partial(_with_schemas, reply_format, schemas))
    return Enforceable(structure, reply_format, tuple(relaxed))


def _with_schemas(reply_format: ReplyFormat, schemas: Mapping[str, str]) -> ReplyFormat:
    """The parser must take a value's type from the schema that the grammar holds it to."""
    if (calls := reply_format.calls) is None:
        return reply_format
    tools = tuple(attrs.evolve(t, schema=schemas.get(t.name, t.schema)) for t in calls.tools)
    types = {
        name: parameter_types(schemas[name], is_enforced=True) if name in schemas else given
        for name, given in reply_format.types.items()
    }
    return attrs.evolve(reply_format, calls=attrs.evolve(calls, tools=tools), types=types)
