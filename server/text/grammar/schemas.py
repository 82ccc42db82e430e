"""Swaps a request's JSON Schemas for the ones that its grammar will enforce."""

import json
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import attrs

from triolet.server.common.json_limits import MAX_GRAMMAR_CHARACTERS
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
    off_loop: Callable[[Callable[[], str]], Awaitable[str]],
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
        relaxed += [name + each for each in pointers[: MAX_RELAXED + 1 - len(relaxed)]]
    if len(relaxed) > MAX_RELAXED:
        relaxed[-1] = MORE
    if "" in schemas:
        structure = {"json": schemas[""]}
    if calls is not None:
        tools = [attrs.evolve(t, schema=schemas.get(t.name, t.schema)) for t in calls.tools]
        reply_format = attrs.evolve(reply_format, calls=attrs.evolve(calls, tools=tuple(tools)))
    return Enforceable(structure, reply_format, tuple(relaxed))
