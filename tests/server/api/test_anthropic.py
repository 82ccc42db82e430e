"""What agents send to /v1/messages, and what they read in its replies."""

import json
import re

from tests.support.fake import FakeRunner, script
from tests.support.server import MESSAGES, open_fake_server, say
from triolet.server.api.dialects.anthropic import Messages
from triolet.server.text.chat import placeholder

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
PDF = {"type": "document", "source": {"type": "url", "url": "a.pdf"}}
REFERENCE = {"type": "tool_reference", "tool_name": "clock"}


def tool(name, **fields):
    return {"name": name, "description": f"about {name}", "input_schema": {}} | fields


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def used(name, *content, beside=()):
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(content)}
    use = {"type": "tool_use", "id": "1", "name": name, "input": {}}
    return [*say(), turn("assistant", use), turn("user", result, *beside)]


async def prompt_of(messages, **fields):
    prompts = []

    def model(prompt, generated, key):
        prompts.append(bytes(token for token in prompt if token < 256).decode())
        return ord("a")

    async with open_fake_server(FakeRunner(model, max_model_len=4096)) as server:
        answer = await server.post(MESSAGES, {"messages": messages, "max_tokens": 1} | fields)
    assert answer.status == 200, answer.body
    return prompts[0]


async def test_nothing_in_the_history_ends_the_conversation():
    searched = {"type": "server_tool_use", "id": "2", "name": "web_search", "input": {}}
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "the notes"}}
    hit = {"type": "search_result", "source": "s", "content": [{"type": "text", "text": "a hit"}]}
    history = [turn("user", IMAGE), turn("assistant", searched, {"type": "novel"})]
    prompt = await prompt_of([*history, *used("read", IMAGE, hit, beside=[PDF, notes])])
    kinds = "image", "server_tool_use", "novel", "document"
    assert [prompt.count(placeholder(kind)) for kind in kinds] == [2, 1, 1, 1]
    assert "Notes\nthe notes" in prompt
    assert "s\na hit" in prompt


async def test_media_in_the_users_latest_message_is_refused():
    async with open_fake_server() as server:
        for block in (IMAGE, PDF, {"type": "document", "source": {"content": [IMAGE]}}):
            messages = [turn("user", block), {"role": "system", "content": "A reminder"}]
            answer = await server.post(MESSAGES, {"messages": messages})
            assert answer.status == 400
            assert "messages[0].content[0]" in answer.error["message"]


async def test_a_deferred_tool_is_offered_once_it_is_named():
    tools = [tool("clock", defer_loading=True), tool("map", defer_loading=True), tool("find")]

    async def offered(messages, tools=tools):
        return re.findall(r"about (\w+)", await prompt_of(messages, tools=tools))

    def change(kind, **what):
        return turn("system", {"type": f"tool_{kind}", "tool": what})

    assert await offered(say()) == ["find"]
    assert await offered(used("find", REFERENCE)) == ["find", "clock"]
    assert await offered(used("map")) == ["find", "map"]
    assert await offered(say(), tools[:2]) == ["clock", "map"]
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert await offered(say(), [search, *tools]) == ["clock", "map", "find"]
    changes = [
        change("addition", type="tool_reference", name="map"),
        change("addition", type="tool_definition", definition=tool("new")),
        change("removal", type="tool_reference", name="find"),
    ]
    assert await offered([*say(), *changes]) == ["map", "new"]
    assert "clock is now available" in await prompt_of(used("find", REFERENCE), tools=tools)
    assert "clock is no longer available" in await prompt_of(used("find", REFERENCE))


async def test_the_thinking_budget_reaches_the_engine():
    async with open_fake_server() as server:
        body = {"messages": say(), "thinking": {"type": "enabled", "budget_tokens": 1024}}
        inputs = Messages(server.app.server_state.models, "1").read(body)
        assert inputs.sampling.thinking_token_budget == 1024
        body["thinking"]["budget_tokens"] = "many"
        assert "thinking.budget_tokens" in (await server.post(MESSAGES, body)).error["message"]


async def test_a_streams_start_and_end_count_the_prompt_alike():
    async with open_fake_server(FakeRunner(script("Yes"))) as server:
        body = {"messages": say("a long question " * 4)}
        cold = (await server.post(MESSAGES, body)).json["usage"]
        start, *_, delta, _ = (await server.post(MESSAGES, body | {"stream": True})).events
    usage = start["message"]["usage"]
    assert usage | {"output_tokens": 4} == delta["usage"]
    assert usage["cache_read_input_tokens"] == 80 == cold["input_tokens"] - usage["input_tokens"]


async def test_the_end_of_the_context_is_told_from_max_tokens():
    async with open_fake_server(FakeRunner(max_model_len=32)) as server:
        for asked, reason in [(11, "max_tokens"), (12, "model_context_window_exceeded")]:
            reply = (await server.post(MESSAGES, {"messages": say(), "max_tokens": asked})).json
            assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == (reason, 11)
        for size, words in [
            (13, "32 tokens > 31"),
            (21, "40 tokens > 32"),
            (12_000, "at least 1000 tokens > 32"),
        ]:
            answer = await server.post(MESSAGES, {"messages": say("x" * size)})
            assert f"prompt is too long: {words} maximum" in json.dumps(answer.error)
