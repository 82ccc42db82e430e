"""Turns each row's settings and history into the arrays of a `SamplePlan`."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from triolet.kernels.interface import SamplePlan
from triolet.model.step import LogitRow, TokenMask

_NO_MASKS = np.zeros((0, 0), np.int32)
_USUAL_FIELDS = attrgetter("key", "temperature", "top_k", "top_p", "min_p")


def uniforms(keys: Sequence[int], positions: Sequence[int]) -> NDArray[np.float32]:
    """SplitMix64 at an offset: a draw depends on its key and its position, and nothing else."""
    word = np.uint64
    state = np.array(keys, word) + (np.array(positions, word) + word(1)) * word(0x9E3779B97F4A7C15)
    state = (state ^ state >> word(30)) * word(0xBF58476D1CE4E5B9)
    state = (state ^ state >> word(27)) * word(0x94D049BB133111EB)
    top = (state ^ state >> word(31)) >> word(40)  # as many bits as a float32 holds
    return top.astype(np.float32) / np.float32(2**24)


def plan_sampling(rows: Sequence[LogitRow]) -> SamplePlan:
    everyone, _, positions, _ = zip(*rows, strict=True)
    keys, temperature, top_k, top_p, min_p = zip(*map(_USUAL_FIELDS, everyone), strict=True)
    forced, logprobs, mask_index = np.full((3, len(rows)), -1, np.int32)
    edit_counts = np.zeros(1 + len(rows), np.int32)
    masks: list[TokenMask] = []
    edit_tokens, penalties, shifts = list[int](), list[float](), list[float]()
    for index, (settings, history, position, mask) in enumerate(rows):
        if position < settings.prompt_length:
            forced[index] = history[position]
            if settings.prompt_logprobs is not None:
                logprobs[index] = settings.prompt_logprobs
            continue
        if settings.logprobs is not None:
            logprobs[index] = settings.logprobs
        if mask is not None:
            mask_index[index] = len(masks)
            masks.append(mask)
        if settings.has_edits:
            repeated, shift_of = _edits(rows[index])
            tokens = repeated.union(shift_of)
            edit_tokens += tokens
            edit_counts[1 + index] = len(tokens)
            penalties += [settings.repetition_penalty if t in repeated else 1 for t in tokens]
            shifts += [shift_of.get(token, 0.0) for token in tokens]
    return SamplePlan(
        temperature=np.array(temperature, np.float32),
        top_k=np.array(top_k, np.int32),
        top_p=np.array(top_p, np.float32),
        min_p=np.array(min_p, np.float32),
        uniform=uniforms(keys, positions),
        forced=forced,
        logprobs=logprobs,
        mask_index=mask_index,
        masks=np.stack(masks) if masks else _NO_MASKS,
        edit_starts=edit_counts.cumsum(dtype=np.int32),
        edit_tokens=np.array(edit_tokens, np.int32),
        edit_penalties=np.array(penalties, np.float32),
        edit_shifts=np.array(shifts, np.float32),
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
