"""Runs a small model ahead of the served one, on KV that is kept under the same block ids."""

import math
import time
from collections import deque
from collections.abc import Sequence
from statistics import median

import attrs

from triolet.arithmetic import ceil_div
from triolet.model.drafting.step_times import LIFETIME, SAMPLES
from triolet.model.runtime.interface import Draws, Runner, SamplerSettings, StepOutOfMemory
from triolet.scheduler.batch import Batch, Span
from triolet.scheduler.budget import cost_of, rows_within

# The served model draws by the same random number, but its tokens' shares lie a little to one side
# of the draft's. So an unlikely token is a sure miss, and a likely neighbour may be a hit.
LEAST_SHARE = 0.15


class DraftModel:
    """Its KV is computed only for sequences that are worth drafting for. So it keeps a count for
    each block, of the slots that it has filled, and nothing for a sequence."""

    def __init__(self, runner: Runner, vocab_size: int, free_rows: float) -> None:
        """`vocab_size` is the served model's. A pass of `free_rows` takes as long as one of 1."""
        self._runner, self._capacity = runner, runner.capacity
        self._vocab_size, self._free_rows = vocab_size, free_rows
        self._size = runner.capacity.limits.block_size
        self._filled = bytearray(runner.capacity.limits.num_blocks)
        self._passes: deque[float] = deque(maxlen=SAMPLES)  # the seconds of short ones
        self._sizes: set[int] = set()  # of those. A size's first pass is also captured
        self._idle_steps = 0
        self.context = runner.capacity.max_model_len
        self.most_rows = runner.capacity.max_num_batched_tokens

    @property
    def pass_seconds(self) -> float:
        return median(self._passes) if self._passes else 0.0

    def settings_for(self, served: SamplerSettings) -> SamplerSettings:
        own = attrs.evolve(served, logprobs=0, min_p=max(served.min_p, LEAST_SHARE))
        if self._vocab_size == self._capacity.vocab_size:
            return own
        return attrs.evolve(own, logit_bias=None, early_bias=None, allowed=None, bad_words=None)

    def begin_step(self, batch: Batch) -> None:
        """For every step: a block whose first slot it writes is about to hold other tokens."""
        self._idle_steps += 1
        if self._idle_steps == LIFETIME:  # it may have been given up for one disturbed pass
            self._passes.clear()
        for start, blocks in zip(batch.starts, batch.blocks, strict=True):
            for block in blocks[ceil_div(start, self._size) :]:
                self._filled[block] = 0

    def first_missing(self, span: Span) -> int:
        """The position from which it must compute, to guess what follows the span's one token."""
        for index, block in enumerate(span.blocks):
            if self._filled[block] < self._size:
                return min(span.start, index * self._size + self._filled[block])
        return span.start

    def seconds_for(self, start: int, rows: int) -> float:
        cost = cost_of(start, rows, self._capacity.limits.attention_cost)
        return self.pass_seconds * cost / self._free_rows

    def rows_within(self, seconds: float, start: int) -> int:
        cost = self._free_rows * (seconds / self.pass_seconds if self._passes else 1)
        return rows_within(cost, start, self._capacity.limits.attention_cost)

    def span_of(self, served: Span, start: int, tokens: Sequence[int], guesses: bool) -> Span:
        """Vocabularies may be padded to different sizes, with ids that no text has."""
        last = self._capacity.vocab_size - 1
        own = tuple([min(token, last) for token in tokens])
        blocks = served.blocks[: ceil_div(start + len(own), self._size)]
        return Span(served.sequence_id, start, own, blocks, int(guesses))

    def mark_filled(self, span: Span) -> None:
        """For a span of real tokens that the next pass has. Guesses' slots never count."""
        for index in range(span.start // self._size, len(span.blocks)):
            self._filled[span.blocks[index]] = min(self._size, span.end - index * self._size)

    def run(
        self, spans: Sequence[Span], settings: Sequence[SamplerSettings]
    ) -> list[tuple[int, float] | None]:
        """One pass. For each span that guesses: its token and that token's probability, if any."""
        began = time.perf_counter()
        try:
            self._runner.forward(Batch.of(spans))
            tokens, scores, _ = self._runner.sample(Draws(settings))()
        except StepOutOfMemory:  # the served model's step may still fit
            for span in spans:
                for block in span.blocks[span.start // self._size :]:
                    self._filled[block] = 0
            return [None for span in spans if span.logit_rows]
        if (rows := sum([len(span.tokens) for span in spans])) <= max(self._free_rows, len(spans)):
            self._passes += [time.perf_counter() - began] if rows in self._sizes else []
            self._sizes.add(rows)
        self._idle_steps = 0
        return [
            (token, math.exp(scores[row].logprob)) if 0 <= token < self._vocab_size else None
            for row, token in enumerate(tokens)
        ]
