"""Whatever one request asks, its cost falls on itself. Work is counted here, never timed."""

import gc
import json
import sys
import tracemalloc
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import trio

import triolet
from tests.support.costly import MIB, STOPS, calling, empty_arrays
from tests.support.dialects import PATHS, request_for
from tests.support.fake import FakeRunner, Gate, open_fake_engine
from tests.support.hosts import count_tasks, happens
from tests.support.http1 import open_http1
from tests.support.oracle import prepare
from tests.support.server import CHAT, COMPLETIONS, RESPONSES, answer_of, open_fake_server, say
from tests.support.tokenizer import CHAT_TEMPLATE, EOS, VOCAB_SIZE, byte_tokenizer
from triolet.model.runtime.interface import Draws
from triolet.model.runtime.sampler import SamplePlanner
from triolet.server.api import encoding, replies, transcripts
from triolet.server.engine.engine import core_of
from triolet.server.text import control_tokens, prompts
from triolet.server.text.call_formats import HERMES
from triolet.server.text.detokenizer import Detokenizer
from triolet.server.text.reply_parser import ReplyParser
from triolet.server.text.template import ReplyFormat
from triolet.server.text.tools import AllowedCalls
from triolet.server.text.vocabulary import Vocabulary


def lines_run(work):
    """A measure of Python's work that no other process can disturb."""
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@contextmanager
def memory():
    """Gives a function for the MiB that are held, and their peak. No cycle is collected."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        yield lambda: [size / MIB for size in tracemalloc.get_traced_memory()]
    finally:
        tracemalloc.stop()
        gc.enable()


async def test_a_step_neither_reads_the_history_for_penalties_nor_builds_a_bias():
    async def lines(length, biased):
        sampling = triolet.Sampling(
            repetition_penalty=1.05, presence_penalty=1, logit_bias=dict.fromkeys(range(biased), 1)
        )
        prompt = [token % 256 for token in range(length)]
        draws = Draws((await prepare(engine, prompt, sampling, n=8)).settings)
        plan = partial(SamplePlanner().plan, draws, [1] * 8, np.full(8, length), 0)
        assert len(plan().bias_tokens) == biased  # once, for all eight
        return lines_run(plan)

    async with open_fake_engine() as engine:
        assert await lines(1024, VOCAB_SIZE) == await lines(2, 1)


def test_stop_strings_take_constant_work_for_each_character():
    def lines(length):
        vocabulary = Vocabulary(byte_tokenizer().backend_tokenizer)
        detokenizer = Detokenizer(vocabulary, triolet.Sampling(stop=STOPS))
        return lines_run(lambda: [detokenizer.push(ord("a")) for _ in range(length)]) / length

    assert lines(3000) < 1.2 * lines(10)


async def test_a_long_message_is_refused_before_it_is_searched_for_control_tokens(monkeypatch):
    async with open_fake_server() as server:
        monkeypatch.setattr(control_tokens.ControlTokens, "hide", None)
        answer = await server.post(CHAT, {"messages": say("<|" * (MIB // 2))})
        assert answer.error["code"] == "context_length_exceeded"


def test_the_search_for_control_tokens_tries_a_shared_prefix_once():
    pattern = control_tokens._any_of([f"<|reserved_{own}|>" for own in range(256)])
    assert pattern.count("reserved") == 1


async def test_a_text_that_is_far_too_long_is_never_tokenized_whole(monkeypatch):
    sizes, encode = [], prompts.encode
    monkeypatch.setattr(
        prompts, "encode", lambda t, s, *a: sizes.append(len(s)) or encode(t, s, *a)
    )
    runner = FakeRunner(max_model_len=2**16, kv_cache_tokens=2**16)
    async with open_fake_engine(runner) as engine:
        with pytest.raises(triolet.RequestError, match="maximum context length"):
            await engine.complete("🙂" * 700_000)
    assert sizes == [prompts.PIECE]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (lambda: {"messages": calling(empty_arrays(10**6))}, "messages[1]"),
        (lambda: {"messages": calling(empty_arrays(10**5), calls=10)}, "messages[1]"),
        (lambda: {"messages": calling({"a": [10**4000] * 700})}, "messages"),
        (lambda: {"messages": calling({"a": [1.234567e-300] * 80_000})}, "messages"),
        (lambda: {"tools": [{"function": {"name": "f", "description": "a" * 5 * MIB}}]}, "tools"),
        (lambda: {"guided_json": empty_arrays(10**6)}, "guided_json"),
        (lambda: {"guided_json": "[" * 65 + "]" * 65}, "guided_json"),
        (lambda: {"guided_regex": "a" * (MIB + 1)}, "guided_regex"),
    ],
    ids=[
        "arguments",
        "many calls",
        "integers",
        "fractions",
        "description",
        "schema",
        "deep schema",
        "regex",
    ],
)
async def test_the_bodys_limits_apply_inside_its_strings(fields, param):
    body = json.dumps({"messages": say()} | fields()).encode()
    async with open_fake_server() as server:
        with memory() as measure:
            answer = await server.post(CHAT, body)
            assert measure()[1] < 45  # a million lists are 60 MiB
    assert answer.status == 400
    assert answer.error["param"].startswith(param)


async def test_detokenizing_has_a_limit_on_the_text(monkeypatch):
    monkeypatch.setattr("triolet.server.api.dialects.tokenize.MAX_TEXT_BYTES", 25)
    async with open_fake_server() as server:
        assert (await server.post("/detokenize", {"tokens": [EOS] * 2})).status == 200
        assert (await server.post("/detokenize", {"tokens": [EOS] * 3})).error["param"] == "tokens"


def test_spaces_that_may_precede_a_call_are_not_read_again():
    calls = AllowedCalls(HERMES, (), False, True, False)
    parser = ReplyParser(ReplyFormat(None, calls), structured=False)
    for _ in range(100):
        parser.feed(" " * 80)
        assert not parser._cursor.text
    parser.feed("x")
    assert parser.take()[1] == " " * 8000 + "x"


async def test_a_connection_gives_way_after_a_read_of_tiny_chunks(monkeypatch):
    pauses = []

    async def give_way():
        pauses.append(True)

    monkeypatch.setattr("triolet.server.transport.connection._give_way", give_way)
    head = b"POST /tokenize HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n"
    async with open_fake_server() as server, open_http1(server.address) as client:
        await client.stream.send_all(head + b"1\r\n \r\n" * 30_000 + b"0\r\n\r\n")
        assert (await client.stream.receive_some()).startswith(b"HTTP/1.1 400")
    assert pauses


async def test_a_fault_while_a_reply_is_serialized_is_no_success(monkeypatch):
    monkeypatch.setattr("triolet.server.api.dialects.openai.fold", None)
    async with open_fake_server() as server:
        assert (await server.post(COMPLETIONS, {"prompt": "a"})).status == 500
        assert await server.ended("error") == 1


def test_a_schema_is_limited_by_its_real_length():
    assert triolet.Sampling(structured_outputs={"json": {"enum": [0.5] * 200_000}})
    with pytest.raises(triolet.RequestError, match="more than 1048576 characters"):
        triolet.Sampling(structured_outputs={"json": {"enum": [0.5] * 210_000}})


async def test_a_namespace_is_not_copied_into_each_of_its_tools():
    namespace = {"type": "namespace", "name": "n" * MIB, "tools": [{"type": "function"}] * 100}
    async with open_fake_server() as server:
        answer = await server.post(RESPONSES, {"input": "Hi", "tools": [namespace]})
    assert answer.error["param"] == "tools[0].name"


async def test_too_many_sequences_are_refused_before_any_is_built(monkeypatch):
    async with open_fake_server() as server:
        monkeypatch.setattr("triolet.server.engine.core.build_request", None)
        answer = await server.post(COMPLETIONS, {"prompt": ["a"] * 2048, "n": 128})
    assert (answer.status, answer.error["param"]) == (400, "n")


async def test_a_template_that_takes_for_ever_ends_with_its_request():
    thrice = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{{ c.no }}"
    tokenizer = byte_tokenizer(thrice + "{% endfor %}" * 3 + CHAT_TEMPLATE)
    async with open_fake_engine(tokenizer=tokenizer) as engine:

        def rendering():
            frames = list(sys._current_frames().values())
            return any("jinja2" in frame.f_code.co_filename for frame in frames)

        threads = core_of(engine)._threads._ordinary
        async with trio.open_nursery() as nursery:
            nursery.start_soon(engine.complete, say("") * 2000)
            assert await happens(rendering)
            nursery.cancel_scope.cancel()
        assert await happens(lambda: not threads.borrowed_tokens)


BALLAST = "x" * 4 * MIB
REFUSALS = {
    "wrong type": {"stream": "yes", "user": BALLAST},
    "too long": {"prompt": BALLAST, "input": BALLAST, "messages": say(BALLAST)},
    "bad range": {"temperature": -1, "user": BALLAST},
    "large schema": {"guided_json": {"title": BALLAST}},
    "no such model": {"model": "other", "user": BALLAST},
    "accepted": {"user": BALLAST},
}


@pytest.mark.parametrize("path", PATHS)
async def test_bodies_leave_nothing_behind_for_the_collector(path):
    bodies = [json.dumps(request_for(path, max_tokens=1) | f).encode() for f in REFUSALS.values()]
    bodies.append(bodies[0][:-1])
    async with open_fake_server() as server:
        with memory() as measure:
            for body in bodies:
                await server.post(path, body)
                await server.settle()
                assert await happens(lambda: measure()[0] < 3, within=5), measure()


@pytest.mark.parametrize("stream", [False, True])
async def test_logprobs_are_kept_compactly_and_written_in_slices(stream, monkeypatch):
    sizes, send = [], replies.Responder.send_body

    async def send_body(responder, body, *, last):
        sizes.append(len(body))
        await send(responder, body, last=last)

    monkeypatch.setattr(replies.Responder, "send_body", send_body)
    body = request_for(CHAT, max_tokens=100, n=16, logprobs=True, top_logprobs=20, stream=stream)
    async with open_fake_server() as server:
        with memory() as measure:
            async with server.begin(CHAT, body) as call:
                while await call.receive():
                    pass
            peak = measure()[1]
    assert sum(sizes) > MIB
    assert max(sizes) < 2 * encoding.SLICE
    assert peak < 5  # as objects, they are 10 MiB


@pytest.mark.parametrize("limit", ["MAX_TOKENS", "MAX_LOGPROBS"])
async def test_a_whole_reply_has_a_limit_which_a_stream_has_not(limit, monkeypatch):
    monkeypatch.setattr(transcripts, limit, 100)
    body = request_for(COMPLETIONS, max_tokens=60, n=2, logprobs=0)
    async with open_fake_server() as server:
        answer = await server.post(COMPLETIONS, body)
        assert (answer.status, answer.error["code"]) == (400, "reply_too_large")
        assert (await server.post(COMPLETIONS, body | {"stream": True})).body.endswith(
            b"[DONE]\n\n"
        )
        await server.settle()


async def test_a_stream_that_piles_up_is_ended_with_an_error(monkeypatch):
    monkeypatch.setattr(replies, "MAX_BACKLOG_BYTES", 10_000)
    send, reading = replies.Responder.send_body, trio.Event()

    async def send_body(responder, body, *, last):
        await reading.wait()
        await send(responder, body, last=last)

    monkeypatch.setattr(replies.Responder, "send_body", send_body)
    body = request_for(COMPLETIONS, max_tokens=2000, stream=True)
    async with open_fake_server(FakeRunner(step_seconds=0.002)) as server:
        async with server.begin(COMPLETIONS, body) as call:
            await server.holds(1, 0)
            await server.holds(0, 0)
            reading.set()
            assert (await answer_of(call)).events[-1]["error"]["code"] == "reply_not_read"
        assert server.engine.statistics().generated_tokens < 2000


@pytest.mark.parametrize("priority", [0, -100])
async def test_a_request_that_fills_the_queue_turns_nobody_away_and_holds_few_tasks(priority):
    gate = Gate()
    runner = FakeRunner(before_step=gate)
    options = {"max_queued_requests": 2048 - 16}
    large = {"prompt": ["a"] * 2048, "max_tokens": 500, "priority": priority}
    async with open_fake_server(runner, engine_options=options) as server:
        try:
            async with server.begin(COMPLETIONS, large):
                await gate.arrival()
                async with server.begin(COMPLETIONS, {"prompt": "b", "max_tokens": 1}) as small:
                    await server.holds(16, 2048 - 16 + 1)
                    assert count_tasks() < 100
                    gate.allow()
                    assert 2048 in [span.sequence_id for span in (await gate.arrival()).spans]
                    gate.open()
                    assert (await answer_of(small)).status == 200
        finally:
            gate.open()
