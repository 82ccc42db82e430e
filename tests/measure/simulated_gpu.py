"""How busy the host keeps a simulated H100, and what the host can do if the model costs nothing.

python -m tests.measure.simulated_gpu [busy|free]

The real server, runner and Triton launches, with SmolLM2's tokenizer. 256 clients in another
process send 30 to 430 tokens and ask for 20 to 380. Of the free model they ask for 600 to 1,000,
so that the cost of a token is not hidden by that of a request.
"""

import itertools
import json
import statistics
import sys
import tempfile

import torch
import trio
from transformers import AutoTokenizer

import triolet
from tests.support.checkpoints import REAL_MODEL
from tests.support.simulated_gpu import OPTIONS, SimulatedGpu, save_config
from triolet.server.cli.process import tune_interpreter

CLIENTS, WARM_UP = 256, 4
SECONDS, ROUNDS = 6, 3
PARTS = sys.argv[1:] or ["busy", "free"]
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.5}
SAMPLED = {"temperature": 0.8, "top_p": 0.9} | PENALTIES
FREE_MODEL = {"plain": (False, {}), "streamed": (True, {}), "penalised": (False, PENALTIES)}

_seeds = itertools.count()


async def run_load(url, seconds, stream, fields, output):
    flags = {"clients": CLIENTS, "seconds": seconds, "warm-up": WARM_UP, "vocab-size": 49152}
    flags |= {"output": output, "fields": json.dumps(fields), "seed": next(_seeds)}
    command = [sys.executable, "-m", "tests.support.load", url]
    command += ["--stream" if stream else "--no-stream", *(f"--{k}={v}" for k, v in flags.items())]
    return json.loads((await trio.run_process(command, capture_stdout=True)).stdout)


async def busy_share(gpu, url, seconds):
    gpu.takes_time = True
    load = await run_load(url, seconds, True, SAMPLED, "20-380")
    steps = [step for step in gpu.steps if load["window"][0] < step.launched_at < load["window"][1]]
    _, *columns = zip(*steps, strict=True)
    device, unpadded, sequences, mixed, host = map(statistics.mean, columns)
    each = seconds / len(steps)
    print(
        f"Busy {device / each:.1%} ({unpadded / each:.1%} without padding): a step of "
        f"{sequences:.0f} sequences every {1000 * each:.1f} ms, {mixed:.0%} of them mixed, "
        f"{1000 * host:.2f} ms on the step thread. {load['tokens_per_second']:.0f} tokens/s; first "
        f"token {load['first_token_ms']['median']:.0f} ms; chunks {load['gap_ms']['median']:.0f} "
        f"ms apart (p99 {load['gap_ms']['p99']:.0f})"
    )


async def free_model(gpu, url, seconds):
    gpu.takes_time, rates = False, {name: [] for name in FREE_MODEL}
    for _, (name, asked) in itertools.product(range(ROUNDS), FREE_MODEL.items()):
        load = await run_load(url, seconds, *asked, "600-1000")
        rates[name].append(load["tokens_per_second"])
    for name, own in rates.items():
        ratio = statistics.median(own) / statistics.median(rates["plain"])
        figures = ", ".join(f"{rate:.0f}" for rate in own)
        print(f"A model that costs nothing, {name}: {figures} tokens/s; {ratio:.2f} of plain")


async def main(folder, seconds):
    torch.set_num_threads(1)
    gpu = SimulatedGpu()
    async with (
        triolet.open_engine(folder, kv_cache_tokens=300_000, **OPTIONS) as engine,
        trio.open_nursery() as nursery,
    ):
        tune_interpreter()
        address = await nursery.start(
            lambda task_status: triolet.serve(engine, port=0, task_status=task_status)
        )
        for _ in range(ROUNDS if "busy" in PARTS else 0):
            await busy_share(gpu, address.url, 2 * seconds)
        if "free" in PARTS:
            await free_model(gpu, address.url, seconds)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        AutoTokenizer.from_pretrained(REAL_MODEL).save_pretrained(folder)
        trio.run(main, save_config(folder, vocab_size=49152), SECONDS)
