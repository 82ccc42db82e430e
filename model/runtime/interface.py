"""What the step loop and a runner say to each other. Imports no torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet.model.runtime.penalties import NO_TOKENS, LogitBias, TokenCounts
from triolet.scheduler.batch import Batch, Limits

MAX_LOGPROBS = 20

TokenMask = NDArray[np.int32]
"""Bit `token % 32` of word `token // 32` is set if the token is allowed."""


@attrs.frozen(kw_only=True)
class SamplerSettings:
    """One sequence's sampling, validated and with every default filled in."""

    key: int = 0  # 64 bits; together with a position, it decides the random draw
    prompt_length: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no filter
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    # The prompt's distinct tokens, sorted, if there is a repetition penalty.
    prompt_tokens: NDArray[np.int32] = attrs.field(default=NO_TOKENS, eq=False)
    logit_bias: LogitBias | None = None
    min_tokens: int = 0
    early_bias: LogitBias | None = None  # in its place until then: it also forbids the stop tokens
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: int | None = None

    def new_counts(self) -> TokenCounts | None:
        """For one sequence, if it has any penalty."""
        if (
            self.repetition_penalty == 1
            and not self.presence_penalty
            and not self.frequency_penalty
        ):
            return None
        return TokenCounts(self.prompt_tokens, self.presence_penalty, self.frequency_penalty)


class LogitRow(NamedTuple):
    """What to do with one row of logits: draw the token at `position`, or score it."""

    settings: SamplerSettings
    # Everything before `position`. A position inside the prompt is scored, so there it must
    # reach one further. Borrowed for the length of the call to `sample`.
    history: Sequence[int]
    position: int
    mask: TokenMask | None = None
    counts: TokenCounts | None = None  # of the history but for drafts. Borrowed likewise.


class Sampled(NamedTuple):
    token: int  # FAILED if the row had no finite answer
    logprob: float | None = None  # before penalties, temperature and filters
    top: tuple[tuple[int, float], ...] = ()  # (token, logprob), likeliest first


@attrs.frozen(kw_only=True)
class Capacity:
    """The sizes of a loaded model, which the scheduler and every request must keep to."""

    limits: Limits
    vocab_size: int
    max_model_len: int  # fits the pool
    max_num_batched_tokens: int  # at least limits.max_num_seqs
    overlaps: bool = False  # launch a step before reading the one before it
    step_seconds: float | None = None  # keep steps about this short, by measuring them


class StepOutOfMemory(Exception):
    """A step did not fit. The runner is still usable, and the step's KV is not."""


class Runner(Protocol):
    """What the step loop runs batches on: a real model, or a test's fake.

    Used by one thread, as `forward`, `sample`, `forward`, ... Holds nothing per sequence.
    """

    @property
    def capacity(self) -> Capacity: ...

    def forward(self, batch: Batch) -> None:
        """Launch the batch. A placeholder stands for a token of the latest `sample`."""

    def sample(self, rows: Sequence[LogitRow]) -> Callable[[], Sequence[Sampled]]:
        """Launch sampling on the latest batch's logit rows. The result waits for the device."""
