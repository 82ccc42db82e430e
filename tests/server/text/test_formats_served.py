"""Where fitting, call formats, relaxed schemas and the thinking budget meet."""

import json
import sys
from contextlib import asynccontextmanager

import pytest
import trio

import triolet
from tests.support.fake import FakeRunner, open_fake_engine, script
from tests.support.hosts import happens
from tests.support.real_templates import real_templates, tokenizer_for
from tests.support.server import CHAT, open_fake_server, say
from triolet.server.text.template import ChatTemplate

TEXT = {"type": "string"}
REQUIRED = {"tool_choice": "required"}


def tool(parameters, name="f", **more):
    function = {"name": name, "description": "Any", "parameters": parameters, **more}
    return {"type": "function", "function": function}


def having(**properties):
    return {"type": "object", "properties": properties}


def call(id, name="f"):
    return {"id": str(id), "type": "function", "function": {"name": name, "arguments": "{}"}}


def tagged(key, value):
    parameter = f"<parameter={key}>\n{value}\n</parameter>"
    return f"<tool_call>\n<function=f>\n{parameter}\n</function>\n</tool_call>"


def real(name):
    if name not in real_templates():
        pytest.skip("`make install` fetches the templates")
    return tokenizer_for(real_templates()[name])


def prompt_of(name, messages):
    chat = triolet.Chat(messages, tools=[tool(having())])
    return ChatTemplate(real(name)).render(chat, 2**19, lambda _: None)[0]


@asynccontextmanager
async def saying(name, reply):
    tokenizer = real(name)
    model = script(tokenizer.backend_tokenizer.encode(reply).ids)
    sizes = {"max_model_len": 2**17, "kv_cache_tokens": 2**17, "max_num_batched_tokens": 2**16}
    async with open_fake_server(FakeRunner(model, **sizes), tokenizer=tokenizer) as server:
        yield server


async def ask(name, reply, **body):
    async with saying(name, reply) as server:
        answer = await server.post(CHAT, {"messages": say(), "max_tokens": 150} | body)
    assert answer.status == 200, answer.error
    return answer


def called(answer):
    (only,) = answer.json["choices"][0]["message"]["tool_calls"]
    return only["function"]["name"], json.loads(only["function"]["arguments"])


@pytest.mark.parametrize("more", [{"format": "path"}, {"pattern": "^(?=.)"}])
async def test_01_a_string_whose_keyword_is_relaxed_keeps_its_quotes(more):
    tools = [tool(having(a=TEXT | more))]
    answer = await ask("qwen3_coder", tagged("a", '"hi"'), tools=tools, **REQUIRED)
    assert called(answer) == ("f", {"a": '"hi"'})


async def test_02_a_root_keyword_that_tags_cannot_hold_is_named():
    tools = [tool({"allOf": [having(a=TEXT), having(b=TEXT) | {"required": ["b"]}]})]
    answer = await ask("qwen3_coder", tagged("a", "x"), tools=tools, **REQUIRED)
    assert answer.headers.get("x-relaxed-keywords") == "f#/allOf"


async def test_03_rendering_many_calls_ends_with_its_request():
    def rendering():
        for frame in sys._current_frames().values():
            while frame and "jinja2" not in frame.f_code.co_filename:
                frame = frame.f_back
            if frame:
                return True
        return False

    messages = [*say(), {"role": "assistant", "tool_calls": list(map(call, range(2500)))}, *say()]
    runner = FakeRunner(max_model_len=2**14)
    async with open_fake_engine(runner, tokenizer=real("gptoss")) as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(engine.complete, messages)
            assert await happens(rendering)
            nursery.cancel_scope.cancel()
        await trio.sleep(0.5)
        assert not rendering()


def test_04_nemo_lists_the_tools_once():
    messages = say()
    for id in range(3):
        messages.append({"role": "assistant", "content": "Looking.", "tool_calls": [call(id)]})
        messages.append({"role": "tool", "tool_call_id": str(id), "content": "Done"})
    prompt = prompt_of("mistralai-Mistral-Nemo-Instruct-2407", messages)
    assert prompt.count("[AVAILABLE_TOOLS]") == 1


@pytest.mark.parametrize("kind", ["", " json"])
async def test_05_a_harmony_name_may_hold_the_word_that_follows_it(kind):
    reply = f"<|channel|>commentary to=functions.parse_json{kind}<|message|>{{}}"
    answer = await ask("gptoss", reply, tools=[tool(having(), "parse_json")], **REQUIRED)
    assert called(answer) == ("parse_json", {})


@pytest.mark.parametrize("key", ["城市", "src/a.py"])
async def test_06_a_single_call_may_have_any_key(key):
    tools = [tool(having(**{key: TEXT}))]
    answer = await ask("qwen3_coder", tagged(key, "x"), tools=tools, parallel_tool_calls=False)
    assert called(answer) == ("f", {key: "x"})


@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_07_zods_nullish_string_stays_a_string(choice):
    tools = [tool(having(a={"anyOf": [{"anyOf": [{"not": {}}, TEXT]}, {"type": "null"}]}))]
    answer = await ask("qwen3_coder", tagged("a", "12"), tools=tools, tool_choice=choice)
    assert called(answer) == ("f", {"a": "12"})


@pytest.mark.parametrize(("more", "written"), [({}, "12"), ({"pattern": "^12$"}, '"12"')])
async def test_08_an_additional_property_has_its_schemas_type(more, written):
    tools = [tool({"additionalProperties": TEXT | more}, strict=True)]
    answer = await ask("qwen3_coder", tagged("a", written), tools=tools, **REQUIRED)
    assert called(answer) == ("f", {"a": "12"})


async def test_09_harmonys_grammar_holds_the_most_tools():
    tools = [tool(having(), f"tool_{n}") for n in range(1024)]
    reply = "<|channel|>commentary to=functions.tool_1000 json<|message|>{}"
    answer = await ask("gptoss", reply, tools=tools, parallel_tool_calls=False)
    assert called(answer) == ("tool_1000", {})


@pytest.mark.parametrize("more", [{"allowed_token_ids": [97, 256]}, {"bad_words": ["</think>"]}])
async def test_10_a_budget_forces_no_forbidden_token(more):
    answer = await ask("qwen3_thinking_2507", "a" * 9, thinking_token_budget=3, **more)
    assert answer.json["choices"][0]["message"]["reasoning"] == "a" * 9


def test_11_results_in_another_order_follow_their_own_calls():
    messages = [*say(), {"role": "assistant", "tool_calls": [call(1, "one"), call(2, "two")]}]
    messages += [{"role": "tool", "tool_call_id": id, "content": f"Result{id}"} for id in "21"]
    prompt = prompt_of("gptoss", messages)
    for name, id in (("one", 1), ("two", 2)):
        assert f'{name} to=assistant<|channel|>commentary<|message|>"Result{id}' in prompt


async def test_09_gemmas_grammar_holds_the_most_tools():
    tools = [tool(having(), f"tool_{n}") for n in range(1024)]
    reply = "<|tool_call>call:tool_1000{}<tool_call|>"
    answer = await ask("gemma4", reply, tools=tools, parallel_tool_calls=False)
    assert called(answer) == ("tool_1000", {})


async def test_12_each_parameter_takes_only_its_own_definitions():
    fields = {f"field_{n}": {"type": "integer"} for n in range(10)}
    defs = {f"D{n}": having(x={"$ref": "#/$defs/E"}, **fields | {f"y{n}": TEXT}) for n in range(70)}
    schema = having(**{name: {"$ref": f"#/$defs/{name}"} for name in defs})
    tools = [tool(schema | {"$defs": defs | {"E": TEXT}})]
    answer = await ask("qwen3_coder", tagged("D7", '{"x": "a"}'), tools=tools, **REQUIRED)
    assert called(answer) == ("f", {"D7": {"x": "a"}})


async def test_13_a_bare_key_may_have_brackets():
    reply = "<|tool_call>call:f{filter[a]:1,ids[]:[2,3]}<tool_call|>"
    answer = await ask("gemma4", reply, tools=[tool(having())])
    assert called(answer) == ("f", {"filter[a]": 1, "ids[]": [2, 3]})
