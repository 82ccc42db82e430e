"""`Call`: work that runs on a Trio thread while another thread, or another event loop, waits.

Ctrl-C can interrupt the waiting side anywhere. So that side takes no lock, and may repeat any step.
"""

import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

import trio

from triolet.server.common.errors import EngineError

# A signal that comes just before a wait, or to another thread, is handled only when it ends.
LONGEST_WAIT = 0.1  # seconds

T = TypeVar("T")


class Call(Generic[T]):
    """It is `answered` once it has a value or an error, and `ended` once it holds nothing.

    A block is answered when it has been entered, and stays open until it is cancelled.
    """

    def __init__(self, work: Callable[["Call[T]"], Awaitable[None]]) -> None:
        self.answered = self.ended = False
        self.error: BaseException | None = None
        self.wake: Callable[[], object] = lambda: None  # the waiter's; any thread calls it
        self._work = work
        self._value: list[T] = []
        self._errands: deque[Callable[[], object]] = deque()
        self._scope = trio.CancelScope()
        self._process = os.getpid()
        self._race: dict[None, trio.lowlevel.TrioToken | None] = {}

    @staticmethod
    def of(function: Callable[[], Awaitable[T]]) -> "Call[T]":
        async def work(call: Call[T]) -> None:
            call._value.append(await function())

        return Call(work)

    @staticmethod
    def holding(make_block: Callable[[], AbstractAsyncContextManager[T]]) -> "Call[T]":
        async def work(call: Call[T]) -> None:
            async with make_block() as value:
                call._value.append(value)
                call.answered = True
                call.wake()
                await trio.sleep_forever()

        return Call(work)

    async def run(self, closed_error: Callable[[], BaseException]) -> None:
        """On the Trio thread. A cancel from outside means that the engine has ended."""
        # One atomic step decides between this and a `cancel` that comes before the start.
        if self._race.setdefault(None, trio.lowlevel.current_trio_token()) is None:
            return
        try:
            with self._scope:
                await self._work(self)
        except BaseException as error:
            if BaseExceptionGroup("", [error]).subgroup(trio.Cancelled) is None:
                return self.end(error)
            self.end(closed_error())
        else:
            self.end(None)

    def end(self, error: BaseException | None) -> None:
        if not self.ended:
            self.error = error
            self.ended = self.answered = True
        self.wake()

    def ask_waiter(self, errand: Callable[[], object]) -> None:
        """Have a function of the caller's run where the caller is."""
        self._errands.append(errand)
        self.wake()

    def poll(self) -> bool:
        """Run what was asked of the waiter, and say whether there is an answer."""
        answered = self.answered
        while self._errands:
            self._errands.popleft()()
        return answered

    def result(self) -> T:
        if self._value:
            return self._value[0]
        raise self.error or EngineError("The engine has closed.")

    def cancel(self) -> None:
        """From any thread, and from a finalizer. It does not wait."""
        # In a fork, no thread is left to do the work.
        if (token := self._race.setdefault(None, None)) is None or os.getpid() != self._process:
            self.end(None)
        elif not self.ended:
            with suppress(trio.RunFinishedError):  # it has just ended
                token.run_sync_soon(self._scope.cancel)

    def wait(self) -> T:
        """Block this thread until there is an answer. An interruption leaves the work running."""
        self._block_until(self.poll)
        return self.result()

    def cancel_and_wait(self) -> None:
        """Block this thread until the work has ended. Ctrl-C is raised only after that."""
        interruption = None
        while not self.ended:
            try:
                self.cancel()
                self._block_until(lambda: self.ended)
            except (KeyboardInterrupt, SystemExit) as error:
                interruption = error
        if interruption is not None:
            raise interruption

    def _block_until(self, condition: Callable[[], bool]) -> None:
        wakings = SimpleQueue[None]()
        self.wake = lambda: wakings.put(None)
        while not condition():
            with suppress(Empty):
                wakings.get(timeout=LONGEST_WAIT)
