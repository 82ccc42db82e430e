"""The step loop under torch's sync debug mode, in which a call that waits for the device raises.

Waiting on an event is allowed, and is the only way in which the loop should wait.
"""

import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import trio

import triolet
from tests.gpu_check.models import on_triton
from tests.gpu_check.report import REPORT
from tests.support.families import save_family
from tests.support.oracle import complete_together, random_prompts

ITSELF = "itself"
ENGINES = {
    "dense": ("llama3", {}),
    "experts": ("qwen3_moe", {}),
    "eager": ("llama3", {"enforce_eager": True}),
    "drafts": ("llama3", {"speculative": "ngram"}),
    "draft model": ("llama3", {"speculative_model": ITSELF}),
    "quantized": ("llama3", {"quantization": "int4"}),
}
NEWER_ENGINES = {
    "states": ("qwen3_5_moe", {}),
    "states, eager": ("qwen3_5_moe", {"enforce_eager": True}),
    "windows and sinks, int8": ("gpt_oss", {"kv_cache_dtype": "int8"}),
    "latents, fp8": ("deepseek_v3", {"kv_cache_dtype": "fp8"}),
    "shared KV": ("gemma4", {}),
}
REQUESTS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1},
    {"top_k": 20, "min_p": 0.05, "frequency_penalty": 0.3, "presence_penalty": 0.2},
    {"logit_bias": {5: 3.0}, "logprobs": 3, "prompt_logprobs": 1},
]
GRAMMAR = {"structured_outputs": {"regex": "[a-z]{200}"}}


@contextmanager
def forbidding_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):  # or the check could not fail
            torch.ones(1, device="cuda").item()
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


async def exercise(engine, rehearsal):
    """Chunks, mixed steps, every kind of sampling, a request that leaves, and a pool too small."""
    requests = REQUESTS + [GRAMMAR] * bool(find_spec("llguidance"))
    max_tokens, lengths = (3, [3, 9, 2, 5, 1]) if rehearsal else (60, [50, 9, 64, 33, 1])
    samplings = [triolet.Sampling(max_tokens=max_tokens, seed=1, **each) for each in requests]
    prompts = random_prompts(lengths[: len(requests)])
    prompts[0] = prompts[0][:5] * (lengths[0] // 5 + 1)  # something to draft from
    async with engine.generate([7], triolet.Sampling(ignore_eos=True)) as generation:
        await anext(generation)
    await complete_together(engine, prompts, samplings)
    for prompt, sampling in zip(prompts, samplings, strict=True):
        await engine.complete(prompt, sampling)
    now = engine.statistics()
    counts = {"tokens": now.generated_tokens, "preemptions": now.preemptions}
    return counts | {"drafts": now.draft_tokens, "grammar": GRAMMAR in requests}


async def check(folder, options, rehearsal):
    sizes = {"max_model_len": 128, "kv_cache_tokens": 256}
    sizes |= {"max_num_seqs": 8, "max_num_batched_tokens": 48}
    options = {key: folder if value == ITSELF else value for key, value in options.items()}
    async with triolet.open_engine(folder, **sizes | on_triton(rehearsal) | options) as engine:
        if rehearsal:  # a CPU has no such mode
            return await exercise(engine, rehearsal)
        with forbidding_syncs():
            return await exercise(engine, rehearsal)


def run(rehearsal):
    return _run({"drafts": ENGINES["drafts"]} if rehearsal else ENGINES, rehearsal)


def newer(rehearsal):
    name = "latents, fp8"
    return _run({name: NEWER_ENGINES[name]} if rehearsal else NEWER_ENGINES, rehearsal)


def _run(engines, rehearsal):
    for name, (family, options) in engines.items():
        with REPORT.case(name) as figures, tempfile.TemporaryDirectory() as folder:
            figures |= trio.run(check, save_family(Path(folder), family), options, rehearsal)
    return REPORT.figures
