"""The collectives of a tensor-parallel group, on torch.distributed. Only tensors cross.

No process group is global, so a program that embeds the engine can have its own.
"""

import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from triolet.model.parallel import gloo
from triolet.model.parallel.membership import Membership
from triolet.model.parallel.rendezvous import RankLost, distributed, gloo_group, meet

# Ranks wait in a collective for as long as the server is idle. The heartbeat ends a bad wait.
FOREVER = timedelta(days=3650)
LAUNCH_SECONDS = 1.0  # a call to NCCL that takes longer is stuck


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
        self._aborted = threading.Event()
        self._calling, self._ending = threading.Lock(), threading.Lock()
        self._closed = False
        store = meet(member, "steps", check_stop)
        self._hosts = self._devices = gloo_group(store, member, FOREVER)
        if device.type == "cuda":
            self._devices = _nccl_group(store, member)

    def abort(self) -> None:
        """From any thread: end the collective that this rank is in, and refuse all later ones.

        What a GPU computes from then on is wrong, with no error. NCCL's kernels stop at once, but
        this returns only when every graph that holds one has been dropped.
        """
        with self._ending:
            if self._closed or self._aborted.is_set():
                return
            self._aborted.set()
            gloo.disconnect(self._hosts)
            if self._devices is not self._hosts:
                # A call that began after NCCL's abort would wait for it, and never drop the graphs.
                if self._calling.acquire(timeout=LAUNCH_SECONDS):
                    self._calling.release()
                self._devices.abort()

    def close(self) -> None:
        with self._ending:
            self._closed = True
            if self._devices is not self._hosts and not self._aborted.is_set():
                self._devices.abort()  # a shutdown would wait for ranks that may be gone
            del self._devices, self._hosts

    def broadcast_integers(self, values: Sequence[int]) -> list[int]:
        """Rank 0's values, from host to host. The other ranks pass as many of any value."""
        message = torch.tensor(values, dtype=torch.int64)
        self._run(self._hosts, "broadcast", [message])
        return message.tolist()

    def all_reduce_min(self, value: int) -> int:
        return int(self._gather(self._hosts, torch.tensor([value])).min())

    def broadcast(self, tensor: Tensor) -> None:
        """Give every rank the first one's values."""
        self._run(self._devices, "broadcast", [tensor])

    def all_reduce(self, tensor: Tensor) -> None:
        if not self._in_order:
            self._run(self._devices, "allreduce", [tensor])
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
        self._run(group, "allgather", [list(gathered)], [tensor])
        return gathered

    def _run(self, group: Any, collective: str, *tensors: Any) -> None:
        with self._calling:
            if self._aborted.is_set():
                raise RankLost("the group was aborted")
            work = getattr(group, collective)(*tensors)
            if group is self._hosts:
                gloo.wait(group, work, self._aborted)
            else:
                work.wait()  # only the stream waits


def _nccl_group(store: Any, member: Membership) -> Any:
    # NCCL has no other way to be told.
    if member.local_size == member.size:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # Or torch would end the whole process when NCCL sees a rank go. A group reads it only here.
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before, os.environ[name] = os.environ.get(name), "0"
    try:
        store = distributed.PrefixStore("nccl", store)
        return distributed.ProcessGroupNCCL(store, member.rank, member.size)
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
