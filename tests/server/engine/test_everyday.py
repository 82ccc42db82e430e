"""Tokenizing, schemas as classes, the reply so far, pickling, and errors that say what to write."""

import copy
import json
import pickle
import re
from typing import Literal

import numpy as np
import pydantic
import pytest
import trio

import triolet
from tests.support.fake import FakeRunner, open_fake_engine, script
from tests.support.server import open_fake_server
from tests.support.tokenizer import EOS
from triolet import Chat, RequestError, Sampling

HELLO = [{"role": "user", "content": "Hello"}]


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel, extra="forbid"):
    to: Place


async def test_tokenize_gives_what_the_model_and_the_route_get():
    async with open_fake_server() as server:
        engine = server.engine
        for field, prompt in (("prompt", "héllo"), ("messages", HELLO)):
            ids = await engine.tokenize(prompt)
            assert ids == (await server.post("/tokenize", {field: prompt})).json["tokens"]
            greedy = Sampling(max_tokens=5, temperature=0)
            assert (await engine.complete(ids, greedy)).text == (
                await engine.complete(prompt, greedy)
            ).text
        assert len(await engine.tokenize("x" * 5000, add_special_tokens=False)) == 5000
        assert await engine.tokenize("") == []
        ids = np.array([*"hé".encode(), EOS])
        assert await engine.detokenize(ids, skip_special_tokens=True) == "hé"
        route = await server.post("/detokenize", {"tokens": ids.tolist()})
        assert await engine.detokenize(ids) == route.json["prompt"] != "hé"
        assert await engine.detokenize(list(ids)) == route.json["prompt"]
        assert await engine.detokenize([]) == ""


async def test_a_pydantic_class_is_a_schema_for_an_answer_and_for_a_tool():
    sampling = Sampling(structured_outputs=Trip, max_tokens=300, temperature=0)
    assert json.loads(sampling.structured_outputs["json"]) == Trip.model_json_schema()
    strict = Sampling(structured_outputs={"json": Trip, "strict": True}).structured_outputs
    assert strict == {**sampling.structured_outputs, "strict": True}

    def chat(parameters):
        function = {"name": "go", "parameters": parameters}
        return Chat(HELLO, tools=[{"type": "function", "function": function}])

    async with open_fake_engine() as engine:
        Trip.model_validate_json((await engine.complete("Where?", sampling)).text)
        assert await engine.tokenize(chat(Trip)) == await engine.tokenize(
            chat(Trip.model_json_schema())
        )


async def test_the_reply_so_far_is_what_has_been_read():
    runner = FakeRunner(script("héllo there"), step_seconds=0.002)
    sampling, text = Sampling(logprobs=1, prompt_logprobs=0), ""
    async with open_fake_engine(runner) as engine:
        async with engine.generate("Hi!", sampling) as generation:
            assert (generation.so_far.text, generation.so_far.usage.prompt_tokens) == ("", 3)
            async for chunk in generation:
                text += chunk.text
                assert generation.so_far.message == {"role": "assistant", "content": text}
                assert generation.so_far.finish_reason == chunk.finish_reason
        whole = await engine.complete("Hi!", sampling)
    for name in ("text", "token_ids", "logprobs", "prompt_logprobs", "usage", "finish_reason"):
        assert getattr(generation.so_far, name) == getattr(whole, name)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
async def test_values_and_errors_can_be_pickled_and_copied(clone):
    structures = Trip, {"json": Trip, "strict": True}, {"choice": ["a"]}, {"json_object": True}
    values = [Sampling(), Sampling(logit_bias={5: 1.5}, stop="x", seed=3), triolet.Ranked(0, 0.5)]
    values += [Sampling(structured_outputs=structure) for structure in structures]
    values += [Chat(HELLO, chat_template_kwargs={"a": 1}), triolet.ToolCall(0, "id", "f", "{}")]
    sampling = Sampling(max_tokens=3, logprobs=2, prompt_logprobs=1)
    async with open_fake_engine() as engine:
        async with engine.generate("Hi", sampling) as generation:
            values += [await anext(generation), generation.so_far]
        values += [await engine.complete("Hi", sampling), engine.statistics()]
        *replies, refusal = await engine.complete_many(["Hi", ""], sampling, return_exceptions=True)
    for value in values + replies:
        assert clone(value) == value
    with pytest.raises(TypeError):
        clone(values[1]).logit_bias[5] = 0
    kinds = triolet.LoadError, triolet.OverloadedError, triolet.GenerationError, triolet.EngineError
    for error in [refusal, RequestError("No.", "n", "code"), *(kind("No.") for kind in kinds)]:
        twin = clone(error)
        assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))


MISTAKES = [
    (lambda e: e.complete(["a", "b"]), "call complete_many(prompts)"),
    (lambda e: e.complete([HELLO, HELLO]), "call complete_many(prompts)"),
    (lambda e: e.complete(((5, 6), (7, 8))), "call complete_many(prompts)"),
    (lambda e: e.complete(HELLO[0]), "[message]"),
    (lambda e: e.complete("a", {"max_tokens": 3}), "triolet.Sampling(max_tokens=3)"),
    (lambda e: e.complete("a", 3), "must be a Sampling, not int"),
    (lambda e: e.complete_many(["a"], {"seed": 3}), "triolet.Sampling(seed=3)"),
    (lambda e: e.complete_many("abc"), "write [prompt]"),
    (lambda e: e.complete_many(HELLO), "write [prompt]"),
    (lambda e: e.complete_many(Chat(HELLO)), "write [prompt]"),
    (lambda e: e.complete_many(["a"], [Sampling()] * 2), "2 entries for 1 prompts"),
    (lambda e: e.complete_many(["a"], n=0), "from 1 to 128"),
    (lambda e: e.complete_many(["a"], progress="yes"), "(done, total)"),
    (lambda e: e.complete_many(["a"], progress=trio.sleep), "not async def"),
    (lambda e: e.tokenize("x" * (2**21 + 1)), "at most 2097152 characters"),
    (lambda e: e.tokenize(HELLO * (2**16 + 1)), "65536 messages"),
    (lambda e: e.tokenize(["a", "b"]), "call tokenize on each"),
    (lambda e: e.tokenize(HELLO, add_special_tokens=False), "only to text"),
    (lambda e: e.detokenize("a"), "must be a list of token ids"),
    (lambda e: e.detokenize([5, 10**6]), "Token 1 of token_ids"),
]


async def test_a_mistake_says_what_to_write():
    async with open_fake_engine() as engine:
        for mistake, advice in MISTAKES:
            with pytest.raises(RequestError, match=re.escape(advice)):
                await mistake(engine)
        assert engine.statistics().prompt_tokens == 0
