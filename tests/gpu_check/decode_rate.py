"""Greedy decode in Qwen3-8B's shape, as a share of what the card's memory bandwidth allows."""

import time

import torch
import trio

import triolet
from tests.gpu_check.models import QWEN3_8B, TINY, dummy_checkpoint, on_triton
from tests.gpu_check.rates import decode_rate, step_bytes
from tests.gpu_check.report import REPORT
from tests.gpu_check.timings import read_bandwidth

AIM = 0.75  # for one client


def run(rehearsal):
    config = TINY if rehearsal else QWEN3_8B
    with dummy_checkpoint(config) as folder:
        trio.run(measure, folder, config, rehearsal)
    return REPORT.figures


async def measure(folder, config, rehearsal):
    batches, prompt, steps = ((1, 3), 4, 8) if rehearsal else ((1, 4, 32, 64, 256), 128, 256)
    bandwidth = read_bandwidth()
    torch.cuda.empty_cache()
    began = time.perf_counter()
    async with triolet.open_engine(folder, load_format="dummy", **on_triton(rehearsal)) as engine:
        with REPORT.case("start") as figures:
            figures["seconds"] = round(time.perf_counter() - began, 1)
            figures["read_gb_per_second"] = round(bandwidth / 1e9, 1)
        for batch in batches:
            with REPORT.case(f"batch {batch}") as figures:
                rate = await decode_rate(engine, config, batch, prompt, steps)
                share = rate / batch * step_bytes(config, batch, prompt + steps // 2) / bandwidth
                figures |= {"tokens_per_second": round(rate, 1), "bandwidth_share": round(share, 3)}
                if batch == 1:
                    figures["meets_the_aim"] = share >= AIM
