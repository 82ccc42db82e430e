"""Tiny embedders, rerankers and classifiers, against sentence-transformers and transformers."""

import json
import logging

import numpy as np
import pytest
import torch
import trio

import triolet
from tests.support.checkpoints import save_tiny
from tests.support.encoders import (
    FAMILIES,
    add_modules,
    reference_probabilities,
    reference_scores,
    reference_vectors,
    save_encoder,
    texts_of,
)
from tests.support.fake import assert_idle
from tests.support.server import open_server
from tests.support.tokenizer import EOS, byte_tokenizer
from triolet.model.runtime.encoder_runner import EncoderRunner
from triolet.server.engine.engine import core_of
from triolet.server.engine.pacing import Pacer

TEXTS = [*texts_of(1, 40, 17, 126), "a [PAD] b"]  # RoBERTa does not count padding's position
INTERPRETER = {"kernels": "triton", "dtype": "float32"}


def assert_close(ours, expected, tolerance=1e-4):
    np.testing.assert_allclose(ours, expected, atol=tolerance, rtol=0)


async def assert_embeds(folder, texts=TEXTS, prompt_name=None, **options):
    async with triolet.open_engine(folder, **options) as engine:
        vectors = await engine.embed(texts, prompt_name=prompt_name)
        assert_idle(engine)
    assert_close(vectors, reference_vectors(folder, texts, prompt_name=prompt_name))


async def scores_of(engine, query, documents, **keywords):
    return [score for _, score in sorted(await engine.rerank(query, documents, **keywords))]


@pytest.mark.parametrize("kernels", ["cpu", "torch"])
@pytest.mark.parametrize("family", FAMILIES)
async def test_each_family_embeds(family, kernels, tmp_path):
    await assert_embeds(save_encoder(tmp_path, family), kernels=kernels, model_impl="native")


@pytest.mark.parametrize("family", ["xlm-roberta", "modernbert"])
async def test_the_triton_kernels_embed_in_padded_steps(family, tmp_path, monkeypatch):
    monkeypatch.setattr("triolet.model.runtime.encoder_loader.TRIAL_LENGTHS", (5, 1))
    await assert_embeds(save_encoder(tmp_path, family), texts_of(1, 17), **INTERPRETER)


@pytest.mark.parametrize("family", [*FAMILIES, "electra"])
async def test_each_family_reranks_and_cuts_pairs_as_its_oracle(family, tmp_path):
    save_encoder(tmp_path, family, labels=["score"])
    documents = texts_of(9, 62, 63, 200)
    async with triolet.open_engine(tmp_path) as engine:
        for query in texts_of(5, 63, 150, seed=1):
            expected = reference_scores(tmp_path, [(query, each) for each in documents])
            assert_close(await scores_of(engine, query, documents, truncate=True), expected)
        assert len(await engine.rerank("a", documents[:3], top_n=2)) == 2


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
async def test_a_classifier(problem, tmp_path):
    save_encoder(tmp_path, "distilbert", labels=["red", "green", "blue"], problem_type=problem)
    async with triolet.open_engine(tmp_path) as engine, open_server(engine) as server:
        answer = await server.post("/classify", {"input": TEXTS})
    for ours, theirs in zip(
        answer.json["data"], reference_probabilities(tmp_path, TEXTS), strict=True
    ):
        assert ours["label"] == max(theirs, key=theirs.get)
        assert_close(ours["probs"], [theirs[label] for label in ("red", "green", "blue")])


EVERY_MODE = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.mark.parametrize("include_prompt", [True, False])
async def test_every_pooling_with_a_prompt(include_prompt, tmp_path):
    add_modules(
        save_encoder(tmp_path),
        lambda modules: [modules.Pooling(48, EVERY_MODE, include_prompt)],
        prompts={"query": "find: ", "document": "it: "},
        default_prompt_name="document",
    )
    for name in (None, "query"):
        await assert_embeds(tmp_path, TEXTS[:3], name)


async def test_dense_layers_and_norms_from_subfolders(tmp_path):
    def head(modules):
        wide = modules.Dense(48, 70, activation_function=torch.nn.GELU())
        last = modules.Dense(70, 20, bias=False, activation_function=None)
        norms = modules.Normalize(), modules.LayerNorm(70)
        return [modules.Pooling(48), wide, *norms, last, modules.Normalize()]

    await assert_embeds(add_modules(save_encoder(tmp_path), head))
    async with triolet.open_engine(tmp_path) as engine:
        short = await engine.embed(TEXTS, dimensions=7)
    expected = reference_vectors(tmp_path, TEXTS, truncate_dim=7, normalize_embeddings=True)
    assert_close(short, expected)


@pytest.mark.parametrize(("family", "choice"), [("mpnet", "auto"), ("bert", "transformers")])
async def test_another_encoder_runs_through_transformers(family, choice, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        await assert_embeds(save_encoder(tmp_path, family), model_impl=choice)
    assert "one text at a time" in caplog.text


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=["floats", "int8"])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
async def test_a_vector_has_the_same_bits_alone_in_company_and_in_pieces(
    family, options, tmp_path, monkeypatch
):
    save_encoder(tmp_path, family)
    texts, in_pieces, forward = texts_of(126, 3, 70, 16, 99, 33, 120), [], EncoderRunner.forward

    def watch(runner, batch):
        in_pieces.extend(text for text in batch.texts if text.slot is not None)
        forward(runner, batch)

    monkeypatch.setattr(EncoderRunner, "forward", watch)
    monkeypatch.setattr(Pacer, "observe", lambda *_: None)
    monkeypatch.setattr("triolet.server.engine.pacing.FIRST_BUDGET", 10_000)
    async with triolet.open_engine(tmp_path, **options) as engine:
        alone = np.array([await engine.embed(text) for text in texts])
        assert np.array_equal(await engine.embed(texts[::-1]), alone[::-1])
    assert not in_pieces
    monkeypatch.setattr("triolet.server.engine.pacing.FIRST_BUDGET", 37)

    async def check(engine, start):
        assert np.array_equal(await engine.embed(texts[start:]), alone[start:])

    async with triolet.open_engine(tmp_path, **options) as engine:
        async with trio.open_nursery() as nursery:
            for start in range(len(texts)):
                nursery.start_soon(check, engine, start)
        assert_idle(engine)
    assert len({text.slot for text in in_pieces}) > 1
    assert_close(alone, reference_vectors(tmp_path, texts), 0.2 if options else 1e-4)


def save_decoder(folder, chat_template=None, **config):
    save_tiny(folder, "qwen3", dtype="float32", head_dim=16, pad_token_id=EOS, **config)
    (folder / "chat_template.jinja").unlink()
    byte_tokenizer(chat_template).save_pretrained(folder)
    edit(folder / "tokenizer_config.json", pad_token="<|im_end|>")
    return folder


async def test_a_decoder_embeds_in_chunks_and_from_the_prefix_cache(tmp_path):
    add_modules(
        save_decoder(tmp_path),
        lambda modules: [modules.Pooling(64, "lasttoken"), modules.Normalize()],
        prompts={"query": "Instruct: find the passages that answer this\nQuery:"},
    )
    options = {"max_num_batched_tokens": 24, "dtype": "float32"}
    await assert_embeds(tmp_path, prompt_name="query", **options)
    async with triolet.open_engine(tmp_path) as engine:
        first = await engine.embed(TEXTS[3])
        assert np.array_equal((await engine.embed(TEXTS))[3], first)
        assert engine.statistics().cached_prompt_tokens > 0
        with pytest.raises(triolet.RequestError, match="cannot generate"):
            await engine.complete("a")


JUDGE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}\n{% endfor %}"
    "<|im_start|>verdict:"
)


def save_judge(tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder import modules

    model = modules.Transformer(
        str(save_decoder(tmp_path, JUDGE)), transformer_task="text-generation"
    )
    layers = [model, modules.LogitScore(ord("y"), ord("n"))]
    CrossEncoder(modules=layers, prompts={"query": "Judge."}, default_prompt_name="query").save(
        str(tmp_path), create_model_card=False
    )
    return tmp_path


async def test_a_long_query_does_not_push_the_documents_out_of_a_template(tmp_path):
    options = {"dtype": "float32", "max_model_len": 80}
    async with triolet.open_engine(save_judge(tmp_path), **options) as engine:
        cut = await engine.rerank("q" * 200, ["rain", "snow"], truncate=True)
        kept = 80 - len("<system>Judge.\n<query>\n<document>rain\n_verdict:")
        assert cut == await engine.rerank("q" * kept, ["rain", "snow"])
        assert cut[0].score > cut[1].score
    async with triolet.open_engine(tmp_path, max_model_len=40) as engine:
        with pytest.raises(triolet.RequestError, match="no room for the texts"):
            await engine.rerank("q", ["rain"], truncate=True)


async def test_a_reranker_with_a_template_for_pairs_does_not_classify(tmp_path):
    async with triolet.open_engine(save_judge(tmp_path)) as engine:
        assert list(core_of(engine).tasks) == ["rerank", "score", "generate"]


async def test_a_decoder_reranks_by_two_logits_and_still_generates(tmp_path):
    save_judge(tmp_path)
    expected = reference_scores(tmp_path, [("why", text) for text in TEXTS[:3]])
    greedy = triolet.Sampling(max_tokens=30, temperature=0, ignore_eos=True)
    async with triolet.open_engine(tmp_path, dtype="float32") as engine:
        alone = await engine.complete("a", greedy)
        async with engine.generate("a", greedy) as generation:
            assert_close(await scores_of(engine, "why", TEXTS[:3]), expected)
            assert "".join([chunk.text async for chunk in generation]) == alone.text


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def list_module(folder, kind, path):
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*listed, {"type": kind, "path": path}]))


FAULTS = {
    "no code from a checkpoint": lambda f: list_module(f, "custom.Head", "2_Head"),
    "outside its folder": lambda f: list_module(f, "sentence_transformers.Dense", "../x"),
    "the module 'LSTM'": lambda f: list_module(f, "sentence_transformers.LSTM", "2_LSTM"),
    "pooling_mode 'median'": lambda f: edit(f / "1_Pooling/config.json", pooling_mode="median"),
    "1_Pooling/config.json": lambda f: (f / "1_Pooling/config.json").unlink(),
    "max_seq_length must be": lambda f: edit(f / "sentence_bert_config.json", max_seq_length=0),
    "position_embedding_type": lambda f: edit(f / "config.json", position_embedding_type="alibi"),
    "encoder.layer.1": lambda f: edit(f / "config.json", num_hidden_layers=1),
}


@pytest.mark.parametrize("cause", FAULTS)
async def test_what_is_not_honoured_is_refused_by_name(cause, tmp_path):
    FAULTS[cause](add_modules(save_encoder(tmp_path), lambda modules: [modules.Pooling(48)]))
    with pytest.raises(triolet.LoadError, match=cause):
        async with triolet.open_engine(tmp_path):
            pass
