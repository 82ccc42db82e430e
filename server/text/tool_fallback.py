"""The fallback for chat templates that know no tools: it describes them in plain turns."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from triolet.server.text.formats.describing import (
    list_tools,
    to_json,
    with_calls_as_text,
    with_guide,
)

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
            plain += map(_write_calls, run)
    return with_guide(plain, GUIDE.replace("{tools}", list_tools(tools))) if tools else plain


def _write_calls(message: dict[str, Any]) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return message
    written = [f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in calls]
    return with_calls_as_text(message, "\n".join(written))
