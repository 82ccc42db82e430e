"""Steps that are run before any request, to compile, capture and measure. They write to block 0."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from triolet.arithmetic import ceil_div
from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.runtime.interface import MAX_LOGPROBS, LogitRow, SamplerSettings
from triolet.model.runtime.penalties import logit_bias
from triolet.model.runtime.runner import ModelRunner
from triolet.scheduler.batch import Batch, Span

PREFILL_SIZES = (2, 24, 96, 600)  # one for each choice of tiles on a GPU

_GREEDY = LogitRow(SamplerSettings(prompt_length=1), (0,), 1)


def _run(runner: ModelRunner, lengths: Sequence[int], logit_rows: Sequence[LogitRow]) -> None:
    spans, left = [], len(logit_rows)
    for key, length in enumerate(lengths):
        blocks = (0,) * ceil_div(length, BLOCK_SIZE)
        spans.append(Span(key, 0, (0,) * length, blocks, own := min(length, left)))
        left -= own
    runner.forward(Batch(0, tuple(spans)))
    runner.sample(logit_rows[: len(logit_rows) - left])()


def warm_up(
    runner: ModelRunner, buckets: Sequence[int] | None, check_stop: Callable[[], None]
) -> None:
    """On a CPU, where `buckets` is None, one step uses every kernel."""
    capacity, steps = runner.capacity, []
    if buckets is not None:
        most = min(capacity.max_num_batched_tokens, capacity.max_model_len)
        steps += [[min(size, most)] for size in PREFILL_SIZES]
        steps += [
            [1] * size for size in reversed(buckets)
        ]  # smaller graphs reuse larger ones' memory
    for lengths in [*steps, [1]]:
        check_stop()
        _run(runner, lengths, [_GREEDY] * len(lengths))


def run_largest_step(runner: ModelRunner) -> None:
    """As many rows as a step may have, with the sampling that needs the most memory."""
    capacity = runner.capacity
    rows, longest = capacity.max_num_batched_tokens, capacity.max_model_len
    lengths = [min(longest, rows - start) for start in range(0, rows, longest)]
    settings = SamplerSettings(
        prompt_length=1,
        temperature=1,
        top_p=0.9,
        repetition_penalty=1.1,
        prompt_tokens=np.zeros(1, np.int32),
        logprobs=MAX_LOGPROBS,
    )
    mask = np.full(ceil_div(capacity.vocab_size, 32), -1, np.int32)

    def costly_row() -> LogitRow:
        own = attrs.evolve(settings, logit_bias=logit_bias({0: 1.0}))
        return LogitRow(own, (0,), 1, mask, own.new_counts())

    logit_rows = [costly_row() for _ in range(capacity.limits.max_logit_rows)]
    _run(runner, lengths[: capacity.limits.max_num_seqs], logit_rows)
