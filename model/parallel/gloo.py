"""Makes a Gloo collective end when a rank never comes. Gloo's own `abort` does nothing."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from triolet.model.parallel.rendezvous import RankLost

GLANCE = timedelta(seconds=1)  # how often a wait looks whether it was aborted


def disconnect(group: Any) -> None:
    """Fail the waiting collectives, here and on every rank that can still be reached.

    A receive that times out closes all of its interface's connections. The tag picks the interface.
    """
    for tag in range(len(group.options._devices)):
        for rank in set(range(group.size())) - {group.rank()}:  # it may find one closed already
            with suppress(RuntimeError):
                group.recv([torch.empty(1)], rank, tag).wait(timedelta(milliseconds=1))


def wait(group: Any, work: Any, aborted: threading.Event) -> None:
    while True:
        try:
            work.wait(GLANCE)
            return
        except RuntimeError:
            if work.is_completed():
                work.wait()  # its own result: it may have ended just after the glance
                return
        if aborted.is_set():
            # Gloo never fails a message that is half sent, and freeing the group would wait for it.
            threading.Thread(target=_hold, args=(group, work), daemon=True).start()
            raise RankLost("the collective was aborted")


def _hold(group: Any, work: Any) -> None:
    with suppress(RuntimeError):
        work.wait()
