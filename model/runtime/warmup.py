"""Steps that are run before any request, to compile, capture and measure. They write to block 0."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from triolet.arithmetic import ceil_div
from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.runtime.interface import (
    MAX_LOGPROBS,
    Capacity,
    Draws,
    SamplerSettings,
    logit_bias,
)
from triolet.model.runtime.runner import ModelRunner
from triolet.model.runtime.staging import buckets_up_to
from triolet.scheduler.batch import Batch, Span

_GREEDY = SamplerSettings(prompt_length=1)


def _batch(capacity: Capacity, lengths: Sequence[int]) -> Batch:
    """Every row has logits, as far as a step may."""
    spans, left = [], capacity.limits.max_logit_rows
    for key, length in enumerate(lengths):
        blocks = (0,) * ceil_div(length, BLOCK_SIZE)
        spans.append(Span(key, 0, (0,) * length, blocks, own := min(length, left)))
        left -= own
    return Batch.of(spans)


def _prompts(capacity: Capacity, rows: int) -> list[int]:
    """The fewest prompts that fill this many rows, as far as a step may."""
    longest = capacity.max_model_len
    lengths = [min(longest, rows - start) for start in range(0, rows, longest)]
    return lengths[: capacity.limits.max_num_seqs]


def every_bucket(capacity: Capacity) -> list[list[int]]:
    """The spans' lengths in a step of each bucket. The largest is first, so that the graphs of
    the others can reuse its memory."""
    mixed = [_prompts(capacity, rows) for rows in buckets_up_to(capacity.max_num_batched_tokens)]
    decoding = [[1] * rows for rows in buckets_up_to(capacity.limits.max_num_seqs)]
    return sorted([*mixed[1:], *decoding], key=sum, reverse=True)


def warm_up(
    runner: ModelRunner, steps: Sequence[Sequence[int]], check_stop: Callable[[], None]
) -> None:
    for lengths in steps:
        check_stop()
        runner.forward(_batch(runner.capacity, lengths))
        runner.sample(Draws([_GREEDY] * len(lengths)))()


def run_largest_step(runner: ModelRunner) -> None:
    """As many rows as a step may have, with the sampling that needs the most memory."""
    capacity = runner.capacity
    rows, most = capacity.max_num_batched_tokens, capacity.limits.max_num_seqs
    # Shared among all the sequences, since each may have a bias of its own.
    lengths = [min(capacity.max_model_len, (rows + index) // most) for index in range(most)]
    batch = _batch(capacity, lengths)
    costly = SamplerSettings(
        prompt_length=1, temperature=1, top_p=0.9, repetition_penalty=1.1, logprobs=MAX_LOGPROBS
    )
    settings = [attrs.evolve(costly, logit_bias=logit_bias({0: 1.0})) for _ in range(len(batch))]
    mask = np.full(ceil_div(capacity.vocab_size, 32), -1, np.int32)
    runner.forward(batch)
    runner.sample(Draws(settings, masks=dict.fromkeys(range(sum(batch.logit_rows)), mask)))()
