"""Fits the KV pool and the context into the memory that is left."""

import logging

from triolet.kernels.interface import BLOCK_SIZE
from triolet.model.architecture import Architecture
from triolet.model.errors import LoadError
from triolet.model.options import ModelOptions

logger = logging.getLogger("triolet.model")

GIB = 2**30
MODEST_POOL = 2 * GIB


def in_gib(size: int) -> str:
    return f"{size / GIB:.2f} GiB"


def wanted_context(architecture: Architecture, options: ModelOptions) -> int:
    most = architecture.max_positions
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
        needed = -(-(options.max_model_len or 1) // BLOCK_SIZE)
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
