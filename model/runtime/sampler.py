"""Turns a step's `Draws` into a `SamplePlan`. The work for a row is copying its settings."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import ArrayLike, NDArray

from triolet.kernels.interface import BAD_WORD_TOKENS, ROW_PLAN, SamplePlan
from triolet.model.runtime.interface import (
    AllowedTokens,
    BadWords,
    Draws,
    LogitBias,
    SamplerSettings,
    TokenMask,
)

_NO_MASKS = np.zeros((0, 0), np.int32)
_NO_BIAS = LogitBias(np.zeros(0, np.int32), np.zeros(0, np.float32))
_NO_WORDS = np.zeros((0, BAD_WORD_TOKENS), np.int32)
_NEVER = 2**31 - 1  # a `seen_start` for a row with no penalty


def uniforms(keys: Sequence[int], positions: ArrayLike) -> NDArray[np.float32]:
    """SplitMix64 at an offset: a draw depends on its key and its position, and nothing else."""
    word = np.uint64
    state = np.array(keys, word) + (np.array(positions, word) + word(1)) * word(0x9E3779B97F4A7C15)
    state = (state ^ state >> word(30)) * word(0xBF58476D1CE4E5B9)
    state = (state ^ state >> word(27)) * word(0x94D049BB133111EB)
    top = (state ^ state >> word(31)) >> word(40)  # as many bits as a float32 holds
    return top.astype(np.float32) / np.float32(2**24)


def _packed(settings: SamplerSettings) -> bytes:
    """The row's plan, but for what changes from step to step."""
    # The repetition penalty counts the prompt, as in transformers; OpenAI's two do not.
    seen_start = _NEVER
    if settings.repetition_penalty != 1:
        seen_start = 0
    elif settings.presence_penalty or settings.frequency_penalty:
        seen_start = settings.prompt_length
    fields = {
        "temperature": settings.temperature,
        "top_k": settings.top_k,
        "top_p": settings.top_p,
        "min_p": settings.min_p,
        "logprobs": -1 if settings.logprobs is None else settings.logprobs,
        "repetition": settings.repetition_penalty,
        "presence": settings.presence_penalty,
        "frequency": settings.frequency_penalty,
        "seen_start": seen_start,
        "prompt_length": settings.prompt_length,
    }
    with np.errstate(over="ignore"):  # a huge setting becomes infinite
        return np.array(tuple(fields.get(f, -1) for f in ROW_PLAN.names or ()), ROW_PLAN).tobytes()


class SamplePlanner:
    def __init__(self) -> None:
        # Of the latest step alone, so a sequence that leaves needs no release.
        self._packed: dict[SamplerSettings, bytes] = {}

    def plan(
        self, draws: Draws, counts: Sequence[int], positions: NDArray[np.int_], tables: ArrayLike
    ) -> SamplePlan:
        """Each span has `counts` logit rows. For each of those rows, `positions` is that of the
        token that it draws, and `tables` is where its block table starts."""
        settings = draws.settings
        if counts.count(1) != len(counts):
            settings = [s for s, count in zip(settings, counts, strict=True) for _ in range(count)]
        known = self._packed
        self._packed = {each: known.get(each) or _packed(each) for each in set(settings)}
        rows = np.frombuffer(bytearray().join(map(self._packed.__getitem__, settings)), ROW_PLAN)
        rows["seen_end"], rows["table_start"] = positions, tables
        if rows["temperature"].any():
            rows["uniform"] = uniforms([each.key for each in settings], positions)
        if draws.masks:
            rows["mask"][list(draws.masks)] = range(len(draws.masks))
        for row, token in draws.scored.items():
            own, top = rows[row], settings[row].prompt_logprobs
            own["forced"], own["logprobs"], own["seen_end"] = token, -1 if top is None else top, 0
        biases: dict[LogitBias, int] = {}
        for row, each in enumerate(settings):
            if (each.logit_bias or each.early_bias) and row not in draws.scored:
                is_early = positions[row] - each.prompt_length < each.min_tokens
                if bias := each.early_bias if is_early else each.logit_bias:
                    rows["bias"][row] = biases.setdefault(bias, len(biases))
        masks, words = list(draws.masks.values()), _NO_WORDS
        if any(map(attrgetter("allowed"), self._packed)):
            _add_allowed(rows, settings, masks)
        if any(map(attrgetter("bad_words"), self._packed)):
            words = _add_bad_words(rows, settings)
        return SamplePlan(
            rows=rows,
            masks=np.stack(masks) if masks else _NO_MASKS,
            bias_starts=np.cumsum([0, *(len(bias.tokens) for bias in biases)], dtype=np.int32),
            bias_tokens=np.concatenate([bias.tokens for bias in (_NO_BIAS, *biases)]),
            bias_values=np.concatenate([bias.values for bias in (_NO_BIAS, *biases)]),
            bad_words=words,
        )


def _drawn(rows: NDArray[np.void]) -> list[int]:
    """The rows that do not score a token of the prompt."""
    return np.flatnonzero(rows["forced"] < 0).tolist()


def _add_allowed(
    rows: NDArray[np.void], settings: Sequence[SamplerSettings], masks: list[TokenMask]
) -> None:
    """A request's rows share one mask, unless they have a grammar's to narrow."""
    places: dict[AllowedTokens, int] = {}
    for row in _drawn(rows):
        if (allowed := settings[row].allowed) is None:
            continue
        if (own := rows["mask"][row]) >= 0:
            masks[own] = masks[own] & allowed.mask
            continue
        if allowed not in places:
            places[allowed] = len(masks)
            masks.append(allowed.mask)
        rows["mask"][row] = places[allowed]


def _add_bad_words(
    rows: NDArray[np.void], settings: Sequence[SamplerSettings]
) -> NDArray[np.int32]:
    places: dict[BadWords, tuple[int, int]] = {}
    count = 0
    for row in _drawn(rows):
        if (words := settings[row].bad_words) is None:
            continue
        if words not in places:
            places[words] = count, count + len(words.tokens)
            count += len(words.tokens)
        rows["words_start"][row], rows["words_end"][row] = places[words]
    return np.concatenate([_NO_WORDS, *(words.tokens for words in places)])
