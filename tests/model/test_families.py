"""Each family against transformers in float32, through chunked prefill and past its window."""

import pytest
import torch
from transformers import AutoTokenizer

import triolet
from tests.support import families
from tests.support.checkpoints import save_tiny
from tests.support.families import FAMILIES, edit_config, edit_tensors, rope, save_family
from tests.support.oracle import (
    INTERPRETER,
    assert_matches_reference,
    assert_same_bits,
    load_reference,
    random_prompts,
)


async def assert_matches(folder, lengths=(45, 3, 17), max_tokens=8, **options):
    async with triolet.open_engine(folder, max_num_batched_tokens=29, **options) as engine:
        prompts = random_prompts(lengths)
        await assert_matches_reference(engine, load_reference(folder), prompts, max_tokens)


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_family_on_the_cpu_kernels(name, tmp_path):
    await assert_matches(save_family(tmp_path, name))
    await assert_same_bits(tmp_path, seed=1)


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_family_on_the_triton_kernels(name, tmp_path, quick_start):
    await assert_matches(save_family(tmp_path, name), (35,), 2, **INTERPRETER)


async def test_the_torch_kernels(tmp_path):
    await assert_matches(save_family(tmp_path, "qwen3_moe"), kernels="torch", device="cpu")


async def test_gemma3_with_a_vision_tower_runs_as_its_language_model(tmp_path):
    await assert_matches(families.save_gemma3_with_vision(tmp_path))


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
async def test_the_older_spelling_of_a_config_and_harmless_leftovers(kind, tmp_path):
    save_tiny(tmp_path)
    older = {"rope_theta": 300.0, "rope_scaling": {"type": kind, "factor": 4.0}}
    edit_config(
        tmp_path, "rope_parameters", "dtype", "head_dim", **older, torch_dtype="bfloat16", x=1
    )
    leftover = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(leftover))
    await assert_matches(tmp_path)


async def test_the_older_spelling_of_gemma3(tmp_path):
    save_family(tmp_path, "gemma3")
    older = {"rope_theta": 9000.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 2}
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_config(tmp_path, "rope_parameters", "layer_types", **older, **scaling)
    await assert_matches(tmp_path)


async def test_long_rope_takes_its_long_factors_only_when_asked_for_the_length(tmp_path, caplog):
    async with triolet.open_engine(save_family(tmp_path, "phi3")) as engine:
        assert engine.max_model_len == 128
    assert "--max-model-len" in caplog.text
    await assert_matches(tmp_path, (140,), max_model_len=200)


@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn"])
async def test_scaling_lengthens_the_context(kind, tmp_path):
    save_tiny(tmp_path, max_position_embeddings=32, **rope(kind, factor=2.0))
    async with triolet.open_engine(tmp_path) as engine:
        assert engine.max_model_len == (32 if kind == "dynamic" else 64)
    reference = load_reference(tmp_path)
    reference(torch.zeros(1, 64, dtype=torch.long))  # it keeps the angles of its longest sequence
    async with triolet.open_engine(tmp_path, max_model_len=64) as engine:
        await assert_matches_reference(engine, reference, random_prompts([50]))


async def test_a_tied_checkpoint_that_stores_only_its_head_beside_a_stale_index(tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    edit_tensors(save_family(tmp_path, "qwen2"), rename)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    await assert_matches(tmp_path)


async def test_a_checkpoint_with_only_a_sentencepiece_model(tmp_path):
    import sentencepiece

    for path in save_tiny(tmp_path, eos_token_id=2).glob("tokenizer*"):
        path.unlink()
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the tide came in, and the harbour filled with boats"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            minloglevel=2,
        )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    sampling = triolet.Sampling(structured_outputs={"choice": [" the 潮"]})
    async with triolet.open_engine(tmp_path) as engine:
        assert (await engine.complete("the tide", sampling)).text == " the 潮"


async def test_keys_and_values_too_large_for_float16_are_kept_in_float32(tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"] *= 2**17
        tensors["model.layers.0.self_attn.o_proj.weight"] /= 2**17

    edit_tensors(save_tiny(tmp_path), enlarge)
    await assert_matches(tmp_path)


@pytest.mark.real_model
async def test_gpt2_with_its_real_weights():
    name = "openai-community/gpt2"
    tokens = AutoTokenizer.from_pretrained(name).encode("The tide came in, and the harbour " * 5)
    async with triolet.open_engine(name, max_num_batched_tokens=23) as engine:
        await assert_matches_reference(engine, load_reference(name), [tokens, tokens[:3]])
