"""The fallback for chat templates that know no tools: it describes them in plain turns."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

GUIDE = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply with its name and arguments in this form:
<tool_call>
{"name": "function name", "arguments": {"parameter": "value"}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>."""
RESULT = "<tool_response>\n{result}\n</tool_response>"


def spell_out(
    messages: Sequence[dict[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Put tools, calls and results into plain turns, for a template that knows none of them."""
    turns: list[tuple[dict[str, Any], list[str]]] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            result = RESULT.replace("{result}", message["content"])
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
    guide = GUIDE.replace("{tools}", listing)
    first = plain[0]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{guide}"}, *plain[1:]]
    return [{"role": "system", "content": guide}, *plain]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)
