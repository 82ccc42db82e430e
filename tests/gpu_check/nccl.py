"""A group of one rank: its collectives are captured and replayed, and then it is closed or aborted.

One rank waits for nobody, so this cannot show that an abort stops a kernel that spins.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import torch

from tests.gpu_check.models import open_backend
from tests.gpu_check.report import REPORT
from triolet.model.parallel.collectives import TensorParallelGroup
from triolet.model.parallel.membership import Membership
from triolet.model.parallel.rendezvous import RankLost

WIDTH = 4096


def run(rehearsal):
    for ending in ("closed", "aborted"):
        with REPORT.case(ending) as figures, ExitStack() as stack:
            # In an engine's order: the graphs go before the group.
            member = Membership(
                meeting_file=f"{stack.enter_context(tempfile.TemporaryDirectory())}/m"
            )
            backend = stack.enter_context(open_backend(rehearsal))
            device = backend.kernels.device
            group = TensorParallelGroup(member, device, False, lambda: None)
            stack.enter_context(closing(group))
            stack.callback(backend.drop_captures)
            replay_collectives(backend.kernels, group)
            if ending == "aborted":
                abort_from_another_thread(backend, group, figures)
            stack.close()
            assert torch.ones(8, device=device).sum() == 8, "the device no longer works"
    return REPORT.figures


def replay_collectives(kernels, group):
    x, out = torch.zeros(2, 8, WIDTH, device=kernels.device, dtype=kernels.dtype)

    def step():
        torch.mul(x, 2, out=out)
        group.all_reduce(out)
        group.all_gather(out, [range(WIDTH)])  # through a new tensor, so it does copy

    replay = kernels.capture(lambda: kernels.call(step))
    for value in (1, 2, 3):
        assert group.broadcast_integers([value]) == [value]
        group.broadcast(x.fill_(value))
        replay()
        assert (out == 2 * value).all(), f"replay {value} gave {out.unique().tolist()}"


def abort_from_another_thread(backend, group, figures):
    """While a graph still holds the collectives, as it does when a rank is lost."""
    with ThreadPoolExecutor(1) as thread:
        aborting = thread.submit(group.abort)
        try:
            figures["waited_for_the_graphs"] = not wait([aborting], timeout=3).done
            try:
                group.all_reduce(torch.ones(1, device=backend.kernels.device))
            except RankLost:
                began = time.perf_counter()
            else:
                raise AssertionError("a collective ran after the abort")
        finally:
            backend.drop_captures()
        aborting.result()
    figures["seconds_after_the_graphs"] = round(time.perf_counter() - began, 3)
