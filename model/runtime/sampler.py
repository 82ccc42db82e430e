"""Turns each row's settings and history into the arrays of a `SamplePlan`."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from triolet.kernels.interface import SamplePlan
from triolet.model.runtime.interface import LogitRow, TokenMask
from triolet.model.runtime.penalties import NO_TOKENS, LogitBias

_NO_MASKS = np.zeros((0, 0), np.int32)
_NO_VALUES = np.zeros(0, np.float32)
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
    everyone, _, positions, _, _ = zip(*rows, strict=True)
    keys, temperature, top_k, top_p, min_p = zip(*map(_USUAL_FIELDS, everyone), strict=True)
    forced, logprobs, mask_index, bias_index = np.full((4, len(rows)), -1, np.int32)
    edit_counts, penalties = [0] * len(rows), [1.0] * len(rows)
    masks: list[TokenMask] = []
    biases: dict[LogitBias, int] = {}
    edit_tokens, shifts = [NO_TOKENS], [_NO_VALUES]
    for index, (settings, history, position, mask, counts) in enumerate(rows):
        if (generated := position - settings.prompt_length) < 0:
            forced[index] = history[position]
            if settings.prompt_logprobs is not None:
                logprobs[index] = settings.prompt_logprobs
            continue
        if settings.logprobs is not None:
            logprobs[index] = settings.logprobs
        if mask is not None:
            mask_index[index] = len(masks)
            masks.append(mask)
        if bias := settings.early_bias if generated < settings.min_tokens else settings.logit_bias:
            bias_index[index] = biases.setdefault(bias, len(biases))
        if counts is not None:
            drafts = history[settings.prompt_length + counts.generated : position]
            tokens, own_shifts = counts.edits(drafts)
            edit_tokens.append(tokens)
            shifts.append(own_shifts)
            edit_counts[index], penalties[index] = len(tokens), settings.repetition_penalty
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
        edit_starts=np.cumsum([0, *edit_counts], dtype=np.int32),
        edit_tokens=np.concatenate(edit_tokens),
        edit_shifts=np.concatenate(shifts),
        repetition_penalty=np.array(penalties, np.float32),
        bias_index=bias_index,
        bias_starts=np.cumsum([0, *(len(bias.tokens) for bias in biases)], dtype=np.int32),
        bias_tokens=np.concatenate([NO_TOKENS, *(bias.tokens for bias in biases)]),
        bias_values=np.concatenate([_NO_VALUES, *(bias.values for bias in biases)]),
    )
