"""Runs the work that grows with a client's input in threads, so that the event loop stays free."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

import trio

from triolet.model.runtime.machine import return_freed_memory

T = TypeVar("T")

_local = threading.local()


class Threads:
    """One engine's worker threads for parsing and tokenizing."""

    def __init__(self) -> None:
        # Apart, so that an ordinary request never waits behind large ones.
        self._ordinary = trio.CapacityLimiter(8)
        self._large = trio.CapacityLimiter(2)

    async def run(self, work: Callable[[], T], *, large: bool = False) -> T:
        """A cancelled call returns at once. Its work ends at its next `check_cancelled`, and keeps
        its place in the limiter until then, which bounds such leftovers."""

        def run() -> T:
            _local.is_working = True
            try:
                return work()
            except BaseException as error:
                forget_locals(error)
                raise
            finally:
                _local.is_working = False
                if large:
                    return_freed_memory()

        limiter = self._large if large else self._ordinary
        return await trio.to_thread.run_sync(
            run, thread_name="triolet-prepare", abandon_on_cancel=True, limiter=limiter
        )


def check_cancelled() -> None:
    """In work that `Threads` runs, raise if its request has ended. Elsewhere, do nothing."""
    if getattr(_local, "is_working", False):
        trio.from_thread.check_cancelled()


@contextmanager
def cancellable_in(module: str) -> Iterator[None]:
    """`check_cancelled` at each call into a library's module, which must hold no locks."""

    def trace(frame: FrameType, *_: object) -> None:
        if frame.f_globals.get("__name__") == module:
            check_cancelled()

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def forget_locals(error: BaseException) -> None:
    """Clear the finished frames that an error passed through. The traceback can still be printed.

    A frame that names its own error is a cycle, which would keep a request's body alive until the
    next full collection.
    """
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            traceback.clear_frames(each.__traceback__)
            pending += [each.__cause__, each.__context__, *getattr(each, "exceptions", ())]
            if each.__suppress_context__:
                each.__context__ = None  # a parser's error holds all of its input
