"""Turns each row's settings and history into the arrays of a `SamplePlan`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from triolet.kernels.interface import SamplePlan
from triolet.model.step import LogitRow, SamplerSettings, TokenMask

_NO_MASKS = np.zeros((0, 0), np.int32)
_WORD = 2**64 - 1


def uniform(key: int, position: int) -> float:
    """SplitMix64 at an offset: a draw depends on the key and the position, and nothing else."""
    state = (key + (position + 1) * 0x9E3779B97F4A7C15) & _WORD
    state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _WORD
    return ((state ^ state >> 31) >> 40) / 2**24  # as many bits as a float32 holds


def plan_sampling(rows: Sequence[LogitRow]) -> SamplePlan:
    floats: list[float] = []
    integers: list[int] = []
    masks: list[TokenMask] = []
    edit_starts, edit_tokens = [0], list[int]()
    penalties, shifts = list[float](), list[float]()
    for row in rows:
        settings, position = row.settings, row.position
        if position < settings.prompt_length:
            floats += (0.0, 1.0, 0.0, 0.0)
            integers += (0, row.history[position], _count(settings.prompt_logprobs), -1)
        else:
            draw = uniform(settings.key, position) if settings.temperature else 0.0
            mask_index = -1 if row.mask is None else len(masks)
            floats += (settings.temperature, settings.top_p, settings.min_p, draw)
            integers += (settings.top_k, -1, _count(settings.logprobs), mask_index)
            if row.mask is not None:
                masks.append(row.mask)
            if _has_edits(settings):
                repeated, shift_of = _edits(row)
                tokens = repeated.union(shift_of)
                edit_tokens += tokens
                penalties += [settings.repetition_penalty if t in repeated else 1 for t in tokens]
                shifts += [shift_of.get(token, 0.0) for token in tokens]
        edit_starts.append(len(edit_tokens))
    temperature, top_p, min_p, draws = np.array(floats, np.float32).reshape(-1, 4).T.copy()
    top_k, forced, logprobs, mask_indices = np.array(integers, np.int32).reshape(-1, 4).T.copy()
    return SamplePlan(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        uniform=draws,
        forced=forced,
        logprobs=logprobs,
        mask_index=mask_indices,
        masks=np.stack(masks) if masks else _NO_MASKS,
        edit_starts=np.array(edit_starts, np.int32),
        edit_tokens=np.array(edit_tokens, np.int32),
        edit_penalties=np.array(penalties, np.float32),
        edit_shifts=np.array(shifts, np.float32),
    )


def _count(alternatives: int | None) -> int:
    return -1 if alternatives is None else alternatives


def _has_edits(settings: SamplerSettings) -> bool:
    return bool(
        settings.repetition_penalty != 1
        or settings.presence_penalty
        or settings.frequency_penalty
        or settings.logit_bias
        or settings.min_tokens
    )


def _edits(row: LogitRow) -> tuple[set[int], dict[int, float]]:
    """The tokens under the repetition penalty, and what to add to each token's logit."""
    settings = row.settings
    # The repetition penalty counts the prompt, as in transformers; OpenAI's two do not.
    repeated = set(row.history[: row.position] if settings.repetition_penalty != 1 else ())
    shift_of = dict(settings.logit_bias)
    if settings.presence_penalty or settings.frequency_penalty:
        for token, count in Counter(row.history[settings.prompt_length : row.position]).items():
            penalty = settings.presence_penalty + count * settings.frequency_penalty
            shift_of[token] = shift_of.get(token, 0.0) - penalty
    if row.position - settings.prompt_length < settings.min_tokens:
        shift_of |= dict.fromkeys(settings.stop_ids, -np.inf)
    return repeated, shift_of
