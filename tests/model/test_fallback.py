"""transformers' own module, under our scheduler: it gives transformers' answers, or is refused."""

import json
import logging
import shutil

import pytest
import torch
import transformers

import triolet
from tests.support.architectures import MIXED, judge, tiny_config
from tests.support.checkpoints import save_tiny
from tests.support.fake import assert_idle
from tests.support.families import edit_config, edit_tensors
from tests.support.oracle import (
    INTERPRETER,
    assert_matches_reference,
    complete_together,
    load_reference,
    random_prompts,
)
from tests.support.packed import save_packed
from triolet.kernels.cpu.backend import open_cpu_kernels
from triolet.kernels.gpu.backend import TritonKernels
from triolet.kernels.plain import dequantize
from triolet.model.checkpoint import locate
from triolet.model.networks.choice import choose_implementation
from triolet.model.networks.fallback.attention_survey import find_window
from triolet.model.networks.fallback.calling import PassingCache
from triolet.model.networks.fallback.captures import Captures
from triolet.model.networks.fallback.network import PagedAttention
from triolet.model.networks.fallback.norms import fuse_norm
from triolet.model.networks.fallback.packed import PackedWeight
from triolet.model.options import ModelOptions
from triolet.model.quantization.quantize import quantize
from triolet.model.runtime import module_loader

FORCED = {"model_impl": "transformers"}
ONE_TOKEN = triolet.Sampling(max_tokens=1)
SAMPLE = {
    "bart": "positions from the cache's length",
    "cohere2": "windows in some layers, and scaled logits",
    "deepseek_v2": "keys wider than values",
    "gemma4_text": "two head sizes, shared KV, and embeddings for each layer",
    "gpt2": "transposed weights",
    "gpt_oss": "sinks, and experts with biases",
    "llama4_text": "queries scaled by position, and experts that stay torch's",
    "phimoe": "a window that only the mask knows",
    "qwen3_vl_moe": "a multimodal wrapper",
}


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("neox"), "gpt_neox")


async def refusal(folder, **options):
    with pytest.raises(triolet.LoadError) as raised:
        async with triolet.open_engine(folder, **options):
            pass
    return str(raised.value)


def described(model_type, max_model_len=None, **settings):
    options = ModelOptions(**FORCED, max_model_len=max_model_len)
    return choose_implementation(tiny_config(model_type, **settings).to_dict(), options)


@pytest.mark.parametrize("model_type", SAMPLE)
async def test_a_sample_of_the_sweep(model_type, tmp_path):
    verdict = await judge(tmp_path, model_type)
    assert verdict.kind == "matches", verdict.detail


async def test_it_runs_by_default_and_the_log_says_what_is_given_up(neox, caplog):
    with caplog.at_level(logging.INFO, "triolet"):
        async with triolet.open_engine(neox) as engine:
            await assert_matches_reference(engine, load_reference(neox), random_prompts([40, 3]))
    assert "transformers' GPTNeoXForCausalLM runs this model" in caplog.text
    assert "the same bits in any batch" in caplog.text


async def test_a_setting_that_a_native_family_lacks(tmp_path, caplog):
    folder = save_tiny(tmp_path, hidden_act="relu2")
    assert "hidden_act 'relu2'" in await refusal(folder, model_impl="native")
    with caplog.at_level(logging.INFO, "triolet"):
        async with triolet.open_engine(folder) as engine:
            await assert_matches_reference(engine, load_reference(folder), random_prompts([9]))
    assert "natively, hidden_act 'relu2'" in caplog.text


async def test_the_prefix_cache_preemption_drafts_and_release(tmp_path):
    folder = save_tiny(tmp_path, "cohere2", num_hidden_layers=4, sliding_window=20, **MIXED)
    (shared,), reference = random_prompts([40]), load_reference(folder)
    prompts = [shared + 3 * tail for tail in random_prompts([3, 5, 7, 4], seed=1)]
    sampling = triolet.Sampling(max_tokens=40, temperature=0, ignore_eos=True, logprobs=0)
    sizes = {"max_model_len": 112, "kv_cache_tokens": 160, "max_num_batched_tokens": 32}
    async with triolet.open_engine(folder, **sizes) as engine:
        replies = await complete_together(engine, prompts, sampling)
        async with engine.generate(shared, sampling) as generation:
            await anext(generation)
        assert_idle(engine)
        assert engine.statistics().preemptions
        assert engine.statistics().cached_prompt_tokens
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = torch.tensor([*prompt, *reply.token_ids])
        expected = reference(tokens[None, :-1]).logits[0, len(prompt) - 1 :].log_softmax(1)
        ours = [entry.logprob for entry in reply.logprobs]
        assert ours == pytest.approx(expected.amax(1).tolist(), abs=1e-3)


async def test_on_the_triton_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(module_loader, "compare_with_module", lambda *_: None)  # slow, interpreted
    monkeypatch.setattr(module_loader.selfcheck, "check_sampling", lambda *_: None)
    folder = save_tiny(tmp_path, "olmoe", num_hidden_layers=1, num_experts=2, num_experts_per_tok=1)
    async with triolet.open_engine(folder, **INTERPRETER) as engine:
        await assert_matches_reference(engine, load_reference(folder), random_prompts([5, 2]), 2)


@pytest.mark.parametrize("kernel", ["attend", "expert_matmul", "combine"])
async def test_torch_checks_what_the_comparison_cannot(kernel, tmp_path, monkeypatch):
    """The comparison has no quantized cache, and both of its passes use our experts."""
    right = getattr(TritonKernels, kernel)

    def wrong(self, out, *given):
        right(self, out, *given)
        out *= 1.1

    monkeypatch.setattr(module_loader, "compare_with_module", lambda *_: None)  # slow, interpreted
    monkeypatch.setattr(TritonKernels, kernel, wrong)
    folder = save_tiny(tmp_path, "olmoe", num_hidden_layers=1, num_experts=2, num_experts_per_tok=1)
    cause = await refusal(folder, **INTERPRETER | {"kv_cache_dtype": "int8", "max_model_len": 8})
    assert f"{kernel} differs from torch by 10.0%" in cause


@pytest.mark.parametrize(
    ("model_type", "format"), [("olmo2", "awq"), ("mixtral", "fp8-blocks"), ("phi3", "nvfp4")]
)
async def test_a_quantized_checkpoint(model_type, format, tmp_path):
    folder = save_tiny(tmp_path / "model", model_type)
    reference = load_reference(save_packed(folder, format))
    async with triolet.open_engine(folder, **FORCED) as engine:
        await assert_matches_reference(engine, reference, random_prompts([30, 3]))


async def test_quantizing_at_load(neox, tmp_path):
    def round_as_the_loader_does(tensors):
        for name, tensor in tensors.items():
            if tensor.ndim == 2:
                tensors[name] = dequantize(quantize(tensor, "int4" if "layers" in name else "int8"))

    edit_tensors(rounded := shutil.copytree(neox, tmp_path / "rounded"), round_as_the_loader_does)
    async with triolet.open_engine(neox, quantization="int4") as engine:
        # A CPU also rounds each matmul's inputs to 8 bits.
        arguments = random_prompts([20]), 1, 0.1
        await assert_matches_reference(engine, load_reference(rounded), *arguments)
        with pytest.raises(AssertionError):
            await assert_matches_reference(engine, load_reference(neox), *arguments)


async def test_torch_keeps_no_matrix_and_no_vision_tower(tmp_path, monkeypatch):
    tiny_config("qwen3_vl_moe").save_pretrained(tmp_path)
    networks = []
    monkeypatch.setattr(module_loader, "compare_with_module", lambda n, _: networks.append(n))
    async with triolet.open_engine(tmp_path, load_format="dummy", **FORCED) as engine:
        assert (await engine.complete([1, 2], ONE_TOKEN)).token_ids
    held = [
        name
        for name, tensor in networks[0].module.named_parameters()
        if not isinstance(tensor, PackedWeight) and tensor.untyped_storage().nbytes() > 4
    ]
    assert held
    assert all("language_model" in n and ("norm" in n or ".gate." in n) for n in held), held


async def test_no_code_from_a_checkpoint_is_run(neox, tmp_path):
    folder = shutil.copytree(neox, tmp_path / "model")
    (folder / "trap.py").write_text("raise SystemExit('it ran')")
    auto_map = {"AutoConfig": "trap.Config", "AutoModelForCausalLM": "trap.Model"}
    edit_config(folder, auto_map=auto_map, attn_implementation="someone/kernel")
    async with triolet.open_engine(folder) as engine:
        assert (await engine.complete("a", ONE_TOKEN)).token_ids
    edit_config(folder, model_type="trap")
    assert "no code from a checkpoint is run" in await refusal(folder)


@pytest.mark.parametrize(
    ("cause", "edit"),
    [
        ("lacks the tensor", lambda stored: stored.pop("gpt_neox.final_layer_norm.bias")),
        ("does not: extra", lambda stored: stored.update(extra=torch.ones(1))),
    ],
)
async def test_a_missing_or_unknown_tensor(cause, edit, neox, tmp_path):
    edit_tensors(folder := shutil.copytree(neox, tmp_path / "model"), edit)
    assert cause in await refusal(folder)


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        ({"model_type": "bloom"}, {}, "attention interface"),
        ({"model_type": "falcon", "alibi": True, "num_hidden_layers": 1}, {}, "ALiBi|interface"),
        ({"model_type": "mamba"}, {}, "recurrent"),
        ({"model_type": "deepseek_v32"}, {}, "indexer"),
        ({"model_type": "bert", "architectures": ["BertLMHeadModel"]}, {}, "neither causal"),
        ({"model_type": "qwen3_vl", "hidden_size": 64}, FORCED, "outside text_config"),
        ({"model_type": "t5"}, {}, "decoder-only"),
        ({"model_type": "gpt_neox"}, {"model_impl": "native"}, "not supported"),
        ({"model_type": "gpt_neox"}, {"tensor_parallel_size": 2}, "--tensor-parallel-size"),
        ({"model_type": "gpt_neox"}, {"deterministic": True}, "--deterministic"),
    ],
)
def test_a_refusal_needs_only_the_config(given, options, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(given))
    with pytest.raises(triolet.LoadError, match=f"{given['model_type']}.*({cause})"):
        locate.find_checkpoint(str(tmp_path), ModelOptions(**options))


@pytest.mark.parametrize(
    ("model_type", "settings", "limit"),
    [
        ("llama4_text", {"attention_chunk_size": 48}, 48),
        ("gpt_neox", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, 128),
        (
            "phi3",
            {
                "original_max_position_embeddings": 32,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "short_factor": [1.0] * 8,
                    "long_factor": [2.0] * 8,
                },
            },
            32,
        ),
    ],
)
def test_the_context_ends_where_cached_keys_would_go_wrong(model_type, settings, limit):
    assert described(model_type, **settings).max_positions == limit
    with pytest.raises(triolet.LoadError, match=f"exceeds {limit}, since"):
        described(model_type, limit + 1, **settings)


def test_a_chunk_size_that_no_layer_uses_limits_nothing():
    assert described("gpt_neox", attention_chunk_size=16).max_positions == 128


def test_a_mask_is_read_as_far_as_the_context_goes():
    masks, start = transformers.masking_utils, torch.zeros(1, dtype=torch.long)
    assert find_window(masks.sliding_window_causal_mask_function(4096), 32768) == 4096
    assert find_window(masks.sliding_window_causal_mask_function(4096), 4096) is None
    with pytest.raises(triolet.LoadError, match="neither causal"):
        find_window(masks.chunked_causal_mask_function(8192, start), 32768)


class PlainRMSNorm(torch.nn.Module):
    eps = 1e-6

    def __init__(self, divisor):
        super().__init__()
        self.weight, self.divisor = torch.linspace(-0.5, 0.5, 32), divisor

    def forward(self, x):
        return (1 + self.weight) * x / self.divisor(x.square().mean(-1, keepdim=True))


@pytest.mark.parametrize(
    ("divisor", "is_fused"),
    [(lambda mean: (mean + 1e-6).sqrt(), True), (lambda mean: mean.sqrt() + 1e-6, False)],
)
def test_a_norm_is_fused_only_if_it_is_ours(divisor, is_fused):
    part = PlainRMSNorm(divisor)
    with open_cpu_kernels(1) as kernels:
        fuse_norm(part, kernels, Captures(kernels))
        assert ("forward" in vars(part)) == is_fused
        for rows in (3, 200):  # replayed, and not
            x = torch.arange(rows * 32.0).cos().view(32, rows).T
            first, _ = part(x), part(x + 1)
            torch.testing.assert_close(first, PlainRMSNorm.forward(part, x))


def scaled_by_a_tenth(attend):
    return lambda self, layer, query, *rest, **named: attend(
        self, layer, query / 1.1, *rest, **named
    )


@pytest.mark.parametrize("quantization", [None, "int4"])
async def test_start_up_finds_attention_that_is_a_little_off(quantization, neox, monkeypatch):
    monkeypatch.setattr(PagedAttention, "attend", scaled_by_a_tenth(PagedAttention.attend))
    cause = await refusal(neox, quantization=quantization)
    assert "'gpt_neox' cannot run" in cause
    assert "layers.0.attention" in cause


@pytest.mark.parametrize(
    "is_wrong",
    [lambda layout: layout.decoding, lambda layout: len(layout.positions) == 1],
    ids=["decoding", "one row"],
)
async def test_start_up_finds_a_fault_in_one_kind_of_step(is_wrong, neox, monkeypatch):
    right = PagedAttention.attend
    wrong = scaled_by_a_tenth(right)

    def attend(self, *given, **named):
        return (wrong if is_wrong(self._layout) else right)(self, *given, **named)

    monkeypatch.setattr(PagedAttention, "attend", attend)
    assert "layers.0.attention" in await refusal(neox)


async def test_start_up_finds_positions_that_go_wrong_only_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(PassingCache, "get_seq_length", lambda *_: 0)
    kind, cause = await judge(tmp_path, "bart")
    assert kind == "refused"
    assert "differs from the module's own forward pass" in cause


@pytest.mark.real_model
async def test_pythia():
    name = "EleutherAI/pythia-70m"
    async with triolet.open_engine(name, max_num_batched_tokens=32, kv_cache_tokens=2048) as engine:
        text = "The capital of France is Paris, and the capital of Italy is Rome. " * 4
        tokens = transformers.AutoTokenizer.from_pretrained(name).encode(text)
        await assert_matches_reference(engine, load_reference(name), [tokens, tokens[:6]])
