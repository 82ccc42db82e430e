"""Puts into plain turns what a template leaves out, in the model's own call format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from triolet.server.text.call_formats import CallFormat

Turn = dict[str, Any]


def list_tools(tools: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(to_json(tool["function"]) for tool in tools)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)


def with_guide(turns: list[Turn], guide: str) -> list[Turn]:
    """At the end of the system message, or as one."""
    if turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{guide}"}, *turns[1:]]
    return [{"role": "system", "content": guide}, *turns]


def with_calls_as_text(turn: Turn, written: str) -> Turn:
    content = "\n".join(filter(None, [turn["content"], written]))
    return {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": content}


def describe_tools(
    turns: list[Turn], tools: Sequence[Mapping[str, Any]], format: CallFormat
) -> list[Turn]:
    """For a template that does not list the tools."""
    if not tools:
        return turns
    example = format.render([("function_name", {"parameter": "value"})]).strip()
    guide = (
        f"You can call these functions:\n{list_tools(tools)}\n\n"
        f"To call one, write its name and arguments in exactly this form:\n{example}\n\n"
        "Once you have the results that you need, answer in words."
    )
    return with_guide(turns, guide)


def write_calls(turn: Turn, format: CallFormat) -> Turn:
    """For a template that does not write calls."""
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    if not functions:
        return turn
    written = format.render((each["name"], _as_object(each["arguments"])) for each in functions)
    return with_calls_as_text(turn, written)


def _as_object(arguments: Any) -> Mapping[str, Any]:
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
