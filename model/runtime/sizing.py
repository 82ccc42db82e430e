"""Fits the KV pool and the context into the memory that is left."""

import logging

import attrs

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.errors import LoadError
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.rotary import short_context
from triolet.model.networks.shard import Shard
from triolet.model.options import ModelOptions
from triolet.model.quantization.quantize import BYTES_PER_WEIGHT
from triolet.model.runtime.interface import Capacity

logger = logging.getLogger("triolet.model")

GIB = 2**30
MODEST_POOL = 2 * GIB
GRAPH_RESERVE = GIB  # graphs are captured after the pool is made, since they hold its address


def in_gib(size: int) -> str:
    return f"{size / GIB:.2f} GiB"


def weight_bytes(arch: Architecture, float_bytes: int, quantization: str | None) -> int:
    """Of the whole model, as the cpu and triton kernels hold it."""
    layers = tables = float(float_bytes)
    if arch.format is not None:
        layers = arch.format.bits / 8 + 6 / (arch.format.group or arch.hidden_size)
    elif quantization is not None:
        layers, tables = BYTES_PER_WEIGHT[quantization], BYTES_PER_WEIGHT["int8"]
    return int(arch.layer_parameters * layers + arch.table_parameters * tables)


def token_bytes(shard: Shard, element_bytes: int) -> int:
    """One token's K and V on one rank."""
    return 2 * len(shard.arch.layers) * len(shard.kv_heads) * shard.arch.head_size * element_bytes


def default_gpu_pool(total: int, free_before: int, free_after: int, utilization: float) -> int:
    """What is left of this engine's share, given the free memory before loading and at its peak."""
    share = int(total * utilization) - (free_before - free_after)
    return max(0, min(share, free_after) - GRAPH_RESERVE)


def running_tokens(capacity: Capacity) -> int:
    """The most that the running sequences could hold."""
    return capacity.limits.max_num_seqs * round_up(capacity.max_model_len, BLOCK_SIZE)


def wanted_context(architecture: Architecture, options: ModelOptions) -> int:
    most = architecture.max_positions
    if (short := short_context(architecture)) is not None and short < most:
        # Cached keys cannot change their angles part of the way through a sequence.
        if options.max_model_len is None:
            logger.warning(
                "The context is %d tokens, past which this model scales its rotary angles. "
                "A --max-model-len of up to %d scales them for every request.",
                short,
                most,
            )
        options = attrs.evolve(options, max_model_len=options.max_model_len or short)
    if (options.max_model_len or 0) > most:
        raise LoadError(f"--max-model-len {options.max_model_len} exceeds the model's {most}")
    return options.max_model_len or most


def default_cpu_pool(available: int, context_bytes: int) -> int:
    """Modest, so that a laptop stays usable; larger only to hold one whole context."""
    return max(min(MODEST_POOL, available // 2), min(context_bytes, available // 4))


def fit_pool(
    options: ModelOptions, context: int, token_bytes: int, default_bytes: int, available: int
) -> tuple[int, int]:
    """The number of blocks, and the context, which one sequence can then fill alone."""
    if options.kv_cache_tokens is not None:
        flag, blocks = "--kv-cache-tokens", options.kv_cache_tokens // BLOCK_SIZE
    else:
        needed = ceil_div(options.max_model_len or 1, BLOCK_SIZE)
        flag, blocks = "--max-model-len", max(needed, default_bytes // token_bytes // BLOCK_SIZE)
    tokens = blocks * BLOCK_SIZE
    if tokens * token_bytes > available:
        raise LoadError(
            f"too little memory: a KV pool of {tokens} tokens needs {in_gib(tokens * token_bytes)} "
            f"and {in_gib(available)} is left; free some, or lower {flag}"
        )
    if context > tokens:
        if options.max_model_len is not None:
            raise LoadError(f"--max-model-len {context} does not fit a KV pool of {tokens} tokens")
        logger.warning(
            "The context is lowered from %d to %d tokens, the size of the KV pool. "
            "--kv-cache-tokens raises it.",
            context,
            tokens,
        )
    return blocks, min(context, tokens)
