"""The collectives of a tensor-parallel group, on torch.distributed. Only tensors cross.

No process group is global, so a program that embeds the engine can have its own.
"""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from triolet.model.parallel.membership import Membership
from triolet.model.parallel.rendezvous import distributed, gloo_group, meet

# Ranks wait in a collective for as long as the server is idle. The heartbeat ends a bad wait.
FOREVER = timedelta(days=3650)


class TensorParallelGroup:
    """This rank's process groups: Gloo between hosts, and NCCL between GPUs."""

    def __init__(
        self,
        member: Membership,
        device: torch.device,
        in_order: bool,
        check_stop: Callable[[], None],
    ) -> None:
        self.rank, self.size = member.rank, member.size
        self._in_order = in_order
        store = meet(member, "steps", check_stop)
        self._hosts = self._devices = gloo_group(store, member, FOREVER)
        if device.type == "cuda":
            if member.local_size == member.size:
                # NCCL has no other way to be told.
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            nccl = distributed.ProcessGroupNCCL
            self._devices = nccl(distributed.PrefixStore("nccl", store), self.rank, self.size)

    def close(self) -> None:
        if self._devices is not self._hosts:
            self._devices.abort()  # a shutdown would wait for ranks that may be gone
        del self._devices, self._hosts

    def broadcast_integers(self, values: Sequence[int]) -> list[int]:
        """Rank 0's values, from host to host. The other ranks pass as many of any value."""
        message = torch.tensor(values, dtype=torch.int64)
        self._hosts.broadcast([message]).wait()
        return message.tolist()

    def all_reduce_min(self, value: int) -> int:
        return int(self._gather(self._hosts, torch.tensor([value])).min())

    def broadcast(self, tensor: Tensor) -> None:
        """Give every rank the first one's values."""
        self._devices.broadcast([tensor]).wait()

    def all_reduce(self, tensor: Tensor) -> None:
        if not self._in_order:
            self._devices.allreduce([tensor]).wait()
            return
        # A ring adds in an order that depends on where in the batch a row stands.
        first, second, *rest = self._gather(self._devices, tensor)
        torch.add(first, second, out=tensor)
        for term in rest:
            tensor += term

    def all_gather(self, tensor: Tensor, columns: Sequence[range]) -> None:
        """Fill in the columns that each of the other ranks has computed."""
        own = columns[self.rank]
        padded = tensor.new_zeros(len(tensor), max(map(len, columns)))
        padded[:, : len(own)] = tensor[:, own.start : own.stop]
        for span, part in zip(columns, self._gather(self._devices, padded), strict=True):
            tensor[:, span.start : span.stop] = part[:, : len(span)]

    def _gather(self, group: Any, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty(self.size, *tensor.shape)
        group.allgather([list(gathered)], [tensor]).wait()
        return gathered
