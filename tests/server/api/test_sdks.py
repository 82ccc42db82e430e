"""The official SDKs, with their own stream accumulators, against a real socket."""

import contextlib
import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

import triolet
from tests.support import templates
from tests.support.checkpoints import REAL_MODEL
from tests.support.clients import anthropic_client, openai_client
from tests.support.dialects import WEATHER
from tests.support.fake import FakeRunner, script
from tests.support.server import open_fake_server, open_server, say
from tests.support.tokenizer import byte_tokenizer

REPLY = "<think>Two cities.</think>Looking." + templates.TWO_CALLS[templates.HERMES]
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel):  # its schema has $defs and $ref
    start: Place
    end: Place
    by_air: bool


@contextlib.asynccontextmanager
async def connected(make_client, reply=REPLY):
    runner, tokenizer = FakeRunner(script(reply)), byte_tokenizer(templates.HERMES)
    async with (
        open_fake_server(runner, tokenizer=tokenizer, api_key="key") as server,
        make_client(server.address, "key") as client,
    ):
        yield client
        await server.settle()


async def test_openai_chat_with_tools_and_their_results():
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    ask = {"model": "fake", "messages": say(), "tools": tools}
    async with connected(openai_client) as client:
        whole = await client.chat.completions.create(**ask)
        async with client.chat.completions.stream(
            **ask, stream_options={"include_usage": True}
        ) as stream:
            folded = await stream.get_final_completion()
        for reply in (whole, folded):
            (choice,) = reply.choices
            message = choice.message
            assert (choice.finish_reason, message.content) == ("tool_calls", "Looking.")
            assert message.reasoning == message.reasoning_content == "Two cities."
            assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
        assert folded.usage.prompt_tokens == whole.usage.prompt_tokens
        assert folded.usage.prompt_tokens_details.cached_tokens > 0

        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sleet"}
        ask["messages"] += [whole.choices[0].message, result]
        second = await client.chat.completions.create(**ask, extra_body={"return_token_ids": True})
        prompt = byte_tokenizer().decode(second.prompt_token_ids)
        assert '"arguments": {"city": "Lima"}' in prompt
        assert "tool\nSleet" in prompt


async def test_openai_parses_structured_output_in_both_dialects():
    async with connected(openai_client, "no JSON here") as client:
        chat = await client.chat.completions.parse(
            model="fake", messages=say(), response_format=Trip
        )
        assert isinstance(chat.choices[0].message.parsed, Trip)
        response = await client.responses.parse(model="fake", input="Hi", text_format=Trip)
        assert isinstance(response.output_parsed, Trip)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's opinion of /v1/completions
async def test_openai_completions_models_and_errors():
    async with connected(openai_client, "abc") as client:
        assert [model.id for model in (await client.models.list()).data] == ["fake"]
        reply = await client.completions.create(model="fake", prompt=["x", "yz"], n=2, logprobs=2)
        assert [(c.index, c.text) for c in reply.choices] == [(index, "abc") for index in range(4)]
        assert reply.choices[0].logprobs.text_offset == [0, 1, 2, 3]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 16)
        with pytest.raises(openai.NotFoundError):
            await client.completions.create(model="other", prompt="x")
        with pytest.raises(openai.AuthenticationError):
            await client.with_options(api_key="wrong").models.list()
        with pytest.raises(openai.BadRequestError, match="'resp_1' not found"):
            await client.responses.create(model="fake", input="x", previous_response_id="resp_1")


async def test_responses_with_tools_and_their_results():
    tools = [{"type": "function", **WEATHER}, {"type": "web_search"}]
    async with connected(openai_client) as client:
        whole = await client.responses.create(model="fake", input=say(), tools=tools)
        async with client.responses.stream(model="fake", input=say(), tools=tools) as stream:
            events = [event async for event in stream]
            folded = await stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        for items in (whole.output, folded.output, done):
            kinds = ["reasoning", "message", "function_call", "function_call"]
            assert [item.type for item in items] == kinds
            assert [json.loads(item.arguments) for item in items[2:]] == CITIES
        assert whole.output_text == folded.output_text == "Looking."

        result = {"type": "function_call_output", "call_id": done[2].call_id, "output": "Sleet"}
        history = [*say(), *whole.output, result]
        second = await client.responses.create(model="fake", input=history, tools=tools)
        assert second.usage.input_tokens > whole.usage.input_tokens + len(REPLY)


async def test_anthropic_messages_with_tools_and_their_results():
    ask = {
        "model": "fake",
        "messages": say(),
        "tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
    }
    async with connected(anthropic_client) as client:
        whole = await client.messages.create(**ask, max_tokens=400)
        async with client.beta.messages.stream(**ask, max_tokens=400) as stream:
            folded = await stream.get_final_message()
        counted = (await client.messages.count_tokens(**ask)).input_tokens
        for reply in (whole, folded):
            thought, text, *calls = reply.content
            assert (thought.thinking, text.text) == ("Two cities.", "Looking.")
            assert ([call.input for call in calls], reply.stop_reason) == (CITIES, "tool_use")
            assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted

        result = {"type": "tool_result", "tool_use_id": calls[0].id, "content": "Sleet"}
        ask["messages"] += [{"role": "assistant", "content": whole.content}, *say([result])]
        assert (await client.messages.count_tokens(**ask)).input_tokens > counted + len(REPLY)
        with pytest.raises(anthropic.AuthenticationError):
            await client.with_options(api_key="wrong").messages.count_tokens(**ask)


async def test_a_changing_billing_header_does_not_spoil_the_prefix_cache():
    async with connected(anthropic_client, "ok") as client:
        for number in range(2):
            texts = [f"x-anthropic-billing-header: {number}", "Be brief. " * 10]
            system = [{"type": "text", "text": text} for text in texts]
            reply = await client.messages.create(
                model="fake", max_tokens=5, messages=say(), system=system, stop_sequences=["k"]
            )
        assert reply.usage.cache_read_input_tokens >= 96
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "k")


@pytest.mark.real_model
async def test_a_real_model_answers_calls_and_fills_a_schema():
    async with (
        triolet.open_engine(REAL_MODEL, kv_cache_tokens=16384) as engine,
        open_server(engine) as server,
        openai_client(server.address) as client,
    ):
        chat, greedy = client.chat.completions, {"model": REAL_MODEL, "temperature": 0}
        answer = await chat.create(messages=say("What is the capital of France?"), **greedy)
        assert "Paris" in answer.choices[0].message.content
        trip = await chat.parse(messages=say("Oslo to Lima"), response_format=Trip, **greedy)
        assert isinstance(trip.choices[0].message.parsed, Trip)
        called = await chat.create(
            messages=say("What is the weather in Oslo?"),
            tools=[{"type": "function", "function": WEATHER}],
            tool_choice={"type": "function", "function": {"name": "weather"}},
            **greedy,
        )
        assert json.loads(called.choices[0].message.tool_calls[0].function.arguments) in CITIES
