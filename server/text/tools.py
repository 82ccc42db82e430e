"""The tools of a request, the formats in which models call them, and a stand-in for neither."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from triolet.server.common.errors import invalid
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


@attrs.frozen(kw_only=True)
class CallFormat:
    """How a family of models writes calls: `sample` is what its template makes of a probe."""

    sample: str
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # the opener is optional, so a call can only be the whole reply
    listed: bool = False  # one opener, and then a JSON array of calls
    after_name: tuple[str, str] | None = None  # no object: the name, then an id and the arguments
    short_ids: bool = False  # the template wants ids of nine letters and digits

    @property
    def markers(self) -> tuple[str, ...]:
        """Those that the parser must see, even if they are special tokens."""
        return () if self.bare else (self.opener, self.closer, *(self.after_name or ()))


HERMES = CallFormat(
    sample=r'<tool_call>\s*\{"name": ?"probe", ?"arguments"',
    opener="<tool_call>",
    closer="</tool_call>",
)
MISTRAL_LIST = CallFormat(
    sample=r'\[TOOL_CALLS\]\s*\[\{"name": ?"probe"',
    opener="[TOOL_CALLS]",
    listed=True,
    short_ids=True,
)
MISTRAL_NAMED = CallFormat(
    sample=r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]",
    opener="[TOOL_CALLS]",
    after_name=("[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
LLAMA = CallFormat(
    sample=r'\{"name": ?"probe", ?"parameters": ?\{"key": ?"value"',
    opener="<|python_tag|>",
    arguments_key="parameters",
    bare=True,
)
FORMATS = (HERMES, MISTRAL_LIST, MISTRAL_NAMED, LLAMA)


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


def spell_out(
    messages: Sequence[dict[str, Any]], tools: Sequence[Mapping[str, Any]], has_system: bool
) -> list[dict[str, Any]]:
    """Put tools, calls and results into plain turns, for a template that knows none of them."""
    turns: list[tuple[dict[str, Any], list[str]]] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            message = {"role": "user", "content": result}
        elif calls := message.get("tool_calls"):
            written = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls]
            content = "\n".join(filter(None, [message["content"], *written]))
            message = {k: v for k, v in message.items() if k != "tool_calls"} | {"content": content}
        # Many templates want turns to alternate.
        texts = turns.pop()[1] if after_result and message["role"] == "user" else []
        texts.append(message["content"])
        turns.append((message, texts))
        after_result = is_result
    plain = [message | {"content": "\n".join(texts)} for message, texts in turns]
    if not tools:
        return plain
    listing = "\n".join(_json(tool["function"]) for tool in tools)
    guide = (
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n"
        "To call one, reply with its name and arguments in this form:\n"
        '<tool_call>\n{"name": "function name", "arguments": {"parameter": "value"}}\n'
        "</tool_call>\n"
        "Its result comes back between <tool_response> and </tool_response>."
    )
    first = plain[0]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{guide}"}, *plain[1:]]
    if has_system:
        return [{"role": "system", "content": guide}, *plain]
    return [first | {"content": f"{guide}\n\n{first['content']}"}, *plain[1:]]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)
