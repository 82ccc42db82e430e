"""The operator's defaults for sampling and for the chat template."""

import pytest

from tests.support.fake import open_fake_engine
from tests.support.server import CHAT, COMPLETIONS, MESSAGES, RESPONSES, open_fake_server, say
from tests.support.tokenizer import byte_tokenizer
from triolet import Chat, RequestError, Sampling
from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.server.engine.engine import core_of
from triolet.server.engine.options import EngineOptions
from triolet.server.engine.request import Inputs
from triolet.server.text.prompts import PromptEncoder

TEMPLATE = (
    "{{ raise_exception('no') if tone == 'rude' }}{{ tone }} {{ enable_thinking }} "
    "{{ reasoning_effort }}|{% for message in messages %}{{ message.content }}{% endfor %}"
)


def test_the_flag_beats_the_checkpoint_and_null_drops_its_value():
    options = EngineOptions(override_generation_config='{"temperature": 0.2, "top_k": null}')
    own = GenerationDefaults(sampling={"temperature": 0.7, "top_k": 5, "top_p": 0.9})
    assert options.generation_overrides.over(own).sampling == {"temperature": 0.2, "top_p": 0.9}


async def test_a_request_beats_the_flag():
    async with open_fake_engine(override_generation_config={"top_p": 0.5, "top_k": 9}) as engine:
        (settings,) = core_of(engine).build(Inputs(["Hi"], Sampling(top_p=1))).settings
    assert (settings.top_p, settings.top_k) == (1, 9)


@pytest.mark.parametrize(
    ("config", "asked", "length"),
    [
        ({"max_tokens": 3}, {}, 3),
        ({"max_tokens": 3}, {"max_tokens": 5}, 5),
        ({"max_tokens": 3}, {"min_tokens": 4}, 4),
        ({"max_new_tokens": 3}, {}, 3),
        ({"max_new_tokens": 3}, {"max_tokens": 5}, 3),
        ({"max_new_tokens": 3}, {"max_tokens": 0}, 0),
        ({"max_tokens": 2**62}, {"truncate_prompt_tokens": -1}, 2046),
    ],
)
async def test_max_tokens_is_a_default_and_max_new_tokens_a_limit(config, asked, length):
    async with open_fake_engine(override_generation_config=config) as engine:
        (job,) = core_of(engine).build(Inputs(["Hi"], Sampling(**asked))).jobs
    assert job.max_tokens == length


async def test_a_minimum_beyond_the_limit_names_the_limit():
    async with open_fake_engine(override_generation_config={"max_new_tokens": 3}) as engine:
        with pytest.raises(RequestError, match="at most 3, the server's max_new_tokens, not 4"):
            await engine.complete("Hi", Sampling(min_tokens=4, max_tokens=9))


async def test_every_dialect_and_python_get_the_defaults():
    options = {"override_generation_config": {"temperature": 0, "max_tokens": 20}}
    async with open_fake_server(engine_options=options) as server:
        greedy = await server.engine.complete(say(), Sampling(temperature=0, max_tokens=20))
        assert (await server.engine.complete(say())).text == greedy.text
        chat = (await server.post(CHAT, {"messages": say()})).json
        assert chat["choices"][0]["message"]["content"] == greedy.text
        message = (await server.post(MESSAGES, {"messages": say()})).json
        assert message["content"][0]["text"] == greedy.text
        assert message["stop_reason"] == "max_tokens"
        response = (await server.post(RESPONSES, {"input": "Hi"})).json
        assert response["output"][0]["content"][0]["text"] == greedy.text
        completion = (await server.post(COMPLETIONS, {"prompt": "Hi"})).json
        assert completion["usage"]["completion_tokens"] == 20


@pytest.mark.parametrize(
    ("fields", "said"), [({}, True), ({"thinking": {"type": "disabled"}}, False)]
)
async def test_messages_think_by_default_if_the_operator_says_so(fields, said):
    options = {"default_chat_template_kwargs": {"enable_thinking": True}}
    async with open_fake_server(tokenizer=byte_tokenizer(TEMPLATE), engine_options=options) as it:
        counted = await it.post(f"{MESSAGES}/count_tokens", {"messages": say(), **fields})
        assert counted.json["input_tokens"] == len(f" {said} |Hi")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{temperature: 1}", "must be a JSON object"),
        ("[1]", "must be a JSON object"),
        ('{"temperature": NaN}', "temperature must be a number"),
        ({"top_p": 2}, "top_p must be a number"),
        ({"max_new_tokens": 0}, "max_new_tokens must be an integer"),
        ({"temprature": 1}, "cannot set 'temprature'; it takes temperature"),
    ],
)
def test_bad_defaults_are_refused_at_the_start(given, message):
    with pytest.raises(ValueError, match=f"^override_generation_config.* {message}"):
        EngineOptions(override_generation_config=given)


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "dry False none|Hi"),
        ({"chat_template_kwargs": {"tone": "warm"}}, "warm False none|Hi"),
        ({"reasoning_effort": "low"}, "dry True low|Hi"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "dry True |Hi"),
    ],
)
async def test_a_requests_template_arguments_are_laid_over_the_defaults(fields, prompt):
    defaults = {"tone": "dry", "enable_thinking": False, "reasoning_effort": "none"}
    options = {"default_chat_template_kwargs": defaults}
    async with open_fake_server(tokenizer=byte_tokenizer(TEMPLATE), engine_options=options) as it:
        tokens = (await it.post("/tokenize", {"messages": say(), **fields})).json["tokens"]
        assert bytes(tokens).decode() == prompt
        (job,) = core_of(it.engine).build(Inputs([Chat(say())], Sampling())).jobs
        assert bytes(list(job.prompt)).startswith(b"dry False")


@pytest.mark.parametrize(
    ("template", "defaults", "message"),
    [
        (TEMPLATE, {"chat_template": "x"}, "must not set chat_template"),
        (TEMPLATE, {"tone": "rude"}, "refused the messages: no"),
        (None, {"tone": "dry"}, "no chat template"),
    ],
)
def test_template_defaults_that_would_fail_every_chat_are_refused(template, defaults, message):
    with pytest.raises(RequestError, match=message):
        PromptEncoder(byte_tokenizer(template)).set_template_defaults(defaults)
