"""`make gpu-check`: the GPU's tests, an abort storm and timings, offline, on made-up weights.

Without a GPU it rehearses all of that at a tiny shape in Triton's interpreter, and its figures
mean nothing. It needs torch, Triton, transformers, attrs, safetensors, pytest, hypothesis and Trio.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import trio

import triolet

HAS_GPU = torch.cuda.is_available()
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
TINY = QWEN3_8B | {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
CONFIG = QWEN3_8B if HAS_GPU else TINY
BATCHES, PROMPT, STEPS, ABORTS = ((1, 32, 256), 128, 256, 3000) if HAS_GPU else ((1, 3), 4, 4, 12)
TESTS_SECONDS = 200


def prompt_of(chance, length):
    return chance.choices(range(CONFIG["vocab_size"]), k=length)


def run_tests():
    """Without the project's pytest settings, which need plug-ins."""
    command = [sys.executable, "-m", "pytest", "-q", "-c", os.devnull, "--rootdir=."]
    command += ["-p", "no:cacheprovider", "--import-mode=importlib"]
    command += ["tests/kernels/test_against_plain.py", "-k"]
    command += ["triton-bfloat16 or (triton and alone)" if HAS_GPU else "triton and norm"]
    try:
        return subprocess.run(command, timeout=TESTS_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"The tests did not end within {TESTS_SECONDS} s.")
        return False


async def abort_storm(engine):
    chance = random.Random(0)
    probe = prompt_of(chance, 5), triolet.Sampling(max_tokens=STEPS // 2, temperature=0)
    before, slots = await engine.complete(*probe), trio.CapacityLimiter(2 * BATCHES[-1])

    async def leave():
        prompt = prompt_of(chance, chance.randint(1, 8 * PROMPT))
        async with slots:
            with trio.move_on_after(chance.random()):
                await engine.complete(prompt, triolet.Sampling(top_p=0.9, top_k=20))

    async with trio.open_nursery() as nursery:
        for _ in range(ABORTS):
            nursery.start_soon(leave)
    now = engine.statistics()
    assert (now.running, now.waiting, now.kv_blocks_used) == (0, 0, 0), now
    assert (await engine.complete(*probe)).token_ids == before.token_ids
    print(f"{ABORTS} aborts: nothing is held, and a reply is as it was before them")


async def decode_rate(engine, batch):
    """Tokens a second, from when the last request starts to decode until the first one ends."""
    chance, sampling = random.Random(batch), triolet.Sampling(max_tokens=STEPS, temperature=0)
    firsts, lasts = [], []

    def now():
        return time.perf_counter(), engine.statistics().generated_tokens

    async def ask():
        async with engine.generate(prompt_of(chance, PROMPT), sampling) as generation:
            await anext(generation)
            firsts.append(now())
            async for _ in generation:
                pass
            lasts.append(now())

    async with trio.open_nursery() as nursery:
        for _ in range(batch):
            nursery.start_soon(ask)
    return (lasts[0][1] - firsts[-1][1]) / (lasts[0][0] - firsts[-1][0])


async def run_engine(folder):
    from tests.gpu_check.timings import read_bandwidth
    from triolet.model.networks.families import describe
    from triolet.model.networks.shard import Shard
    from triolet.model.runtime import machine, sizing

    if not HAS_GPU:  # a card would give its own figure, with no psutil
        machine.available_memory = lambda: 2**32
    arch, bandwidth, began = describe(CONFIG), read_bandwidth(), time.perf_counter()
    weights = 2 * (arch.layer_parameters + arch.vocab_size * arch.hidden_size)
    context = sizing.token_bytes(Shard(arch), 2) * (PROMPT + STEPS // 2)
    async with triolet.open_engine(folder, load_format="dummy", kernels="triton") as engine:
        print(f"Started, with its checks, in {time.perf_counter() - began:.0f} s")
        for batch in BATCHES:
            rate = await decode_rate(engine, batch)
            limit = batch * bandwidth / (weights + batch * context)
            share = f"{rate / limit:.0%} of the limit at {bandwidth / 1e9:.0f} GB/s"
            print(f"Decode at batch {batch}: {rate:.0f} tokens/s, {share}")
        await abort_storm(engine)


def main():
    if not HAS_GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ["HF_HUB_OFFLINE"] = "1"
    from tests.gpu_check.timings import time_attention

    print(torch.cuda.get_device_name() if HAS_GPU else "No GPU: a rehearsal in the interpreter")
    passed = run_tests()
    time_attention(CONFIG, BATCHES, 8 * PROMPT)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        trio.run(run_engine, folder)
    sys.exit(0 if passed else "The kernel tests failed.")


main()
