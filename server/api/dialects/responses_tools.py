"""The tools of the Responses dialect. The model is offered each as a function."""

from collections.abc import Iterator
from typing import Any

import attrs

from triolet.server.api.dialects.fields import JsonObject, read
from triolet.server.common.errors import invalid
from triolet.server.text.tools import MAX_NAME

SEARCH = "tool_search"
INPUT = "input"  # the one parameter of a custom tool

_TYPES = ("function", "custom", SEARCH)
_SEARCH_DESCRIPTION = "Search for more tools. Those that are found can then be called."
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


@attrs.frozen(kw_only=True)
class Definition:
    type: str
    name: str = ""
    tools: list[Any] | None = None
    defer_loading: bool = False
    execution: Any = "server"  # a hosted tool may mean anything by it


@attrs.frozen(kw_only=True)
class CustomFormat:
    type: str = "text"
    syntax: str = "lark"
    definition: str | None = None


@attrs.frozen(kw_only=True)
class CustomTool:
    description: str = ""
    format: CustomFormat = CustomFormat()


@attrs.frozen
class Callee:
    """What a client knows a tool as."""

    type: str
    name: str
    namespace: str = ""


@attrs.frozen
class Tool:
    callee: Callee
    function: JsonObject
    deferred: bool

    @property
    def name(self) -> str:
        """For the model."""
        return qualified(self.callee.namespace, self.callee.name)


def qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def read_tools(tools: list[Any], param: str, namespace: str = "") -> Iterator[Tool]:
    """Hosted tools are left out: nothing here runs them, and agents send them regardless."""
    for index, given in enumerate(tools):
        tool = read(Definition, given, where := f"{param}[{index}]")
        if tool.type == "namespace" and len(tool.name) > MAX_NAME:
            raise invalid(f"{where}.name", f"must have at most {MAX_NAME} characters")
        if tool.type == "namespace" and not namespace:
            yield from read_tools(tool.tools or [], f"{where}.tools", tool.name)
        elif tool.type == "function":
            details = {key: given.get(key) for key in ("description", "parameters", "strict")}
            yield Tool(Callee(tool.type, tool.name, namespace), details, tool.defer_loading)
        elif tool.type == "custom" and tool.name:  # without one, no call could name it
            details = _custom(read(CustomTool, given, where), where)
            yield Tool(Callee(tool.type, tool.name, namespace), details, tool.defer_loading)
        elif tool.type == SEARCH and tool.execution == "client":
            details = {
                "description": given.get("description") or _SEARCH_DESCRIPTION,
                "parameters": given.get("parameters") or _QUERY,
            }
            yield Tool(Callee(SEARCH, SEARCH), details, False)


def _custom(tool: CustomTool, param: str) -> JsonObject:
    # All goes in the tool's description, since some templates drop those of parameters.
    text = f'{tool.description}\n\nGive the whole text as the string argument "{INPUT}".'.lstrip()
    schema, format = {"type": "string"}, tool.format
    if format.type not in ("text", "grammar"):
        raise invalid(f"{param}.format.type", "must be text or grammar")
    if format.type == "grammar":
        if format.definition is None:
            raise invalid(f"{param}.format.definition", "is required")
        if format.syntax not in ("lark", "regex"):
            raise invalid(f"{param}.format.syntax", "must be lark or regex")
        text += f" It must match this {format.syntax} grammar:\n{format.definition}"
        if format.syntax == "regex":
            schema["pattern"] = f"^(?:{format.definition})$"
    parameters = {"type": "object", "properties": {INPUT: schema}, "required": [INPUT]}
    return {"description": text, "parameters": parameters}


def offered(declared: list[Tool], loaded: list[Tool], needed: set[str]) -> list[Tool]:
    """A deferred tool waits until the conversation loads it or it is `needed`. With no search
    for the model to call, it would wait for ever, so it does not."""
    can_search = any(tool.callee.type == SEARCH for tool in (*declared, *loaded))
    tools = [tool for tool in declared if not (tool.deferred and can_search)]
    later = {tool.name: tool for tool in loaded}
    later |= {tool.name: tool for tool in declared if tool.name in needed}
    names = {tool.name for tool in tools}
    return tools + [tool for name, tool in later.items() if name not in names]


def read_choice(given: Any) -> tuple[Any, set[str]]:
    """A `tool_choice` in the chat dialect's form, and the tools that it names."""
    match given:
        case {"type": "allowed_tools", "tools": [*tools]}:
            names = [_name(t) for t in tools if not isinstance(t, dict) or t.get("type") in _TYPES]
            allowed = {
                "mode": given.get("mode"),
                "tools": [{"function": {"name": n}} for n in names],
            }
            choice = {"type": "allowed_tools", "allowed_tools": allowed}
        case {"type": kind} if kind in _TYPES:
            names = [_name(given)]
            choice = {"type": "function", "function": {"name": names[0]}}
        case _:
            return given, set()
    return choice, set(filter(None, names))


def _name(tool: Any) -> str | None:
    match tool:
        case {"type": "tool_search"}:
            return SEARCH
        case {"name": str(name), "namespace": str(namespace)}:
            return qualified(namespace, name)
        case {"name": str(name)}:
            return name
    return None
