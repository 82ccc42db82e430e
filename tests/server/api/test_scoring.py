"""Echo and prompt logprobs, as evaluation harnesses use them."""

import pytest
import torch

import triolet
from tests.support.oracle import TOLERANCE, load_reference, random_prompts
from tests.support.server import COMPLETIONS, open_fake_server, open_server
from tests.support.tokenizer import EOS


async def test_echo_scores_every_prompt_token_and_again_when_the_prompt_is_cached(tiny_model):
    prompts = random_prompts([200, 1, 33])  # the first needs more logit rows than a step has
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "logit_bias": {EOS: 100}}
    reference = load_reference(tiny_model)
    async with triolet.open_engine(tiny_model) as engine, open_server(engine) as server:
        for max_tokens in (1, 0, 1):
            answer = await server.post(COMPLETIONS, body | {"max_tokens": max_tokens})
            for prompt, choice in zip(prompts, answer.json["choices"], strict=True):
                tokens = torch.tensor([*prompt, EOS])
                with torch.no_grad():
                    exact = reference(tokens[None, :-1]).logits[0].log_softmax(dim=1)
                count = len(prompt) + max_tokens - 1
                first, *scores = choice["logprobs"]["token_logprobs"]
                best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
                expected = exact.gather(1, tokens[1:, None]).flatten()[:count].tolist()
                assert first is None
                assert scores == pytest.approx(expected, abs=TOLERANCE)
                assert best == pytest.approx(exact.amax(dim=1)[:count].tolist(), abs=TOLERANCE)


async def test_the_first_chunk_of_a_completion_has_a_token_and_usage_comes_last():
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "ab", "stream": True, "return_token_ids": True, "stream_options": options}
    async with open_fake_server() as server:
        *chunks, last = (await server.post(COMPLETIONS, body)).events
    assert chunks[0]["choices"][0]["token_ids"]
    assert chunks[0]["usage"]["completion_tokens"] == len(chunks[0]["choices"][0]["token_ids"])
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 18)


async def test_a_salt_keeps_a_prompt_from_the_cache():
    async with open_fake_server() as server:
        cached = []
        for salt in ("one", "one", "two"):
            answer = await server.post(COMPLETIONS, {"prompt": "a" * 40, "cache_salt": salt})
            cached.append(answer.json["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, 32, 0]
