"""A client is told which keywords are not enforced, or refused if it asked for all of them."""

import json

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.support import templates
from tests.support.costly import chained_schema
from tests.support.fake import FakeRunner, script
from tests.support.server import CHAT, open_fake_server, say
from tests.support.tokenizer import byte_tokenizer
from triolet.server.api.replies import MAX_RELAXED_BYTES
from triolet.server.text.grammar.compiler import GrammarCompiler

HEADER = "x-relaxed-keywords"
AHEAD = {"type": "string", "pattern": "^(?=.*[0-9]).+$"}
CODE = {"type": "object", "properties": {"code": AHEAD}, "required": ["code"]}


def answering(schema, **more):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema, **more}}
    return {"messages": say(), "response_format": wanted, "max_tokens": 40}


def calling(schema, **more):
    tools = [{"name": "time"}, {"name": "unlock", "parameters": schema, **more}]
    return {"messages": say(), "tools": [{"function": f} for f in tools], "tool_choice": "required"}


async def test_an_answers_schema(monkeypatch):
    async with open_fake_server(FakeRunner(script('{"code": "a", "code": "b"}'))) as server:
        answer = await server.post(CHAT, answering(CODE))
        assert answer.headers[HEADER] == "#/properties/code/pattern"
        assert json.loads(answer.json["choices"][0]["message"]["content"]) == {"code": "a"}
        with monkeypatch.context() as patch:
            patch.delattr(GrammarCompiler, "_try_relaxing")  # it is cached
            stream = await server.post(CHAT, answering(CODE, strict=None) | {"stream": True})
        assert stream.headers[HEADER] == answer.headers[HEADER]
        assert HEADER not in (await server.post(CHAT, answering({"format": "path"}))).headers

        strict = {"type": "json_schema", "schema": CODE, "strict": True}
        for path, body in [
            (CHAT, answering(CODE, strict=True)),
            (CHAT, {"messages": say(), "structured_outputs": {"json": CODE, "strict": True}}),
            ("/v1/responses", {"input": "Hi", "text": {"format": strict}}),
        ]:
            refusal = await server.post(path, body)
            assert (refusal.status, refusal.error["code"]) == (400, "invalid_grammar")
            assert "#/properties/code/pattern" in refusal.error["message"]

        for name in ("", "\r\n, 🙂" * 50):
            many = {"properties": {f"{name}{n}": AHEAD for n in range(100)}}
            value = (await server.post(CHAT, answering(many))).headers[HEADER]
            *named, last = value.split(", ")
            assert len(value) <= MAX_RELAXED_BYTES
            assert value.isascii()
            assert last == "..."
            assert {each.rpartition("/")[2] for each in named} == {"pattern"}


async def test_a_tools_schema_with_markers_that_are_ordinary_added_tokens():
    backend = Tokenizer.from_str(byte_tokenizer().backend_tokenizer.to_str())
    backend.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=templates.HERMES
    )
    call = '<tool_call>\n{"name": "unlock", "arguments": {"code": "a"}}\n</tool_call>'
    tokens = backend.encode(f"{call}<|im_end|>").ids
    room = {"max_model_len": 2**19, "kv_cache_tokens": 2**19}  # for the last schema
    runner = FakeRunner(lambda prompt, generated, key: tokens[len(generated)], **room)
    async with open_fake_server(runner, tokenizer=tokenizer) as server:
        answer = await server.post(CHAT, calling(CODE) | {"return_token_ids": True})
        assert answer.headers[HEADER] == "unlock#/properties/code/pattern"
        assert answer.json["choices"][0]["token_ids"] == tokens
        for body, cause in [
            (calling(CODE, strict=True), "#/properties/code/pattern"),
            (calling({"properties": {"a": {"type": "text"}}}), "#/properties/a/type"),
            (calling(chained_schema() | {"type": "array"}), "nests too deeply"),
        ]:
            refusal = await server.post(CHAT, body)
            assert (refusal.status, refusal.error["param"]) == (400, "tools")
            assert "the tool unlock" in refusal.error["message"]
            assert cause in refusal.error["message"]
