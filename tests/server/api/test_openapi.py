"""/openapi.json is valid, allows what clients send, and describes what they get."""

import copy
import json
import re

import attrs
import jsonschema
import pytest
import schemathesis

from tests.support import templates
from tests.support.dialects import PATHS, request_for
from tests.support.fake import FakeRunner, script
from tests.support.openapi import allows, body_of, check_reply, resolved
from tests.support.server import CHAT, COMPLETIONS, MESSAGES, RESPONSES, open_fake_server, say
from tests.support.tokenizer import byte_tokenizer
from triolet.scheduler.batch import FAILED
from triolet.server.api.openapi import describe
from triolet.server.api.routes import ENDPOINTS, page_paths
from triolet.server.api.shapes import Components, Shape, array, enum, request

DOCUMENT = describe()
OPERATIONS = [(method.upper(), path) for path, of in DOCUMENT["paths"].items() for method in of]


def test_it_is_valid_openapi_3_1():
    schemathesis.openapi.from_dict(copy.deepcopy(DOCUMENT)).validate()
    named = DOCUMENT["components"]["schemas"]
    for schema in named.values():  # OpenAPI's own schema does not look inside these
        jsonschema.Draft202012Validator.check_schema(schema)
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(DOCUMENT))) == set(named)
    names = [DOCUMENT["paths"][path][method.lower()]["operationId"] for method, path in OPERATIONS]
    assert len(set(names)) == len(names)


async def test_it_has_every_route():
    async with open_fake_server() as server:
        routes = {
            (method, re.sub("<.*>", "*", str(rule)))
            for rule in server.app.url_map.iter_rules()
            for method in rule.methods - {"HEAD", "OPTIONS"}
        }
    described = {(method, re.sub("{.*}", "*", path)) for method, path in OPERATIONS}
    assert described == routes - {("GET", path) for path in page_paths()}


@pytest.mark.parametrize("path", ENDPOINTS)
def test_a_body_has_the_fields_of_its_class_and_no_others(path):
    schema = resolved(DOCUMENT, body_of(path)["schema"])
    fields = attrs.fields(ENDPOINTS[path].body_type)
    assert list(schema["properties"]) == [field.name for field in fields]
    assert schema["required"] == [field.name for field in fields if field.default is attrs.NOTHING]
    nulls = dict.fromkeys(schema["properties"])
    assert allows(path, nulls | body_of(path)["example"] | {"unknown": 1})


def test_a_class_becomes_a_component():
    @attrs.frozen
    class Inner:
        size: int = 3

    @attrs.frozen
    class Outer:
        words: list[str]
        inner: Inner | None = None

    components = Components()
    components.schema(request("Named", {"words": array(enum("a")), "more?": bool}, Outer))
    null, integer = {"type": "null"}, {"type": "integer", "format": "int64"}
    assert components.schemas["Inner"]["properties"] == {
        "size": {"anyOf": [integer, null], "default": 3}
    }
    assert components.schemas["Named"] == {
        "type": "object",
        "properties": {
            "words": {"type": "array", "items": {"type": "string", "enum": ["a"]}},
            "inner": {"anyOf": [{"$ref": "#/components/schemas/Inner"}, null]},
            "more": {"anyOf": [{"type": "boolean"}, null]},
        },
        "required": ["words"],
    }
    with pytest.raises(ValueError, match="two schemas are named Inner"):
        components.schema(Shape("Inner", {}))


async def test_the_server_has_the_same_bounds():
    tried = set()
    async with open_fake_server(FakeRunner(script("a"), max_num_seqs=128)) as server:
        for path in PATHS:
            for name, field in resolved(DOCUMENT, body_of(path)["schema"])["properties"].items():
                for keyword, step in (("minimum", -1), ("maximum", 1)):
                    bound = field.get("anyOf", [field])[0].get(keyword)
                    if bound is None or (name, keyword) == ("min_tokens", "maximum"):
                        continue
                    body = request_for(path, logprobs=True if path == CHAT else None)
                    for value, status in ((bound, 200), (bound + step, 400)):
                        answer = await server.post(path, body | {name: value})
                        assert answer.status == status, (path, name, value, answer.body)
                    tried.add(name)
    assert {"n", "max_tokens", "top_logprobs", "prompt_logprobs", "temperature", "top_k"} <= tried


IMAGE = "data:image/png;base64,AAAA"
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
HISTORIES = {
    CHAT: [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]},
        {"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ],
    MESSAGES: [
        {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": IMAGE}}]},
        {
            "role": "user",
            "content": [{"type": "document", "source": {"type": "text", "data": "a"}}],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm", "signature": ""},
                {"type": "redacted_thinking", "data": "a"},
                {"type": "tool_use", "id": "1", "name": "weather", "input": {}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
    ],
    RESPONSES: [
        {"role": "user", "content": [{"type": "input_image", "file_id": "f", "detail": "auto"}]},
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "web_search_call", "id": "w", "status": "completed"},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "Rain"},
        {"type": "tool_search_output", "tools": [{"type": "custom", "name": "patch"}]},
    ],
}


@pytest.mark.parametrize("path", HISTORIES)
async def test_an_agents_history_is_allowed_and_a_broken_one_is_not(path):
    key = "input" if path == RESPONSES else "messages"
    body = request_for(path, max_tokens=1, tools=True) | {key: HISTORIES[path] + say()}
    broken = [
        [{"role": "narrator", "content": "Hi"}],
        [{"role": "user", "content": [{"type": "text", "text": 1}]}],
        [{"content": "Hi"}],
    ]
    async with open_fake_server(tokenizer=byte_tokenizer(templates.HERMES)) as server:
        assert ((await server.post(path, body)).status, allows(path, body)) == (200, True)
        for each in (body | {key: history} for history in broken):
            assert ((await server.post(path, each)).status, allows(path, each)) == (400, False)


VLLM = {"return_token_ids": True, "prompt_logprobs": 1, "stream_options": {"include_usage": True}}
EXTRAS = {
    CHAT: [VLLM | {"logprobs": True, "top_logprobs": 2, "n": 2}],
    COMPLETIONS: [VLLM | {"logprobs": 2, "echo": True}],
    MESSAGES: [{"stop_sequences": ["ell"]}, {"max_tokens": 3}],
    RESPONSES: [
        {"top_logprobs": 2, "max_output_tokens": 30},
        {"tools": [{"type": "custom", "name": "weather"}]},
        {"tools": [{"type": "tool_search", "execution": "client"}], "input": "search"},
    ],
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stream", [False, True])
async def test_every_kind_of_reply_is_described(path, stream):
    reply = "<think>Hm</think>Hello" + templates.TWO_CALLS[templates.HERMES]
    runner = FakeRunner()
    async with open_fake_server(runner, tokenizer=byte_tokenizer(templates.HERMES)) as server:
        for extra in ({}, *EXTRAS[path]):
            name = "tool_search" if extra.get("input") == "search" else "weather"
            runner.model = script(reply.replace("weather", name))
            body = request_for(path, tools=True, stream=stream) | extra
            answer = await server.post(path, body)
            assert (answer.status, allows(path, body)) == (200, True), answer.body
            check_reply("POST", path, answer)
        runner.model = lambda *_: FAILED
        answer = await server.post(path, request_for(path, stream=stream))
        assert answer.status == (200 if stream else 500)
        check_reply("POST", path, answer)


async def test_every_refusal_is_described():
    key = {"x-api-key": "key"}
    async with open_fake_server(api_key="key") as server:

        async def status_of(method, path, headers, body=b"", name="fake"):
            answer = await server.post(re.sub("{.*}", name, path), body, headers, method=method)
            check_reply(method, path, answer)
            return answer.status

        for method, path in OPERATIONS:
            is_open = DOCUMENT["paths"][path][method.lower()].get("security") == []
            assert await status_of(method, path, {}) == (200 if is_open else 401)
            assert await status_of(method, path, key | {"origin": "http://other.test"}) == 403
            if method == "GET":
                assert await status_of(method, path, key) == (404 if "{id}" in path else 200)
        for path in ENDPOINTS:
            assert await status_of("POST", path, key, b"{") == 400
            assert await status_of("POST", path, key, {"model": "other"}) == 404
            assert await status_of("POST", path, key | {"content-encoding": "gzip"}) == 415
        for method in ("GET", "DELETE"):
            assert await status_of(method, f"{RESPONSES}/{{id}}", key, name="a/b") == 400
            assert await status_of(method, f"{RESPONSES}/{{id}}", key, name="input_tokens") == 405
        assert await status_of("POST", f"{RESPONSES}/{{id}}", key) == 400
        server.app.server_state.draining = True
        for method, path in (("GET", "/ready"), ("POST", CHAT), ("POST", MESSAGES)):
            assert await status_of(method, path, key) == 503


async def test_allow_names_only_the_described_methods():
    async with open_fake_server() as server:
        for path in ENDPOINTS:
            for method in ("OPTIONS", "PUT"):
                answer = await server.post(path, b"", method=method)
                assert answer.headers["allow"] == "OPTIONS, POST", (method, path)
