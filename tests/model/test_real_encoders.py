"""Published embedders, rerankers and classifiers, against sentence-transformers."""

import numpy as np
import pytest

import triolet
from tests.support.encoders import (
    EMBEDDER,
    RERANKER,
    reference_probabilities,
    reference_scores,
    reference_vectors,
)
from tests.support.server import open_server

pytestmark = pytest.mark.real_model

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "A nursery waits for all of its tasks.",
    "What a dull, dreadful film.",
    "  Ünïcödé, 世界 and 🙂\n",
    "",
    "The tide comes in twice a day, because the Moon pulls on the sea. " * 60,
]


def assert_close(ours, expected):
    print(f"largest difference: {np.abs(np.subtract(ours, expected)).max():.1e}")
    np.testing.assert_allclose(ours, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("model", [EMBEDDER, "intfloat/e5-small-v2"])
async def test_an_embedder(model):
    async with triolet.open_engine(model) as engine:
        assert_close(await engine.embed(TEXTS, truncate=True), reference_vectors(model, TEXTS))


async def test_a_reranker():
    query = "Why are there tides?"
    async with triolet.open_engine(RERANKER) as engine:
        ranked = await engine.rerank(query, TEXTS, truncate=True)
    assert ranked[0].index == 4
    expected = reference_scores(RERANKER, [(query, text) for text in TEXTS])
    assert_close([score for _, score in sorted(ranked)], expected)


async def test_a_classifier():
    async with triolet.open_engine(CLASSIFIER) as engine, open_server(engine) as server:
        found = (await server.post("/classify", {"input": TEXTS[:4]})).json["data"]
    assert found[1]["label"] == "NEGATIVE"
    expected = reference_probabilities(CLASSIFIER, TEXTS[:4])
    assert_close([e["probs"] for e in found], [[e["NEGATIVE"], e["POSITIVE"]] for e in expected])
