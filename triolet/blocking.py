"""The engine for scripts, notebooks and threads: `triolet.Engine`'s methods, with no `await`."""

import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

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


class Generation(GenerationFront):
    """An iterator of chunks, valid inside the block that opened it."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        with self._reading() as call:
            chunk = call.wait()
        if chunk is None:
            raise StopIteration
        return self._read.add(chunk)


class _GenerationBlock(GenerationBlockFront):
    def __enter__(self) -> Generation:
        self._claim()
        try:
            self._thread.submit(self._block)
            self._block.wait()
            self._generation = Generation(self._thread, self._block)
            return self._generation
        except BaseException:
            self._block.cancel_and_wait()
            raise

    def __exit__(self, *_: object) -> None:
        self._block.cancel_and_wait()


def _blocking(
    method: Callable[Concatenate[on_trio.Engine, P], Awaitable[T]],
) -> Callable[Concatenate["Engine", P], T]:
    @wraps(method)
    def wait_for(self: "Engine", /, *args: P.args, **keywords: P.kwargs) -> T:
        with self._prepare(method, args, keywords) as call:
            try:
                self._thread.submit(call)
                return call.wait()
            finally:
                call.cancel_and_wait()

    return wait_for


class Engine(EngineFront):
    """A loaded model. Get one from `open_engine`, and share it among any number of threads."""

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, model: str | None = None
    ) -> AbstractContextManager[Generation]:
        """Stream a reply. However the `with` block is left, all has been released when it is."""
        return _GenerationBlock(self._thread, prompt, sampling, model)

    complete = _blocking(on_trio.Engine.complete)
    complete_many = cast(
        CompleteMany[list[Reply], list[Reply | Exception]], _blocking(on_trio.Engine.complete_many)
    )
    tokenize = _blocking(on_trio.Engine.tokenize)
    detokenize = _blocking(on_trio.Engine.detokenize)
    embed = _blocking(on_trio.Engine.embed)
    rerank = _blocking(on_trio.Engine.rerank)


class _EngineBlock:
    def __init__(self, thread: EngineThread) -> None:
        self._thread = thread

    def __enter__(self) -> Engine:
        self._thread.claim()
        try:
            self._thread.start()
            self._thread.block.wait()
            return Engine(self._thread)
        except BaseException as error:
            self.__exit__(type(error))
            raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._thread.closing(is_failing=kind is not None):
            self._thread.block.cancel_and_wait()


@model_and(EngineOptions)
def open_engine(model: str | os.PathLike[str], **options: Any) -> AbstractContextManager[Engine]:
    """`triolet.open_engine` for a `with` block. The engine runs on a thread of its own.

    Leaving the block waits until the engine has closed, whatever Ctrl-C does meanwhile. If the
    engine dies, every call raises `EngineError`, and so does the end of the block.
    """
    return _EngineBlock(EngineThread(partial(on_trio.open_engine, model, **options)))
