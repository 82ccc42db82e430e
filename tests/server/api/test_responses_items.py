"""Custom tools, tool search, what cannot be read, and logprobs, in the Responses dialect."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.responses import calling, open_scripted
from tests.support.server import say
from triolet.server.api.dialects.responses_custom import CustomInput
from triolet.server.text.chat import placeholder

PATCH = '*** Begin\n+"é" \\ 🙂\n*** End'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}
CUSTOM = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client"}
DEFERRED = {"type": "function", "name": "clock", "description": "Ticks", "defer_loading": True}
IMAGE = {"type": "input_image", "image_url": "data:,"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


async def both(model, **body):
    """The whole reply's items and the stream's events, each of a shape that the SDK knows."""
    whole, events = (await model.ask(**body)).json, (await model.ask(**body, stream=True)).events
    Response.model_validate(whole)
    assert [EVENT.validate_python(e).sequence_number for e in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    no_ids = {"id": None, "call_id": None}
    assert [item | no_ids for item in done] == [item | no_ids for item in whole["output"]]
    return whole["output"], events


async def test_a_custom_tool_is_offered_called_and_replayed():
    async with open_scripted() as model:
        model.reply = calling("files.patch", json.dumps({"input": PATCH}))
        tools = [{"type": "namespace", "name": "files", "description": "", "tools": [CUSTOM]}]
        (item,), events = await both(model, tools=tools)
        assert "start: HUNK+" in model.prompt
        expected = {
            "type": "custom_tool_call",
            "name": "patch",
            "namespace": "files",
            "input": PATCH,
        }
        assert expected.items() <= item.items()
        prefix = "response.custom_tool_call_input"
        assert "".join(e["delta"] for e in events if e["type"] == f"{prefix}.delta") == PATCH
        assert [e["input"] for e in events if e["type"] == f"{prefix}.done"] == [PATCH]
        result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done"}
        prompt = await model.prompt_for([*say(), item, result], tools=tools)
        assert json.dumps({"input": PATCH}, ensure_ascii=False) in prompt


async def test_tools_that_no_call_could_name_are_left_out():
    async with open_scripted() as model:
        tools = [{"type": "custom"}, {"type": "mcp", "execution": {"mode": "remote"}}]
        assert await model.prompt_for(say(), tools=tools) == await model.prompt_for(say())


async def test_a_chosen_custom_tool_is_held_to_its_regex():
    tool = CUSTOM | {"format": {"type": "grammar", "syntax": "regex", "definition": "a{3}|b{3}"}}
    async with open_scripted() as model:
        model.reply = calling("patch", '{"input": "zz"}')
        answer = await model.ask(tools=[tool], tool_choice={"type": "custom", "name": "patch"})
        assert [item["input"] for item in answer.json["output"]] == ["aaa"]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": PATCH, "more": "x"}), PATCH),
        (json.dumps({"input": PATCH}, ensure_ascii=False, indent=1), PATCH),
        (json.dumps({"patch": PATCH}), PATCH),
        (json.dumps({"more": "x" * 300, "input": PATCH}), PATCH),
        ('{"input": "a\nb\\d \\ud83d \\udc00"}', "a\nb\\d \\ud83d \\udc00"),
        ('{"input": "cut \\u00', "cut "),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_custom_input_is_the_same_in_any_pieces(arguments, text):
    for size in (1, 2, 5, len(arguments)):
        reader = CustomInput()
        pieces = [reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)]
        assert "".join(pieces) + reader.finish() == text


async def test_a_deferred_tool_waits_for_a_search_to_load_it():
    tools = [SEARCH, DEFERRED]
    async with open_scripted() as model:
        model.reply = calling("tool_search", '{"query": "time"}')
        (item,), _ = await both(model, tools=tools)
        assert "Ticks" not in model.prompt
        assert (item["type"], item["arguments"]) == ("tool_search_call", {"query": "time"})
        found = {"type": "tool_search_output", "call_id": item["call_id"]}
        found["tools"] = [DEFERRED, CUSTOM]
        model.reply = "ok"
        loaded = (await model.ask([*say(), item, found], tools=tools)).json
        assert model.prompt.count("Ticks") == 1
        model.reply = calling("patch", '{"input": "x"}')
        later = await model.ask(previous_response_id=loaded["id"], tools=tools)
        assert (later.json["output"][0]["input"], "Ticks" in model.prompt) == ("x", True)

        assert "Ticks" in await model.prompt_for(tools=[{"type": "tool_search"}, DEFERRED])
        choice = {"type": "function", "name": "clock"}
        assert "Ticks" in await model.prompt_for(
            tools=tools, tool_choice=choice, max_output_tokens=1
        )
        added = {"type": "additional_tools", "role": "developer", "tools": [DEFERRED]}
        assert "Ticks" in await model.prompt_for([added, *say()])


async def test_only_media_in_the_latest_message_is_refused():
    history = [
        *say([IMAGE, {"type": "input_text", "text": "Look"}]),
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "never_heard_of"},
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{"},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_file"}]},
    ]
    async with open_scripted() as model:
        prompt = await model.prompt_for(history)
        for kind in ("input_image", "web_search_call", "never_heard_of", "input_file"):
            assert placeholder(kind) in prompt
        for after in ([], [{"role": "developer", "content": "Be brief"}]):
            answer = await model.ask([*history, *say([IMAGE]), *after])
            assert (answer.status, answer.error["param"]) == (400, "input[6].content[0]")
        assert (await model.ask([*say([IMAGE]), *say("Then without")])).status == 200


@pytest.mark.parametrize(
    "reply", ["Né ok", "<think>No.</think>\n\nNé ok", "Né ok" + calling("patch", "{}") + "after"]
)
async def test_logprobs_are_those_of_the_messages_tokens(reply):
    async with open_scripted() as model:
        model.reply = reply
        items, events = await both(model, tools=[CUSTOM], top_logprobs=2)
        (part,) = next(item["content"] for item in items if item["type"] == "message")
        assert bytes(b for entry in part["logprobs"] for b in entry["bytes"]).decode() == "Né ok"
        assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}
        deltas = [event for event in events if event["type"] == "response.output_text.delta"]
        assert [entry for event in deltas for entry in event["logprobs"]] == part["logprobs"]


async def test_too_many_items_are_refused_before_any_is_read():
    async with open_scripted() as model:
        answer = await model.ask([{}] * (2**16 + 1))
        assert (answer.error["code"], answer.error["param"]) == ("context_length_exceeded", "input")


async def test_include_asks_for_logprobs_with_no_alternatives():
    async with open_scripted() as model:
        (item,) = (await model.ask(include=["message.output_text.logprobs"])).json["output"]
        logprobs = item["content"][0]["logprobs"]
        assert [(e["token"], e["top_logprobs"]) for e in logprobs] == [("o", []), ("k", [])]
        assert (await model.ask(top_logprobs=21)).error["param"] == "top_logprobs"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thought", [b"", b"<think>Hm.</think>"])
@pytest.mark.parametrize("message", [b"think so", b"in a box", b"\xe4\xb8ABC"])
async def test_logprobs_are_those_of_the_message(message, thought, stream):
    async with open_scripted() as model:
        model.reply = thought + message
        answer = await model.ask(top_logprobs=1, stream=stream)
        response = answer.events[-1]["response"] if stream else answer.json
        (part,) = response["output"][-1]["content"]
        assert b"".join(bytes(entry["bytes"]) for entry in part["logprobs"]) == message
