"""`SamplePlan` in one upload and one launch, with a program for each row.

Nothing is sorted. A row that is greedy and unedited reads its logits once, whatever the others
ask for. Every sum has a fixed order, so a row's token does not depend on the batch.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.ragged import between
from triolet.kernels.gpu.selection import draw, find_peak, highest_floor, rank_of, score
from triolet.kernels.interface import (
    BAD_WORD_TOKENS,
    BLOCK_SIZE,
    ROW_PLAN,
    History,
    SamplePlan,
    Samples,
    word_of,
)

STORE_TILE = 256
WIDEST_TILE, WARPS = 4096, 16

PAGE = tl.constexpr(BLOCK_SIZE)
LONGEST_WORD, WORDS_AT_ONCE = tl.constexpr(BAD_WORD_TOKENS), tl.constexpr(64)
PLAN_WORDS = tl.constexpr(ROW_PLAN.itemsize // 4)


def _words(*fields: str) -> list[tl.constexpr]:
    return [tl.constexpr(word_of(field)) for field in fields]


TEMPERATURE, TOP_K, TOP_P, MIN_P = _words("temperature", "top_k", "top_p", "min_p")
UNIFORM, FORCED, WANTED, MASK, BIAS = _words("uniform", "forced", "logprobs", "mask", "bias")
REPETITION, PRESENCE, FREQUENCY = _words("repetition", "presence", "frequency")
SEEN_START, SEEN_END = _words("seen_start", "seen_end")
PROMPT_LENGTH, TABLE_START = _words("prompt_length", "table_start")
WORDS_START, WORDS_END = _words("words_start", "words_end")


def store_tokens(tokens: Tensor, slots: Tensor, latest: Tensor, history: Tensor) -> None:
    rows = tokens.shape[0]
    _store_tokens[(triton.cdiv(rows, STORE_TILE),)](
        *(tokens, slots, latest, history, rows),
        WIDTH=latest.stride(0),
        TILE=STORE_TILE,
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def _store_tokens(
    tokens: tl.tensor,
    slots: tl.tensor,
    latest: tl.tensor,
    history: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    token = tl.load(tokens + row, row < rows, 0)
    sampled = tl.load(latest + (-1 - token) * WIDTH, token < 0, 0)
    token = tl.where(token < 0, tl.maximum(sampled, 0), token)
    tl.store(tokens + row, token, row < rows)
    tl.store(history + tl.load(slots + row, row < rows, 0), token, row < rows)


class Sampler:
    """`Kernels.sample`, with the scratch that it works in."""

    def __init__(self, tile: int = WIDEST_TILE, warps: int = WARPS) -> None:
        self._tile, self._warps = tile, warps
        self._scratch: Tensor | None = None  # as large as the most logits so far

    def __call__(self, out: Samples, logits: Tensor, plan: SamplePlan, history: History) -> None:
        rows, size = logits.shape
        if self._scratch is None or self._scratch.numel() < rows * size:
            self._scratch = torch.empty_like(logits)
        biases = plan.bias_starts, plan.bias_tokens, plan.bias_values
        sections = plan.rows, plan.masks, *biases, plan.bad_words
        words = [section.reshape(-1).view(np.int32) for section in sections]
        starts = np.cumsum([len(section) for section in words[:-1]]).tolist()
        staged = torch.from_numpy(np.concatenate(words))
        if logits.is_cuda:  # torch does not give this memory out again until the copy has ended
            staged = staged.pin_memory()
        # Rows that are not aligned are loaded a word at a time, which takes more registers.
        tile = min(self._tile // (2 if size % 4 else 1), triton.next_power_of_2(size))
        _sample[(rows,)](
            *(out.tokens, out.logprobs, out.ranks),
            *(logits, self._scratch, history.tokens, history.tables),
            staged.to(logits.device, non_blocking=True),
            *starts,
            SIZE=size,
            WIDTH=out.tokens.stride(0),
            TILE=tile,
            TILES=triton.next_power_of_2(triton.cdiv(size, tile)),
            enable_fp_fusion=True,
            num_warps=max(1, min(self._warps, tile // 128)),
        )


@triton.jit  # type: ignore[untyped-decorator]
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit  # type: ignore[untyped-decorator]
def _count_seen(
    counts: tl.tensor,
    plan: tl.tensor,
    history: tl.tensor,
    tables: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each token's count in the reply, and a half more if the prompt has it."""
    lane = tl.arange(0, TILE)
    for start in range(0, SIZE, TILE):
        tl.store(counts + start + lane, 0.0, start + lane < SIZE)
    table, prompt_length = tables + tl.load(plan + TABLE_START), tl.load(plan + PROMPT_LENGTH)
    for is_reply in tl.static_range(2):
        first, end = tl.load(plan + SEEN_START), tl.load(plan + SEEN_END)
        if is_reply:
            first = tl.maximum(first, prompt_length)
        else:
            end = tl.minimum(end, prompt_length)
        tl.debug_barrier()
        for index in between(first // TILE, tl.cdiv(end, TILE)):
            position = index * TILE + lane
            inside = (position >= first) & (position < end)
            block = tl.load(table + position // PAGE, inside, 0)
            token = tl.load(history + block * PAGE + position % PAGE, inside, 0)
            if is_reply:
                tl.atomic_add(counts + token, 1.0, inside, sem="relaxed")
            else:
                tl.store(counts + token, 0.5, inside)
    tl.debug_barrier()


@triton.jit  # type: ignore[untyped-decorator]
def _penalise_and_mask(
    adjusted: tl.tensor,  # holds the counts, if the row has penalties
    logits: tl.tensor,
    plan: tl.tensor,
    masks: tl.tensor,
    has_penalty: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    repetition, mask = _float(plan + REPETITION), tl.load(plan + MASK)
    presence, frequency = _float(plan + PRESENCE), _float(plan + FREQUENCY)
    counted, masked = tl.where(has_penalty, SIZE, 0), tl.where(mask >= 0, SIZE, 0)
    for start in range(0, SIZE, TILE):
        token = start + tl.arange(0, TILE)
        inside = token < SIZE
        logit = tl.load(logits + token, inside, 0.0)
        seen = tl.load(adjusted + token, token < counted, 0.0)
        scaled = tl.where(logit > 0, logit / repetition, logit * repetition)
        logit = tl.where(seen > 0, scaled, logit)
        logit -= tl.where(seen >= 1, presence + tl.floor(seen) * frequency, 0.0)
        word = tl.load(masks + mask * ((SIZE + 31) // 32) + token // 32, token < masked, -1)
        logit = tl.where(((word >> (token % 32)) & 1) != 0, logit, float("-inf"))
        tl.store(adjusted + token, logit, inside)
    tl.debug_barrier()


@triton.jit  # type: ignore[untyped-decorator]
def _add_bias(
    adjusted: tl.tensor, ends: tl.tensor, tokens: tl.tensor, values: tl.tensor, TILE: tl.constexpr
) -> None:
    first, end = tl.load(ends), tl.load(ends + 1)
    for index in between(first * 0, tl.cdiv(end - first, TILE)):
        entry = first + index * TILE + tl.arange(0, TILE)
        logit = adjusted + tl.load(tokens + entry, entry < end, 0)
        value = tl.load(values + entry, entry < end, 0).to(tl.float32, bitcast=True)
        tl.store(logit, tl.load(logit, entry < end, 0.0) + value, entry < end)
    tl.debug_barrier()


@triton.jit  # type: ignore[untyped-decorator]
def _forbid_words(
    adjusted: tl.tensor, plan: tl.tensor, words: tl.tensor, history: tl.tensor, tables: tl.tensor
) -> None:
    back = tl.arange(0, LONGEST_WORD)
    position = tl.load(plan + SEEN_END) - back
    in_reply = (back > 0) & (position >= tl.load(plan + PROMPT_LENGTH))
    block = tl.load(tables + tl.load(plan + TABLE_START) + position // PAGE, in_reply, 0)
    recent = tl.load(history + block * PAGE + position % PAGE, in_reply, -1)
    first, end = tl.load(plan + WORDS_START), tl.load(plan + WORDS_END)
    for index in between(first * 0, tl.cdiv(end - first, WORDS_AT_ONCE)):
        word = first + index * WORDS_AT_ONCE + tl.arange(0, WORDS_AT_ONCE)
        own, inside = words + word * LONGEST_WORD, word < end
        earlier = tl.load(own[:, None] + back[None, :], inside[:, None] & (back[None, :] > 0), -1)
        misses = tl.sum(tl.where((earlier >= 0) & (earlier != recent[None, :]), 1, 0), 1)
        tl.store(adjusted + tl.load(own, inside, 0), float("-inf"), inside & (misses == 0))
    tl.debug_barrier()


@triton.jit  # type: ignore[untyped-decorator]
def _choose(
    weights: tl.tensor,
    logits: tl.tensor,  # may be `weights`
    peak: tl.tensor,
    plan: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    temperature, sums = _float(plan + TEMPERATURE), tl.zeros([TILE], tl.float32)
    for start in range(0, SIZE, TILE):
        token = start + tl.arange(0, TILE)
        weight = tl.exp((tl.load(logits + token, token < SIZE, float("-inf")) - peak) / temperature)
        tl.store(weights + token, weight, token < SIZE)
        sums += weight
    tl.debug_barrier()
    top_k, top_p = tl.load(plan + TOP_K), _float(plan + TOP_P)
    floor, kept = peak * 0, tl.sum(sums, 0)
    if top_k > 0:
        floor = highest_floor(weights, floor, top_k.to(tl.float32), True, SIZE, TILE)
    if top_p < 1:
        if top_k > 0:
            sums = tl.zeros([TILE], tl.float32)
            for start in range(0, SIZE, TILE):
                token = start + tl.arange(0, TILE)
                weight = tl.load(weights + token, token < SIZE, 0.0)
                sums += tl.where(weight >= floor, weight, 0.0)
            kept = tl.sum(sums, 0)
        floor = highest_floor(weights, floor, top_p * kept, False, SIZE, TILE)
    floor = tl.maximum(floor, _float(plan + MIN_P))
    return draw(weights, floor, _float(plan + UNIFORM), SIZE, TILE, TILES)


_SECTIONS = ["masks_at", "bias_starts_at", "bias_tokens_at", "bias_values_at", "bad_words_at"]


@triton.jit(do_not_specialize=_SECTIONS)  # type: ignore[untyped-decorator]
def _sample(
    tokens: tl.tensor,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    all_logits: tl.tensor,
    scratch: tl.tensor,
    history: tl.tensor,
    tables: tl.tensor,
    upload: tl.tensor,  # the rows' plans, and then the sections that start at these words:
    masks_at: tl.tensor,
    bias_starts_at: tl.tensor,
    bias_tokens_at: tl.tensor,
    bias_values_at: tl.tensor,
    bad_words_at: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, own, plan = all_logits + row * SIZE, scratch + row * SIZE, upload + row * PLAN_WORDS
    raw_peak, chosen = find_peak(logits, SIZE, TILE)
    peak, adjusted, bias = raw_peak, logits, tl.load(plan + BIAS)

    has_penalty = tl.load(plan + SEEN_START) < tl.load(plan + SEEN_END)
    has_words = tl.load(plan + WORDS_START) < tl.load(plan + WORDS_END)
    if has_penalty | has_words | (tl.load(plan + MASK) >= 0) | (bias >= 0):
        if has_penalty:
            _count_seen(own, plan, history, tables, SIZE, TILE)
        _penalise_and_mask(own, logits, plan, upload + masks_at, has_penalty, SIZE, TILE)
        if bias >= 0:
            ends = upload + bias_starts_at + bias
            _add_bias(own, ends, upload + bias_tokens_at, upload + bias_values_at, TILE)
        if has_words:
            _forbid_words(own, plan, upload + bad_words_at, history, tables)
        adjusted = own
        peak, chosen = find_peak(own, SIZE, TILE)

    if (tl.abs(peak) == float("inf")) | (tl.abs(raw_peak) == float("inf")):
        is_dead_end = (peak == float("-inf")) & (tl.abs(raw_peak) != float("inf"))
        tl.store(tokens + row * WIDTH, tl.where(is_dead_end, -2, -1))
        return
    forced, wanted = tl.load(plan + FORCED), tl.load(plan + WANTED)
    if forced >= 0:
        chosen = forced
    elif _float(plan + TEMPERATURE) > 0:
        chosen = _choose(own, adjusted, peak, plan, SIZE, TILE, TILES)
    tl.store(tokens + row * WIDTH, chosen)
    if wanted >= 0:
        tl.store(ranks + row, rank_of(chosen, logits, SIZE, TILE))
        entries, scores = tokens + row * WIDTH, logprobs + row * WIDTH
        score(
            entries, scores, tl.minimum(wanted, SIZE), chosen, logits, raw_peak, SIZE, TILE, TILES
        )
