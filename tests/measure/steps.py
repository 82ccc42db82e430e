"""The time of one step on the CPU kernels, and each kernel's share of it.

python -m tests.measure.steps MODEL [int8|int4]
"""

import collections
import sys
import time
from functools import partial

from triolet.kernels.cpu.pool import Pool, Program
from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.checkpoint.locate import find_checkpoint
from triolet.model.options import ModelOptions
from triolet.model.runtime.loader import fetch_weights, open_runner
from triolet.scheduler.batch import Batch, Span

# Sequences, rows of each, and tokens before them.
STEPS = [(1, 1, 96), (1, 2, 96), (1, 4, 96), (1, 8, 96), (16, 1, 96), (1, 96, 0), (1, 96, 928)]
STEPS += [(1, 1, 4000), (1, 48, 4000)]


def best_ms(run):
    def timed():
        began = time.perf_counter()
        run()
        return time.perf_counter() - began

    return 1000 * min(timed() for _ in range(9))


def batch_of(sequences, rows, start):
    count, logit_rows = -(-(start + rows) // BLOCK_SIZE), rows if rows < 12 else 1
    tables = [tuple(range(key * count, (key + 1) * count)) for key in range(sequences)]
    spans = (
        Span(key, start, tuple(range(rows)), tables[key], logit_rows) for key in range(sequences)
    )
    return Batch.of(spans)


def main(name, quantization=None):
    programs, run = [], Pool.run
    Pool.run = lambda pool, program: programs.append(program) or run(pool, program)
    options = ModelOptions(quantization=quantization, device="cpu", max_model_len=4096)
    fetch_weights(checkpoint := find_checkpoint(name, options), options)
    with open_runner(checkpoint, options, lambda: None) as runner:
        for cache in runner.executor._caches:
            cache.data[:, :300].zero_()  # or every untouched page would be the same one
        for step in STEPS:
            whole = best_ms(partial(runner.forward, batch_of(*step)))
            by_kernel = collections.defaultdict(list)
            for operation in (each for program in programs[-2:] for each in program._operations):
                by_kernel[operation.function.__qualname__.split("_")[1]].append(operation)
            alone = partial(run, runner.executor.model.kernels._pool)
            times = {key: best_ms(partial(alone, Program(own))) for key, own in by_kernel.items()}
            shares = ", ".join(f"{key} {ms:.1f}" for key, ms in times.items() if ms >= 0.05)
            print("{} x {} rows after {}: {:.1f} ms ({})".format(*step, whole, shares))


if __name__ == "__main__":
    main(*sys.argv[1:])
