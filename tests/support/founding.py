"""The five reports that the project began with, each at its reporter's counts.

A scenario needs only a server's address, so it runs against any model in any process:

    async with triolet.open_engine(model, **ENGINE_OPTIONS) as engine:
        async with open_server(engine) as server:
            await run_scenario(scenario, server.address)
"""

import random

import attrs
import trio
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clients import gather, openai_client
from tests.support.hosts import PATIENCE
from tests.support.server import CHAT, COMPLETIONS, Server, say

CONTEXT = 2048
SLOTS = 12
ENGINE_OPTIONS = {"max_model_len": CONTEXT, "max_num_seqs": SLOTS, "kv_cache_tokens": 4 * CONTEXT}
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
ENDLESS = 1900  # tokens: a stream that nobody released would write them all


async def aborted_streams(server):
    """100 rounds of 10 streams, each aborted after its first chunk."""

    async def abort(number):
        body = {"messages": say(f"Story {number}"), "stream": True, "max_tokens": ENDLESS}
        async with server.begin(CHAT, body | GREEDY) as call:
            assert (await call.receive()).startswith(b'data: {"id":"chatcmpl-')

    before = await _metrics(server)
    for turn in range(100):
        await gather(abort, range(turn * 10, turn * 10 + 10))
    await _assert_cut_short(server, before, 1000)


async def early_breaks(server):
    """A consumer breaks out of the stream early, 300 times."""
    before = await _metrics(server)
    async with openai_client(server.address) as client:
        model = (await client.models.list()).data[0].id
        for number in range(300):
            stream = await client.chat.completions.create(
                model=model,
                messages=say(f"Tale {number}"),
                max_tokens=ENDLESS,
                stream=True,
                extra_body=GREEDY,
            )
            async with stream:
                for _ in range(1 + number % 3):
                    assert (await anext(stream)).choices[0].finish_reason is None
    await _assert_cut_short(server, before, 300)


async def mixed_lengths(server):
    """16 clients with prompts of mixed length: every reply is a right 200 or a clear 400."""
    chance = random.Random(0)
    edges = [CONTEXT - 1, CONTEXT, CONTEXT + 1]
    lengths = [1, *edges, 3 * CONTEXT, *(chance.randint(2, CONTEXT + 500) for _ in range(9))]
    (letter,) = await _tokens(server, {"prompt": "a", "add_special_tokens": False})
    # A turn closes with the end token and a line break.
    end = (await _tokens(server, {"messages": say("a"), "add_generation_prompt": False}))[-2]

    async def ask(client):
        stream = client % 2 == 1
        if client < len(lengths):
            prompt = [letter + client] + [letter] * (lengths[client] - 1)
            body = {"prompt": prompt, "max_tokens": 8} | GREEDY
            await _assert_fits_or_is_refused(server, body, stream)
            if lengths[client] in edges:
                await _assert_fits_or_is_refused(server, body, not stream)
        else:  # the first token is the end token, so no text is ever produced
            body = {"messages": say(), "logit_bias": {end: 100}, "return_token_ids": True}
            assert await _result(server, CHAT, body, stream) == ("", [end], "stop")

    await gather(ask, range(16))


async def _assert_fits_or_is_refused(server, body, stream):
    room = CONTEXT - len(body["prompt"])
    if room > 0:
        _, tokens, reason = await _result(server, COMPLETIONS, body, stream)
        assert (len(tokens), reason) == (min(room, body["max_tokens"]), "length")
        return
    answer = await server.post(COMPLETIONS, body | {"stream": stream})
    assert (answer.status, answer.error["code"]) == (400, "context_length_exceeded")
    assert answer.error["message"].startswith(f"This model's maximum context length is {CONTEXT}")


async def more_chats_than_slots(server):
    """97 chats, 32 at a time, on fewer slots: the extra ones wait, and all are answered."""

    async def chat(number):
        body = {"messages": say(f"Question {number}"), "max_tokens": 24} | GREEDY
        return await _result(server, CHAT, body, stream=number % 2 == 1)

    for _, tokens, reason in await gather(chat, range(97), at_once=32):
        assert (len(tokens), reason) == (24, "length")


async def one_id_twice(server):
    """Two identical prompts gathered under one request id, which is only a label."""
    body = {"messages": say("Twins"), "max_tokens": 16, "request_id": "same", "session_id": 1}

    async def ask(_):
        return await server.post(CHAT, body | GREEDY, {"x-request-id": "same"})

    first, second = await gather(ask, range(2))
    assert (first.status, second.status) == (200, 200)
    assert first.headers["x-request-id"] == second.headers["x-request-id"] == "same"
    assert first.json["id"] != second.json["id"]
    assert first.json["choices"] == second.json["choices"]
    assert len(first.json["choices"][0]["token_ids"]) == 16


SCENARIOS = (aborted_streams, early_breaks, mixed_lengths, more_chats_than_slots, one_id_twice)


async def run_scenario(scenario, address):
    """Afterwards nothing runs or waits, no block is held, and the next request is served."""
    server = Server(None, None, address)
    probe = {"messages": say("Still there?"), "max_tokens": 4} | GREEDY
    expected = await _result(server, CHAT, probe, stream=False)
    await scenario(server)
    await assert_drained(server)
    assert await _result(server, CHAT, probe, stream=False) == expected


@attrs.frozen
class _Metrics:
    held: tuple
    generated: float
    aborted: float


async def _metrics(server):
    families = text_string_to_metric_families((await server.get("/metrics")).body.decode())
    values = {
        sample.labels.get("finished_reason") or sample.name.removeprefix("triolet_"): sample.value
        for family in families
        for sample in family.samples
    }
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    held = tuple(values[name] for name in gauges)
    return _Metrics(held, values["generation_tokens_total"], values["abort"])


async def assert_drained(server):
    with trio.move_on_after(PATIENCE):
        while any((await _metrics(server)).held):  # noqa: ASYNC110
            await trio.sleep(0.01)
    assert (await _metrics(server)).held == (0, 0, 0)


async def _assert_cut_short(server, before, streams):
    await assert_drained(server)
    after = await _metrics(server)
    assert after.aborted - before.aborted == streams
    assert after.generated - before.generated < streams * ENDLESS / 4


async def _tokens(server, body):
    return (await server.post("/tokenize", body)).json["tokens"]


async def _result(server, path, body, stream):
    """The text, the tokens and the finish reason of a reply that must be a 200."""
    answer = await server.post(path, body | {"stream": stream})
    assert answer.status == 200, answer.body
    assert not stream or answer.body.endswith(b"data: [DONE]\n\n")
    choices = [each["choices"][0] for each in (answer.events if stream else [answer.json])]
    parts = [choice.get("delta") or choice.get("message") or choice for choice in choices]
    text = "".join(part.get("content") or part.get("text") or "" for part in parts)
    tokens = [token for choice in choices for token in choice["token_ids"]]
    return text, tokens, choices[-1]["finish_reason"]
