"""What cannot be loaded is refused in one line that names the cause."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch

import triolet
from tests.support.checkpoints import REAL_MODEL
from tests.support.families import edit_config, edit_tensors
from tests.support.processes import TRIOLET, open_child
from triolet.model.checkpoint import hub, locate
from triolet.model.runtime import machine

NORM = "model.norm.weight"


def config(**changed):
    return lambda folder: edit_config(folder, **changed)


def quantization(**given):
    return config(quantization_config=given)


def tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


def write(name, content):
    return lambda folder: (folder / name).write_bytes(content((folder / name).read_bytes()))


def pickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def indexed(folder):
    (folder / "model.safetensors").rename(folder.parent / "elsewhere.safetensors")
    index = {"weight_map": {NORM: "../elsewhere.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


FOUR_BIT_FLOATS = {"a": {"weights": {"type": "float", "num_bits": 4}}}
DAMAGE = {
    "'t5' cannot run": config(model_type="t5"),
    "hidden_act 'spiral'": config(hidden_act="spiral"),
    "rope_type 'spiral'": config(rope_parameters={"rope_type": "spiral", "rope_theta": 1.0}),
    "is_causal": config(is_causal=False),
    "not a multiple": config(num_key_value_heads=3),
    "config.json is not valid": config(hidden_size="wide"),
    "config.json implies": config(intermediate_size=100),
    "quant_method 'bitsandbytes'": quantization(quant_method="bitsandbytes"),
    "bits 3": quantization(quant_method="gptq", bits=3),
    "version 'gemv'": quantization(quant_method="awq", version="GEMV"),
    "num_bits 4": quantization(quant_method="compressed-tensors", config_groups=FOUR_BIT_FLOATS),
    "transform_config": quantization(quant_method="compressed-tensors", transform_config={"a": 1}),
    f"lacks the tensor {NORM}": tensors(lambda stored: stored.pop(NORM)),
    "does not: model.extra": tensors(lambda stored: stored.update({"model.extra": torch.ones(1)})),
    "does not: model.layers.0.mlp.up_proj.bias": tensors(
        lambda stored: stored.update({"model.layers.0.mlp.up_proj.bias": torch.ones(96)})
    ),
    "stored as I8": tensors(lambda stored: stored.update({NORM: stored[NORM].char()})),
    "truncated": write("model.safetensors", lambda content: content[:-9]),
    "Git LFS": write(
        "model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n"
    ),
    "not valid JSON": write("config.json", lambda content: content[:-9]),
    "cannot read the tokenizer": write("tokenizer.json", lambda content: content[:-9]),
    "does not unpickle": pickled,
    "outside its folder": indexed,
}
OPTIONS = {
    "exceeds the model's 2048": {"max_model_len": 2049},
    "does not fit a KV pool": {"max_model_len": 100, "kv_cache_tokens": 64},
    "too little memory": {"kv_cache_tokens": 2**40},
    "these sizes do: 1, 2, 4": {"tensor_parallel_size": 3},
    "this needs GPUs 99": {"device": "cuda:99"},
    "none of auto": {"device": "tpu"},
    "--deterministic needs": {"kernels": "torch", "deterministic": True},
    "neither Jinja nor": {"chat_template": "missing.jinja"},
}


async def refusal(model, **options):
    with pytest.raises(triolet.LoadError) as raised:
        async with triolet.open_engine(model, **options):
            pass
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("cause", DAMAGE)
async def test_a_damaged_or_foreign_checkpoint(cause, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    DAMAGE[cause](folder)
    assert cause in await refusal(folder)


@pytest.mark.parametrize("cause", OPTIONS)
async def test_an_option_that_cannot_be_met(cause, tiny_model):
    assert cause in await refusal(tiny_model, **OPTIONS[cause])


async def test_no_code_from_a_checkpoint_is_run(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "trap.py").write_text("raise SystemExit('it ran')")
    edit_config(
        folder, auto_map={"AutoConfig": "trap.Config", "AutoTokenizer": ["trap.A", "trap.B"]}
    )
    async with triolet.open_engine(folder) as engine:
        assert (await engine.complete("a", triolet.Sampling(max_tokens=1))).token_ids


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (huggingface_hub.errors.GatedRepoError, "is gated"),
        (huggingface_hub.errors.RepositoryNotFoundError, "neither a folder nor a model"),
        (huggingface_hub.errors.LocalEntryNotFoundError, "is not cached"),
    ],
)
async def test_what_the_hub_refuses(error, cause, monkeypatch):
    def refuse(*_, **__):
        raise error.__new__(error)

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    assert cause in await refusal("some/model")


def test_a_cache_that_lacks_only_files_that_nobody_needs(tiny_model, monkeypatch):
    def refuse(*_, **__):
        raise huggingface_hub.errors.IncompleteSnapshotError("params.json", str(tiny_model))

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    assert locate.find_checkpoint("some/model", locate.ModelOptions()).path == tiny_model


@pytest.mark.real_model
def test_a_cached_model_is_found_offline(monkeypatch):
    online = locate.find_checkpoint(REAL_MODEL, options := locate.ModelOptions())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert locate.find_checkpoint(REAL_MODEL, options).path == online.path


async def test_memory_decides_the_context_unless_one_was_asked_for(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(machine, "available_memory", lambda: 300_000)
    async with triolet.open_engine(tiny_model) as engine:
        assert engine.max_model_len == 576
    assert "lowered from 2048 to 576" in caplog.text
    assert "lower --max-model-len" in await refusal(tiny_model, max_model_len=2048)
    monkeypatch.setattr(machine, "available_memory", lambda: 1000)
    assert "the weights need" in await refusal(tiny_model)


@pytest.mark.parametrize("version", [1, 2])
def test_container_limits_count(version, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    files = {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/memory.max": "1000",
        "sys/fs/cgroup/pod/memory.current": "700",
        "sys/fs/cgroup/pod/memory.stat": "anon 600\ninactive_file 100",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/app/cpu.max": "50000 100000",
    }
    if version == 1:
        files = {
            "proc/self/cgroup": "4:memory:/app\n3:cpu,cpuacct:/app",
            "sys/fs/cgroup/memory/app/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/app/memory.usage_in_bytes": "600",
            "sys/fs/cgroup/cpu/app/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/app/cpu.cfs_period_us": "100000",
        }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (machine.available_memory(tmp_path), machine.compute_threads(tmp_path)) == (400, 1)


async def test_the_command_ends_with_one_line_and_status_1():
    async with open_child(*TRIOLET, "serve", "./nowhere", "--port", "0") as child:
        assert await child.exit_status() == 1
        assert child.output == "Error: ./nowhere is not a folder or a GGUF file\n"


def test_help_imports_no_torch_and_embedding_only_what_it_needs(tiny_model):
    program = f"""
import sys, trio, triolet, triolet.server.cli.main
assert "torch" not in sys.modules
async def main():
    async with triolet.open_engine({str(tiny_model)!r}) as engine:
        await engine.complete("a", triolet.Sampling(max_tokens=1))
trio.run(main)
assert not {{"quart", "hypercorn"}} & sys.modules.keys()
# These take seconds, and are for other kinds of model.
slow = {{"torch._dynamo", "transformers.modeling_utils", "transformers.masking_utils", "gguf"}}
assert not (found := slow & sys.modules.keys()), found
"""
    subprocess.run([sys.executable, "-c", program], check=True)
