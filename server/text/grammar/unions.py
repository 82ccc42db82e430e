"""Shows that no value fits two branches of a `oneOf`, which `anyOf` then enforces exactly.

llguidance can show it from types, constants and required keys, but does not look behind a `$ref`.
So it is given an outline of each branch, which allows all that the branch does.
"""

from collections.abc import Callable
from typing import Any

from triolet.server.text.grammar.keywords import constraints_of
from triolet.server.text.grammar.references import Path, References, Schema

_LEVELS = 2  # of properties, among which a discriminator is looked for
_HOPS = 4  # through references and unions, which may go round in circles


def is_disjoint(
    schema: Schema, path: Path, references: References, compiles: Callable[[Schema], bool]
) -> bool:
    """`schema` has the `oneOf`."""
    constants: list[Any] = [
        b.get("const", {}) if isinstance(b, dict) else {} for b in schema["oneOf"]
    ]
    if not any(isinstance(constant, dict | list) for constant in constants):
        return len(set(constants)) == len(constants)  # llguidance cannot tell numbers apart
    branches = [
        _outline(branch, (*path, "oneOf", str(index)), references, _LEVELS, _HOPS)
        for index, branch in enumerate(schema["oneOf"])
    ]
    return compiles(
        {"allOf": [_outline(schema, path, references, _LEVELS, 0), {"oneOf": branches}]}
    )


def _outline(given: Any, path: Path, references: References, levels: int, hops: int) -> Any:
    if isinstance(given, bool):
        return given
    schema = constraints_of(given, path)
    outline: Schema = {k: schema[k] for k in ("type", "const", "enum", "required") if k in schema}
    if levels:
        outline["properties"] = {
            key: _outline(each, (*path, "properties", key), references, levels - 1, _HOPS)
            for key, each in schema.get("properties", {}).items()
        }
        if schema.get("additionalProperties") is False and "patternProperties" not in schema:
            outline["additionalProperties"] = False
    parts = []
    if hops and "$ref" in schema:
        parts.append(_outline(*references.follow(given, path), references, levels, hops - 1))
    for keyword in ("allOf", "anyOf", "oneOf") if hops and levels == _LEVELS else ():
        if keyword in schema:
            branches = [
                _outline(each, (*path, keyword, str(index)), references, levels, hops - 1)
                for index, each in enumerate(schema[keyword])
            ]
            parts.append({"allOf" if keyword == "allOf" else "anyOf": branches})
    return outline | {"allOf": parts}
