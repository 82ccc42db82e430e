"""The collectives of a tensor-parallel group, on torch.distributed. Only tensors cross.

No process group is global, so a program that embeds the engine can have its own.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from triolet.model.errors import one_line
from triolet.model.parallel.membership import Membership
from triolet.model.runtime.staging import StepShape

distributed: Any = torch.distributed  # its annotations cover little of what a group can do

HEARTBEAT_SECONDS = 1.0
SILENCE = timedelta(seconds=8)  # after which a rank counts as hung, or its link as cut
MEETING = timedelta(minutes=30)  # another machine may still be downloading
# Ranks wait in a collective for as long as the server is idle. The heartbeat ends a bad wait.
FOREVER = timedelta(days=3650)


class RankLost(Exception):
    pass


def _meet(member: Membership, purpose: str, check_stop: Callable[[], None]) -> Any:
    """A store that every rank has reached. Waiting for that here lets the wait be stopped."""
    if member.meeting_file is not None:
        store = distributed.FileStore(member.meeting_file, -1)
    else:
        store, _, _ = next(distributed.rendezvous("env://", timeout=MEETING))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = distributed.PrefixStore(f"triolet/{attempt}/{purpose}", store)
    store.set(f"here/{member.rank}", "")
    deadline = time.monotonic() + MEETING.total_seconds()
    while not store.check([f"here/{rank}" for rank in range(member.size)]):
        check_stop()
        if time.monotonic() > deadline:
            raise RankLost(f"not every rank arrived within {MEETING}")
        time.sleep(0.05)
    return store


def _gloo(store: Any, member: Membership, timeout: timedelta) -> Any:
    kind = distributed.ProcessGroupGloo
    if member.local_size < member.size:
        return kind(store, member.rank, member.size, timeout)
    options = kind._Options()  # the only way to name an address without changing the environment
    options._devices, options._timeout = [kind.create_device(hostname="127.0.0.1")], timeout
    return kind(store, member.rank, member.size, options)


def run_heartbeat(member: Membership, stop: threading.Event) -> None:
    """Meet the other ranks every second, idle or busy. Raises as soon as one fails to come."""

    def check_stop() -> None:
        if stop.is_set():
            raise RankLost("stopped before every rank arrived")

    try:
        group = _gloo(_meet(member, "heartbeat", check_stop), member, SILENCE)
        while not stop.wait(HEARTBEAT_SECONDS):
            group.barrier().wait()
    except (RuntimeError, RankLost) as error:
        if not stop.is_set():
            raise RankLost(f"a rank died or stopped answering: {one_line(error)[:200]}") from error


class TensorParallelGroup:
    def __init__(
        self,
        member: Membership,
        device: torch.device,
        in_order: bool,
        check_stop: Callable[[], None],
    ) -> None:
        self.rank, self.size = member.rank, member.size
        self._in_order = in_order
        store = _meet(member, "steps", check_stop)
        self._hosts = self._devices = _gloo(store, member, FOREVER)
        if device.type == "cuda":
            if member.local_size == member.size:
                os.environ.setdefault(
                    "NCCL_SOCKET_IFNAME", "lo"
                )  # NCCL has no other way to hear it
            nccl = distributed.ProcessGroupNCCL
            self._devices = nccl(distributed.PrefixStore("nccl", store), self.rank, self.size)

    def close(self) -> None:
        if self._devices is not self._hosts:
            self._devices.abort()  # a shutdown would wait for ranks that may be gone
        del self._devices, self._hosts

    def announce(self, shape: StepShape | None) -> None:
        """Tell the other ranks the next step's shape, or that there will be none."""
        self._hosts.broadcast([torch.tensor(shape or [0] * len(StepShape._fields))]).wait()

    def listen(self) -> StepShape | None:
        message = torch.zeros(len(StepShape._fields), dtype=torch.int64)
        self._hosts.broadcast([message]).wait()
        rows, logit_rows, words, decoding, replayed = message.tolist()
        return StepShape(rows, logit_rows, words, bool(decoding), bool(replayed)) if rows else None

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
