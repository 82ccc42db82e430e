"""Loads transformers' module as a `Network`, checks it, and says what it gives up."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from triolet.kernels.interface import Quantized
from triolet.kernels.plain import PlainKernels
from triolet.model.checkpoint.linear_reader import Weight
from triolet.model.checkpoint.module_reader import ModuleReader
from triolet.model.checkpoint.tensors import TensorSource
from triolet.model.errors import LoadError, one_line
from triolet.model.networks.fallback.captures import Captures
from triolet.model.networks.fallback.comparison import compare_with_module
from triolet.model.networks.fallback.description import ModuleDescription, cannot_run
from triolet.model.networks.fallback.network import ModuleNetwork
from triolet.model.networks.fallback.packed import PackedMatrix
from triolet.model.options import ModelOptions
from triolet.model.runtime import selfcheck
from triolet.model.runtime.backends import Backend, CpuBackend

logger = logging.getLogger("triolet.model")

_FEW = 0.02  # of the parameters: norms, biases and routers come to less


def load_module(
    description: ModuleDescription,
    source: TensorSource,
    backend: Backend,
    options: ModelOptions,
    weight_dtype: torch.dtype | None,
    max_logit_rows: int,
    check_stop: Callable[[], None],
) -> ModuleNetwork:
    kernels = backend.kernels
    _log_what_is_lost(description, backend)
    check = partial(_check_product, set()) if backend.is_triton else lambda *_: None
    conversion = weight_dtype, options.quantization, backend.has_fp8
    captures = Captures(kernels) if isinstance(backend, CpuBackend) else None
    reader = ModuleReader(description, source, kernels, captures, *conversion, check)
    module = reader.read_all(check_stop)
    network = ModuleNetwork(module, description.survey, kernels, captures, max_logit_rows)
    try:
        compare_with_module(network, description.max_positions)
    except LoadError as error:
        raise LoadError(cannot_run(description.config.model_type, error)) from error
    if captures is not None:
        captures.kept.clear()  # they hold the trial's caches
    if backend.is_triton:
        selfcheck.check_sampling(kernels, description.vocab_size)
    return network


def _log_what_is_lost(description: ModuleDescription, backend: Backend) -> None:
    why = description.native_refusal
    logger.info(
        "transformers' %s runs this model, with Triolet's attention and matmuls%s. It gives up "
        "%s, the same bits in any batch, and tensor parallelism.",
        description.class_name,
        f" (natively, {why})" if why else "",
        "CUDA graphs" if backend.is_gpu else "fused steps, 16-bit KV",
    )
    plain, packed = description.plain_parameters, description.layer_parameters
    if (share := plain / (plain + packed + description.table_parameters)) > _FEW:
        logger.info("torch holds %.0f%% of the weights, unpacked and unquantized.", 100 * share)
    if (reason := description.context_reason) is not None:
        logger.warning("The context is %d tokens, since %s.", description.max_positions, reason)


def _check_product(seen: set[Any], packed: PackedMatrix, weight: Weight) -> None:
    """The module's own pass uses our matmuls too, so torch checks the first of each shape."""
    kernels, stored = packed.kernels, weight.codes if isinstance(weight, Quantized) else weight
    if (kind := (stored.shape, stored.dtype)) in seen:
        return
    seen.add(kind)
    plain = PlainKernels(kernels.device, kernels.dtype)
    x = torch.arange(3 * packed.inputs).sin().view(3, -1).to(kernels.device, kernels.dtype)
    expected = PackedMatrix(plain, plain.pack(weight), packed.outputs, packed.inputs).multiply(x)
    try:
        error = (packed.multiply(x) - expected).float().norm()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton needs a C compiler, and a driver that is new enough
        cause = f"the Triton kernels cannot run here: {one_line(failure)[:300]}"
        raise LoadError(f"{cause}; --kernels torch avoids them") from failure
    if not error <= selfcheck.TOLERANCE[kernels.dtype] * expected.float().norm():
        cause = f"the Triton kernel matmul differs from torch at shape {tuple(stored.shape)}"
        raise LoadError(f"{cause}; --kernels torch avoids it")
