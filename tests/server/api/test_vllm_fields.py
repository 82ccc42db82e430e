"""vLLM's and llama.cpp's additions to OpenAI's dialects."""

import pytest
import torch

import triolet
from tests.support.fake import FakeRunner, script
from tests.support.oracle import load_reference
from tests.support.server import CHAT, COMPLETIONS, open_fake_server, open_server, say
from tests.support.tokenizer import EOS


async def choice_of(server, **body):
    answer = await server.post(COMPLETIONS, {"prompt": "Hi"} | body)
    assert answer.status == 200, answer.body
    return answer.json["choices"][0]


async def test_a_prompt_is_cut_only_as_asked():
    async with open_fake_server(FakeRunner(max_model_len=12)) as server:
        for prompt, fields, kept in [
            ("abcdef", {"truncate_prompt_tokens": 2}, "ef"),
            ("abcdef", {"truncate_prompt_tokens": 2, "truncation_side": "right"}, "ab"),
            ("abcdef", {"truncate_prompt_tokens": 0}, "abcdef"),
            ("abcdef", {"truncate_prompt_tokens": 99}, "abcdef"),
            ("x" * 5000 + "abcdefgh", {"truncate_prompt_tokens": -1}, "abcdefgh"),
        ]:
            fields |= {"prompt": prompt, "max_tokens": 4, "echo": True, "return_token_ids": True}
            choice = await choice_of(server, **fields)
            assert (bytes(choice["prompt_token_ids"]).decode(), choice["text"][:-4]) == (kept, kept)
        chat = {"messages": say(), "truncate_prompt_tokens": -1}
        assert (await server.post(CHAT, chat)).json["usage"]["prompt_tokens"] == 11
        answer = await server.post(CHAT, chat | {"max_tokens": 12})
        assert answer.error["param"] == "truncate_prompt_tokens"


@pytest.mark.parametrize("overlaps", [False, True])
async def test_a_dead_end_is_a_400_and_leaves_the_cache_alone(overlaps):
    prompt = "a shared prefix " * 3
    async with open_fake_server(FakeRunner(overlaps=overlaps)) as server:
        await choice_of(server, prompt=prompt)
        only_a = {"prompt": prompt, "allowed_token_ids": [ord("a")], "logprobs": 1}
        answer = await server.post(COMPLETIONS, only_a | {"bad_words": ["aaa"]})
        assert (answer.status, answer.error["code"]) == (400, "grammar_failed")
        usage = (await server.post(COMPLETIONS, {"prompt": prompt})).json["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 32
        for never in ({"bad_words": ["a"]}, {"stop_token_ids": [ord("a")], "min_tokens": 1}):
            answer = await server.post(COMPLETIONS, only_a | never)
            assert answer.error["param"] == "allowed_token_ids"
        await server.settle()


@pytest.mark.parametrize("speculative", ["off", "ngram"])
async def test_forbidden_tokens_and_ranks_on_a_real_network(tiny_model, speculative):
    reference, prompt, reply = load_reference(tiny_model), list(b"abcabcaabbccab" * 2), []
    words = ["aa", "bb", "cc", "abab", "bcb", "cac"]
    for _ in range(30):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + reply])).logits[0]
        free = [t for t in b"abc" if not bytes([*reply, t]).decode().endswith(tuple(words))]
        reply.append(max(free, key=logits[-1].__getitem__))
    ranks = [int((row >= row[token]).sum()) for row, token in zip(logits, prompt[1:], strict=False)]
    body = {"prompt": prompt, "max_tokens": 30, "temperature": 0, "bad_words": words}
    async with (
        # In float32, like the reference: int16 matmuls may swap two tokens that nearly tie.
        triolet.open_engine(
            tiny_model, speculative=speculative, device="cpu", dtype="float32"
        ) as engine,
        open_server(engine) as server,
    ):
        plain = await choice_of(server, **body, allowed_token_ids=list(b"abc"), prompt_logprobs=1)
        assert bool(engine.statistics().draft_tokens) == (speculative == "ngram")
        both = {"allowed_token_ids": list(b"abcxyz"), "guided_regex": "[a-m]{40}"}
        assert plain["text"] == (await choice_of(server, **body, **both))["text"]
    assert plain["text"] == bytes(reply).decode()
    scored = zip(plain["prompt_logprobs"][1:], prompt[1:], strict=True)
    assert [entry[str(token)]["rank"] for entry, token in scored] == ranks


async def test_logprobs_can_name_tokens_by_id():
    ask = {"return_tokens_as_token_ids": True, "max_tokens": 1}
    async with open_fake_server(FakeRunner(script("a"))) as server:
        logprobs = (await choice_of(server, **ask, logprobs=2, echo=True))["logprobs"]
        assert logprobs["tokens"] == ["token_id:72", "token_id:105", "token_id:97"]
        assert list(logprobs["top_logprobs"][-1]) == ["token_id:97", "token_id:98"]
        ask |= {"messages": say(), "logprobs": True, "top_logprobs": 1}
        (entry,) = (await server.post(CHAT, ask)).json["choices"][0]["logprobs"]["content"]
        assert entry["token"] == entry["top_logprobs"][0]["token"] == "token_id:97"


async def test_absent_fields_are_null_and_the_message_can_be_sent_back():
    async with open_fake_server(FakeRunner(script([97, EOS]))) as server:
        choice = await choice_of(server)
        assert (
            choice["token_ids"] is choice["prompt_token_ids"] is choice["prompt_logprobs"] is None
        )
        reply = (await server.post(CHAT, {"messages": say()})).json
        assert reply["prompt_logprobs"] is reply["kv_transfer_params"] is None
        message = reply["choices"][0]["message"]
        assert (message["refusal"], "reasoning" in message) == (None, False)
        assert (await server.post(CHAT, {"messages": [*say(), message, *say()]})).status == 200


async def test_llama_cpps_fields_constrain_the_reply():
    async with open_fake_server() as server:
        assert (await choice_of(server, grammar='root ::= "YES"'))["text"] == "YES"
        assert (await choice_of(server, json_schema={"const": 7}, grammar=""))["text"] == "7"
        both = {"prompt": "Hi", "grammar": 'root ::= "a"', "json_schema": {}}
        assert (await server.post(COMPLETIONS, both)).error["param"] == "json_schema"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"json_schema": '{"const": 7}'}),
        (CHAT, {"json_schema": {}, "response_format": {"type": "json_object"}}),
        (CHAT, {"response_format": {"type": "json_schema", "schema": {}, "strict": "true"}}),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": -1}}),
        ("/v1/responses", {"input": "Hi", "store": 0, "top_logprobs": False}),
    ],
)
async def test_what_an_earlier_release_ignored_is_still_accepted(path, fields):
    async with open_fake_server(FakeRunner(script("{}"))) as server:
        body = {"messages": say(), "max_tokens": 4} | fields
        assert (await server.post(path, body)).status == 200
