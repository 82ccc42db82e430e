"""How the ranks find each other, through a file or torchrun's store."""

import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from triolet.model.parallel.membership import Membership

distributed: Any = torch.distributed  # its annotations cover little of what a group can do

MEETING = timedelta(minutes=30)  # another machine may still be downloading


class RankLost(Exception):
    pass


def meet(member: Membership, purpose: str, check_stop: Callable[[], None]) -> Any:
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


def gloo_group(store: Any, member: Membership, timeout: timedelta) -> Any:
    kind = distributed.ProcessGroupGloo
    if member.local_size < member.size:
        return kind(store, member.rank, member.size, timeout)
    options = kind._Options()  # the only way to name an address without changing the environment
    options._devices, options._timeout = [kind.create_device(hostname="127.0.0.1")], timeout
    return kind(store, member.rank, member.size, options)
