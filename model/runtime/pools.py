"""Fits the pools of a network's caches, and the context, into the memory that is left."""

import logging
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import attrs
import torch

from triolet.arithmetic import ceil_div
from triolet.kernels.interface import BLOCK_SIZE, KV_CODES, Attention
from triolet.model.errors import LoadError
from triolet.model.networks.network import CacheSpec, Network, RecurrentState
from triolet.model.options import ModelOptions
from triolet.model.runtime.interface import Capacity
from triolet.model.runtime.sizing import GIB, Demand, in_gib
from triolet.scheduler.batch import Limits
from triolet.scheduler.state_slots import SLOTS_TO_START
from triolet.scheduler.window_blocks import fewest_window_blocks

logger = logging.getLogger("triolet.model")

KV_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
FEWEST_STATES = 6  # for one sequence, and snapshots of it
SPARE_STATES = 32  # snapshots of idle conversations, however few sequences may run
_HISTORY_BYTES = 4  # the KV pool's blocks hold the tokens too, so even a model with no KV has one


@attrs.frozen
class CacheBytes:
    """What one rank's caches take."""

    block: int  # of the KV pool
    window_block: int
    state: int
    window: int  # the longest that slides

    @classmethod
    def of(
        cls, specs: Sequence[CacheSpec], dtype: torch.dtype, context: int, draft_block: int = 0
    ) -> "CacheBytes":
        def block(layer: Attention) -> int:
            head = layer.head_size * dtype.itemsize + (4 if dtype in KV_CODES else 0)
            return BLOCK_SIZE * (1 if layer.latent else 2) * layer.kv_heads * head

        layers = [spec for spec in specs if isinstance(spec, Attention)]
        sliding = [layer for layer in layers if layer.slides_within(context)]
        windowed = sum(map(block, sliding))
        shapes = [s for spec in specs if isinstance(spec, RecurrentState) for s in spec.shapes]
        return cls(
            block=sum(map(block, layers)) - windowed + draft_block or BLOCK_SIZE * _HISTORY_BYTES,
            window_block=windowed,
            state=4 * sum(map(prod, shapes)),
            window=max((layer.window or 0 for layer in sliding), default=0),
        )

    def total(self, blocks: int, window_blocks: int, states: int) -> int:
        return blocks * self.block + window_blocks * self.window_block + states * self.state

    def total_for(self, limits: Limits) -> int:
        return self.total(limits.num_blocks, limits.num_window_blocks, limits.num_states)


def new_caches(model: Network, capacity: Capacity, dtype: torch.dtype) -> list[Any]:
    limits, kernels = capacity.limits, model.kernels

    def new(spec: CacheSpec) -> Any:
        if isinstance(spec, RecurrentState):
            sizes = ((limits.num_states, *shape) for shape in spec.shapes)
            return tuple(torch.empty(s, dtype=torch.float32, device=kernels.device) for s in sizes)
        slides = limits.window and spec.slides_within(capacity.max_model_len)
        blocks = limits.num_window_blocks if slides else limits.num_blocks
        return kernels.new_cache(blocks + 1, spec, dtype)  # and the null block

    return list(map(new, model.cache_specs))


def with_trial_pools(capacity: Capacity, model: Network) -> Capacity:
    """Small pools of the other kinds, for the steps that are run before memory is shared out."""
    each = CacheBytes.of(model.cache_specs, torch.float32, capacity.max_model_len)
    limits = attrs.evolve(
        capacity.limits,
        window=each.window,
        num_window_blocks=capacity.limits.num_blocks if each.window else 0,
        num_states=FEWEST_STATES if each.state else 0,
    )
    return attrs.evolve(capacity, limits=limits)


def check_context_fits(options: ModelOptions, tokens: int) -> None:
    if (context := options.max_model_len or 0) > tokens:
        raise LoadError(f"--max-model-len {context} does not fit a KV pool of {tokens} tokens")


def fit_pools(
    specs: Sequence[CacheSpec],
    dtype: torch.dtype,
    capacity: Capacity,
    options: ModelOptions,
    budget: Callable[[Demand], tuple[int, int]],
    draft_block: int = 0,
) -> Capacity:
    """Pools that one sequence can fill alone, up to the context. `budget` gives their default
    size together, and the most that they may have. A draft model adds to each block."""
    wanted = capacity.max_model_len
    while True:
        each = CacheBytes.of(specs, dtype, context := capacity.max_model_len, draft_block)
        default, available = budget(_demand(each, capacity))
        limits = _share_out(each, capacity, options, default, available)
        tokens = limits.num_blocks * BLOCK_SIZE
        check_context_fits(options, tokens)
        capacity = attrs.evolve(capacity, max_model_len=min(context, tokens))
        # A window no longer slides once the context is as short, and that changes the sums.
        if each == CacheBytes.of(specs, dtype, capacity.max_model_len, draft_block):
            break
    if (needed := each.total_for(limits)) > available:
        flag = "--max-model-len" if options.kv_cache_tokens is None else "--kv-cache-tokens"
        states = f" with {limits.num_states} recurrent states" if each.state else ""
        raise LoadError(
            f"too little memory: a KV pool of {tokens} tokens{states} needs {in_gib(needed)} and "
            f"{in_gib(available)} is left; free some, or lower {flag}"
            + (" or --max-num-seqs" if each.state else "")
        )
    if capacity.max_model_len < wanted:
        crowded = each.state and options.max_num_seqs and options.kv_cache_tokens is None
        logger.warning(
            "The context is lowered from %d to %d tokens, the size of the KV pool. "
            "--kv-cache-tokens raises it%s.",
            wanted,
            capacity.max_model_len,
            ", and a lower --max-num-seqs leaves it more memory" if crowded else "",
        )
    return attrs.evolve(capacity, limits=limits)


def describe(specs: Sequence[CacheSpec], dtype: torch.dtype, capacity: Capacity) -> str:
    limits, each = capacity.limits, CacheBytes.of(specs, dtype, capacity.max_model_len)
    tokens, size = limits.num_blocks * BLOCK_SIZE, in_gib(limits.num_blocks * each.block)
    text = f"The KV pool holds {tokens} tokens in {size}; the context is {capacity.max_model_len}."
    if blocks := limits.num_window_blocks:
        size = in_gib(blocks * each.window_block)
        text += f" Sliding-window layers hold {blocks * BLOCK_SIZE} tokens in {size}."
    if slots := limits.num_states:
        text += (
            f" {slots} recurrent states take {in_gib(slots * each.state)}: up to "
            f"{limits.max_num_seqs} sequences run at once, and the rest are the prefix cache's."
        )
    return text


def _demand(each: CacheBytes, capacity: Capacity) -> Demand:
    blocks, most = ceil_div(capacity.max_model_len, BLOCK_SIZE), capacity.limits.max_num_seqs
    alone = each.total(blocks, min(blocks, _fewest_window_blocks(each, capacity)), 0)
    states, windows = _useful_states(each, most), _useful_window_blocks(each, capacity)
    return Demand(
        context=alone + min(GIB, states * each.state) + min(alone // 2, each.total(0, windows, 0)),
        running=each.total(most * blocks, windows, states),
    )


def _fewest_window_blocks(each: CacheBytes, capacity: Capacity) -> int:
    return fewest_window_blocks(each.window + capacity.limits.whole_rows, BLOCK_SIZE)


def _useful_states(each: CacheBytes, sequences: int) -> int:
    """Each sequence's own, its latest snapshot and the next, and some for idle conversations."""
    return 3 * sequences + SPARE_STATES if each.state else 0


def _useful_window_blocks(each: CacheBytes, capacity: Capacity) -> int:
    """Every sequence's window, as much again for the prefix cache, and steps in flight."""
    one = _fewest_window_blocks(each, capacity)
    steps = 4 * ceil_div(capacity.max_num_batched_tokens, BLOCK_SIZE)
    return 2 * capacity.limits.max_num_seqs * one + steps if each.window else 0


def _share_out(
    each: CacheBytes, capacity: Capacity, options: ModelOptions, budget: int, available: int
) -> Limits:
    """What the flags ask for may exceed the `budget`, and go up to what is `available`."""
    sequences, states = capacity.limits.max_num_seqs, 0
    context = ceil_div(capacity.max_model_len, BLOCK_SIZE)
    chosen = ceil_div(options.max_model_len or 1, BLOCK_SIZE)
    if options.kv_cache_tokens is not None:
        chosen = options.kv_cache_tokens // BLOCK_SIZE
    if each.state:  # from a quarter to a half, leaving room for one context if that can be done
        share = min(budget // 2, max(budget // 4, budget - context * each.block))
        share = max(0, min(share, available - chosen * each.block))
        within = min(_useful_states(each, sequences), share // each.state)
        states = max(FEWEST_STATES, within)
        if options.max_num_seqs is None:
            sequences = min(sequences, states * 2 // 3)
        states = max(states, sequences + 2 * SLOTS_TO_START)
        available -= states * each.state
        budget = max(0, min(budget - within * each.state, available))

    blocks, windows = chosen, _useful_window_blocks(each, capacity)
    fewest = _fewest_window_blocks(each, capacity) if each.window else 0
    if options.kv_cache_tokens is None:
        # Short sequences need as many blocks of each kind. Holding a quarter back from the windows
        # gives the other layers' pool much more, since those layers are usually few.
        alike = budget // (each.block + each.window_block)
        has_others = each.block > BLOCK_SIZE * _HISTORY_BYTES
        windows = min(windows, max(fewest, alike * (3 if has_others else 4) // 4))
        # They go down to a quarter, if that makes room for one context.
        if (spare := _windows_beside(each, context, budget)) >= max(fewest, alike // 4):
            windows = min(windows, spare)
        blocks = max(alike, (budget - windows * each.window_block) // each.block)
        if each.window or each.state:  # what they left over may be more than it can use
            blocks = min(blocks, 2 * sequences * context)
        blocks = max(blocks, chosen)
    return attrs.evolve(
        capacity.limits,
        max_num_seqs=sequences,
        num_blocks=blocks,
        window=each.window,
        num_window_blocks=min(
            windows, blocks, max(fewest, _windows_beside(each, blocks, available))
        ),
        num_states=states,
    )


def _windows_beside(each: CacheBytes, blocks: int, room: int) -> int:
    """The window blocks that fit, with a KV pool of this many."""
    return (room - blocks * each.block) // each.window_block if each.window else 0
