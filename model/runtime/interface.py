"""What the step loop and a runner say to each other. Imports no torch."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from triolet.arithmetic import round_up
from triolet.scheduler.batch import Batch, Limits

MAX_LOGPROBS = 20
MAX_BAD_WORD_TOKENS = 32

TokenMask = NDArray[np.int32]
"""Bit `token % 32` of word `token // 32` is set if the token is allowed."""

Vectors = NDArray[np.float32]


@attrs.frozen(eq=False)
class LogitBias:
    """Built once, and shared by every sequence of a request."""

    tokens: NDArray[np.int32]
    values: NDArray[np.float32]


def logit_bias(values: Mapping[int, float], forbidden: Iterable[int] = ()) -> LogitBias | None:
    if not (merged := {**values, **dict.fromkeys(forbidden, -np.inf)}):
        return None
    return LogitBias(np.fromiter(merged, np.int32), np.fromiter(merged.values(), np.float32))


@attrs.frozen(eq=False)
class AllowedTokens:
    """Built once, likewise."""

    mask: TokenMask


def allowed_tokens(tokens: Sequence[int], vocab_size: int) -> AllowedTokens | None:
    if not tokens:
        return None
    bits = np.zeros(round_up(vocab_size, 32), np.bool_)
    bits[np.array(tokens)] = True
    return AllowedTokens(np.packbits(bits, bitorder="little").view(np.int32))


@attrs.frozen(eq=False)
class BadWords:
    """Built once, likewise. The kernels match them, since a step may not know its latest token."""

    tokens: NDArray[np.int32]  # a row for each word: from its last token back, and then -1


def bad_words(words: Collection[Sequence[int]]) -> BadWords | None:
    tokens = np.full((len(words), MAX_BAD_WORD_TOKENS), -1, np.int32)
    for row, word in zip(tokens, words, strict=True):
        row[: len(word)] = word[::-1]
    return BadWords(tokens) if words else None


@attrs.frozen(kw_only=True, eq=False)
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
    logit_bias: LogitBias | None = None
    min_tokens: int = 0
    early_bias: LogitBias | None = None  # in its place until then: it also forbids the stop tokens
    allowed: AllowedTokens | None = None
    bad_words: BadWords | None = None
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: int | None = None


class Draws(NamedTuple):
    """What to do with a step's logit rows."""

    settings: Sequence[SamplerSettings]  # for each span
    # By logit row, for the few that have one:
    scored: Mapping[int, int] = {}  # the prompt's next token, which is scored in place of a draw
    masks: Mapping[int, TokenMask] = {}


class Score(NamedTuple):
    token: int
    logprob: float  # before penalties, temperature and filters
    top: tuple[tuple[int, float], ...]  # (token, logprob), likeliest first
    rank: int = 1  # how many tokens are at least as likely


class Sampled(NamedTuple):
    """A step's results, by logit row."""

    tokens: Sequence[int] = ()  # FAILED or DEAD_END where a row had no answer
    scores: Mapping[int, Score] = {}  # of the rows that asked for one
    vectors: Vectors | None = None  # from a model that pools


@attrs.frozen(kw_only=True)
class Capacity:
    """The sizes of a loaded model, which the scheduler and every request must keep to."""

    limits: Limits
    vocab_size: int
    max_model_len: int  # fits the pool
    max_num_batched_tokens: int  # at least limits.max_num_seqs
    overlaps: bool = False  # launch a step before reading the one before it
    step_seconds: float | None = None  # keep steps about this short, by measuring them
    vector_size: int = 0  # of a model that pools
    generates: bool = True


@attrs.frozen
class Sharing:
    """The other models of one server. Those with a KV pool split what all the weights leave."""

    pools: int = 1
    pools_to_come: int = 1  # this model's own included
    weights_to_come: int = 0  # in bytes; those of models that are loaded later


class StepOutOfMemory(Exception):
    """A step did not fit. The runner is still usable, and the step's KV is not."""


class Runner(Protocol):
    """What the step loop runs batches on: a real model, or a test's fake.

    Used by one thread, as `forward`, `sample`, `forward`, ... Holds nothing per sequence.
    """

    @property
    def capacity(self) -> Capacity: ...

    @property
    def draft(self) -> "Runner | None":
        """That of a draft model, with as many blocks as this one."""

    def forward(self, batch: Batch) -> None:
        """Launch the batch. A placeholder stands for a token of the latest `sample`."""

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        """Launch sampling on the latest batch's logit rows. The result waits for the device."""
