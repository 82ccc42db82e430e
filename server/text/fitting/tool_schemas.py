"""Plainer tool definitions, for a template that fails on those that were given."""

import json
from collections.abc import Mapping
from typing import Any

_TYPES = ("string", "integer", "number", "boolean", "array", "object")


def explicit(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same schema, with its root's type stated and no `true` for a parameter that is free."""
    parameters = tool["function"].get("parameters") or {}
    if not isinstance(named := parameters.get("properties"), Mapping):
        return tool
    properties: dict[str, Any] = {key: {} if each is True else each for key, each in named.items()}
    parameters = {**parameters, "type": parameters.get("type", "object"), "properties": properties}
    return {**tool, "function": {**tool["function"], "parameters": parameters}}


def completed(tool: Mapping[str, Any]) -> dict[str, Any]:
    """With everything that the API lets a client leave out."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []}
    parameters |= function.get("parameters") or {}
    whole = {"name": function["name"], "description": ""} | dict(function)
    return {**tool, "function": whole | {"parameters": parameters}}


def flattened(tool: Mapping[str, Any]) -> dict[str, Any]:
    """With only a type and a description for each parameter. The rest moves into descriptions."""
    function = completed(tool)["function"]
    rest = dict(function["parameters"])
    named = rest.pop("properties") if isinstance(rest["properties"], Mapping) else {}
    required = rest.pop("required") if isinstance(rest["required"], list | tuple) else []
    del rest["type"]
    properties = {name: _flat(schema) for name, schema in named.items()}
    parameters = {"type": "object", "properties": properties, "required": required}
    description = _describe(function["description"], rest)
    return {**tool, "function": function | {"description": description, "parameters": parameters}}


def _flat(schema: Any) -> dict[str, str]:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    kind = rest.pop("type") if rest.get("type") in _TYPES else "string"
    return {"type": kind, "description": _describe(str(rest.pop("description", "")), rest)}


def _describe(text: str, keywords: Mapping[str, Any]) -> str:
    written = json.dumps(keywords, ensure_ascii=False, default=dict)
    return f"{text} JSON Schema: {written}".lstrip() if keywords else text
