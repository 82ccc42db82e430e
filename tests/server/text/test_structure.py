"""Grammars, tool calls and reasoning, through the embedding API."""

import json
import re

import jsonschema
import pytest

import triolet
from tests.support import templates
from tests.support.dialects import WEATHER
from tests.support.fake import FakeRunner, assert_idle, open_fake_engine, script
from tests.support.oracle import complete_together
from tests.support.server import say
from tests.support.tokenizer import CHAT_TEMPLATE, byte_tokenizer

TOOLS = [{"type": "function", "function": WEATHER}, {"function": {"name": "time"}}]
NAMED = {"type": "function", "function": {"name": "weather"}}
SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 3, "maximum": 99},
        "to": {"$ref": "#/$defs/p"},
    },
    "required": ["n", "to"],
    "additionalProperties": False,
    "$defs": {"p": {"type": "array", "items": {"enum": ["ab", "ab ab"]}, "maxItems": 4}},
}
STRUCTURES = [
    ({"json": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    ({"regex": r"(ab ){9}\d{3}"}, lambda text: re.fullmatch(r"(ab ){9}\d{3}", text)),
    ({"choice": ["yes", "nö"]}, lambda text: text in ("yes", "nö")),
    ({"grammar": 'root ::= "x" [0-4] "y"'}, lambda text: re.fullmatch("x[0-4]y", text)),
]
every_format = pytest.mark.parametrize("template", templates.NAMES, ids=templates.NAMES.get)


def engine_saying(reply, template):
    return open_fake_engine(FakeRunner(script(reply)), tokenizer=byte_tokenizer(template))


async def assert_structures_hold(engine):
    cases = STRUCTURES * 3
    samplings = [
        triolet.Sampling(structured_outputs=structure, seed=seed)
        for seed, (structure, _) in enumerate(cases)
    ]
    prompts = ["ab ab " * 5] * len(cases)
    replies = await complete_together(engine, prompts, samplings)
    for reply, sampling, (_, holds) in zip(replies, samplings, cases, strict=True):
        assert reply.finish_reason == "stop"
        assert holds(reply.text), reply.text
        assert (await engine.complete(prompts[0], sampling)).text == reply.text
    assert engine.statistics().preemptions
    assert_idle(engine)


async def test_structures_hold_under_batching_preemption_and_drafts(tiny_model):
    async with triolet.open_engine(tiny_model, kv_cache_tokens=256, speculative="ngram") as engine:
        await assert_structures_hold(engine)
        assert engine.statistics().accepted_draft_tokens


async def test_structures_hold_in_the_overlapped_loop():
    async with open_fake_engine(FakeRunner(overlaps=True, kv_cache_tokens=448)) as engine:
        await assert_structures_hold(engine)


async def test_a_model_that_loves_spaces_still_finishes():
    runner = FakeRunner(lambda prompt, generated, key: ord(" "))
    async with open_fake_engine(runner) as engine:
        sampling = triolet.Sampling(structured_outputs={"json": WEATHER["parameters"]})
        assert (await engine.complete("a", sampling)).finish_reason == "stop"


@every_format
@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_calls_are_read_in_the_templates_format(template, choice):
    async with engine_saying(templates.TWO_CALLS[template], template) as engine:
        reply = await engine.complete(triolet.Chat(say(), tools=TOOLS, tool_choice=choice))
        calls = [(call.index, call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        assert calls == [(0, "weather", {"city": "Oslo"}), (1, "weather", {"city": "Lima"})]
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Sleet"}
        again = await engine.complete(triolet.Chat([*say(), reply.message, result], tools=TOOLS))
        assert again.usage.prompt_tokens > reply.usage.prompt_tokens + 60


@pytest.mark.parametrize("template", [*templates.NAMES, CHAT_TEMPLATE], ids=range(5))
async def test_a_named_call_is_forced_on_a_model_that_would_chat(template):
    async with engine_saying("<think></think>I would rather not", template) as engine:
        reply = await engine.complete(triolet.Chat(say(), tools=TOOLS, tool_choice=NAMED))
    (call,) = reply.tool_calls
    assert call.name == "weather"
    jsonschema.validate(json.loads(call.arguments), WEATHER["parameters"])


@pytest.mark.parametrize("is_open", [False, True])
async def test_a_forced_call_has_only_the_named_parameters_unless_others_are_allowed(is_open):
    parameters = {"properties": {"city": {}}} | ({"additionalProperties": {}} if is_open else {})
    said = '<tool_call>\n{"name": "f", "arguments": {"city": "Oslo", "x": 1}}\n</tool_call>'
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    async with engine_saying(said, templates.HERMES) as engine:
        reply = await engine.complete(triolet.Chat(say(), tools=tools, tool_choice="required"))
    assert ("x" in json.loads(reply.tool_calls[0].arguments)) == is_open


async def test_a_strict_tool_has_its_arguments_enforced_and_text_stays_free():
    strict = [{"function": WEATHER | {"strict": True}}]
    wrong = 'So.<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
    async with engine_saying(wrong, templates.HERMES) as engine:
        reply = await engine.complete(triolet.Chat(say(), tools=strict))
    assert reply.text == "So."
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), WEATHER["parameters"])


@every_format
async def test_with_tool_choice_none_a_call_is_text(template):
    async with engine_saying(templates.TWO_CALLS[template], template) as engine:
        reply = await engine.complete(triolet.Chat(say(), tools=TOOLS, tool_choice="none"))
    assert (reply.text, reply.tool_calls) == (templates.TWO_CALLS[template], ())


@pytest.mark.parametrize(
    ("template", "opener"),
    [(templates.HERMES, "<think>"), (templates.OPENS_THINKING, "")],
    ids="ab",
)
async def test_reasoning_is_split_off_and_a_grammar_applies_after_it(template, opener):
    async with engine_saying(f"{opener}Hmm {{</think>\n\nmaybe", template) as engine:
        free = await engine.complete(say())
        bound = await engine.complete(
            say(), triolet.Sampling(structured_outputs={"regex": "[0-9]"})
        )
    assert (free.reasoning, free.text) == ("Hmm {", "maybe")
    assert (bound.reasoning, bound.text) == ("Hmm {", "0")
