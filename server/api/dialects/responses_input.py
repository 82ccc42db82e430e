"""The input items of the Responses dialect, as chat messages."""

from typing import Any

import attrs

from triolet.server.api.dialects.fields import JsonObject, read, unsupported
from triolet.server.common.errors import invalid

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


@attrs.frozen(kw_only=True)
class _Item:
    type: str = "message"


@attrs.frozen(kw_only=True)
class _Message:
    role: str
    content: str | list[Any]


@attrs.frozen(kw_only=True)
class _Part:
    type: str
    text: str | None = None
    refusal: str | None = None


@attrs.frozen(kw_only=True)
class _Thought:
    content: list[Any] | None = None
    summary: list[Any] | None = None


@attrs.frozen(kw_only=True)
class _Call:
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str | None = None  # of a custom tool


@attrs.frozen(kw_only=True)
class _Output:
    call_id: str
    output: str | list[Any]


def qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def conversation(instructions: str | None, items: str | list[Any]) -> list[JsonObject]:
    if not items:
        raise invalid("input", "must not be empty")
    messages: list[JsonObject] = []

    def turn(role: str) -> JsonObject:
        # Reasoning, text and calls are separate items of one turn. So are instructions and
        # developer messages, of which many templates take only one.
        if not messages or messages[-1]["role"] != role or role == "user":
            messages.append({"role": role, "content": []})
        return messages[-1]

    if instructions:
        turn("system")["content"].append(instructions)
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    for index, item in enumerate(items):
        param = f"input[{index}]"
        match read(_Item, item, param).type:
            case "message":
                message = read(_Message, item, param)
                role = "system" if message.role == "developer" else message.role
                if role not in ("system", "user", "assistant"):
                    raise invalid(f"{param}.role", "must be system, developer, user or assistant")
                turn(role)["content"].append(_text(message.content, f"{param}.content"))
            case "reasoning":
                thought = read(_Thought, item, param)
                if text := _text(thought.content or thought.summary or "", f"{param}.content"):
                    turn("assistant")["reasoning"] = text
            case "function_call" | "custom_tool_call":
                call = read(_Call, item, param)
                arguments = call.arguments if call.input is None else {"input": call.input}
                function = {"name": qualified(call.namespace, call.name), "arguments": arguments}
                calls = turn("assistant").setdefault("tool_calls", [])
                calls.append({"id": call.call_id, "function": function})
            case "function_call_output" | "custom_tool_call_output":
                output = read(_Output, item, param)
                text = _text(output.output, f"{param}.output")
                messages.append({"role": "tool", "tool_call_id": output.call_id, "content": text})
            case "item_reference":
                raise unsupported(param, "this server stores no items; send the item itself")
            case kind:
                raise unsupported(param, f"this server reads no items of type {kind[:40]!r}")
    return messages


def _text(content: str | list[Any], param: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, given in enumerate(content):
        part = read(_Part, given, where := f"{param}[{index}]")
        if part.type not in _TEXT_PARTS:
            raise unsupported(where, "this server reads text, and no images, files or audio")
        if (text := part.refusal if part.text is None else part.text) is None:
            raise invalid(f"{where}.text", "is required")
        texts.append(text)
    return "\n".join(texts)
