"""Call formats and reasoning: what models write that their templates do not, and the flags."""

import json
import logging
import random

import attrs
import jsonschema
import numpy as np
import pytest

import triolet
from tests.support import templates
from tests.support.dialects import WEATHER
from tests.support.fake import FakeRunner, open_fake_engine, script
from tests.support.real_templates import real_templates, tokenizer_for
from tests.support.replies import QUESTION, Model
from tests.support.tokenizer import CHAT_TEMPLATE, byte_tokenizer
from triolet.server.engine.messages import MaskRequest
from triolet.server.engine.options import EngineOptions
from triolet.server.engine.thinking_budget import ThinkingBudget
from triolet.server.text.formats import named
from triolet.server.text.grammar.process import GrammarRefused
from triolet.server.text.reply_parser import ReplyParser
from triolet.server.text.vocabulary import Vocabulary

TOOLS = [{"type": "function", "function": WEATHER}]
OSLO = [("weather", {"city": "Oslo"})]
PROPERTIES = {
    "any": {},
    "code": {"type": "string", "pattern": "^[0-9]+$"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "short": {"type": "string", "maxLength": 3},
    "text": {"type": "string"},
    "tree": {"$ref": "#/$defs/tree"},
}
TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}
HARD = {"type": "object", "properties": PROPERTIES, "$defs": {"tree": TREE}}


def tool(parameters, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


def real(name, *parsers):
    if name not in real_templates():
        pytest.skip("`make install` fetches the templates")
    return Model(tokenizer_for(real_templates()[name]), *parsers)


def with_parser(name):
    return Model(byte_tokenizer(), name, "none")


def engine_saying(reply, template):
    return open_fake_engine(FakeRunner(script(reply)), tokenizer=byte_tokenizer(template))


@pytest.mark.parametrize("name", named.CALL_FORMATS)
def test_a_named_format_is_shown_to_the_model_and_reads_what_it_writes(name):
    model, format = with_parser(name), named.CALL_FORMATS[name]
    calls = [("f", {"any": {"a": [1]}, "maybe": None, "text": ' "a"\n\\b\n'}), ("f", {})]
    prompt, reply_format = model.ask(tools=tool(HARD), tool_choice="required")
    assert "maxLength" in prompt
    assert format.before.strip() in prompt
    assert model.read(reply_format, format.render(calls)) == ("", "", calls)
    assert model.allows(reply_format, format.render(calls))
    for key, good, bad in [("short", "abc", "abcd"), ("tree", [[], [[]]], [[], [], []])]:
        assert model.allows(reply_format, format.render([("f", {key: good})]))
        assert not model.allows(reply_format, format.render([("f", {key: bad})]))
    assert not model.allows(reply_format, format.render([("f", {"code": "x"})]))
    assert not model.allows(reply_format, format.render([("f", {"other": 1})]))


@pytest.mark.parametrize("name", ["gemma4", "glm47", "kimi_k2", "olmo3", "qwen3_coder"])
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(name):
    short = {"type": "string", "minLength": 1, "maxLength": 3}
    pair = {"type": "object", "properties": {"n": {"enum": [1, "one", None]}, "s": short}}
    properties = {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "either": {"anyOf": [short, {"type": "boolean"}]},
        "number": {"type": "integer", "minimum": 3, "maximum": 99},
        "pairs": {"type": "array", "items": pair | {"additionalProperties": False}, "maxItems": 2},
        "short": short,
    }
    schema = {"type": "object", "properties": properties, "required": ["number", "short"]}
    model = with_parser(name)
    _, reply_format = model.ask(tools=tool(schema), tool_choice="required")
    for seed in range(3):
        reply = model.ramble(reply_format, random.Random(seed))
        _, text, calls = model.read(reply_format, reply)
        assert calls, reply
        assert not text, reply
        for _, arguments in calls:
            jsonschema.validate(arguments, schema)


def test_a_template_that_only_names_its_markers_keeps_its_own_prompt():
    template = "{{ tools | tojson }} Call with <|tool_call|>." + CHAT_TEMPLATE
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [QUESTION, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "content": "Sleet"})
    chat = triolet.Chat(messages, tools=TOOLS)
    prompt, _ = Model(byte_tokenizer(template)).template.render(chat, 2**19, lambda _: None)
    assert prompt.startswith(json.dumps(TOOLS))
    assert named.CALL_FORMATS["granite"].render(OSLO) in prompt
    assert "Sleet" in prompt


def test_a_string_with_a_pattern_is_enforced_in_quotes_and_read_without_them():
    model = with_parser("qwen3_coder")
    _, reply_format = model.ask(tools=tool(HARD, strict=True))
    reply = "So.\n" + named.CALL_FORMATS["qwen3_coder"].render([("f", {"code": '"12"'})])
    assert model.allows(reply_format, reply)
    assert model.read(reply_format, reply) == ("", "So.", [("f", {"code": "12"})])


def test_a_strict_root_that_tags_cannot_hold_is_refused():
    model = with_parser("glm45")
    _, reply_format = model.ask(tools=tool(HARD | {"minProperties": 2}, strict=True))
    with pytest.raises(GrammarRefused, match="f cannot have minProperties"):
        model.allows(reply_format, "")


def test_a_family_never_seen_is_derived():
    entries = "{% for k, v in f.arguments.items() %}<p n='{{ k }}'>"
    entries += "{{ v if v is string else v | tojson }}</p>{% endfor %}"
    template = templates._template("<do what='{{ f.name }}'>" + entries + "</do>")
    model = Model(byte_tokenizer(template))
    _, reply_format = model.ask(tools=TOOLS, tool_choice="required")
    reply = "<do what='weather'><p n='city'>Oslo</p></do>"
    assert model.read(reply_format, reply) == ("", "", OSLO)
    assert model.allows(reply_format, reply)


def test_the_log_names_the_format_and_warns_of_one_that_does_not_read_back(caplog):
    lossy = "<c>{{ f.name }}{% for k, v in f.arguments.items() %}<k>{{ k }}</k>"
    lossy += "{{ v | string | replace(' ', '_') }}</v>{% endfor %}</c>"
    with caplog.at_level(logging.INFO, "triolet"):
        for template in (templates.MISTRAL_NAMED, templates._template(lossy), CHAT_TEMPLATE):
            Model(byte_tokenizer(template)).template.format.log()
    known, unknown, none = (each for each in caplog.records if "Tool calls" in each.message)
    assert (known.levelname, unknown.levelname, none.levelname) == ("INFO", "WARNING", "WARNING")
    assert "[TOOL_CALLS]f[ARGS]" in known.message
    assert "could not be worked out" in unknown.message
    assert "knows no tools" in none.message


@pytest.mark.parametrize("option", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_with_the_list(option):
    with pytest.raises(ValueError, match=f"{option} must be one of auto, .*gemma4.*'other'"):
        EngineOptions(**{option: "other"})


def test_the_reasoning_parser_overrides_the_template():
    reply = "[THINK]a[/THINK]<think>b</think>"
    for name, read in [("mistral", ("a", "<think>b</think>", [])), ("none", ("", reply, []))]:
        model = Model(byte_tokenizer(templates.HERMES), "auto", name)
        assert model.read(model.ask()[1], reply) == read


def test_harmony_as_the_model_writes_it():
    model = real("gptoss")
    _, reply_format = model.ask(tools=TOOLS, parallel_tool_calls=False)
    reply = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}'
    )
    assert model.read(reply_format, reply) == ("Hm.", "Looking.", OSLO)
    assert model.allows(reply_format, reply)
    backend = tokenizer_for(real_templates()["gptoss"]).backend_tokenizer
    assert model.template.format.end_tokens == {backend.token_to_id("<|call|>")}
    _, plain = model.ask()
    assert model.allows(plain, "<|channel|>final<|message|>7", {"choice": ["7"]})
    assert not model.allows(plain, "7", {"choice": ["7"]})


@pytest.mark.parametrize("tag", ["", "<|python_tag|>"])
def test_llamas_call_may_follow_text_and_other_json_is_text(tag):
    model = Model(tokenizer_for("{# <|python_tag|> #}" + templates.LLAMA))
    _, reply_format = model.ask(tools=TOOLS, parallel_tool_calls=False)
    reply = f'Use {{"a": 1}}. {tag}{{"name": "weather", "parameters": {{"city": "Oslo"}}}}'
    assert model.read(reply_format, reply) == ("", 'Use {"a": 1}.', OSLO)
    assert model.allows(reply_format, reply)
    other = 'She is {"name": "Ada", "parameters": {}}.'
    assert model.read(reply_format, other) == ("", other, [])


def test_pythons_spellings_become_json():
    model = with_parser("pythonic")
    _, reply_format = model.ask(tools=tool({}))
    reply = r"[f(a='it's\x21\n', b = (1, 2.5,), c={'d': None, 3: False}, )]"
    arguments = {"a": "it's!\n", "b": [1, 2.5], "c": {"d": None, "3": False}}
    assert model.read(reply_format, reply) == ("", "", [("f", arguments)])
    assert model.read(reply_format, "[g(1)] is text") == ("", "[g(1)] is text", [])


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "pythonic", "kimi_k2"])
def test_a_long_string_streams_and_is_not_kept(name):
    _, reply_format = with_parser(name).ask(tools=tool(HARD))
    parser = ReplyParser(reply_format, structured=False)
    parser.feed(named.CALL_FORMATS[name].render([("f", {"text": "HERE"})]).partition("HERE")[0])
    parser.take()
    for _ in range(20):
        parser.feed("word ")
        assert parser.take()[2][0].arguments == "word "
        assert (parser._cursor.text, parser._cursor.place) == ("", 0)
    parser.feed("", last=True)
    assert not parser.called


def test_tools_that_a_template_does_not_list_are_described_in_its_own_format():
    prompt, reply_format = real("deepseekv3").ask(tools=TOOLS)
    assert json.dumps(WEATHER) in prompt
    assert reply_format.calls.format.before in prompt
    assert "<tool_call>" not in prompt


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "gptoss", "qwen3", "qwen3_thinking_2507"])
def test_no_reasoning_effort_closes_the_block(name):
    model = real(name)
    kwargs = {"enable_thinking": False, "reasoning_effort": "none"}
    prompt, reply_format = model.ask(chat_template_kwargs=kwargs)
    thinking = model.ask()[1].thinking
    opener, closer = thinking.opener.strip(), thinking.closer.strip()
    assert prompt.rpartition(opener)[2].strip() == closer
    assert reply_format.thinking is None


def test_no_reasoning_effort_is_kept_from_a_template_that_refuses_it():
    refusal = "{{ raise_exception('No such effort') if reasoning_effort else '' }}"
    model = Model(byte_tokenizer(refusal + templates.OPENS_THINKING))
    prompt, _ = model.ask(chat_template_kwargs={"reasoning_effort": "none"})
    assert prompt.endswith("<think>\n</think>")
    with pytest.raises(triolet.RequestError, match="No such effort"):
        model.ask(chat_template_kwargs={"reasoning_effort": "some"})


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize(
    ("template", "opener"),
    [(templates.HERMES, "<think>"), (templates.OPENS_THINKING, "")],
    ids="ab",
)
async def test_a_budget_closes_the_block(template, opener, budget):
    sampling = triolet.Sampling(thinking_token_budget=budget, max_tokens=200)
    async with engine_saying(opener + "a" * 40, template) as engine:
        free = await engine.complete([QUESTION], attrs.evolve(sampling, min_tokens=3))
        chat = triolet.Chat([QUESTION], tools=TOOLS, tool_choice="required")
        chat = attrs.evolve(chat, parallel_tool_calls=False)
        bound = await engine.complete(chat, sampling)
    assert free.reasoning == bound.reasoning == "a" * budget
    assert free.text == "a" * (40 - budget - len("</think>"))
    jsonschema.validate(json.loads(bound.tool_calls[0].arguments), WEATHER["parameters"])


async def test_a_budget_splits_no_character_and_leaves_short_reasoning_alone():
    async with engine_saying("aéé</think>Yes", templates.OPENS_THINKING) as engine:
        for budget, reasoning in [(2, "aé"), (7, "aéé"), (20, "aéé")]:
            sampling = triolet.Sampling(thinking_token_budget=budget, max_tokens=99)
            assert (await engine.complete([QUESTION], sampling)).reasoning == reasoning


async def test_a_budget_that_cannot_be_spent_asks_for_no_masks(monkeypatch):
    monkeypatch.delattr(ThinkingBudget, "narrow")
    async with engine_saying("Hm</think>Yes", templates.OPENS_THINKING) as engine:
        sampling = triolet.Sampling(thinking_token_budget=99, max_tokens=100)
        assert (await engine.complete([QUESTION], sampling)).text == "Yes"


def test_a_budget_counts_drafts_and_forgets_them():
    tokenizer = byte_tokenizer(templates.OPENS_THINKING)
    thinking = Model(tokenizer).ask()[1].with_budget(2).thinking
    budget = ThinkingBudget(thinking, Vocabulary(tokenizer.backend_tokenizer))
    anything = np.full(10, -1, np.int32)

    def allowed(tokens, drafts):
        masks = budget.narrow(MaskRequest(0, tokens, drafts), [anything] * (len(drafts) + 1))
        bits = (np.unpackbits(mask.view(np.uint8), bitorder="little") for mask in masks)
        return ["any" if each.all() else chr(each.argmax()) for each in bits]

    assert allowed(b"a", b"b<") == ["any", "<", "/"]
    assert allowed(b"c", b"") == ["<"]
