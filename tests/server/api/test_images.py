"""Images in every dialect, on a tiny model."""

import base64
import json
from contextlib import asynccontextmanager

import pytest
import trio

import triolet
from tests.support.fake import Gate, assert_idle
from tests.support.hosts import happens, hosted
from tests.support.images import IMAGE, asking, data_url, picture, save_reader, saved
from tests.support.server import CHAT, MESSAGES, RESPONSES, answer_of, open_server, say
from triolet.model.runtime.runner import ModelRunner
from triolet.server.api import exchange, state
from triolet.server.api.models import Models
from triolet.server.batch.ledger import open_ledger
from triolet.server.batch.lines import read_lines
from triolet.server.batch.running import answer_all
from triolet.server.engine import fetching, pixels
from triolet.server.engine.engine import core_of
from triolet.server.engine.pacing import Pacer
from triolet.server.text.images import placing

PNG, OTHER = saved(picture(0)), saved(picture(1))
TOKENS = 40  # of each
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
SAMPLING = triolet.Sampling(**GREEDY, logprobs=0)
BLOCK = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(PNG).decode()}}
ITEM = {"type": "input_image", "image_url": data_url(PNG)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_reader(tmp_path_factory.mktemp("reader"), "qwen3_vl")


@asynccontextmanager
async def serving(folder, **options):
    async with triolet.open_engine(folder, **options) as engine, open_server(engine) as server:
        yield server
        await server.settle()


def from_url(url):
    return {"messages": say([{"type": "image_url", "image_url": {"url": url}}])} | GREEDY


async def test_each_dialect_and_each_python_value_gives_one_prompt(folder, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(PNG)
    chat, text = asking(PNG, "What?"), {"type": "text", "text": "What?"}
    anthropic, responses = {"messages": say([BLOCK, text])}, {"input": say([ITEM, text])}
    async with serving(folder) as server:
        expected = await server.engine.complete(chat, SAMPLING)
        for image in (path, PNG, picture(0)):
            given = triolet.Chat(say([{"type": "image", "image": image}, text]))
            assert (await server.engine.complete(given, SAMPLING)).logprobs == expected.logprobs
        encoded = server.engine.statistics().encoded_tiles
        for route, body in (
            (CHAT, {"messages": chat}),
            (MESSAGES, anthropic),
            (RESPONSES, responses),
        ):
            before = server.engine.statistics().cached_prompt_tokens
            assert (
                await server.post(route, body | GREEDY | {"max_output_tokens": 8})
            ).status == 200
            gained = server.engine.statistics().cached_prompt_tokens - before
            assert gained == (expected.usage.prompt_tokens - 1) // 16 * 16
        assert server.engine.statistics().encoded_tiles == encoded
        tokens = (await server.post("/tokenize", {"messages": chat})).json["tokens"]
        assert (len(tokens), tokens.count(IMAGE)) == (expected.usage.prompt_tokens, TOKENS)
        for route, body in (
            (f"{MESSAGES}/count_tokens", anthropic),
            (f"{RESPONSES}/input_tokens", responses),
        ):
            assert (await server.post(route, body)).json["input_tokens"] == len(tokens)


async def test_a_tools_result_and_a_stored_response_keep_their_images(folder):
    use = {"type": "tool_use", "id": "1", "name": "look"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [BLOCK, BLOCK]}
    turns = [*say(), {"role": "assistant", "content": [use]}, *say([result])]
    call = {"type": "function_call", "call_id": "1", "name": "look"}
    items = [*say(), call, {"type": "function_call_output", "call_id": "1", "output": [ITEM, ITEM]}]
    async with serving(folder) as server:
        assert (await server.post(MESSAGES, {"messages": turns} | GREEDY)).status == 200
        first = (await server.post(RESPONSES, {"input": items, "max_output_tokens": 2})).json
        assert first["usage"]["input_tokens_details"]["cached_tokens"] > 2 * TOKENS
        later = {"input": "And?", "previous_response_id": first["id"], "max_output_tokens": 2}
        usage = (await server.post(RESPONSES, later)).json["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] > 2 * TOKENS
        assert server.engine.statistics().encoded_tiles == 1


async def test_a_batch_file(folder, tmp_path):
    bodies = [{"messages": asking(image)} | GREEDY for image in (PNG, PNG[:99])]
    lines = [{"custom_id": at, "url": CHAT, "body": body} for at, body in enumerate(bodies)]
    (source := tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    async with triolet.open_engine(folder) as engine:
        with open_ledger(tmp_path / "out") as ledger:
            ledger.resume(read_lines(source))
            await answer_all(Models([core_of(engine)]), read_lines(source), ledger.add)
    records = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert {r["custom_id"]: r["response"]["status_code"] for r in records} == {0: 200, 1: 400}


async def test_each_bad_image_is_a_400_that_names_its_place(folder, tmp_path):
    (path := tmp_path / "secret.png").write_bytes(PNG)
    cut, system = PNG[:-200], {"role": "system", "content": "<|image_pad|>"}
    broken = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    async with serving(folder) as server:
        for route, body, cause in [
            (
                CHAT,
                {"messages": asking(PNG, "a", cut), "stream": True},
                "messages[0].content[2] is",
            ),
            (MESSAGES, {"system": "a", "messages": say([BLOCK, broken])}, "messages[0].content[1]"),
            (
                RESPONSES,
                {"input": say([{"type": "input_image", "file_id": "a"}])},
                "input[0].content[0]",
            ),
            (CHAT, from_url(str(path)), "reads no file"),
            (CHAT, from_url(path.as_uri()), "reads no file"),
            (CHAT, {"messages": say([{"type": "image", "path": str(path)}])}, "reads no file"),
            (CHAT, from_url(f"{server.address.url}/health"), "--allowed-media-domains"),
            (CHAT, from_url("data:image/png;base64,é"), "not valid base64"),
            (CHAT, {"messages": asking(picture(0, 900, 4))}, "aspect ratio"),
            (CHAT, {"messages": asking(*[PNG] * 501)}, "content[500] is one more"),
            (CHAT, {"messages": asking(*[PNG] * 500)}, "maximum context length"),
            (CHAT, {"messages": [system, *asking(PNG)]}, "must not spell"),
            (CHAT, {"messages": asking(PNG), "truncate_prompt_tokens": 9}, "has images"),
            (CHAT, {"messages": say([{"type": "input_audio"}])}, "only text and images"),
        ]:
            answer = await server.post(route, body)
            assert (answer.status, cause in answer.error["message"]) == (400, True), answer.body
        assert server.engine.statistics().prompt_tokens == 0
        spelled = await server.post(CHAT, {"messages": asking("<|image_pad|>", PNG)} | GREEDY)
        assert spelled.status == 200


@asynccontextmanager
async def gated(folder, monkeypatch):
    monkeypatch.setattr(Pacer, "observe", lambda *_: None)
    monkeypatch.setattr("triolet.server.engine.pacing.FIRST_BUDGET", 16)
    async with serving(folder) as server:
        gate, forward = Gate(), ModelRunner.forward
        monkeypatch.setattr(ModelRunner, "forward", lambda r, b: (gate(b), forward(r, b)))
        try:
            yield server, gate
        finally:
            gate.open()


async def until_encoding(gate):
    while not (batch := await gate.arrival()).tile_steps:
        gate.allow()
    return batch


async def test_a_close_in_the_middle_of_encoding_costs_only_the_piece_in_flight(
    folder, monkeypatch
):
    async with gated(folder, monkeypatch) as (server, gate):
        async with server.begin(CHAT, {"messages": asking(PNG)}):
            (piece,) = (await until_encoding(gate)).tile_steps
        assert piece.places.stop < piece.tile.patches * 2
        assert await happens(lambda: core_of(server.engine)._bridge._inbox.qsize() > 0)
        gate.open()
        await server.settle()
        assert server.engine.statistics().encoded_tiles == 0


async def test_a_stream_gets_a_token_beside_every_piece(folder, monkeypatch):
    async with (
        gated(folder, monkeypatch) as (server, gate),
        server.begin("/v1/completions", {"prompt": [1], "max_tokens": 2000, "ignore_eos": True}),
    ):
        await gate.arrival()
        async with server.begin(CHAT, {"messages": asking(PNG)}):
            assert await happens(lambda: core_of(server.engine)._bridge._inbox.qsize() > 0)
            for _ in range(3):
                gate.allow()
                assert 0 in (await until_encoding(gate)).sequence_ids
            gate.open()


async def test_images_wait_for_memory_and_text_does_not(folder, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_HELD_BYTES", 12_000 + len(PNG))
    async with serving(folder) as server:
        store, body = core_of(server.engine).pixels, {"messages": asking(OTHER)} | GREEDY
        async with trio.open_nursery() as nursery, server.engine.generate(asking(PNG), SAMPLING):
            async with server.begin(CHAT, body):
                assert await happens(lambda: len(store._released))
            assert await happens(lambda: not len(store._released))
            nursery.start_soon(server.engine.complete, asking(OTHER), SAMPLING)
            assert await happens(lambda: len(store._released))
            assert (await server.post(CHAT, {"messages": say()} | GREEDY)).status == 200
        assert_idle(server.engine)
        assert server.engine.statistics().encoded_tiles == 2


async def test_images_that_wait_leave_room_for_bodies_of_text(folder, monkeypatch):
    monkeypatch.setattr(pixels, "MAX_HELD_BYTES", 0)
    monkeypatch.setattr(exchange, "REQUEST_OVERHEAD_BYTES", 0)
    monkeypatch.setattr(state, "MAX_PENDING_BYTES", 500_000)
    large, small = ({"messages": asking(PNG.ljust(size))} for size in (300_000, 100_000))
    async with serving(folder) as server, server.begin(CHAT, large):
        store = core_of(server.engine).pixels
        assert await happens(lambda: len(store._released))
        with trio.fail_after(30):
            assert (await server.post(CHAT, small)).status == 503
        assert (await server.post(CHAT, {"messages": say()} | GREEDY)).status == 200


async def test_a_requests_bytes_are_counted_as_its_images_are_read(folder, monkeypatch):
    monkeypatch.setattr(placing, "MAX_REQUEST_BYTES", 2 * len(PNG))
    async with serving(folder) as server:
        answer = await server.post("/tokenize", {"messages": asking(*[PNG] * 4)})
        assert (answer.status, answer.error["param"]) == (400, "messages[0].content[2]")


class Site:
    """An ASGI application with a picture, and other things that a URL can lead to."""

    def __init__(self):
        self.asked, self.left, self.redirects = (
            [],
            trio.Event(),
            {"/moved": "/a.png?b=1", "/loop": "/loop"},
        )

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for stage in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{stage}.complete"})
            return
        self.asked.append(path := scope["path"])
        target = self.redirects.get(path)
        status = 302 if target else 404 if path == "/absent" else 200
        headers = [(b"location", target.encode())] if target else []
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if path == "/slow":
            try:
                await trio.sleep_forever()
            finally:
                self.left.set()
        await send({"type": "http.response.body", "body": PNG * (1 + (path == "/large"))})


async def test_fetching_from_a_listed_host(folder, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_FETCHED_BYTES", len(PNG) + 1)
    async with hosted(site := Site()) as there, hosted(other := Site()) as elsewhere:
        url, site.redirects["/away"] = there.address.url, f"{elsewhere.address.url}/a.png"
        async with serving(folder, allowed_media_domains=url.removeprefix("http://")) as server:
            direct = (await server.post(CHAT, from_url(data_url(PNG)))).json
            fetched = (await server.post(CHAT, from_url(f"{url}/moved"))).json
            assert fetched["choices"] == direct["choices"]
            counted = await server.post("/tokenize", from_url(f"{url}/a.png"))
            assert counted.json["count"] == direct["usage"]["prompt_tokens"]
            async with server.begin(CHAT, from_url(f"{url}/slow")):
                assert await happens(lambda: "/slow" in site.asked)
            await site.left.wait()
            for target, cause in [
                (f"{url}/away", "redirects to another host"),
                (f"{url}/loop", "more than 3 times"),
                (f"{url}/absent", "answered 404"),
                (f"{url}/large", f"more than {len(PNG) + 1} bytes"),
                (f"{elsewhere.address.url}/a.png", "--allowed-media-domains"),
            ]:
                assert cause in (await server.post(CHAT, from_url(target))).error["message"]
            monkeypatch.setattr(fetching, "SECONDS", 0.01)
            async with server.begin(CHAT, from_url(f"{url}/slow")) as call:
                assert "did not come within" in (await answer_of(call)).error["message"]
    assert not other.asked
