"""`EngineThread`: an engine on a Trio thread of its own, for callers that do not run Trio."""

import atexit
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any

import trio

from triolet.calls import Call
from triolet.server.common.errors import EngineError
from triolet.server.engine.engine import Engine, core_of

FORKED = "The engine runs in the process that opened it, and this one is a fork. Open another."
REENTERED = "The engine was called from its own thread, which cannot wait for itself."


class EngineThread:
    """Every call is a task inside the engine's block, so none outlives the engine."""

    engine: Engine  # set once `block` is answered with no error

    def __init__(self, open_engine: Callable[[], AbstractAsyncContextManager[Engine]]) -> None:
        self.block = Call.holding(self._open)
        self._open_engine = open_engine
        self._calls: trio.Nursery | None = None
        self._is_claimed = False
        self._process = os.getpid()
        # A daemon, or a block that was never left would keep `atexit` from running.
        self._thread = threading.Thread(target=self._main, name="triolet-engine", daemon=True)

    def claim(self) -> None:
        if self._is_claimed:
            raise RuntimeError("each call of open_engine() can be entered once")
        self._is_claimed = True

    def start(self) -> None:
        atexit.register(self.block.cancel_and_wait)
        self._thread.start()

    @contextmanager
    def closing(self, *, is_failing: bool) -> Iterator[None]:
        """Around the wait for `block` to end. Raises what killed the engine, unless the caller
        `is_failing` with an exception of its own."""
        try:
            yield
        finally:
            if self.block.ended:
                atexit.unregister(self.block.cancel_and_wait)
                if self._thread.is_alive():
                    self._thread.join()  # it has only Trio's own tidying left
        if self.block.error is not None and not is_failing:
            raise self.block.error

    def submit(self, call: Call[Any]) -> None:
        if os.getpid() != self._process:
            return call.end(EngineError(FORKED))
        if threading.current_thread() is self._thread:
            return call.end(RuntimeError(REENTERED))
        try:
            self._token.run_sync_soon(self._spawn, call)
        except trio.RunFinishedError:
            call.end(self._closed_error())

    def _spawn(self, call: Call[Any]) -> None:
        if self._calls is None:
            call.end(self._closed_error())
        else:
            self._calls.start_soon(call.run, self._closed_error)

    def _closed_error(self) -> EngineError:
        return core_of(self.engine).closed_error()

    def _main(self) -> None:
        try:
            trio.run(self.block.run, self._closed_error)
        except BaseException as error:  # Trio could not start, as with no descriptor left
            self.block.end(error)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Engine]:
        self._token = trio.lowlevel.current_trio_token()
        async with self._open_engine() as self.engine, trio.open_nursery() as self._calls:
            try:
                yield self.engine
            finally:
                self._calls = None
