"""The parts of a grammar that a request gives: a schema, a regex, choices or a grammar."""

import json
from collections.abc import Mapping
from typing import Any

# Enough for indented JSON. Left unbounded, a small model can write spaces until it is cut off.
WHITESPACE = r" |\n[ \t]{0,16}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def schema_part(text: str, lenient: bool = False) -> dict[str, Any]:
    schema = json.loads(text)
    if not isinstance(schema, dict):
        schema = {"allOf": [schema]}
    options = {"whitespace_pattern": WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
    return {"json_schema": schema | {"x-guidance": options}}


def answer_part(structure: Mapping[str, Any]) -> dict[str, Any]:
    """What is left to convert to Lark is converted in the grammar's own process."""
    match structure:
        case {"json": schema}:
            return schema_part(schema)
        case {"regex": pattern}:
            return {"regex": pattern}
        case {"choice": choices}:
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}"}
        case {"grammar": text}:
            return {"lark_or_gbnf": text}
    return schema_part('{"type": "object"}')
