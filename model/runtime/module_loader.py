"""Loads transformers' module as a `Network`, checks it, and says what it gives up."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triolet.kernels.interface import BatchLayout, Kernels, Quantized, Routing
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
    checks: tuple[Any, ...] = ()
    if backend.is_triton:
        checks = partial(_check_product, set()), partial(_check_experts, set(), kernels)
    conversion = weight_dtype, options.quantization, backend.has_fp8
    captures = Captures(kernels) if isinstance(backend, CpuBackend) else None
    reader = ModuleReader(description, source, kernels, captures, *conversion, *checks)
    module = reader.read_all(check_stop)
    network = ModuleNetwork(module, description.survey, kernels, captures, max_logit_rows)
    try:
        compare_with_module(network, description.max_positions)
    except LoadError as error:
        raise LoadError(cannot_run(description.config.model_type, error)) from error
    if captures is not None:
        captures.kept.clear()  # they hold the trial's caches
    return network


class AttentionOnly:
    """A `Network` of one attention of each kind that a module has, on made-up inputs.

    The comparison's prompts fill no tile and its cache is not quantized, so torch checks those.
    """

    group = None

    def __init__(self, network: ModuleNetwork, kernels: Kernels[Any, Any]) -> None:
        self.kernels, self.logits = kernels, network.logits
        kinds = {
            (s.heads, s.kv_heads, s.head_size, s.window, s.soft_cap, s.sinks is None): s
            for s in network.cache_specs
        }
        self.cache_specs = list(kinds.values())

    def forward(self, tokens: Tensor, layout: BatchLayout, caches: Sequence[Any]) -> None:
        kernels, generator = self.kernels, torch.Generator().manual_seed(len(tokens))
        for attention, cache in zip(self.cache_specs, caches, strict=True):
            heads, size = attention.heads, attention.head_size
            width = (heads + 2 * attention.kv_heads) * size
            qkv = torch.randn(len(tokens), width, generator=generator)
            qkv[:, : heads * size] /= attention.scale * size**0.5  # so that scores are near one
            qkv = qkv.to(kernels.device, kernels.dtype)
            out = qkv.new_empty(len(tokens), heads * size)
            kernels.rotate_and_store(qkv, attention, layout.of(attention), cache)
            kernels.attend(out, qkv, attention, layout.of(attention), cache)

    def project(self, rows: Tensor) -> None:
        pass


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
    with _explained():
        error = (packed.multiply(x) - expected).float().norm()
    if not error <= selfcheck.TOLERANCE[kernels.dtype] * expected.float().norm():
        cause = f"the Triton kernel matmul differs from torch at shape {tuple(stored.shape)}"
        raise LoadError(f"{cause}; --kernels torch avoids it")


def _check_experts(seen: set[Any], kernels: Kernels[Any, Any], weights: Sequence[Weight]) -> None:
    """Likewise, on two of a layer's experts."""
    first = weights[0]
    stored = first.codes if isinstance(first, Quantized) else first
    if (kind := (stored.shape, stored.dtype)) in seen:
        return
    seen.add(kind)
    (outputs, inputs), shadowed = stored.shape, selfcheck.Shadowed(kernels)
    integers = partial(torch.tensor, dtype=torch.int32, device=kernels.device)
    routing = Routing(
        experts=integers([[0, 1], [1, 0]]),
        weights=torch.tensor([[0.75, 0.25], [0.5, 1.0]], device=kernels.device),
        pairs=integers([0, 3, 1, 2]),
        starts=integers([0, 2, 4]),
    )
    x = torch.arange(2 * inputs).sin().view(2, -1).to(kernels.device, kernels.dtype)
    products, matrix = x.new_zeros(4, outputs), shadowed.pack_experts([first, weights[-1]])
    with _explained():
        shadowed.expert_matmul(products, x, matrix, routing)
        shadowed.combine(x.new_zeros(2, outputs), products, routing)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (LoadError, torch.OutOfMemoryError):
        raise
    except Exception as failure:  # Triton needs a C compiler, and a driver that is new enough
        cause = f"the Triton kernels cannot run here: {one_line(failure)[:300]}"
        raise LoadError(f"{cause}; --kernels torch avoids them") from failure
