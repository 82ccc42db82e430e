import json

import pytest

import triolet
from examples import embedding, fan_out, http2_cancel, own_app, race, retrieval
from examples import script as plain_script
from tests.support.checkpoints import REAL_MODEL
from tests.support.encoders import EMBEDDER, RERANKER
from tests.support.fake import FakeRunner, assert_idle, babble, open_fake_engine, script
from tests.support.fronts import FakeModel
from tests.support.hosts import hosted
from tests.support.processes import TRIOLET, open_child
from tests.support.server import Server, open_fake_server, say
from tests.support.tokenizer import EOS


@pytest.mark.parametrize("example", [embedding, fan_out, race], ids=lambda module: module.__name__)
async def test_an_example_runs_and_holds_nothing(example, tiny_model, capsys):
    await example.main(tiny_model)
    assert capsys.readouterr().out.endswith("KV blocks held: 0\n")


def test_a_plain_script(monkeypatch, capsys):
    FakeModel(monkeypatch).runner.model = script('{"mood":"happy"}')
    plain_script.main()
    assert capsys.readouterr().out.splitlines() == [f"happy: {r}" for r in plain_script.REVIEWS]


async def test_the_deadline_keeps_the_quick_answers():
    def model(prompt, generated, key):
        return EOS if b"bees" in bytes(t for t in prompt if t < 256) else babble(prompt, generated)

    async with open_fake_engine(FakeRunner(model, step_seconds=0.02)) as engine:
        assert await fan_out.fan_out(engine, seconds=1) == {"bees": ""}
        assert_idle(engine)


async def test_the_winner_cancels_the_rest():
    keys = []

    def model(prompt, generated, key):
        keys.append(key)
        return script("Oslo")(prompt, generated) if key == keys[0] else babble(prompt, generated)

    async with open_fake_engine(FakeRunner(model, step_seconds=0.01)) as engine:
        assert await race.race(engine, lambda text: "Oslo" in text) == "Oslo"
        assert_idle(engine)
        assert engine.statistics().generated_tokens < 7 * 200


async def test_an_application_of_ones_own(tiny_model, caplog):
    async with (
        triolet.open_engine(tiny_model) as engine,
        hosted(own_app.make_app(engine), stock=True) as hosting,
    ):
        server = Server(engine, None, hosting.address)
        assert (await server.get("/mood?text=hello")).json["mood"] in ("happy", "sad")
        answer = await server.post("/llm/v1/chat/completions", {"messages": say(), "max_tokens": 2})
        assert json.loads(answer.body)["usage"]["completion_tokens"] == 2
    assert "Lifespan error" not in caplog.text


async def test_cancelling_one_http2_stream(capsys):
    async with open_fake_server(FakeRunner(step_seconds=0.01)) as server:
        await http2_cancel.main(server.address.port)
        await server.settle()
        assert (await server.ended("completed"), await server.ended("disconnected")) == (2, 1)
    assert capsys.readouterr().out.count("finished") == 2


@pytest.mark.real_model
async def test_retrieval_on_one_server_of_three_models(capsys):
    models = REAL_MODEL, EMBEDDER, RERANKER
    async with open_child(*TRIOLET, "serve", *models, "--port", "0") as child:
        await retrieval.main((await child.address()).url)
        child.process.terminate()
        assert await child.exit_status() == 0, child.output
    source, answer = capsys.readouterr().out.split("\nAnswer: ")
    assert source == f"Source: {retrieval.NOTES[1]}"
    assert "shed" in answer
