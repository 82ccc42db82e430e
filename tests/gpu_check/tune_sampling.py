"""The sampling kernel's time by tile and warps, beside the plain torch that it replaces."""

import time
from functools import partial

import torch

from tests.gpu_check.models import QWEN3_8B, TINY, device_of
from tests.support.kernel_cases import history_of, plan_of
from triolet.kernels import plain_sampling
from triolet.kernels.gpu.sampling import WARPS, WIDEST_TILE, Sampler
from triolet.kernels.interface import History, Samples

CONTEXT = 1024
SETTINGS = {
    "greedy": {},
    "top_p": {"temperature": 1, "top_p": 0.9, "uniform": 0.5},
    "everything": {"temperature": 1, "top_p": 0.9, "top_k": 40, "uniform": 0.5, "logprobs": 20}
    | {"repetition": 1.1, "seen_end": CONTEXT},
}


def microseconds(call, rehearsal):
    """Sampling is never in a graph, so its launch counts."""
    finish, repeats = (lambda: None, 1) if rehearsal else (torch.cuda.synchronize, 10)
    call()
    finish()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    finish()
    return round(1e6 * (time.perf_counter() - began) / repeats)


def run(rehearsal):
    device, size = device_of(rehearsal), (TINY if rehearsal else QWEN3_8B)["vocab_size"]
    shapes = [(WIDEST_TILE, WARPS), *[(2048, 8), (4096, 32), (8192, 32)] * (not rehearsal)]
    samplers = {f"tile {tile}, {warps} warps": Sampler(tile, warps) for tile, warps in shapes}
    on_host = history_of(torch.randint(size, (CONTEXT,)).tolist())
    history, figures = History(on_host.tokens.to(device), on_host.tables.to(device)), {}
    for rows in (1,) if rehearsal else (1, 32, 256):
        logits, scores = 3 * torch.randn(rows, size, device=device), torch.zeros(rows, 21)
        out = Samples(scores.int().to(device), scores.to(device), scores[:, 0].int().to(device))
        for name, settings in SETTINGS.items():
            arguments = out, logits, plan_of(rows, **settings), history
            figures[f"{rows} rows, {name}"] = {
                label: microseconds(partial(sample, *arguments), rehearsal)
                for label, sample in (samplers | {"torch": plain_sampling.sample}).items()
            }
    return {"default": next(iter(samplers)), "microseconds": figures}
