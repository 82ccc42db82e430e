"""How much memory the weights need, and how much the pools get by default."""

import logging

import attrs
import torch

from triolet.model.errors import LoadError
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.description import ModelDescription
from triolet.model.networks.rotary import short_context
from triolet.model.options import ModelOptions
from triolet.model.quantization.quantize import BYTES_PER_WEIGHT

logger = logging.getLogger("triolet.model")

GIB = 2**30
MODEST_POOL = 2 * GIB
GRAPH_RESERVE = GIB  # graphs are captured after the pool is made, since they hold its address


@attrs.frozen
class Demand:
    """The bytes that the pools would need."""

    context: int  # for one whole context
    running: int  # for all that the running sequences could hold


def in_gib(size: int) -> str:
    return f"{size / GIB:.2f} GiB"


def weight_bytes(arch: ModelDescription, float_bytes: int, quantization: str | None) -> int:
    """Of the whole model, as the cpu and triton kernels hold it."""
    layers = tables = float(float_bytes)
    if arch.format is not None:
        layers = arch.format.bits / 8 + 6 / (arch.format.group or arch.hidden_size)
    elif quantization is not None:
        layers, tables = BYTES_PER_WEIGHT[quantization], BYTES_PER_WEIGHT["int8"]
    return int(arch.layer_parameters * layers + arch.table_parameters * tables)


def weight_dtype(options: ModelOptions) -> torch.dtype | None:
    """None keeps each tensor's own."""
    # CPU arithmetic is float32 anyway, so widening stored weights would only slow reading them.
    return None if options.dtype in ("auto", "float32") else getattr(torch, options.dtype)


def check_weights_fit(needed: int, available: int) -> None:
    if needed > available:
        raise LoadError(
            f"too little memory: the weights need {in_gib(needed)} "
            f"and {in_gib(available)} is available"
        )


def default_gpu_pool(total: int, free_before: int, free_after: int, utilization: float) -> int:
    """What is left of this engine's share, given the free memory before loading and at its peak."""
    share = int(total * utilization) - (free_before - free_after)
    return max(0, min(share, free_after) - GRAPH_RESERVE)


def wanted_context(architecture: ModelDescription, options: ModelOptions) -> int:
    most = architecture.max_positions
    if not isinstance(architecture, Architecture):
        return most  # a module is surveyed for the context that was asked for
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
