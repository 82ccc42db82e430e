"""Reads and checks a request's tool definitions and its `tool_choice`."""

import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from triolet.server.common.errors import invalid
from triolet.server.text.call_formats import CallFormat
from triolet.server.text.chat import Chat

MAX_TOOLS = 1024
MAX_NAME = 128

_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME}}}")
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@attrs.frozen
class Tool:
    name: str
    schema: str  # JSON, so that the caller cannot change it after the check
    strict: bool


@attrs.frozen
class AllowedCalls:
    """What a reply may call."""

    format: CallFormat
    tools: tuple[Tool, ...]
    required: bool
    parallel: bool
    enforced: bool  # by a grammar


def read_calls(chat: Chat, format: CallFormat) -> AllowedCalls | None:
    if not isinstance(chat.tools, list | tuple) or len(chat.tools) > MAX_TOOLS:
        raise invalid("tools", f"must be a list of at most {MAX_TOOLS} tools")
    tools: dict[str, Tool] = {}
    for index, given in enumerate(chat.tools):
        if (tool := _read_tool(given, f"tools[{index}]")).name in tools:
            raise invalid(f"tools[{index}]", f"repeats the name {tool.name}")
        tools[tool.name] = tool
    mode, names, single = _read_choice(chat.tool_choice)
    if names is not None:
        if not all(isinstance(name, str) and name in tools for name in names):
            raise invalid("tool_choice", "names a function that is not in tools")
        tools = {name: tools[name] for name in names}
    if mode == "required" and not tools:
        raise invalid("tool_choice", "requires a call, but there are no tools")
    if mode == "none" or not tools:
        return None
    parallel = bool(chat.parallel_tool_calls) and not single
    required, strict = mode == "required", any(tool.strict for tool in tools.values())
    enforced = required or strict or not parallel or names is not None
    return AllowedCalls(format, tuple(tools.values()), required, parallel, enforced)


def _read_tool(tool: Any, param: str) -> Tool:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise invalid(param, "must be a tool of type function")
    if not isinstance(function := tool.get("function"), Mapping):
        raise invalid(f"{param}.function", "must be an object")
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise invalid(param, "needs a name of 1 to 128 letters, digits and _-.:/")
    if not isinstance(function.get("description"), str | None):
        raise invalid(param, "must have a string as its description")
    if not isinstance(strict := function.get("strict"), bool | None):
        raise invalid(param, "must have true or false as strict")
    parameters = function.get("parameters")
    if not isinstance(parameters, Mapping | None):
        raise invalid(param, "must have a JSON Schema object as its parameters")
    try:
        schema = json.dumps(_closed(parameters or _NO_PARAMETERS), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(param, f"has parameters that are not JSON: {error}") from None
    return Tool(name, schema, bool(strict))


def _closed(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Unless told otherwise a schema allows any other key, and a small model would invent some."""
    schema = {"type": "object", **parameters}
    named = parameters.get("properties")
    is_plain = parameters.keys() <= _PLAIN_KEYWORDS and isinstance(named, Mapping) and named
    if is_plain and all(name in parameters["properties"] for name in schema.get("required", ())):
        schema["additionalProperties"] = False
    return schema


def _read_choice(choice: Any) -> tuple[str, list[Any] | None, bool]:
    """The mode, the names that it is limited to, and whether it asks for exactly one call."""
    match choice:
        case "auto" | "none" | "required":
            return choice, None, False
        case {"type": "function", "function": {"name": name}}:
            return "required", [name], True
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*tools]}} if (
            mode in ("auto", "required")
        ):
            return mode, list(map(_name_of, tools)), False
    raise invalid("tool_choice", "must be auto, none, required, a function or allowed_tools")


def _name_of(tool: Any) -> Any:
    match tool:
        case {"function": {"name": name}}:
            return name
    return None
