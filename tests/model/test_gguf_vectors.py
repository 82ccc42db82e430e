"""GGUF files of embedders and rerankers."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import PoolingType, TokenType

import triolet
from tests.model.test_gguf import METADATA
from tests.model.test_loading import refusal
from tests.support import encoders, oracle
from tests.support.checkpoints import save_tiny
from tests.support.gguf_files import keys_of, renamed, stored_in, write_as_given
from triolet.model.checkpoint.locate import find_checkpoint
from triolet.model.options import ModelOptions

TEXTS = encoders.texts_of(3, 20)
WORD_PIECES = {
    "tokenizer.ggml.model": "bert",
    "tokenizer.ggml.tokens": encoders.PIECES[:4]
    + [piece[2:] if "##" in piece else f"▁{piece}" for piece in encoders.PIECES[4:]],
    "tokenizer.ggml.token_type": [TokenType.CONTROL.value] * 4 + [1] * (len(encoders.PIECES) - 4),
    "tokenizer.ggml.bos_token_id": encoders.CLS,
    "tokenizer.ggml.seperator_token_id": encoders.SEP,
    "tokenizer.ggml.unknown_token_id": encoders.UNKNOWN,
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return encoders.save_encoder(tmp_path_factory.mktemp("bert"), hidden_size=64)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("qwen"), "qwen3", head_dim=16)


def write_bert(folder, path, type_of=lambda name: None, pooling=PoolingType.MEAN, head=None):
    own = {"attention.layer_norm_epsilon": 1e-12, "pooling_type": pooling.value}
    stored = {name: each for name, each in stored_in(folder).items() if "pooler" not in name}
    tensors = renamed(stored, "bert") | (head or {})
    return write_as_given(path, keys_of(folder, "bert", own) | WORD_PIECES, tensors, type_of)


def write_qwen(folder, path, pooling, metadata=None, head=None):
    keys = keys_of(folder, "qwen3", {"pooling_type": pooling.value}) | METADATA | (metadata or {})
    return write_as_given(path, keys, renamed(stored_in(folder), "qwen3") | (head or {}))


async def vectors_of(model, texts=TEXTS):
    async with triolet.open_engine(model) as engine:
        return await engine.embed(texts)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


async def test_an_embedder_gives_its_vectors_in_floats_and_in_mixed_blocks(bert, tmp_path):
    expected = unit(await vectors_of(bert))
    assert await vectors_of(write_bert(bert, tmp_path / "a")) == pytest.approx(expected, abs=1e-5)
    mixed = write_bert(bert, tmp_path / "b", lambda name: Type.Q5_1 if "_v." in name else Type.Q8_0)
    assert await vectors_of(mixed) == pytest.approx(expected, abs=0.03)
    assert "quantized already" in await refusal(mixed, quantization="int8")
    assert "runs natively" in await refusal(mixed, model_impl="transformers")


async def test_an_encoder_ranks_only_with_its_whole_classifier(bert, tmp_path):
    from transformers import AutoModel

    stored, scores = stored_in(bert), np.linspace(-0.3, 0.3, 64, dtype=np.float32)
    head = {"cls.output.weight": scores}
    half = write_bert(bert, tmp_path / "half", pooling=PoolingType.RANK, head=head)
    assert "half of its classifier" in await refusal(half)
    head |= {f"cls.{part}": stored[f"pooler.dense.{part}"] for part in ("weight", "bias")}
    whole = write_bert(bert, tmp_path / "whole", pooling=PoolingType.RANK, head=head)
    async with triolet.open_engine(whole) as engine:
        (ranked,) = await engine.rerank(TEXTS[0], TEXTS[1:])
    pair = encoders.letter_tokenizer(typed=True)(*TEXTS, return_tensors="pt")
    logit = AutoModel.from_pretrained(bert)(**pair).pooler_output @ torch.tensor(scores)
    assert ranked.score == pytest.approx(logit.sigmoid().item(), abs=1e-4)


async def test_modern_bert_keeps_its_windows_and_two_rotary_bases(tmp_path):
    folder = encoders.save_encoder(tmp_path / "folder", "modernbert")
    own = {"attention.layer_norm_epsilon": 1e-5, "rope.freq_base": 160000.0}
    own |= {"attention.sliding_window": 12, "attention.sliding_window_pattern": 2}
    keys = keys_of(folder, "modern-bert", own) | WORD_PIECES
    path = write_as_given(tmp_path / "m", keys, renamed(stored_in(folder), "modern-bert"))
    assert await vectors_of(path) == pytest.approx(unit(await vectors_of(folder)), abs=1e-5)


def last_state(folder, tokens):
    with torch.no_grad():
        return oracle.load_reference(folder).model(torch.tensor([tokens]))[0][0, -1].numpy()


async def test_a_decoder_that_pools_is_an_embedder(qwen, tmp_path):
    path = write_qwen(qwen, tmp_path / "last", PoolingType.LAST)
    assert find_checkpoint(str(path), ModelOptions()).pipeline.task == "embed"
    expected = unit(last_state(qwen, [2, 3, 4]))
    assert await vectors_of(path, "#$%") == pytest.approx(expected, abs=0.002)
    assert "pooling_type is 1" in await refusal(write_qwen(qwen, tmp_path / "m", PoolingType.MEAN))


async def test_a_decoder_ranks_by_its_template_and_two_logits(qwen, tmp_path):
    head = {"cls.output.weight": stored_in(qwen)["lm_head.weight"][:2]}
    bare = write_qwen(qwen, tmp_path / "bare", PoolingType.RANK, head=head)
    assert "chat_template.rerank" in await refusal(bare)
    template = {"tokenizer.chat_template.rerank": '"{query}}}{document}\\'}
    path = write_qwen(qwen, tmp_path / "m", PoolingType.RANK, template, head)
    async with triolet.open_engine(path) as engine:
        (ranked,) = await engine.rerank("a", ["b"])
    state = last_state(qwen, [ord(char) - ord("!") for char in '"a}}b\\'])
    expected = torch.tensor(head["cls.output.weight"] @ state).softmax(0)[0].item()
    assert ranked.score == pytest.approx(expected, abs=0.002)
