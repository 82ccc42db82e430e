"""Weights are downloaded only for a model that will run, and their progress is shown."""

import io
import json
import logging
import re
import shutil
import sys
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

import triolet
from tests.model.test_loading import config, pickled, quantization, refusal, write
from tests.support.hub import NAME, serve_hub
from tests.support.packed import save_packed
from triolet.model.checkpoint import download_progress
from triolet.model.checkpoint.hub import download_small_files, plan_download
from triolet.model.checkpoint.tensors import INDEX_FILE, SINGLE_FILE, StoredTensors
from triolet.model.runtime import machine
from triolet.server.cli.process import start_logging

SHARDS = ["a.safetensors", "b.safetensors"]


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "triolet")
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with serve_hub(folder, tmp_path / "cache", monkeypatch) as hub:
        yield hub


def add(name, content):
    return lambda folder: (folder / name).write_text(json.dumps(content))


def quantized_as(name, content):
    def change(folder):
        tensors = load_file(folder / SINGLE_FILE)
        tensors["lm_head.qweight"] = tensors.pop("lm_head.weight")
        save_file(tensors, folder / SINGLE_FILE)
        add(name, content)(folder)

    return change


def remove(name):
    return lambda folder: (folder / name).unlink()


def shard(folder):
    tensors = load_file(folder / SINGLE_FILE)
    places = {name: SHARDS[index % 2] for index, name in enumerate(tensors)}
    for file in SHARDS:
        save_file({n: tensors[n] for n in tensors if places[n] == file}, folder / file)
    add(INDEX_FILE, {"weight_map": places})(folder)
    (folder / SINGLE_FILE).unlink()


def download():
    folder = download_small_files(NAME, None)
    if (planned := plan_download(NAME, folder)) is not None:
        planned.run()
    return folder


FILES = {
    "quant_method 'bitsandbytes'": quantization(quant_method="bitsandbytes"),
    "'w4a8_awq' of hf_quant_config.json": quantized_as(
        "hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}
    ),
    "bits 3 of quantize_config.json": quantized_as("quantize_config.json", {"bits": 3}),
    "'gemv' of quant_config.json": quantized_as(
        "quant_config.json", {"w_bit": 4, "version": "GEMV"}
    ),
    "cannot read the tokenizer": write("tokenizer.json", lambda content: content[:-9]),
    "in the generation config": add("generation_config.json", {"top_p": 7}),
    f"{NAME} has no config.json": remove("config.json"),
    f"{NAME} has no model.safetensors": pickled,
    f"{NAME} has no b.safetensors": lambda folder: (shard(folder), remove(SHARDS[1])(folder)),
    "the weights need": config(vocab_size=2**40),
}
OPTIONS = {
    "exceeds the model's 2048": {"max_model_len": 2049},
    "does not fit a KV pool of 64": {"max_model_len": 65, "kv_cache_tokens": 79},
    "these sizes do": {"tensor_parallel_size": 3},
    "this needs GPUs 99 to 100": {"device": "cuda:99", "tensor_parallel_size": 2},
    "--deterministic needs": {"kernels": "torch", "deterministic": True},
    "neither Jinja nor": {"chat_template": "missing.jinja"},
}


@pytest.mark.parametrize("cause", [*FILES, *OPTIONS])
async def test_a_refusal_comes_before_the_weights(cause, hub):
    FILES.get(cause, lambda _: None)(hub.folder)
    assert cause in await refusal(NAME, **OPTIONS.get(cause, {}))
    assert "tokenizer.json" in hub.fetched
    assert not hub.fetched_weights


async def test_a_quantized_model_is_not_downloaded_to_be_quantized(hub):
    quantized_as("quantize_config.json", {"bits": 4})(hub.folder)
    assert "the weights are gptq" in await refusal(NAME, quantization="int8")
    assert not hub.fetched_weights


async def test_a_full_disk_is_found_before_the_download(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    assert re.search("too little disk space.* 50.0kB is free", await refusal(NAME))
    assert not hub.fetched_weights


async def test_mixed_formats_need_no_more_memory_than_their_files(hub, monkeypatch):
    """At eight bits throughout, which is all that the config promises, they would not fit."""
    save_packed(hub.folder, "modelopt-nvfp4")
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}}
    quantization(quant_algo="MIXED_PRECISION", quantized_layers=layers)(hub.folder)
    size = (hub.folder / SINGLE_FILE).stat().st_size
    monkeypatch.setattr(machine, "available_memory", lambda: size - 1)
    assert "the weights need" in await refusal(NAME)
    assert not hub.fetched_weights
    monkeypatch.setattr(machine, "available_memory", lambda: size)
    async with triolet.open_engine(NAME) as engine:
        assert (await engine.complete("a", triolet.Sampling(max_tokens=1))).token_ids


async def test_made_up_weights_need_no_download(hub):
    async with triolet.open_engine(NAME, load_format="dummy"):
        assert not hub.fetched_weights


def test_only_what_is_missing_is_downloaded_and_counted(hub, caplog):
    shard(hub.folder)
    shutil.copy(hub.folder / SHARDS[0], hub.folder / "consolidated.safetensors")
    huggingface_hub.hf_hub_download(NAME, SHARDS[0])
    size = download_progress.in_bytes((hub.folder / SHARDS[1]).stat().st_size)
    assert download() == download()
    assert hub.fetched_weights == SHARDS
    assert re.findall(r"Downloading (\S+) of weights", caplog.text) == [size]


@pytest.mark.parametrize("file", [SINGLE_FILE, "gptq_model-4bit-32g.safetensors"])
def test_autogptq_may_have_named_the_file(file, hub):
    (hub.folder / SINGLE_FILE).rename(hub.folder / file)
    add("quantize_config.json", {"bits": 4, "group_size": 32})(hub.folder)
    assert "model.norm.weight" in StoredTensors(download()).unread
    assert hub.fetched_weights == [file]


async def test_weights_that_are_missing_offline_are_named(hub, monkeypatch):
    download_small_files(NAME, None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert f"the weights of {NAME} are not cached" in await refusal(NAME)


def pause_half_way(hub, monkeypatch, until):
    def send(write, content):
        write(content[: len(content) * 55 // 100])
        deadline = time.monotonic() + 10
        while not until() and time.monotonic() < deadline:
            time.sleep(0.01)
        write(content[len(content) * 55 // 100 :])

    hub.send_weights = send
    monkeypatch.setattr(download_progress, "POLL", 0.01)
    monkeypatch.setattr(download_progress, "LONGEST_SILENCE", 0.05)


def test_a_log_gets_lines_even_while_the_download_stalls(hub, monkeypatch, caplog, capsys):
    total = download_progress.in_bytes((hub.folder / SINGLE_FILE).stat().st_size)
    stalled = re.compile(rf"Downloaded \S+kB of {total} \(5[45]%\) at 0.00B/s")
    pause_half_way(hub, monkeypatch, lambda: stalled.search(caplog.text))
    download()
    assert stalled.search(caplog.text)
    assert f"Downloaded {total} in " in caplog.messages[-1]
    assert "\r" not in capsys.readouterr().err


def test_a_terminal_gets_a_bar_and_the_log_each_tenth(hub, monkeypatch, caplog):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(download_progress, "are_progress_bars_disabled", lambda: False)
    bar = re.compile(r"\rDownloading:  5\d%\|.*k/.*B/s")
    pause_half_way(hub, monkeypatch, lambda: bar.search(terminal.getvalue()))
    download()
    assert bar.search(terminal.getvalue())
    assert len(re.findall(r"\(5\d%\)", caplog.text)) == 1


@pytest.mark.parametrize(("level", "shown"), [(None, True), ("info", True), ("warning", False)])
def test_every_command_logs_a_download_unless_told_not_to(level, shown, hub, caplog):
    caplog.set_level(logging.NOTSET, "triolet.download")  # so that it is put back afterwards
    start_logging(level)
    download()
    assert ("of weights for" in caplog.text) == shown


async def test_a_quantization_file_that_was_left_beside_floats_is_ignored(hub):
    add("quantize_config.json", {"bits": 3})(hub.folder)
    async with triolet.open_engine(NAME) as engine:
        assert (await engine.complete("a", triolet.Sampling(max_tokens=1))).token_ids


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_mirror_that_names_a_commit_which_it_does_not_list(hub, tmp_path, is_cached):
    hub.stated_commit = "0" * 40
    if is_cached:
        folder = tmp_path / "cache/models--some--model/snapshots" / hub.stated_commit
        shutil.copytree(hub.folder, folder, ignore=lambda *_: [SINGLE_FILE])
    for _ in range(2):
        assert (download() / SINGLE_FILE).read_bytes() == (hub.folder / SINGLE_FILE).read_bytes()
    assert hub.fetched_weights == [SINGLE_FILE]
