"""From a GGUF header to a config and transformers' tensors."""

import json

import attrs
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from tests.support.families import LLAMA3, ODD, rope, save_family
from tests.support.gguf_files import write_gguf
from triolet.model.checkpoint.gguf.families import translate
from triolet.model.checkpoint.gguf.header import read_header
from triolet.model.checkpoint.gguf.tensors import GgufTensors
from triolet.model.errors import LoadError
from triolet.model.networks.families import describe
from triolet.model.networks.rotary import rotary_table


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("llama"), "llama3", **rope("default"))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("mixtral"), "mixtral", sliding_window=None)


@pytest.fixture
def load(tmp_path):
    def load(folder, **changed):
        header = read_header(write_gguf(folder, tmp_path / "model.gguf", **changed))
        translation = translate(header)
        return translation.config, GgufTensors(header, translation.origins)

    return load


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def angles(config):
    return rotary_table(describe(config), None, 100)


def of_llama(keys):
    return {f"llama.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_checkpoint_comes_back_as_it_was(family, request, load):
    folder = request.getfixturevalue(family)
    config, tensors = load(folder)
    for name, stored in load_file(folder / "model.safetensors").items():
        assert torch.equal(tensors.read(name, tuple(stored.shape)), stored.float()), name
    assert not tensors.unread
    original = describe(config_of(folder))
    assert attrs.evolve(describe(config), config=original.config) == original
    assert config["eos_token_id"] == original.config.eos_token_id


def test_permuted_rows_stay_packed(llama, load):
    _, tensors = load(llama, quantize=Type.Q8_0)
    name = "model.layers.1.self_attn.k_proj.weight"
    stored = load_file(llama / "model.safetensors")[name].float()
    assert tensors.read_packed(name, (48, 64), slice(None), range(64)) is not None
    assert torch.allclose(tensors.read(name, (48, 64)).float(), stored, atol=0.005)


def test_a_file_with_no_head_is_tied(llama, load):
    assert load(llama, tensors={"output.weight": None})[0]["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("keys", "scaling"),
    [
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, rope("default")),
        ({"rope.scale_linear": 4.0}, rope("linear", factor=4.0)),
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, rope("linear", factor=4.0)),
        (
            {"rope.scaling.type": "yarn", "rope.scaling.factor": 64.0}
            | {"rope.scaling.original_context_length": 32},
            rope("yarn", factor=64.0, original_max_position_embeddings=32),
        ),
    ],
)
def test_a_scaling_gives_the_same_angles(keys, scaling, llama, load):
    config, _ = load(llama, metadata=of_llama(keys))
    assert torch.equal(angles(config), angles(config_of(llama) | scaling))


def test_llama3s_divisors_give_its_angles(llama, load):
    wavelengths = 2 * np.pi * 500 ** (np.arange(0, ODD["head_dim"], 2) / ODD["head_dim"])
    kept = np.clip((32 / wavelengths - 1) / 3, 0, 1)
    divisors = (1 / (kept + (1 - kept) / 8)).astype(np.float32)
    config, _ = load(llama, tensors={"rope_freqs.weight": divisors})
    assert torch.allclose(angles(config), angles(config_of(llama) | LLAMA3), atol=1e-5)


def as_family(folder, path, architecture, **keys):
    header = read_header(write_gguf(folder, path))
    metadata = {k.replace("llama.", f"{architecture}."): v for k, v in header.metadata.items()}
    metadata |= {f"{architecture}.attention.{key}": value for key, value in keys.items()}
    metadata["general.architecture"] = architecture
    return attrs.evolve(header, metadata=metadata)


def test_gemma_takes_its_pattern_of_windows_and_one_from_its_norms(llama, tmp_path):
    header = as_family(llama, tmp_path / "model.gguf", "gemma2", sliding_window=20)
    translation = translate(header)
    assert [layer.window for layer in describe(translation.config).layers] == [20, None]
    stored = load_file(llama / "model.safetensors")["model.norm.weight"].float()
    read = GgufTensors(header, translation.origins).read("model.norm.weight", (64,))
    assert torch.equal(read, stored - 1)


def test_qwen_is_not_permuted(llama, tmp_path):
    origins = translate(as_family(llama, tmp_path / "model.gguf", "qwen2")).origins
    assert all(origin.rows is None for origin in origins.values())


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"embedding_length": None}, "lacks llama.embedding_length"),
        ({"embedding_length": "64"}, "embedding_length is '64'"),
        ({"embedding_length": 65}, "token_embd.weight has shape"),
        ({"attention.head_count": 0}, "head_count is 0"),
        ({"attention.head_count_kv": [2, 1]}, "head_count_kv"),
        ({"attention.head_count_kv": 2**31}, "attn_k"),
        ({"attention.layer_norm_rms_epsilon": float("nan")}, "epsilon"),
        ({"attention.causal": False}, "causal"),
        ({"attention.clamp_kqv": 8.0}, "clamp_kqv"),
        ({"block_count": 2**31}, "block_count"),
        ({"block_count": 1}, "block_count"),
        ({"expert_count": 2**31}, "expert_count"),
        ({"rope.dimension_count": 8}, "dimension_count"),
        ({"rope.scaling.type": "ntk"}, "scaling.type"),
        ({"rope.scaling.type": "longrope"}, "rope_factors_short"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(keys, cause, mixtral, load):
    with pytest.raises(LoadError, match=cause):
        load(mixtral, metadata=of_llama(keys))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("blk.0.attn_sinks.weight", np.ones(4)),
        ("blk.0.attn_q.scale", np.ones(1)),
        ("rope_freqs.weight", np.ones(5)),
        ("rope_freqs.weight", np.zeros(12)),
    ],
)
def test_a_tensor_that_cannot_be_honoured_is_refused_by_name(name, values, llama, load):
    with pytest.raises(LoadError, match=name):
        load(llama, tensors={name: values.astype(np.float32)})


def test_another_architecture_is_refused(llama, load):
    with pytest.raises(LoadError, match="'mamba' is not supported"):
        load(llama, metadata={"general.architecture": "mamba"})


def test_too_many_matrices_are_refused(mixtral, load, monkeypatch):
    monkeypatch.setattr("triolet.model.checkpoint.gguf.families.MOST_ORIGINS", 20)
    with pytest.raises(LoadError, match="more than 20 matrices"):
        load(mixtral)
