"""GGUF files whose tensors are cut or turned otherwise than transformers has them."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import triolet
from tests.model.test_gguf import METADATA, PROMPTS, rounded_reference
from tests.model.test_loading import refusal
from tests.support import oracle
from tests.support.checkpoints import save_tiny
from tests.support.families import save_family
from tests.support.gguf_files import keys_of, renamed, stored_in, write_as_given
from triolet.model.checkpoint.gguf.file import read_gguf


async def assert_matches(path, reference, **options):
    async with triolet.open_engine(path, **options) as engine:
        await oracle.assert_matches_reference(engine, reference, PROMPTS, 2)


async def test_gpt2_is_stored_untransposed(tmp_path):
    folder = save_tiny(tmp_path / "folder", "gpt2")
    stored = {name: each.T if ".c_" in name else each for name, each in stored_in(folder).items()}
    own = {"block_count": 2, "context_length": 2048, "embedding_length": 64}
    own |= {"attention.head_count": 4, "attention.layer_norm_epsilon": 1e-5}
    keys = keys_of(folder, "gpt2", own | {"vocab_size": None, "attention.head_count_kv": None})
    path = write_as_given(tmp_path / "m", keys | METADATA, renamed(stored, "gpt2"))
    await assert_matches(path, oracle.load_reference(folder))


async def test_gpt_oss_has_gate_apart_from_up_and_stays_packed(tmp_path):
    folder = save_family(tmp_path / "folder", "gpt_oss")
    reference, stored = oracle.load_reference(folder), {}
    for name, parameter in reference.named_parameters():
        values, (name, is_bias, _) = parameter.detach().numpy(), name.partition("_bias")
        if ".experts." not in name:
            stored[name.replace("sinks", "sinks.weight")] = values
            continue
        if not is_bias:
            values = gguf.dequantize(gguf.quantize(values.swapaxes(1, 2), Type.MXFP4), Type.MXFP4)
            parameter.data = torch.tensor(values).mT
        parts = ["gate", "up"] if "gate_up" in name else ["down"]
        for index, part in enumerate(parts):
            own = f"{name.rpartition('.')[0]}.{part}_proj.{'bias' if is_bias else 'weight'}"
            stored[own] = values[:, index :: len(parts)]
    tensors = {
        name.replace("ffn_norm", "post_attention_norm"): values
        for name, values in renamed(stored, "gpt-oss").items()
    }
    own = {"attention.sliding_window": 20, "rope.freq_base": 500.0, "rope.scaling.type": "yarn"}
    own |= {"rope.scaling.factor": 64.0, "rope.scaling.original_context_length": 32}
    keys = keys_of(folder, "gpt-oss", own) | METADATA
    path = write_as_given(
        tmp_path / "m", keys, tensors, lambda name: Type.MXFP4 if "exps.weight" in name else None
    )
    up = "model.layers.1.mlp.experts.4.up_proj.weight"
    assert read_gguf(path).tensors().read_packed(up, (64, 64), slice(None), range(64)) is not None
    await assert_matches(path, reference, kernels="torch")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("qwen"), "qwen2")


def write_fused(folder, path, rows=slice(None)):
    tensors = renamed(stored_in(folder), "qwen2")
    for name in [name for name in tensors if "attn_q" in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)[rows]
    keys = keys_of(folder, "qwen2", {}) | METADATA
    return write_as_given(path, keys, tensors, lambda name: Type.Q8_0)


async def test_queries_keys_and_values_may_be_fused(qwen, tmp_path):
    reference = rounded_reference(qwen, Type.Q8_0)
    await assert_matches(write_fused(qwen, tmp_path / "m"), reference, kernels="torch")
    assert "64 rows of queries" in await refusal(write_fused(qwen, tmp_path / "odd", slice(-1)))
