"""The routes of embedders, rerankers and classifiers, on a server with several tiny models."""

import base64
import json
from contextlib import asynccontextmanager

import numpy as np
import pytest
import trio

import triolet
from tests.support.damage import assert_survives_damage
from tests.support.dialects import POOLING_BODIES
from tests.support.encoders import CLS, PIECES, SEP, add_modules, save_encoder, texts_of
from tests.support.fake import Gate, assert_idle, open_fake_engine
from tests.support.hosts import happens, hosted
from tests.support.server import CHAT, Server, answer_of, say
from triolet.model.runtime.encoder_runner import EncoderRunner
from triolet.server.api.app import App
from triolet.server.api.models import Models
from triolet.server.api.options import ApiOptions
from triolet.server.batch.ledger import open_ledger
from triolet.server.batch.lines import read_lines
from triolet.server.batch.running import answer_all
from triolet.server.engine.engine import core_of

EMBED, RERANK, SCORE = "/v1/embeddings", "/v1/rerank", "/v1/score"
TEXTS = texts_of(3, 20, 9)
LONG = texts_of(200)[0]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    embedder, reranker = (tmp_path_factory.mktemp(name) for name in ("embedder", "reranker"))
    add_modules(
        save_encoder(embedder),
        lambda modules: [modules.Pooling(48), modules.Normalize()],
        prompts={"query": "find: "},
    )
    return embedder, save_encoder(reranker, labels=["score"])


@asynccontextmanager
async def open_three(folders, **options):
    """Its `engine` is the embedder, and the other two come with it."""
    async with (
        triolet.open_engine(folders[1], served_model_name="judge") as judge,
        triolet.open_engine(folders[0], served_model_name=["mini", "alias"], **options) as mini,
        open_fake_engine() as chat,
    ):
        app = App([judge, mini, chat], ApiOptions())
        async with hosted(app) as hosting:
            yield Server(mini, app, hosting.address), judge, chat


def vectors_in(answer):
    assert answer.status == 200, answer.body
    return np.array([each["embedding"] for each in answer.json["data"]], np.float32)


async def test_texts_and_ids_in_each_format(folders):
    async with open_three(folders) as (server, *_):
        expected = await server.engine.embed(TEXTS)
        answer = await server.post(EMBED, {"input": TEXTS})
        assert np.array_equal(vectors_in(answer), expected)
        assert answer.json["usage"] == {"prompt_tokens": 38, "total_tokens": 38}
        assert [each["index"] for each in answer.json["data"]] == [0, 1, 2]
        ids = [PIECES.index(letter) for letter in TEXTS[0].split()]
        for body in (
            {"input": TEXTS[0], "model": "alias", "user": "ignored"},
            {"input": [CLS, *ids, SEP]},
            {"input": [ids], "add_special_tokens": True},
            {"input": f"{TEXTS[0]} {LONG}", "truncate_prompt_tokens": 5},
            {"input": f"{LONG} {TEXTS[0]}", "truncate_prompt_tokens": 5, "truncate": "START"},
        ):
            assert np.array_equal(vectors_in(await server.post(EMBED, body)), expected[:1]), body
        packed = await server.post(EMBED, {"input": TEXTS, "encoding_format": "base64"})
        assert base64.b64decode(packed.json["data"][2]["embedding"]) == expected[2].tobytes()
        short = vectors_in(await server.post(EMBED, {"input": TEXTS[0], "dimensions": 5}))[0]
        np.testing.assert_allclose(short, expected[0, :5] / np.linalg.norm(expected[0, :5]), 1e-5)
        query = vectors_in(await server.post(EMBED, {"input": "a", "input_type": "search_query"}))
        assert np.array_equal(query[0], await server.engine.embed("find: a"))


async def test_reranking_and_scores(folders):
    async with open_three(folders) as (server, judge, _):
        ranked = await judge.rerank("a b", TEXTS)
        assert ranked[0].score > ranked[1].score > ranked[2].score
        body = {"query": "a b", "documents": [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]], "top_n": 2}
        for path in (RERANK, "/v2/rerank", "/rerank"):
            assert (await server.post(path, body)).json["results"] == [
                {"index": index, "relevance_score": score, "document": {"text": TEXTS[index]}}
                for index, score in ranked[:2]
            ]
        pairs = {"text_1": "a b", "text_2": TEXTS}
        scored = (await server.post(SCORE, pairs)).json
        assert [each["score"] for each in scored["data"]] == [s for _, s in sorted(ranked)]
        cosines = (await server.post(SCORE, pairs | {"model": "mini"})).json["data"]
        expected = await server.engine.embed(TEXTS) @ await server.engine.embed("a b")
        np.testing.assert_allclose([each["score"] for each in cosines], expected, atol=1e-6)


async def test_no_body_gives_a_5xx(folders):
    async with open_three(folders) as (server, *_):
        for path, good in POOLING_BODIES.items():
            await assert_survives_damage(server, path, good, count=100)


BAD = [
    (EMBED, {"input": ["a", LONG]}, "input", "input[1] has 202 tokens"),
    (EMBED, {"input": ["a", "b " * 2**20]}, "input", "input[1] has more than 128"),
    (EMBED, {"input": []}, "input", "empty"),
    (EMBED, {"input": ["a", [1]]}, "input", "only texts"),
    (EMBED, {"input": [None]}, "input", "input[0]"),
    (EMBED, {"input": [[9906, 1917]]}, "input", "check_embedding_ctx_length=False"),
    (EMBED, {"input": [[9, 10]]}, "input", "check_embedding_ctx_length=False"),
    (EMBED, {"input": ["a"] * 10_000}, "input", "10000 sequences"),
    (EMBED, {"input": "a", "dimensions": 49}, "dimensions", "from 1 to 48"),
    (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format", "float or base64"),
    (EMBED, {"input": "a", "prompt_name": "passage"}, "prompt_name", "query"),
    (EMBED, {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "special"),
    (EMBED, {"input": "a", "model": "fake"}, "model", "Use 'mini'"),
    (RERANK, {"query": "a", "documents": ["a", LONG]}, "documents", "documents[1] with query"),
    (RERANK, {"query": "a", "documents": ["a", {}]}, "documents", "documents[1] must be"),
    (RERANK, {"query": "a", "documents": ["a"], "top_n": -1}, "top_n", "1 or more"),
    (RERANK, {"query": "a", "documents": ["a"], "model": "mini"}, "model", "Use 'judge'"),
    (SCORE, {"text_1": ["a", "b"], "text_2": TEXTS}, "text_1", "as many as text_2"),
    (SCORE, {"text_1": "a", "text_2": ["a", LONG], "model": "mini"}, "text_2", " text_2[1] has"),
    (SCORE, {"queries": LONG, "documents": "a", "model": "mini"}, "queries", " queries[0] has"),
    (RERANK, {"query": "a", "documents": ["a"], "top_k": -1}, "top_k", "1 or more"),
    (
        RERANK,
        {"query": LONG, "documents": ["a"], "max_tokens_per_doc": 5, "truncation": False},
        "documents",
        "documents[0] with query",
    ),
    (CHAT, {"messages": say(), "model": "alias"}, "model", "Use 'fake'"),
]


async def test_each_bad_request_is_named_before_any_work(folders):
    async with open_three(folders) as (server, judge, _):
        for path, body, param, cause in BAD:
            answer = await server.post(path, body)
            assert (answer.status, answer.error["param"]) == (400, param), cause
            assert cause in answer.error["message"]
        assert server.engine.statistics().prompt_tokens == judge.statistics().prompt_tokens == 0
        absent = await server.post(EMBED, {"input": "a", "model": "other"})
        assert absent.status == 404
        assert "'judge', 'mini', 'alias', 'fake'" in absent.error["message"]


async def test_auto_truncate_cuts_unless_a_request_forbids_it(folders):
    async with open_three(folders, auto_truncate=True) as (server, *_):
        assert (await server.post(EMBED, {"input": LONG})).json["usage"]["total_tokens"] == 128
        assert (await server.post(EMBED, {"input": LONG, "truncate": False})).status == 400


async def test_each_model_is_listed_counted_and_watched(folders, monkeypatch):
    async with open_three(folders) as (server, judge, _):
        cards = (await server.get("/v1/models")).json["data"]
        firsts = [(card["id"], card["tasks"][0]) for card in cards]
        assert firsts == [
            ("judge", "rerank"),
            ("mini", "embed"),
            ("alias", "embed"),
            ("fake", "generate"),
        ]
        assert (await server.post(CHAT, {"messages": say(), "max_tokens": 2})).json[
            "model"
        ] == "fake"
        await server.post(EMBED, {"input": TEXTS})
        await server.settle()
        for name, ended, tokens in (("mini", 1, 38), ("judge", 0, 0)):
            labels = {"model_name": name}
            assert await server.metric("triolet_prompt_tokens_total", **labels) == tokens
            labels["cause"] = "completed"
            assert await server.metric("triolet_requests_ended_total", **labels) == ended
        assert (await server.get("/health")).status == 200
        monkeypatch.setattr(type(core_of(judge)), "healthy", property(lambda c: c.name != "mini"))
        assert (await server.get("/health")).status == 503


@asynccontextmanager
async def gated(folders, monkeypatch):
    async with open_three(folders) as (server, *_):
        gate, forward = Gate(), EncoderRunner.forward
        monkeypatch.setattr(EncoderRunner, "forward", lambda r, b: (gate(b), forward(r, b)))
        try:
            yield server, gate
        finally:
            gate.open()


@pytest.mark.parametrize("length", [10, 126], ids=["whole", "in pieces"])
async def test_2000_abandoned_texts_stop_costing_at_the_next_step(length, folders, monkeypatch):
    async with gated(folders, monkeypatch) as (server, gate):
        bridge = core_of(server.engine)._bridge
        async with server.begin(EMBED, {"input": texts_of(length) * 2000}):
            first = await gate.arrival()
        assert (first.texts[0].slot is None) == (length == 10)
        assert await happens(lambda: bridge._inbox.qsize() > 0)
        gate.open()
        await server.settle()
        assert server.engine.statistics().prompt_tokens == len(first.texts) * (length + 2)
        assert (
            await server.metric(
                "triolet_requests_ended_total", cause="disconnected", model_name="mini"
            )
            == 1
        )


async def test_a_query_does_not_wait_for_a_large_batch_and_a_drain_waits_for_both(
    folders, monkeypatch
):
    async with gated(folders, monkeypatch) as (server, gate):
        bridge = core_of(server.engine)._bridge
        async with server.begin(EMBED, {"input": TEXTS * 300}) as large:
            await gate.arrival()
            async with server.begin(EMBED, {"input": "a"}) as query:
                assert await happens(lambda: bridge._inbox.qsize() > 0)
                server.app.server_state.drain()
                gate.allow()
                assert 900 in (await gate.arrival()).sequence_ids
                gate.allow()
                assert len(vectors_in(await answer_of(query))) == 1
            gate.open()
            assert len(vectors_in(await answer_of(large))) == 900
        assert (await server.post(EMBED, {"input": "a"})).status == 503


async def test_a_cancelled_call_has_released_by_the_next_line(folders, monkeypatch):
    async with gated(folders, monkeypatch) as (server, gate):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.engine.embed, [LONG[:240]] * 500)
            await gate.arrival()
            nursery.cancel_scope.cancel()
            gate.open()
        assert_idle(server.engine)


async def test_a_batch_file_for_several_models(folders, tmp_path):
    bodies = {
        EMBED: {"input": TEXTS},
        RERANK: {"query": "a", "documents": TEXTS},
        CHAT: {"messages": say(), "max_tokens": 2},
        "/classify": {"input": LONG},
    }
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    (source := tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    async with open_three(folders) as (server, judge, chat):
        with open_ledger(tmp_path / "out") as ledger:
            ledger.resume(read_lines(source))
            models = Models([core_of(each) for each in (server.engine, judge, chat)])
            await answer_all(models, read_lines(source), ledger.add)
        records = map(json.loads, (tmp_path / "out").read_text().splitlines())
        replies = {each["custom_id"]: each["response"] for each in records}
        for url, key in ((EMBED, "data"), (RERANK, "results")):
            assert replies[url]["body"][key] == (await server.post(url, bodies[url])).json[key]
    assert replies[CHAT]["body"]["model"] == "fake"
    assert replies["/classify"]["status_code"] == 400


async def test_clients_that_others_wrote(folders):
    import cohere
    import openai
    from langchain_openai import OpenAIEmbeddings

    def call(url):
        settings = {"base_url": f"{url}/v1", "api_key": "none"}
        with openai.OpenAI(**settings) as client:
            reply = client.embeddings.create(model="mini", input=TEXTS)
            chain = OpenAIEmbeddings(model="mini", check_embedding_ctx_length=False, **settings)
            chain.client = client.embeddings
            found = chain.embed_documents(TEXTS)
        with cohere.ClientV2(api_key="none", base_url=url) as client:
            results = client.rerank(model="judge", query="a", documents=TEXTS, top_n=2).results
        ranked = [(each.index, each.relevance_score) for each in results]
        return [each.embedding for each in reply.data], found, ranked

    async with open_three(folders) as (server, judge, _):
        *vectors, ranked = await trio.to_thread.run_sync(call, server.address.url)
        for each in vectors:
            assert np.array_equal(np.float32(each), await server.engine.embed(TEXTS))
        assert ranked == await judge.rerank("a", TEXTS, top_n=2)
