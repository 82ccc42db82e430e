"""The fallback for chat templates that know no tools: it describes them in plain turns."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

# Tuned with tests/measure/tool_tasks.py. A small model repeats any tag that wraps a result, and
# without the examples it calls a function for every question.
GUIDE = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply with its name and arguments in this form:
<tool_call>
{"name": "function name", "arguments": {"parameter": "value"}}
</tool_call>
Once you have the result, answer in words. Most messages need no function: reply to those as \
usual. For example:
User: Who painted the Mona Lisa?
Assistant: Leonardo da Vinci painted it.
User: What is the longest river in Africa?
Assistant: The Nile."""
AFTER_RESULTS = "If that is all you need, please tell me in words what it means for my request."


def spell_out(
    messages: Sequence[dict[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Put tools, calls and results into plain turns, for a template that knows none of them."""
    plain: list[dict[str, Any]] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = [f"Here is the result:\n{message['content']}" for message in run]
            plain.append({"role": "user", "content": "\n\n".join([*results, AFTER_RESULTS])})
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    listing = "\n".join(_json(tool["function"]) for tool in tools)
    guide = GUIDE.replace("{tools}", listing)
    first = plain[0]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{guide}"}, *plain[1:]]
    return [{"role": "system", "content": guide}, *plain]


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return message
    written = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls]
    content = "\n".join(filter(None, [message["content"], *written]))
    return {k: v for k, v in message.items() if k != "tool_calls"} | {"content": content}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)
