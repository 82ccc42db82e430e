"""Copies between the host and a device, in order with its kernels."""

from typing import Protocol

import torch
from torch import Tensor


class Event(Protocol):
    def record(self) -> None:
        """Mark all the work that has been launched so far."""

    def synchronize(self) -> None:
        """Wait until the marked work has ended. A fault of the device is raised from here."""


class Stream(Protocol):
    """A device's one queue of work. A copy, like a kernel, may run long after its launch."""

    def host_twin(self, tensor: Tensor) -> Tensor: ...

    def copy(self, target: Tensor, source: Tensor) -> None: ...

    def new_event(self) -> Event: ...


class _Past:
    def record(self) -> None:
        pass

    def synchronize(self) -> None:
        pass


class CpuStream:
    """Work has ended when its launch returns."""

    def host_twin(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def new_event(self) -> Event:
        return _Past()


class CudaStream:
    def host_twin(self, tensor: Tensor) -> Tensor:
        # From pageable memory, a copy would wait for the device.
        return torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def new_event(self) -> Event:
        return torch.cuda.Event()


def stream_of(device: torch.device) -> Stream:
    return CudaStream() if device.type == "cuda" else CpuStream()
