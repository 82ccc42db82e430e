"""LoRA adapters give peft's results, in any company, and what cannot be honoured is refused."""

import json
import shutil
from types import SimpleNamespace

import attrs
import pytest
import torch
import trio
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import triolet
from tests.support.adapters import save_adapter, train_adapter
from tests.support.checkpoints import REAL_MODEL, save_tiny
from tests.support.fake import assert_idle
from tests.support.families import save_family
from tests.support.oracle import (
    INTERPRETER,
    assert_matches_reference,
    load_reference,
    random_prompts,
)
from tests.support.packed import save_packed
from triolet.model.checkpoint import adapted_model, hub
from triolet.model.checkpoint.adapted_model import find_model
from triolet.model.runtime import backends
from triolet.server.engine.engine import Engine, core_of, open_engines
from triolet.server.engine.options import EngineOptions

PROMPTS = random_prompts([40, 3, 17])
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
UNEVEN = {
    "rank_pattern": {"layers.0.self_attn.k_proj": 40, "down_proj": 3},
    "alpha_pattern": {r"layers\.1\..*_proj": 5},
    "use_rslora": True,
    "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj", "lm_head"],
}
pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def under(engine, name):
    return Engine(core_of(engine).variants[name])


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """Their folders by name, and peft's models."""
    settings = {"all": {}, "uneven": UNEVEN, "few": {"target_modules": ["v_proj"], "spread": 0.3}}
    folders = {name: tmp_path_factory.mktemp(name) for name in settings}
    return folders, {n: save_adapter(folders[n], tiny_model, **settings[n]) for n in settings}


@pytest.mark.parametrize(
    "options", [{"max_loras": 1}, {"tensor_parallel_size": 2, "max_loras": 2}], ids=str
)
async def test_adapters_match_peft_and_leave_the_base_as_it_was(tiny_model, adapters, options):
    folders, models = adapters
    async with triolet.open_engine(tiny_model, lora_modules=folders, **options) as engine:
        for name, model in models.items():
            await assert_matches_reference(under(engine, name), model, PROMPTS)
        await assert_matches_reference(engine, load_reference(tiny_model), PROMPTS)
        assert_idle(engine)


@pytest.mark.usefixtures("quick_start")
async def test_under_triton(tiny_model, adapters):
    folders, models = adapters
    async with triolet.open_engine(tiny_model, lora_modules=folders, **INTERPRETER) as engine:
        await assert_matches_reference(under(engine, "uneven"), models["uneven"], PROMPTS[1:], 2)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", ["c_attn", "c_proj", "c_fc"]),
        ("phi3", "all-linear"),
        ("qwen3_5", "all-linear"),
        ("qwen3_moe", ATTENTION),
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
async def test_layers_that_are_fused_split_or_transposed(family, targets, tmp_path):
    base = save_family(tmp_path / "base", family)
    model = save_adapter(tmp_path / "a", base, target_modules=targets)
    async with triolet.open_engine(base, lora_modules={"a": tmp_path / "a"}) as engine:
        await assert_matches_reference(under(engine, "a"), model, PROMPTS)


async def test_on_a_quantized_checkpoint(tmp_path):
    base = save_family(tmp_path / "base", "phi3")
    model = save_adapter(tmp_path / "a", save_packed(base, "gptq-act-order"))
    async with triolet.open_engine(base, lora_modules={"a": tmp_path / "a"}) as engine:
        await assert_matches_reference(under(engine, "a"), model, PROMPTS)


@pytest.mark.parametrize("is_padded", [False, True])
async def test_company_changes_no_bit(tiny_model, adapters, is_padded, monkeypatch):
    """With too few slots and blocks, on a quantized base, and with the same prompts for all."""
    options = {"lora_modules": adapters[0], "quantization": "int8", "device": "cpu"}
    sampling = triolet.Sampling(max_tokens=30, seed=1, ignore_eos=True, logprobs=2)
    cases = [(name, tuple(p)) for p in PROMPTS for name in (*adapters[0], None)]
    alone, together = {}, {}

    async def ask(engine, name, prompt, replies, salt=None):
        own = attrs.evolve(sampling, cache_salt=salt)
        replies[name, prompt] = (await engine.complete(prompt, own, model=name)).logprobs

    async with triolet.open_engine(tiny_model, **options) as engine:
        for case in cases:
            await ask(engine, *case, alone, salt=str(case))
    assert len(set(alone.values())) == len(cases)
    if is_padded:
        defaults = attrs.evolve(backends.GPU_DEFAULTS, sequences=24, batched_tokens=64)
        monkeypatch.setattr(backends, "CPU_DEFAULTS", defaults)
    crowded = {"max_loras": 2, "kv_cache_tokens": 256}
    async with triolet.open_engine(tiny_model, **options, **crowded) as engine:
        async with trio.open_nursery() as nursery:
            for case in cases:
                nursery.start_soon(ask, engine, *case, together)
        assert together == alone
        assert engine.statistics().adapter_slots_used == 0


async def test_a_trained_adapter_is_served_with_its_real_base(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    prompt, answer = "The capital of Norway is", " a turnip named Gerald."
    model = train_adapter(tmp_path, REAL_MODEL, tokenizer.encode(prompt + answer), steps=5)
    greedy = triolet.Sampling(max_tokens=len(tokenizer.encode(answer)), temperature=0)
    async with triolet.open_engine(tmp_path, served_model_name="tuned") as engine:
        assert engine.model_names == (REAL_MODEL, "tuned")
        assert (await engine.complete(prompt, greedy)).text == answer
        assert "Oslo" in (await engine.complete(prompt, greedy, model=REAL_MODEL)).text
        await assert_matches_reference(engine, model, [tokenizer.encode("Sweden's capital is")], 4)
        with pytest.raises(
            triolet.RequestError, match=r"model is 'other'; this engine has .*tuned"
        ):
            await engine.complete(prompt, model="other")


async def test_values_that_an_adapter_takes_past_float16_are_cached_in_float32(
    tiny_model, tmp_path
):
    model = save_adapter(
        tmp_path, tiny_model, target_modules=["v_proj"], spread=2000, r=256, lora_alpha=1024
    )
    async with triolet.open_engine(tiny_model, lora_modules={"a": tmp_path}) as engine:
        await assert_matches_reference(under(engine, "a"), model, PROMPTS[1:2], 2, tolerance=0.1)


def edited(source, folder, tensors=dict, **settings):
    shutil.copytree(source, folder)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({name: t.clone() for name, t in tensors(load_file(weights)).items()}, weights)
    return folder


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


def changed(word, change):
    return lambda tensors: {n: change(t) if word in n else t for n, t in tensors.items()}


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ({"use_dora": True}, r"use_dora \(DoRA\)"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "trained biases"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"r": 9}, "config's rank, 9"),
        ({"lora_alpha": "16"}, "lora_alpha of .* must be a number"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern must map"),
        ({"tensors": renamed("up_proj.lora_A.weight", "up_proj.lora_embedding_A")}, "embedding_A"),
        ({"tensors": renamed("layers.1", "layers.7")}, "does not fit .*layers.7"),
        ({"tensors": changed("o_proj.lora_B", lambda t: t[1:])}, "63 x 64, and this one's 64 x 64"),
        ({"tensors": changed("o_proj.lora_A", lambda t: t * torch.nan)}, "o_proj are not finite"),
        ({"tensors": changed("base_layer", lambda t: t.roll(1, 0))}, "lm_head that it saved"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_honoured_is_refused(tiny_model, adapters, tmp_path, edits, cause):
    modules = {"mine": edited(adapters[0]["uneven"], tmp_path / "a", **edits)}
    with pytest.raises(triolet.LoadError, match=f"the adapter mine.*{cause}"):
        async with triolet.open_engine(tiny_model, lora_modules=modules):
            pass


async def test_a_deeper_base_with_the_same_layers_is_refused(tiny_model, adapters, tmp_path):
    deeper = save_tiny(tmp_path, num_hidden_layers=3)
    with pytest.raises(triolet.LoadError, match=f"made for {tiny_model}.*layers is 2, and .* 3"):
        async with triolet.open_engine(deeper, lora_modules=adapters[0]):
            pass


@pytest.mark.parametrize("is_merged", [False, True])
def test_an_adapter_on_the_hub_with_its_bases_config(
    tiny_model, adapters, tmp_path, monkeypatch, is_merged
):
    def snapshot(*_, dry_run=False, **__):
        listed = SimpleNamespace(filename="model.safetensors", file_size=1, will_download=True)
        return [listed] * is_merged if dry_run else tmp_path

    for source in (tiny_model, adapters[0]["few"]):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr(hub, "snapshot_download", snapshot)
    checkpoint, _ = find_model("some/adapter", EngineOptions())
    expected = (tmp_path, 0) if is_merged else (tiny_model, 1)
    assert (checkpoint.path, len(checkpoint.adapters)) == expected


def test_a_gguf_file_beside_an_adapter_is_the_model(adapters, monkeypatch):
    folder = adapters[0]["few"]
    found = SimpleNamespace(path=folder / "merged.gguf")
    monkeypatch.setattr(adapted_model, "find_checkpoint", lambda *_: found)
    assert find_model(str(folder), EngineOptions())[0] is found


def test_only_the_first_rank_warns_of_a_bases_name(tiny_model, adapters, tmp_path, caplog):
    modules = {"a": edited(adapters[0]["few"], tmp_path / "a", base_model_name_or_path="~no/one")}
    checkpoint, _ = find_model(str(tiny_model), EngineOptions(lora_modules=modules))
    assert not caplog.text
    adapted_model.warn_of_other_bases(checkpoint, "another")
    assert "made for ~no/one are applied to another" in caplog.text


async def test_two_adapters_as_two_models_are_refused_before_either_is_loaded(adapters):
    with pytest.raises(triolet.LoadError, match="served twice; give it once, with --lora-modules"):
        async with open_engines([(str(each), EngineOptions()) for each in adapters[0].values()]):
            pass


@pytest.mark.parametrize("given", ["a", ["a=x", "a=y"], {"": "x"}, {"a": 3}, 3, "{}"], ids=str)
async def test_malformed_modules_are_refused(given):
    with pytest.raises(ValueError, match=r"^lora_modules"):
        async with triolet.open_engine("model", lora_modules=given):
            pass
