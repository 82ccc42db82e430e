"""A rank that the engine cannot kill never comes to a collective: the step thread ends anyway."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from datetime import timedelta

import psutil
import pytest
import torch
import trio

import triolet
from tests.support.hosts import PATIENCE, happens
from triolet.model.checkpoint.locate import find_checkpoint
from triolet.model.networks.transformer import Transformer
from triolet.model.parallel import gloo, heartbeat
from triolet.model.parallel.collectives import TensorParallelGroup
from triolet.model.parallel.membership import Membership
from triolet.model.parallel.rendezvous import RankLost
from triolet.model.runtime.loader import open_runner
from triolet.server.engine import ranks
from triolet.server.engine.bridge import Bridge

CPU = torch.device("cpu")


class FirstRank:
    """What its step thread does, seen from outside."""

    def __init__(self, monkeypatch):
        self.models = weakref.WeakSet()
        self.has_ended = self.is_waiting = False
        self.heard_at_abort = []
        main, build = Bridge._thread_main, Transformer.__init__
        wait, abort = gloo.wait, TensorParallelGroup.abort

        def thread_main(bridge, *arguments):
            self._bridge, self._thread = bridge, threading.current_thread()
            try:
                main(bridge, *arguments)
            finally:
                self.has_ended = True

        def built(model, *arguments):
            build(model, *arguments)
            if threading.current_thread() is self._thread:
                self.models.add(model)

        def waited(*arguments):
            self.is_waiting |= threading.current_thread() is self._thread
            wait(*arguments)
            self.is_waiting &= threading.current_thread() is not self._thread

        def aborted(group):
            self.heard_at_abort.append(not self._bridge.ended.is_set())
            abort(group)

        monkeypatch.setattr(Bridge, "_thread_main", thread_main)
        monkeypatch.setattr(Transformer, "__init__", built)
        monkeypatch.setattr(gloo, "wait", waited)
        monkeypatch.setattr(TensorParallelGroup, "abort", aborted)

    async def assert_freed(self):
        assert self.is_waiting, "it was never stuck"
        assert await happens(lambda: self.has_ended), "the step thread is still in its collective"
        assert not self.models
        assert self.heard_at_abort == [False]


@pytest.fixture
def first(monkeypatch):
    gc.disable()  # a card's memory cannot wait for the collector
    yield FirstRank(monkeypatch)
    gc.enable()


@asynccontextmanager
async def beyond_reach(monkeypatch, run_rank):
    """The second rank outlives the engine, as one that torchrun started would."""

    async def start_elsewhere(*arguments):
        nursery.start_soon(run_rank, *arguments)

    monkeypatch.setattr(ranks, "_run_worker", start_elsewhere)
    async with trio.open_nursery() as nursery:
        yield
        nursery.cancel_scope.cancel()


async def test_a_stopped_rank(tiny_model, first, monkeypatch):
    monkeypatch.setattr(heartbeat, "SILENCE", timedelta(seconds=4))

    async def ask():
        async with triolet.open_engine(tiny_model, tensor_parallel_size=2) as engine:
            assert first.models
            (worker,) = [
                child
                for child in psutil.Process().children()
                if "triolet.model.runtime.worker" in child.cmdline()
            ]
            worker.send_signal(signal.SIGSTOP)
            assert await happens(lambda: worker.status() == psutil.STATUS_STOPPED)
            await engine.complete([1, 2, 3])

    async with beyond_reach(monkeypatch, ranks._run_worker):
        with pytest.raises(triolet.EngineError, match="stopped answering"):
            await ask()
        await first.assert_freed()


@pytest.mark.parametrize(
    ("when", "error", "cause"),
    [
        ("loading", triolet.LoadError, "stopped answering"),
        ("closing", triolet.EngineError, "stopped answering"),
        ("its heartbeat goes on", triolet.EngineError, "step-timeout"),
    ],
)
async def test_a_rank_that_runs_no_step(when, error, cause, tiny_model, first, monkeypatch):
    """This one is two threads here, which is quicker to start than a process."""
    monkeypatch.setattr(heartbeat, "HEARTBEAT_SECONDS", 0.05)
    silenced, dismissed = threading.Event(), threading.Event()
    options = {"tensor_parallel_size": 2, "kernels": "torch", "device": "cpu"}
    options |= {"step_timeout": 0.5} if cause == "step-timeout" else {}

    def beat(member):
        with suppress(RankLost):
            heartbeat.run_heartbeat(member, silenced)

    def idle(folder, settings, member):
        if when == "loading":
            opened = closing(TensorParallelGroup(member, CPU, True, lambda: None))
        else:
            opened = open_runner(find_checkpoint(str(folder), settings), settings, bool, member)
        with opened:
            dismissed.wait()

    async def run_rank(folder, settings, member):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, beat, member)
            nursery.start_soon(trio.to_thread.run_sync, idle, folder, settings, member)
            try:
                if when == "loading":
                    assert await happens(lambda: first.is_waiting)
                    silenced.set()
                await trio.sleep_forever()
            finally:
                silenced.set()
                dismissed.set()

    async def ask():
        async with triolet.open_engine(tiny_model, **options) as engine:
            if when == "closing":  # its last broadcast finds nobody listening
                silenced.set()
            else:
                await engine.complete([1, 2, 3])

    async with beyond_reach(monkeypatch, run_rank):
        with pytest.raises(error, match=cause):
            await ask()
        await first.assert_freed()


@contextmanager
def open_pair(folder):
    def join(rank):
        member = Membership(rank=rank, size=2, local_size=2, meeting_file=f"{folder}/ranks")
        return TensorParallelGroup(member, CPU, True, lambda: None)

    with ThreadPoolExecutor(2) as threads:
        own, other = threads.map(join, range(2))
        with closing(own), closing(other):
            yield own, other, threads


def test_an_abort_fails_the_other_ranks_and_every_later_collective(tmp_path):
    with open_pair(tmp_path) as (own, other, threads):
        waiting = threads.submit(other.all_reduce_min, 1)
        try:
            own.abort()
            assert isinstance(waiting.exception(PATIENCE), RuntimeError)
        finally:
            other.abort()
        with pytest.raises(RankLost):
            own.broadcast_integers([1])
    own.abort()  # as after every clean close


def test_a_collective_that_gloo_cannot_fail_is_left_behind(tmp_path, monkeypatch):
    """Like one whose message is half sent."""
    monkeypatch.setattr(gloo, "disconnect", lambda group: None)
    monkeypatch.setattr(gloo, "GLANCE", timedelta(milliseconds=10))
    with open_pair(tmp_path) as (own, other, threads):
        waiting = threads.submit(own.all_reduce_min, 1)
        try:
            with pytest.raises(TimeoutError):
                waiting.result(0.1)  # many glances, none of which ends the wait
            own.abort()
            with pytest.raises(RankLost):
                waiting.result(PATIENCE)
        finally:
            other.all_reduce_min(1)
