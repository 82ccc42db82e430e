"""What a tool's schema says of each parameter's type. Tagged values do not show their own."""

import json
from collections.abc import Mapping
from typing import Any

from triolet.server.common.threads import check_cancelled

Types = frozenset[str]  # empty if the schema does not say
QUOTED = "quoted"  # among types: a grammar has the model write even a string as JSON
OTHERS = ""  # among keys: all that the schema does not list

_NAMES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_MOST_STEPS = 64  # for one parameter: references may go round, or fan out


def type_of(value: object) -> str:
    return _NAMES.get(type(value), "number")


def keywords(schema: Mapping[str, Any]) -> set[str]:
    """Those that constrain a value."""
    notes = _NOTES | {"$schema", "$comment", "$defs", "definitions"}
    return {key for key in schema if key not in notes and not key.startswith("x-")}


def branches(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The alternatives that a schema allows, through references, unions and lists of types."""
    found, waiting = list[dict[str, Any]](), [schema]
    for _ in range(_MOST_STEPS):
        if not waiting:
            return found
        if (each := waiting.pop()) in (False, {"not": {}}) and (found or waiting):
            continue  # allows nothing. zod writes an optional value as a union with it.
        each = each if isinstance(each, dict) else {}
        used = keywords(each)
        if used == {"$ref"} and (target := _target(each["$ref"], root)) is not None:
            waiting.append(target)
        elif used in ({"anyOf"}, {"oneOf"}) and isinstance(union := each[min(used)], list):
            waiting += union[::-1]
        elif used == {"allOf"} and isinstance(each["allOf"], list) and len(each["allOf"]) == 1:
            waiting += each["allOf"]
        elif isinstance(kinds := each.get("type"), list) and not used & {"enum", "const"}:
            waiting += [each | {"type": kind} for kind in kinds[:_MOST_STEPS]]
        else:
            found.append(each)
    return [schema] if waiting else found


def _target(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        root = root.get(step) if isinstance(root, dict) else None
    return root


def listed(branch: Mapping[str, Any]) -> list[Any] | None:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def types_of(branch: Mapping[str, Any]) -> set[str]:
    if (values := listed(branch)) is not None:
        return set(map(type_of, values))
    kind = branch.get("type")
    return {"number" if kind == "integer" else kind} if isinstance(kind, str) else set()


def needs_quotes(options: list[dict[str, Any]]) -> bool:
    """Whether a string must meet more than a grammar can hold bare text to."""
    simple = {"type", "enum", "const", "minLength", "maxLength"}
    return any(
        keywords(each) - simple and (not types_of(each) or "string" in types_of(each))
        for each in options
    )


def properties_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    named = schema.get("properties")
    return named if isinstance(named, dict) else {}


def outermost(root: dict[str, Any]) -> list[dict[str, Any]]:
    """The alternatives for a tool's arguments, which are an object whatever else is said."""
    return branches({key: value for key, value in root.items() if key != "type"}, root)


def parameter_types(schema: str, is_enforced: bool) -> dict[str, Types]:
    root, found = json.loads(schema), dict[str, Types]()
    for whole in outermost(root):
        others = {OTHERS: whole.get("additionalProperties")}
        for key, each in (others | properties_of(whole)).items():
            check_cancelled()
            types = list(map(types_of, options := branches(each, root)))
            marks = [QUOTED] * (is_enforced and needs_quotes(options))
            known = found.get(key, frozenset()).union(*types if all(types) else ())
            found[key] = known.union(marks)
    return found
