"""Each family against transformers in float32, through chunked prefill and past its window."""

import pytest
import torch
from transformers import AutoTokenizer

import triolet
from tests.support.checkpoints import TINY, save_tiny
from tests.support.families import (
    FAMILIES,
    WRAPPERS,
    edit_config,
    edit_tensors,
    rope,
    save_family,
    save_wrapper,
)
from tests.support.oracle import (
    INTERPRETER,
    assert_matches_reference,
    assert_same_bits,
    load_reference,
    random_prompts,
)
from triolet.model.networks.families import describe
from triolet.model.runtime import warmup

# Each row costs Triton's interpreter time, so these get a few, with windows and periods to suit.
SHORTENED = {
    **{name: {} for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe")},
    **{
        name: {"sliding_window": 3}
        for name in ("qwen2_moe", "gpt_oss", "gemma4", "gemma4_moe", "smollm3")
    },
    "ministral3": rope(
        "yarn", factor=1024.0, llama_4_scaling_beta=0.4, original_max_position_embeddings=2
    ),
}


async def assert_matches(folder, lengths=(45, 3, 17), max_tokens=8, seed=0, **options):
    options = {"model_impl": "native", "max_num_batched_tokens": 29} | options
    async with triolet.open_engine(folder, **options) as engine:
        prompts = random_prompts(lengths, seed=seed)
        await assert_matches_reference(engine, load_reference(folder), prompts, max_tokens)


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_family_on_the_cpu_kernels(name, tmp_path):
    # With seed 0, two of this family's experts tie to within 0.0002, which rounding may swap.
    await assert_matches(save_family(tmp_path, name), seed=int(name == "qwen3_5_moe"))
    await assert_same_bits(tmp_path, seed=1)


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_family_on_the_triton_kernels(name, tmp_path, quick_start, monkeypatch):
    monkeypatch.setattr(warmup, "warm_up", lambda *_: None)
    if name not in SHORTENED:
        return await assert_matches(save_family(tmp_path, name), (35,), 2, **INTERPRETER)
    folder = save_family(tmp_path, name, **SHORTENED[name])
    await assert_matches(folder, (5,), 2, max_num_batched_tokens=4, **INTERPRETER)


async def test_the_torch_kernels(tmp_path):
    await assert_matches(save_family(tmp_path, "qwen3_moe"), kernels="torch", device="cpu")


@pytest.mark.parametrize("name", WRAPPERS)
async def test_a_model_with_a_vision_tower_runs_as_its_language_model(name, tmp_path):
    await assert_matches(save_wrapper(tmp_path, name))


async def test_kimi_k25_under_its_makers_names(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("model.blocks.", "model.layers.")] = tensors.pop(name)

    edit_tensors(save_wrapper(tmp_path, "kimi_k25"), rename)
    edit_config(tmp_path, text_config=TINY | WRAPPERS["kimi_k25"][1])
    await assert_matches(tmp_path, (5,), 1)


async def test_latent_attention_with_whole_queries_and_rotated_halves(tmp_path):
    changed = {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
    await assert_matches(save_family(tmp_path, "deepseek_v3", **changed))


async def test_kimi_k2_is_deepseek_v3_by_another_name(tmp_path):
    reference = load_reference(save_family(tmp_path, "deepseek_v3", n_group=1, topk_group=1))
    edit_config(tmp_path, model_type="kimi_k2", auto_map={"AutoConfig": "absent.Config"})
    async with triolet.open_engine(tmp_path, model_impl="native") as engine:
        await assert_matches_reference(engine, reference, random_prompts([9]))


@pytest.mark.parametrize(
    ("name", "unused", "unknown"),
    [
        ("qwen3_next", "mtp.fc.weight", "model.layers.2.mlp.gate.weight"),
        ("glm4_moe", "model.layers.2.eh_proj.weight", "model.layers.3.eh_proj.weight"),
        ("gemma4", "model.layers.3.self_attn.k_norm.weight", "model.layers.3.self_attn.sinks"),
    ],
)
async def test_only_tensors_that_change_nothing_are_skipped(name, unused, unknown, tmp_path):
    edit_tensors(
        save_family(tmp_path, name), lambda stored: stored.update({unused: torch.ones(32)})
    )
    await assert_matches(tmp_path, (5,), 1)
    edit_tensors(tmp_path, lambda stored: stored.update({unknown: torch.ones(32)}))
    with pytest.raises(triolet.LoadError, match=f"does not: {unknown}"):
        await assert_matches(tmp_path)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "deepseek_v3", "gemma4", "gemma4_moe"])
async def test_made_up_weights_quantized_at_load(name, tmp_path):
    (save_family(tmp_path, name) / "model.safetensors").unlink()
    options = {"model_impl": "native", "load_format": "dummy", "quantization": "int4"}
    sampling = triolet.Sampling(max_tokens=3, ignore_eos=True, logprobs=0)
    async with triolet.open_engine(tmp_path, **options) as engine:
        reply = await engine.complete("abc", sampling)
    assert [-20 < entry.logprob < 0 for entry in reply.logprobs] == [True] * 3


@pytest.mark.parametrize(
    ("name", "changed", "cause"),
    [
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "linear_num_value_heads"),
        ("qwen3_5", {"linear_conv_kernel_dim": 0}, "1 or more"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "topk_group"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gpt_oss", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(name, changed, cause):
    model_type, config = FAMILIES[name]
    with pytest.raises(triolet.LoadError, match=cause):
        describe(TINY | config | changed | {"model_type": model_type})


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
