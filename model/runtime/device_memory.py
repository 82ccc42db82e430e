"""How much of a device's memory is free, and how much of that the KV pool may take."""

from typing import Protocol

import attrs
import torch

from triolet.model.options import ModelOptions
from triolet.model.runtime import machine, sizing


class DeviceMemory(Protocol):
    def free(self) -> int: ...

    def release_spare(self) -> None:
        """Give back what the allocator holds unused, which would pass for another program's."""

    def pool_bytes(self, demand: sizing.Demand, free_before: int) -> tuple[int, int]:
        """The pool's default size, and the most that it may have, now that the model is loaded."""


@attrs.frozen
class HostMemory:
    ranks: int = 1  # that share it

    def free(self) -> int:
        return machine.available_memory() // self.ranks

    def release_spare(self) -> None:
        machine.return_freed_memory()

    def pool_bytes(self, demand: sizing.Demand, free_before: int) -> tuple[int, int]:
        available = self.free()
        return min(demand.running, sizing.default_cpu_pool(available, demand.context)), available


@attrs.frozen
class GpuMemory:
    device: torch.device
    options: ModelOptions

    def free(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def release_spare(self) -> None:
        torch.cuda.empty_cache()

    def pool_bytes(self, demand: sizing.Demand, free_before: int) -> tuple[int, int]:
        available, total = torch.cuda.mem_get_info(self.device)
        share = self.options.gpu_memory_utilization
        allowed = sizing.default_gpu_pool(total, free_before, available, share)
        if self.options.kv_cache_tokens is not None:
            allowed = max(0, available - sizing.GRAPH_RESERVE)
        # As much again for the prefix cache.
        return min(allowed, 2 * demand.running), allowed
