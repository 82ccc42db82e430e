"""The tools of a request in Anthropic's dialect, and which of them the model is offered."""

from collections.abc import Sequence
from typing import Any

import attrs

from triolet.server.api.dialects.fields import JsonObject, read, unsupported
from triolet.server.common.errors import invalid
from triolet.server.text.tools import MAX_NAME

MAX_KNOWN_TOOLS = 10_000  # deferred ones included


@attrs.frozen(kw_only=True)
class ClientTool:
    name: str
    input_schema: JsonObject
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool = False


class Toolbox:
    """A deferred tool is offered once the history names it, after those that were offered before.

    Not where it is named: models learn to call the tools that their template lists.
    """

    def __init__(self, given: Sequence[Any]) -> None:
        if len(given) > MAX_KNOWN_TOOLS:
            raise invalid("tools", f"must be a list of at most {MAX_KNOWN_TOOLS} tools")
        self._known: dict[str, ClientTool] = {}
        self._withdrawn: set[str] = set()
        server_searches = False
        for index, entry in enumerate(given):
            if _type_of(entry).startswith("tool_search_tool_"):
                server_searches = True
            elif (tool := _read_tool(entry, f"tools[{index}]")).name in self._known:
                raise invalid(f"tools[{index}]", f"repeats the name {tool.name[:MAX_NAME]}")
            else:
                self._known[tool.name] = tool
        self._offered = {name: None for name, t in self._known.items() if not t.defer_loading}
        if server_searches or not self._offered:  # nothing here would ever find the others
            self._offered = dict.fromkeys(self._known)

    def load(self, name: str) -> None:
        if name in self._known and name not in self._withdrawn:
            self._offered[name] = None

    def refer(self, name: str) -> str:
        """Offer the tool, and give the words that tell the model so."""
        self._withdrawn.discard(name)
        self.load(name)
        return _news(name, "now available" if name in self._known else "no longer available")

    def define(self, definition: Any, param: str) -> str | None:
        """None for a tool that only Anthropic's servers can run."""
        if _type_of(definition) != "custom":
            return None
        tool = _read_tool(definition, param)
        self._known[tool.name] = tool
        return self.refer(tool.name)

    def withdraw(self, name: str) -> str:
        self._withdrawn.add(name)
        self._offered.pop(name, None)
        return _news(name, "no longer available")

    @property
    def offered(self) -> list[JsonObject]:
        """In the shape of OpenAI's chat."""
        return [_function(self._known[name]) for name in self._offered]


def _news(name: str, state: str) -> str:
    return f"The tool {name[:MAX_NAME]} is {state}."


def _type_of(given: Any) -> str:
    kind = given.get("type") if isinstance(given, dict) else None
    return "custom" if kind is None else kind if isinstance(kind, str) else ""


def _read_tool(given: Any, param: str) -> ClientTool:
    if _type_of(given) != "custom":
        raise unsupported(f"{param}.type", "a tool must be the client's own, with an input_schema")
    return read(ClientTool, given, param)


def _function(tool: ClientTool) -> JsonObject:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict}}
