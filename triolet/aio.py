"""The engine for asyncio: `triolet.Engine`'s methods, for FastAPI and the like."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from triolet.calls import Call
from triolet.engine_thread import EngineThread
from triolet.fronts import CompleteMany, EngineFront, GenerationBlockFront, GenerationFront
from triolet.server.common.output import Chunk, Reply
from triolet.server.common.sampling import Sampling
from triolet.server.engine import engine as on_trio
from triolet.server.engine.keywords import model_and
from triolet.server.engine.options import EngineOptions
from triolet.server.text.prompts import Prompt

__all__ = ["Engine", "Generation", "open_engine"]

P = ParamSpec("P")
T = TypeVar("T")


async def _until(call: Call[Any], condition: Callable[[], bool]) -> None:
    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(woken.set)

    call.wake = wake
    while not condition():
        await woken.wait()
        woken.clear()


async def _wait(call: Call[T]) -> T:
    await _until(call, call.poll)
    return call.result()


async def _cancel_and_wait(call: Call[Any]) -> None:
    """The release runs on the engine's thread, where asyncio cannot cancel it.

    This only waits for it, and puts off any number of further cancellations until it has ended.
    """
    if call.ended:
        return
    call.cancel()
    # anyio spins, cancelling the task at every turn of the loop, unless it sees its own shield.
    anyio, cancelled = sys.modules.get("anyio"), None
    with anyio.CancelScope(shield=True) if anyio else nullcontext():
        while not call.ended:
            try:
                await _until(call, lambda: call.ended)
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled is not None:
        raise cancelled


class Generation(GenerationFront):
    """An async iterator of chunks, valid inside the block that opened it."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        with self._reading() as call:
            chunk = await _wait(call)
        if chunk is None:
            raise StopAsyncIteration
        return self._read.add(chunk)


class _GenerationBlock(GenerationBlockFront):
    async def __aenter__(self) -> Generation:
        self._claim()
        try:
            self._thread.submit(self._block)
            await _wait(self._block)
            self._generation = Generation(self._thread, self._block)
            return self._generation
        except BaseException:
            await _cancel_and_wait(self._block)
            raise

    async def __aexit__(self, *_: object) -> None:
        await _cancel_and_wait(self._block)


def _awaited(
    method: Callable[Concatenate[on_trio.Engine, P], Awaitable[T]],
) -> Callable[Concatenate["Engine", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def wait_for(self: "Engine", /, *args: P.args, **keywords: P.kwargs) -> T:
        with self._prepare(method, args, keywords) as call:
            try:
                self._thread.submit(call)
                return await _wait(call)
            finally:
                await _cancel_and_wait(call)

    return wait_for


class Engine(EngineFront):
    """A loaded model. Get one from `open_engine`, and share it among any number of tasks."""

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, model: str | None = None
    ) -> AbstractAsyncContextManager[Generation]:
        """Stream a reply. However the block is left, all has been released when it is."""
        return _GenerationBlock(self._thread, prompt, sampling, model)

    complete = _awaited(on_trio.Engine.complete)
    complete_many = cast(
        CompleteMany[
            Coroutine[Any, Any, list[Reply]], Coroutine[Any, Any, list[Reply | Exception]]
        ],
        _awaited(on_trio.Engine.complete_many),
    )
    tokenize = _awaited(on_trio.Engine.tokenize)
    detokenize = _awaited(on_trio.Engine.detokenize)
    embed = _awaited(on_trio.Engine.embed)
    rerank = _awaited(on_trio.Engine.rerank)


class _EngineBlock:
    def __init__(self, thread: EngineThread) -> None:
        self._thread = thread

    async def __aenter__(self) -> Engine:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            advice = "Under Trio, use triolet.open_engine."
            raise RuntimeError(f"triolet.aio.open_engine runs under asyncio. {advice}") from None
        self._thread.claim()
        try:
            self._thread.start()
            await _wait(self._thread.block)
            return Engine(self._thread)
        except BaseException as error:
            await self.__aexit__(type(error))
            raise

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._thread.closing(is_failing=kind is not None):
            await _cancel_and_wait(self._thread.block)


@model_and(EngineOptions)
def open_engine(
    model: str | os.PathLike[str], **options: Any
) -> AbstractAsyncContextManager[Engine]:
    """`triolet.open_engine` under asyncio. The engine runs on a thread of its own.

    Leaving the block waits until the engine has closed, however often the task is cancelled. If
    the engine dies, every call raises `EngineError`, and so does the end of the block.
    """
    return _EngineBlock(EngineThread(partial(on_trio.open_engine, model, **options)))
