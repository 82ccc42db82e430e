"""Stored responses: chains, references, and the bounds on both."""

import json
import re

import openai
import pytest

from tests.support.clients import openai_client
from tests.support.responses import calling, open_scripted
from tests.support.server import RESPONSES, say
from triolet.server.api.dialects import responses_input
from triolet.server.api.dialects.responses import Responses
from triolet.server.api.store import ENTRY_BYTES, Store

CLOCK = [{"type": "function", "name": "clock"}]


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chain_references_and_a_replay_give_one_prompt(stream):
    async with open_scripted() as model:
        model.reply = "<think>Hm.</think>Looking." + calling("clock", "{}")
        answer = await model.ask(tools=CLOCK, instructions="Old", stream=stream)
        first = answer.events[-1]["response"] if stream else answer.json
        assert (await model.server.get(f"{RESPONSES}/{first['id']}")).json == first
        items, model.reply = first["output"], "Noon."
        result = {"type": "function_call_output", "call_id": items[2]["call_id"], "output": "12"}
        rest = {"tools": CLOCK, "instructions": "New"}
        replayed = await model.prompt_for([*say(), *items, result], **rest)
        assert "Looking." in replayed
        assert await model.prompt_for([*say(), *map(reference, items), result], **rest) == replayed
        bare = [{"id": item["id"]} for item in items]
        assert await model.prompt_for([*say(), *bare, result], **rest) == replayed
        second = (await model.ask([result], previous_response_id=first["id"], **rest)).json
        assert (model.prompt, second["previous_response_id"]) == (replayed, first["id"])

        await model.server.post(f"{RESPONSES}/{first['id']}", b"", method="DELETE")
        whole = [*say(), *items, result, *second["output"], *say("More")]
        chained = await model.prompt_for("More", previous_response_id=second["id"], **rest)
        assert chained == await model.prompt_for(whole, **rest)


async def test_the_sdk_retrieves_counts_and_deletes():
    async with open_scripted() as model, openai_client(model.server.address) as client:
        first = await client.responses.create(model="fake", input="Hi")
        assert await client.responses.retrieve(first.id) == first
        ask = {"model": "fake", "input": "More", "previous_response_id": first.id, "tools": CLOCK}
        counted = await client.responses.input_tokens.count(**ask)
        assert counted.input_tokens == (await client.responses.create(**ask)).usage.input_tokens
        await client.responses.delete(first.id)
        for call in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                await call(first.id)
        with pytest.raises(openai.NotFoundError, match="Item with id"):
            await client.responses.create(model="fake", input=[{"id": first.output[0].id}])
        with pytest.raises(openai.BadRequestError) as refusal:
            await client.responses.create(**ask)
        assert refusal.value.code == "previous_response_not_found"


@pytest.mark.parametrize("path", [RESPONSES, f"{RESPONSES}/input_tokens"])
async def test_a_small_body_that_recalls_much_is_read_among_the_large(path, monkeypatch):
    async with open_scripted() as model:
        loaded = {"type": "additional_tools", "tools": [{"type": "hosted", "x": "x" * 2**19}]}
        small, large = (await model.ask()).json, (await model.ask([loaded, *say()])).json
        runs = []
        monkeypatch.setattr(
            "triolet.server.common.threads.return_freed_memory", lambda: runs.append("large")
        )
        for previous, expected in ((small, []), (large, ["large"])):
            body = {"input": "More", "previous_response_id": previous["id"]}
            assert (await model.server.post(path, body)).status == 200
            assert runs == expected


async def statuses(model, response, headers=()):
    path = f"{RESPONSES}/{response['id']}"
    return [
        (await model.server.get(path, headers)).status,
        (await model.ask(previous_response_id=response["id"], headers=headers)).status,
        (await model.ask([reference(response["output"][0]), *say()], headers=headers)).status,
        (await model.server.post(path, b"", headers, method="DELETE")).status,
    ]


FOUND, MISSING = [200] * 4, [404, 400, 404, 404]


async def test_each_key_sees_only_its_own():
    async with open_scripted() as model:
        response = (await model.ask(headers={"authorization": "Bearer a"})).json
        assert await statuses(model, response) == MISSING
        assert await statuses(model, response, {"authorization": "Bearer b"}) == MISSING
        assert await statuses(model, response, {"x-api-key": "a"}) == FOUND


@pytest.mark.parametrize(
    ("options", "body"),
    [
        ({}, {"store": False}),
        ({"response_store_mib": 0}, {}),
        ({"response_store_mib": 1}, {"metadata": {"a": "x" * 2**17}}),
    ],
)
async def test_a_response_that_is_not_stored_says_so(options, body):
    async with open_scripted(**options) as model:
        response = (await model.ask(**body)).json
        assert (response["store"], model.server.app.server_state.store.held) == (False, 0)
        assert await statuses(model, response) == MISSING
        if options:
            assert (await model.ask(**body, store=True)).error["param"] == "store"


async def test_the_oldest_are_evicted_and_items_in_use_stay():
    async with open_scripted(response_store_mib=1) as model:
        old, used = (await model.ask()).json, (await model.ask()).json
        for _ in range(12):
            items = [reference(used["output"][0]), *say()]
            last = (await model.ask(items, metadata={"a": "x" * 100_000})).json
            assert model.server.app.server_state.store.held <= 2**20
        assert await statuses(model, old) == MISSING
        assert await statuses(model, last) == FOUND


def test_a_value_expires_after_its_last_use():
    now = 0
    store, a, b = Store(2**20, 10, lambda: now), (b"", str, "a"), (b"", str, "b")
    store.put(a, "A", 5)
    store.put(b, "B", 7)
    now = 8
    assert store.get(a) == "A"
    now = 16
    assert store.get(b) is None
    store.expire()
    assert (store.held, store.get(a)) == (5 + ENTRY_BYTES, "A")


async def test_references_cannot_multiply_an_item(monkeypatch):
    monkeypatch.setattr(responses_input, "MAX_RECALLED_BYTES", 0)
    async with open_scripted() as model:
        response = (await model.ask()).json
        monkeypatch.setattr("triolet.server.engine.core.build_request", None)
        answer = await model.ask([reference(response["output"][0])] * 100)
        assert (answer.error["code"], answer.error["param"]) == ("context_length_exceeded", "input")


async def test_a_response_is_stored_before_its_last_item_is_done(monkeypatch):
    closed, found = Responses._closed, []

    def spy(dialect, block):
        found.append(dialect.stored.get(dialect.id).body["status"])
        return closed(dialect, block)

    monkeypatch.setattr(Responses, "_closed", spy)
    async with open_scripted() as model:
        await model.ask(stream=True)
    assert found == ["completed"]


async def test_the_items_of_a_stream_that_was_cut_off_can_be_referred_to():
    async with open_scripted(step_seconds=0.01) as model:
        model.reply, seen = "Z" * 2000, b""
        async with model.server.begin(RESPONSES, {"input": "Hi", "stream": True}) as call:
            await call.wait_for_head()
            while b"response.output_text.delta" not in seen:
                seen += await call.receive()
        await model.server.settle()
        created, _, added = (json.loads(data) for data in re.findall(rb"data: (.*)", seen)[:3])
        assert (await model.server.get(f"{RESPONSES}/{created['response']['id']}")).status == 404
        model.reply = "ok"
        assert "assistant\nZ" in await model.prompt_for([*say(), reference(added["item"]), *say()])


async def test_a_chain_counts_against_what_a_request_may_take(monkeypatch):
    async with open_scripted() as model:
        first = (await model.ask()).json
        monkeypatch.setattr(responses_input, "MAX_RECALLED_BYTES", 1024)
        monkeypatch.setattr(responses_input, "BYTES_PER_TOKEN", 0)
        answer = await model.ask(previous_response_id=first["id"])
        assert answer.error["code"] == "context_length_exceeded"


async def test_half_a_character_in_the_history_ends_no_conversation():
    async with open_scripted() as model:
        model.reply = calling("clock", r'{"zone": "\ud83d"}')
        first = (await model.ask(tools=CLOCK)).json
        result = {"type": "function_call_output", "output": "cut \ud83d"}
        assert "cut ?" in await model.prompt_for([result], previous_response_id=first["id"])
        assert (await model.ask("\ud83d")).status == 400
