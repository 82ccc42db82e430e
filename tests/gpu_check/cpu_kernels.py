"""The CPU kernels on more and more of this machine's cores: their rates, and the same bits."""

import os
import random
import time
import timeit

import torch
import trio

import triolet
from tests.gpu_check.models import QWEN3_8B, TINY, dummy_checkpoint, random_prompt
from tests.gpu_check.rates import decode_rate, step_bytes
from tests.gpu_check.report import REPORT

QWEN3_600M = QWEN3_8B | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "tie_word_embeddings": True,
}
# Made-up weights repeat themselves, so drafts would flatter the rates.
OPTIONS = {"kernels": "cpu", "load_format": "dummy", "max_model_len": 1024, "speculative": "off"}
SHORT_PROMPT = 4


def run(rehearsal):
    cores, config, first = len(os.sched_getaffinity(0)), TINY if rehearsal else QWEN3_600M, {}
    fewer = sorted({max(1, cores // share) for share in (2, 4, 8)} - {cores}, reverse=True)
    runs = [(cores, None), (cores, "int8"), (cores, "int4"), *((count, None) for count in fewer)]
    with dummy_checkpoint(config) as folder:
        for threads, quantization in runs:
            with REPORT.case(f"{threads} threads, {quantization or 'bfloat16'}") as figures:
                os.environ["OMP_NUM_THREADS"] = str(threads)
                bits = trio.run(measure, figures, folder, config, quantization, rehearsal)
                if quantization is None:
                    read = figures["decode_1"] * step_bytes(config, 1, SHORT_PROMPT)
                    figures["bandwidth_share"] = round(read / bandwidth(threads, rehearsal), 3)
                assert bits == first.setdefault(quantization, bits), "threads changed a reply"
    return REPORT.figures


async def measure(figures, folder, config, quantization, rehearsal):
    """Rates in tokens a second. Returns a reply's logprobs."""
    prompt = random_prompt(random.Random(0), config, 40 if rehearsal else 512)
    sampling = triolet.Sampling(max_tokens=4, seed=1, logprobs=3, ignore_eos=True)
    async with triolet.open_engine(folder, quantization=quantization, **OPTIONS) as engine:
        for batch in (1, 16):
            rate = await decode_rate(engine, config, batch, SHORT_PROMPT, 400 if rehearsal else 32)
            figures[f"decode_{batch}"] = round(rate, 1)
        began = time.perf_counter()
        await engine.complete(prompt, triolet.Sampling(max_tokens=1))
        figures["prefill"] = round(len(prompt) / (time.perf_counter() - began), 1)
        return (await engine.complete(prompt, sampling)).logprobs


def bandwidth(threads, rehearsal):
    """Bytes a second that torch reads with as many threads."""
    torch.set_num_threads(threads)
    block = torch.ones(2**20 if rehearsal else 2**29)
    return block.nbytes / min(timeit.repeat(block.sum, number=1, repeat=5))
