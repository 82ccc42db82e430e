"""Every bucket's graph against the same step run eagerly, after all of them have been captured."""

import random
import time

from tests.gpu_check.models import QWEN3_8B, TINY, dummy_checkpoint, on_triton, random_prompt
from triolet.arithmetic import ceil_div
from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.checkpoint.locate import find_checkpoint
from triolet.model.options import ModelOptions
from triolet.model.runtime.loader import open_runner
from triolet.model.runtime.selfcheck import replay_error
from triolet.model.runtime.staging import buckets_up_to
from triolet.scheduler.batch import Batch, Span

LAYERS = 4  # every layer has the same graph, and more would only add up rounding errors


def batch_of(chance, config, lengths):
    free, spans = list(range(sum(ceil_div(n, BLOCK_SIZE) for n in lengths))), []
    chance.shuffle(free)
    for key, length in enumerate(lengths):
        blocks = tuple(free.pop() for _ in range(ceil_div(length, BLOCK_SIZE)))
        spans.append(Span(key, 0, tuple(random_prompt(chance, config, length)), blocks, 1))
    return Batch.of(spans)


def least_rows(most):
    """The fewest rows that each bucket takes, which leaves it the most padding."""
    return [1, *(bucket + 1 for bucket in buckets_up_to(most)[:-1])]


def steps_of(chance, capacity):
    sequences = capacity.limits.max_num_seqs
    yield from ([1] * rows for rows in least_rows(sequences))
    for rows in least_rows(capacity.max_num_batched_tokens)[1:]:
        decoding = chance.randrange(min(sequences, rows - 1))
        yield [*[1] * decoding, rows - decoding]


def run(rehearsal):
    config = TINY if rehearsal else QWEN3_8B | {"num_hidden_layers": LAYERS}
    options, chance = ModelOptions(load_format="dummy", **on_triton(rehearsal)), random.Random(0)
    began, errors = time.perf_counter(), {}
    with (
        dummy_checkpoint(config) as folder,
        open_runner(find_checkpoint(folder, options), options, lambda: None) as runner,
    ):
        start_seconds = time.perf_counter() - began
        for lengths in steps_of(chance, runner.capacity):
            name = f"{sum(lengths)} rows of {len(lengths)} sequences"
            errors[name] = replay_error(runner, batch_of(chance, config, lengths))
    wrong = {name: error for name, error in errors.items() if not error <= 1}
    assert not wrong, f"graphs differ from eager steps, by these shares of the tolerance: {wrong}"
    worst = max(errors.values())
    return {"steps": len(errors), "worst_share_of_tolerance": worst, "start_seconds": start_seconds}
