"""How much of a device's memory is free, and how much of that the KV pool may take."""

from typing import Protocol

import attrs
import torch

from triolet.model.options import ModelOptions
from triolet.model.runtime import machine, sizing
from triolet.model.runtime.interface import Sharing


class DeviceMemory(Protocol):
    def free(self) -> int: ...

    def release_spare(self) -> None:
        """Give back what the allocator holds unused, which would pass for another program's."""

    def pool_bytes(self, demand: sizing.Demand, free_before: int) -> tuple[int, int]:
        """The pool's default size, and the most that it may have, now that the model is loaded."""

    def shared(self, sharing: Sharing) -> "DeviceMemory":
        """The same memory, for a model that is one of several."""


@attrs.frozen
class HostMemory:
    ranks: int = 1  # that share it
    sharing: Sharing = attrs.Factory(Sharing)

    def free(self) -> int:
        return machine.available_memory() // self.ranks

    def release_spare(self) -> None:
        machine.return_freed_memory()

    def pool_bytes(self, demand: sizing.Demand, free_before: int) -> tuple[int, int]:
        available = self.free()
        # Earlier pools still count as free, since their pages have not been touched.
        own = max(0, available - self.sharing.weights_to_come) // self.sharing.pools
        return min(demand.running, sizing.default_cpu_pool(own, demand.context)), available

    def shared(self, sharing: Sharing) -> "HostMemory":
        return attrs.evolve(self, sharing=sharing)


@attrs.frozen
class GpuMemory:
    device: torch.device
    options: ModelOptions
    sharing: Sharing = attrs.Factory(Sharing)
    taken: int = 0  # by the server's earlier models, out of the same share of the card

    def free(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def release_spare(self) -> None:
        torch.cuda.empty_cache()

    def pool_bytes(self, demand: sizing.Demand, free_before: int) -> tuple[int, int]:
        available, total = torch.cuda.mem_get_info(self.device)
        share = self.options.gpu_memory_utilization
        allowed = sizing.default_gpu_pool(total, free_before + self.taken, available, share)
        later = self.sharing.pools_to_come - 1
        allowed -= self.sharing.weights_to_come + later * sizing.GRAPH_RESERVE
        allowed = max(0, allowed) // (1 + later)
        if self.options.kv_cache_tokens is not None:
            allowed = max(0, available - sizing.GRAPH_RESERVE)
        # As much again for the prefix cache.
        return min(allowed, 2 * demand.running), allowed

    def shared(self, sharing: Sharing) -> "GpuMemory":
        self.release_spare()
        return attrs.evolve(self, sharing=sharing, taken=torch.cuda.memory_reserved(self.device))
