"""Chooses the device and the kernel back end, and says how steps are best run on them."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import torch

from triolet.kernels.interface import Kernels
from triolet.kernels.plain import PlainKernels
from triolet.model.errors import LoadError, one_line
from triolet.model.networks.description import ModelDescription
from triolet.model.options import ModelOptions, Speculation
from triolet.model.parallel.membership import Membership
from triolet.model.runtime import machine, sizing
from triolet.model.runtime.device_memory import DeviceMemory, GpuMemory, HostMemory

if TYPE_CHECKING:
    from triolet.kernels.gpu.backend import TritonKernels

logger = logging.getLogger("triolet.model")

OLDEST_FOR_TRITON = (8, 0)


@attrs.frozen(kw_only=True)
class DeviceDefaults:
    """How steps are best sized and run on a kind of device."""

    sequences: int
    batched_tokens: int
    step_seconds: float | None
    speculative: Speculation
    draft_rows: int  # about twice the rows that take no longer than reading the weights
    overlaps: bool
    pads: bool  # steps are padded to buckets of rows, since a capture is slow and is kept for good


CPU_DEFAULTS = DeviceDefaults(
    sequences=64,
    batched_tokens=512,
    step_seconds=0.15,
    speculative="ngram",
    draft_rows=16,
    overlaps=False,
    pads=False,
)
GPU_DEFAULTS = DeviceDefaults(
    sequences=256,
    batched_tokens=8192,
    step_seconds=None,
    speculative="off",
    draft_rows=128,
    overlaps=True,
    pads=True,
)


@attrs.frozen
class Backend:
    """Kernels on a device, with all that loading does differently for them.

    This base class is for the plain torch kernels.
    """

    kernels: Kernels[Any, Any]
    defaults: DeviceDefaults
    memory: DeviceMemory

    is_triton: ClassVar[bool] = False  # its kernels are compared with torch's at start-up
    keeps_packed: ClassVar[bool] = False  # quantized weights are not turned into floats

    @property
    def is_gpu(self) -> bool:
        """A GPU's peak memory is measured, and each of its tiles and graphs is warmed up."""
        return self.kernels.device.type == "cuda"

    @property
    def has_fp8(self) -> bool:
        return False

    def weight_bytes(
        self, arch: ModelDescription, stored: torch.dtype, quantization: str | None
    ) -> int:
        """The torch kernels hold every weight as a float, quantized or not."""
        return (arch.layer_parameters + arch.table_parameters) * self.kernels.dtype.itemsize

    def kv_dtype(self, options: ModelOptions, bound: torch.Tensor) -> torch.dtype:
        """No key or value can be larger than `bound`."""
        if self.is_gpu:
            return self.kernels.dtype
        fits_half = bound < torch.finfo(torch.float16).max
        return torch.float16 if fits_half and options.dtype != "float32" else torch.float32

    def sums_ranks_in_order(self, options: ModelOptions) -> bool:
        return options.deterministic or not self.is_gpu

    def drop_captures(self) -> None:
        pass


class CpuBackend(Backend):
    keeps_packed = True

    def weight_bytes(
        self, arch: ModelDescription, stored: torch.dtype, quantization: str | None
    ) -> int:
        return sizing.weight_bytes(arch, stored.itemsize, quantization)


class TritonBackend(Backend):
    kernels: "TritonKernels"
    is_triton = True
    keeps_packed = True

    @property
    def has_fp8(self) -> bool:
        return self.kernels.card.has_fp8

    def weight_bytes(
        self, arch: ModelDescription, stored: torch.dtype, quantization: str | None
    ) -> int:
        return sizing.weight_bytes(arch, self.kernels.dtype.itemsize, quantization)

    def kv_dtype(self, options: ModelOptions, bound: torch.Tensor) -> torch.dtype:
        return self.kernels.dtype

    def drop_captures(self) -> None:
        self.kernels.drop_graphs()


def choose_device(options: ModelOptions, member: Membership) -> torch.device:
    if not (asked := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", options.device)):
        raise LoadError(f"--device {options.device} is none of auto, cpu, cuda and cuda:N")
    wants_cpu = options.kernels == "cpu" or not torch.cuda.is_available()
    if options.device == "cpu" or (options.device == "auto" and wants_cpu):
        return torch.device("cpu")
    if options.kernels == "cpu":
        raise LoadError(f"--kernels cpu cannot run on --device {options.device}")
    first, count = int(asked[1] or 0), torch.cuda.device_count()
    if first + member.local_size > count:
        needed = f"GPUs {first} to {first + member.local_size - 1}"
        raise LoadError(f"this needs {needed}, and torch {torch.__version__} sees {count}")
    return torch.device("cuda", first + member.local_rank)


@contextmanager
def open_backend(
    options: ModelOptions, member: Membership, arch: ModelDescription, stored: torch.dtype
) -> Iterator[Backend]:
    """A back end that was asked for by name runs, or this raises."""
    device = choose_device(options, member)
    if device.type == "cuda":
        try:
            with torch.cuda.device(device):
                yield _on_gpu(options, device, stored, arch.overflows_float16)
        finally:
            torch.cuda.empty_cache()
        return
    memory = HostMemory(member.local_size)
    if options.kernels == "triton":
        if options.dtype == "bfloat16":
            raise LoadError("Triton's interpreter multiplies bfloat16 wrongly; use --dtype float32")
        dtype = torch.float16 if options.dtype == "float16" else torch.float32
        yield _triton(options, device, dtype, memory)
        return
    if options.kernels != "torch":
        from triolet.kernels.cpu.backend import open_cpu_kernels
        from triolet.kernels.cpu.target import TARGET

        if TARGET.supported:
            threads = max(1, machine.compute_threads() // member.local_size)
            with open_cpu_kernels(threads, rounds=options.dtype != "float32") as kernels:
                yield CpuBackend(kernels, CPU_DEFAULTS, memory)
            return
        if options.kernels == "cpu":
            raise LoadError("--kernels cpu needs AVX2, FMA and F16C, which this processor lacks")
        logger.warning("This processor lacks AVX2, so the slower torch kernels are used.")
    _refuse_deterministic(options)
    defaults = attrs.evolve(CPU_DEFAULTS, speculative="off")
    yield Backend(PlainKernels(device, torch.float32), defaults, memory)


def _on_gpu(
    options: ModelOptions,
    device: torch.device,
    stored: torch.dtype,
    overflows_float16: bool = False,
) -> Backend:
    name, memory = torch.cuda.get_device_name(device), GpuMemory(device, options)
    is_old = torch.cuda.get_device_capability(device) < OLDEST_FOR_TRITON
    if overflows_float16 and options.dtype == "float16":
        raise LoadError("this model's activations overflow float16; use --dtype auto")
    if overflows_float16 and options.dtype == "auto":
        dtype = torch.float32 if is_old else torch.bfloat16
    elif options.dtype == "auto":
        dtype = torch.float16 if is_old or stored == torch.float16 else torch.bfloat16
    elif is_old and options.dtype == "bfloat16":
        raise LoadError(f"{name} has no bfloat16; use --dtype float16")
    else:
        dtype = getattr(torch, options.dtype)
    too_old = f"{name} is older than the Triton kernels support (compute capability 8.0)"
    if is_old and options.kernels == "triton":
        raise LoadError(f"{too_old}; use --kernels torch")
    if not is_old and options.kernels != "torch":
        return _triton(options, device, dtype, memory)
    if options.kernels == "auto":
        logger.warning("%s, so the slower torch kernels are used.", too_old)
    _refuse_deterministic(options)
    return Backend(PlainKernels(device, dtype), attrs.evolve(GPU_DEFAULTS, pads=False), memory)


def _triton(
    options: ModelOptions, device: torch.device, dtype: torch.dtype, memory: DeviceMemory
) -> Backend:
    try:
        from triolet.kernels.gpu.backend import INTERPRETED, TritonKernels
    except ImportError as error:
        cause = f"Triton cannot be imported ({one_line(error)}); --kernels torch does without it"
        raise LoadError(cause) from error
    if device.type == "cpu" and not INTERPRETED:
        raise LoadError("--kernels triton needs a GPU, or TRITON_INTERPRET=1 to run on a CPU")
    kernels = TritonKernels(device, dtype, options.deterministic)
    return TritonBackend(kernels, GPU_DEFAULTS, memory)


def _refuse_deterministic(options: ModelOptions) -> None:
    if options.deterministic:
        raise LoadError("--deterministic needs the cpu or triton kernels; torch's vary by batch")
