"""One request in every dialect, and each dialect's reply brought back to one form."""

import json

import attrs

from tests.support.server import CHAT, COMPLETIONS, MESSAGES, RESPONSES, say

PATHS = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
CHAT_PATHS = (CHAT, MESSAGES, RESPONSES)
POOLING_BODIES = {
    **{path: {"input": ["a b", "c"]} for path in ("/v1/embeddings", "/classify")},
    **{path: {"text_1": "a", "text_2": ["b", "c"]} for path in ("/v1/score", "/score")},
    **{
        path: {"query": "a", "documents": ["b", {"text": "c"}]}
        for path in ("/v1/rerank", "/v2/rerank", "/rerank")
    },
}
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def request_for(path, text="Hi", max_tokens=400, *, tools=False, **fields):
    if path == COMPLETIONS:
        return {"prompt": text, "max_tokens": max_tokens} | fields
    if path == RESPONSES:
        offered = [{"type": "function", **WEATHER}] * tools
        return {"input": text, "max_output_tokens": max_tokens, "tools": offered} | fields
    offered = [{"type": "function", "function": WEATHER}]
    if path == MESSAGES:
        offered = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    return {"messages": say(text), "max_tokens": max_tokens, "tools": offered * tools} | fields


@attrs.define
class Gist:
    text: str = ""
    reasoning: str = ""
    calls: list = attrs.Factory(list)  # [name, arguments]
    ending: str | None = None
    tokens: int | None = None


def gist(path, answer):
    """A stream is put together from its deltas alone, never from an event that repeats them."""
    assert answer.status == 200, answer.body
    streamed = answer.headers["content-type"].startswith("text/event-stream")
    found = Gist()
    for message in answer.events if streamed else [answer.json]:
        {MESSAGES: _anthropic, RESPONSES: _responses}.get(path, _openai)(found, message)
    for call in found.calls:
        call[1] = json.loads(call[1])
    return found


def _openai(found, message):
    if usage := message.get("usage"):
        found.tokens = usage["completion_tokens"]
    for choice in message["choices"]:
        part = choice.get("delta") or choice.get("message") or choice
        found.text += part.get("content") or part.get("text") or ""
        found.reasoning += part.get("reasoning", "")
        found.ending = choice["finish_reason"]
        for call in part.get("tool_calls", ()):
            if "id" in call:
                found.calls.append([call["function"]["name"], ""])
            found.calls[-1][1] += call["function"]["arguments"]


def _anthropic(found, message):
    match message:
        case {"type": "message", "content": blocks}:
            for block in blocks:
                found.text += block.get("text", "")
                found.reasoning += block.get("thinking", "")
                if block["type"] == "tool_use":
                    found.calls.append([block["name"], json.dumps(block["input"])])
            found.ending, found.tokens = message["stop_reason"], message["usage"]["output_tokens"]
        case {"content_block": {"type": "tool_use", "name": name}}:
            found.calls.append([name, ""])
        case {"delta": {"partial_json": piece}}:
            found.calls[-1][1] += piece
        case {"type": "content_block_delta", "delta": delta}:
            found.text += delta.get("text", "")
            found.reasoning += delta.get("thinking", "")
        case {"type": "message_delta", "delta": delta, "usage": usage}:
            found.ending, found.tokens = delta["stop_reason"], usage["output_tokens"]


def _responses(found, message):
    match message:
        case {"object": "response", "output": items}:
            for item in items:
                if item["type"] == "function_call":
                    found.calls.append([item["name"], item["arguments"]])
                elif item["type"] == "reasoning":
                    found.reasoning += item["content"][0]["text"]
                else:
                    found.text += item["content"][0]["text"]
            found.ending, found.tokens = message["status"], message["usage"]["output_tokens"]
        case {"type": "response.output_item.added", "item": {"name": name}}:
            found.calls.append([name, ""])
        case {"type": "response.function_call_arguments.delta", "delta": piece}:
            found.calls[-1][1] += piece
        case {"type": "response.output_text.delta", "delta": piece}:
            found.text += piece
        case {"type": "response.reasoning_text.delta", "delta": piece}:
            found.reasoning += piece
        case {"type": "response.completed" | "response.incomplete", "response": response}:
            found.ending, found.tokens = response["status"], response["usage"]["output_tokens"]
