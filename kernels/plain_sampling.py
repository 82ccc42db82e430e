"""`SamplePlan` in plain torch. Every branch is on the plan, so nothing reads the device back."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triolet.kernels.interface import (
    BAD_WORD_TOKENS,
    BLOCK_SIZE,
    LOWEST_LOGPROB,
    History,
    SamplePlan,
    Samples,
)


def sample(out: Samples, logits: Tensor, plan: SamplePlan, history: History) -> None:
    rows, adjusted = plan.rows, _adjust(logits, plan, history)
    best, tokens = adjusted.max(dim=1)
    if rows["temperature"].any():
        temperature = _upload(rows["temperature"], logits)
        weights = ((adjusted - best[:, None]) / temperature[:, None]).exp()
        tokens = torch.where(temperature > 0, _draw(weights, rows), tokens)
    if (rows["forced"] >= 0).any():
        forced = _upload(rows["forced"], logits)
        tokens = torch.where(forced >= 0, forced, tokens)
    is_sound = logits.amax(dim=1).isfinite()
    failures = torch.where(is_sound & (best == -torch.inf), -2, -1)
    out.tokens[:, 0] = torch.where(is_sound & best.isfinite(), tokens, failures)

    if (most := min(int(rows["logprobs"].max()), logits.shape[1])) >= 0:
        logprobs = logits.log_softmax(dim=1).clamp_(min=LOWEST_LOGPROB)
        out.logprobs[:, :1] = logprobs.gather(1, tokens[:, None])
        out.logprobs[:, 1 : 1 + most], out.tokens[:, 1 : 1 + most] = logprobs.topk(most)
        out.ranks[:] = (logits >= logits.gather(1, tokens[:, None])).sum(dim=1)


def _upload(array: NDArray[Any], beside: Tensor) -> Tensor:
    host = torch.from_numpy(array.copy())  # a field of the rows has gaps
    # From pageable memory, a large copy would wait for the device.
    return (host.pin_memory() if beside.is_cuda else host).to(beside.device, non_blocking=True)


def _tokens_at(history: History, row: np.void, positions: Tensor) -> Tensor:
    blocks = history.tables[int(row["table_start"]) + positions // BLOCK_SIZE]
    return history.tokens[blocks * BLOCK_SIZE + positions % BLOCK_SIZE].long()


def _forbid_words(logits: Tensor, plan: SamplePlan, history: History) -> None:
    everyone = _upload(plan.bad_words, logits).long()
    for index in np.flatnonzero(plan.rows["words_start"] < plan.rows["words_end"]).tolist():
        row = plan.rows[index]
        words, end = everyone[int(row["words_start"]) : int(row["words_end"])], int(row["seen_end"])
        depth = max(0, min(BAD_WORD_TOKENS - 1, end - int(row["prompt_length"])))
        recent = everyone.new_full([BAD_WORD_TOKENS - 1], -1)
        back = torch.arange(depth, device=logits.device)
        recent[:depth] = _tokens_at(history, row, end - 1 - back)
        is_begun = ((words[:, 1:] == recent) | (words[:, 1:] < 0)).all(dim=1)
        logits[index].index_add_(0, words[:, 0], torch.where(is_begun, -torch.inf, 0.0))


def _penalise(logits: Tensor, rows: NDArray[np.void], history: History) -> Tensor:
    counts, seen = torch.zeros_like(logits), torch.zeros_like(logits, dtype=torch.bool)
    for index in np.flatnonzero(rows["seen_start"] < rows["seen_end"]).tolist():
        row = rows[index]
        positions = torch.arange(row["seen_start"], row["seen_end"], device=logits.device)
        tokens = _tokens_at(history, row, positions)
        seen[index].index_fill_(0, tokens, True)
        counts[index].index_add_(0, tokens, (positions >= int(row["prompt_length"])).float())
    repetition, presence, frequency = (
        _upload(rows[name], logits)[:, None] for name in ("repetition", "presence", "frequency")
    )
    scaled = torch.where(logits > 0, logits / repetition, logits * repetition)
    return scaled.where(seen, logits) - (presence + counts * frequency).where(counts > 0, 0)


def _adjust(logits: Tensor, plan: SamplePlan, history: History) -> Tensor:
    rows = plan.rows
    if (rows["seen_start"] < rows["seen_end"]).any():
        logits = _penalise(logits, rows, history)
    elif len(plan.bias_tokens) or len(plan.masks) or len(plan.bad_words):
        logits = logits.clone()
    if len(plan.bias_tokens):
        sizes = np.diff(plan.bias_starts)
        biases = logits.new_zeros(1 + len(sizes), logits.shape[1])  # the first is for no bias
        owners = _upload(np.repeat(1 + np.arange(len(sizes)), sizes), logits)
        biases[owners, _upload(plan.bias_tokens, logits)] = _upload(plan.bias_values, logits)
        logits += biases[_upload(1 + rows["bias"], logits)]
    if len(plan.masks):
        masked = np.flatnonzero(rows["mask"] >= 0)
        words = _upload(plan.masks[rows["mask"][masked]], logits)
        bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device)
        forbidden = (bits.flatten(1)[:, : logits.shape[1]] & 1) == 0
        index = _upload(masked, logits)
        logits[index] = logits[index].masked_fill(forbidden, -torch.inf)
    if len(plan.bad_words):
        _forbid_words(logits, plan, history)
    return logits


def _draw(weights: Tensor, rows: NDArray[np.void]) -> Tensor:
    """`weights` are probabilities, scaled so that each row's largest is 1."""
    floor = _upload(rows["min_p"], weights)[:, None]
    if rows["top_k"].any() or (rows["top_p"] < 1).any():
        floor = floor.maximum(_threshold(weights, rows))
    weights = torch.where(weights >= floor, weights, 0)
    running = weights.cumsum(dim=1, dtype=torch.float64)
    reached = running > _upload(rows["uniform"], weights)[:, None] * running[:, -1:]
    # A parallel sum may rise by a rounding error at a token of no weight; never pick that one.
    return (reached & (weights > 0)).byte().argmax(dim=1)


def _threshold(weights: Tensor, rows: NDArray[np.void]) -> Tensor:
    """The least weight that top-k and top-p keep. Only top-p with no top-k needs a whole sort."""
    size = weights.shape[1]
    depths = np.where(
        rows["top_k"] > 0, np.minimum(rows["top_k"], size), np.where(rows["top_p"] < 1, size, 1)
    )
    ranked = weights.topk(int(depths.max())).values
    kth = ranked.gather(1, _upload(depths.astype(np.int64) - 1, weights)[:, None])
    kth = torch.where(_upload(rows["top_k"], weights)[:, None] > 0, kth, 0)
    top_p = _upload(rows["top_p"], weights)[:, None]
    kept = torch.where(weights >= kth, weights, 0).sum(dim=1, keepdim=True, dtype=torch.float64)
    short = ranked.cumsum(dim=1, dtype=torch.float64) < top_p * kept
    last = short.sum(dim=1, keepdim=True).clamp_(max=ranked.shape[1] - 1)
    return kth.maximum(torch.where(top_p < 1, ranked.gather(1, last), 0))
