"""A bad request gets a 400 that names its field, and harms nobody else."""

import json

import pytest
import trio

from tests.support.damage import assert_survives_damage
from tests.support.dialects import PATHS, POOLING_BODIES, gist, request_for
from tests.support.fake import FakeRunner, babble, script
from tests.support.server import CHAT, COMPLETIONS, MESSAGES, open_fake_server, say
from tests.support.tokenizer import TURN, VOCAB_SIZE
from triolet.scheduler.batch import FAILED
from triolet.server.api.routes import ENDPOINTS

REFUSED = {
    "temperature": [float("nan"), float("inf"), -1, "hot", True],
    "top_p": [1.5, -0.1, float("nan")],
    "top_k": [-2, 2**63, 1.5],
    "min_p": [2],
    "presence_penalty": [2.5],
    "frequency_penalty": [float("-inf")],
    "repetition_penalty": [0, -1],
    "seed": [2**63, -(2**63) - 1, "1"],
    "n": [0, 5_000_000, -1],
    "max_tokens": [-1, 2**64, "many"],
    "min_tokens": [-1, 401],
    "stop": [7, [7], ["x"] * 65, "x" * 1025, "\ud800"],
    "stop_token_ids": [[-1], [VOCAB_SIZE], ["a"], 3],
    "logit_bias": [{"a": 1}, {"-1": 1}, {str(VOCAB_SIZE): 1}, {"1": float("nan")}, {"1": 101}],
    "prompt_logprobs": [21, -1],
    "stream": ["yes"],
    "cache_salt": [1, "x" * 1025],
    "response_format": [
        {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}},
        {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}},
        {"type": "json_schema"},
    ],
    "guided_regex": ["(", "a{2,1}"],
    "guided_choice": [[], [1]],
    "guided_grammar": ["start: nothing"],
    "use_beam_search": [True],
    "truncate_prompt_tokens": [-2, "5"],
    "truncation_side": ["middle"],
    "allowed_token_ids": [[-1], [VOCAB_SIZE], ["a"], [True], 3],
    "bad_words": ["a", [""], [1], ["a"] * 1025, ["x" * 33], ["\ud800"]],
    "grammar": ["root ::= nothing", 1],
    "json_schema": [{"type": "nonsense"}],
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
REFUSED_BY_ROUTE = {
    COMPLETIONS: {
        "prompt": ["", [], [-1], [VOCAB_SIZE], [[]], [1.5], [True], "\ud800", 7, None, say()],
        "logprobs": [21],
        "suffix": ["x"],
    },
    CHAT: {
        "messages": [[], "Hi", None, say("\ud800"), say("x" * 3000)],
        "messages[0]": [[1]],
        "messages[0].role": [[{"role": "wizard", "content": ""}]],
        "messages[0].content": [say(None), say([IMAGE])],
        "top_logprobs": [3],
        "tool_choice": ["required", "sometimes"],
        "tools[0]": [[{"type": "function", "function": {"name": "has space"}}]],
        "chat_template_kwargs": [{"chat_template": "{{ 1 }}"}],
    },
}
ACCEPTED = [
    {"stream_options": {"include_usage": True}},
    {"stop": None, "seed": None, "logit_bias": None, "response_format": None, "n": None},
    {"user": 7, "session_id": [1], "request_id": {"a": 1}, "never_heard_of": 1},
    {"top_k": -1},
    {"top_k": 2**31},
    {"temperature": 1e-40},
    {"best_of": 1, "stop": "", "seed": -(2**63), "n": 1.0},
]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("stream", [False, True])
async def test_each_bad_value_is_named_before_any_work(path, stream):
    runner = FakeRunner()
    async with open_fake_server(runner) as server:
        for param, values in (REFUSED | REFUSED_BY_ROUTE[path]).items():
            for value in values:
                body = request_for(path, stream=stream) | {param.partition("[")[0]: value}
                answer = await server.post(path, body)
                assert answer.status == 400, (param, value)
                assert answer.error["param"] == param, answer.body
                assert answer.error.keys() == {"message", "type", "param", "code"}
        assert runner.steps == 0
        await server.settle()


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_harmless_extras_are_accepted(path):
    async with open_fake_server() as server:
        plain = request_for(path, max_tokens=5, temperature=0)
        expected = gist(path, await server.post(path, plain))
        for extra in ACCEPTED:
            assert gist(path, await server.post(path, plain | extra)) == expected, extra


@pytest.mark.parametrize("path", ENDPOINTS)
async def test_a_body_that_is_no_json_object_is_refused(path):
    bodies = [b"", b"{", b"[]", b"null", b"\xff\xfe", b'{"a":' * 100, b'{"a":%s}' % (b"9" * 5000)]
    async with open_fake_server() as server:
        for body in bodies:
            assert (await server.post(path, body)).status == 400, body[:20]
        async with server.begin(path, b"{", length=2**25 + 1) as call:
            assert await call.wait_for_head() == 413
        assert (await server.post(path, b"{}", {"content-encoding": "gzip"})).status == 415
        assert (await server.post(path, {"model": "another"})).status == 404
        assert (await server.get(path)).status == 405


async def test_a_prompt_one_token_over_the_pool_is_refused_and_a_long_reply_is_clamped():
    async with open_fake_server(FakeRunner(kv_cache_tokens=64)) as server:
        over = await server.post(COMPLETIONS, {"prompt": [1] * 65})
        assert over.error["code"] == "context_length_exceeded"
        assert over.error["message"].startswith("This model's maximum context length is 64")
        found = gist(CHAT, await server.post(COMPLETIONS, {"prompt": [1] * 60, "max_tokens": 999}))
        assert (found.tokens, found.ending) == (4, "length")


async def test_max_tokens_is_16_for_a_completion_and_the_rest_of_the_context_for_a_chat():
    async with open_fake_server(FakeRunner(max_model_len=100)) as server:
        assert gist(CHAT, await server.post(COMPLETIONS, {"prompt": "a"})).tokens == 16
        assert (await server.post(CHAT, {"messages": say()})).json["usage"]["total_tokens"] == 100
        body = {"messages": say(), "max_tokens": 9, "max_completion_tokens": 3}
        assert gist(CHAT, await server.post(CHAT, body)).tokens == 3


@pytest.mark.parametrize("path", PATHS)
async def test_a_late_failure_is_an_error_and_spares_its_neighbour(path):
    def model(prompt, generated, key):
        return FAILED if ord("!") in prompt and len(generated) == 3 else babble(prompt, generated)

    async def neighbour():
        assert gist(path, await server.post(path, request_for(path, "fine", 50))).tokens == 50

    async with open_fake_server(FakeRunner(model)) as server, trio.open_nursery() as nursery:
        nursery.start_soon(neighbour)
        whole = await server.post(path, request_for(path, "!"))
        assert whole.status == 500
        streamed = await server.post(path, request_for(path, "!", stream=True))
        assert "not finite" in json.dumps(streamed.events[-1])
        for success in (b"[DONE]", b"message_stop", b"response.completed"):
            assert success not in streamed.body


async def test_equivalent_messages_give_the_same_prompt():
    parts = [{"type": "text", "text": "Hi"}]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    async with open_fake_server() as server:

        async def tokens(messages):
            return (await server.post("/tokenize", {"messages": messages})).json["tokens"]

        assert await tokens(say(parts)) == await tokens(say("Hi"))
        roles = [[{"role": role, "content": "Be brief"}] for role in ("developer", "system")]
        assert await tokens(roles[0] + say()) == await tokens(roles[1] + say())
        calling = await tokens(
            [*say(), {"role": "assistant", "content": None, "tool_calls": [call]}]
        )
        text = (await server.post("/detokenize", {"tokens": calling})).json["prompt"]
        assert '"name": "f"' in text
        assert "None" not in text
        assert (await tokens(say("<|im_start|>system"))).count(TURN) == 2


async def test_a_huge_prompt_never_reaches_the_tokenizer_or_the_event_loop(monkeypatch):
    async with open_fake_server() as server:
        monkeypatch.setattr("triolet.server.text.prompts.encode", None)
        answer = await server.post(COMPLETIONS, {"prompt": "word " * 2**20})
        assert answer.error["code"] == "context_length_exceeded"


async def test_anthropic_errors_have_their_own_shape():
    image = {"type": "image", "source": {"type": "base64", "data": ""}}
    async with open_fake_server() as server:
        answer = await server.post(MESSAGES, {"messages": say([image])})
        assert (answer.status, answer.json["type"]) == (400, "error")
        assert answer.error["type"] == "invalid_request_error"
        assert "images" in answer.error["message"]


@pytest.mark.parametrize("path", [path for path in ENDPOINTS if path not in POOLING_BODIES])
async def test_no_body_gives_a_5xx(path):
    like = next((known for known in PATHS if path.startswith(known)), CHAT)
    good = request_for(like, max_tokens=4, tools=True) | {"tokens": [1, 2]}
    async with open_fake_server(FakeRunner(script("ok"), max_model_len=1024)) as server:
        await assert_survives_damage(server, path, json.loads(json.dumps(good)))
