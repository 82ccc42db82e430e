"""What `triolet.blocking` and `triolet.aio` share: everything but how they wait."""

import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, Protocol, TypeVar, overload

from triolet.calls import Call
from triolet.engine_thread import EngineThread
from triolet.scheduler.batch import Statistics
from triolet.server.common.errors import EngineError
from triolet.server.common.output import Chunk, PartialReply, ReadChunks
from triolet.server.common.sampling import Sampling
from triolet.server.engine.generation import Generation
from triolet.server.engine.progress import Progress, reporting
from triolet.server.text.prompts import Prompt

T = TypeVar("T")
Replies_co = TypeVar("Replies_co", covariant=True)
OrErrors_co = TypeVar("OrErrors_co", covariant=True)


class CompleteMany(Protocol[Replies_co, OrErrors_co]):
    """The type of `complete_many`, whose overloads a `ParamSpec` cannot carry."""

    @overload
    def __call__(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = ...,
        *,
        n: int = ...,
        model: str | None = ...,
        progress: Progress = ...,
        return_exceptions: Literal[False] = ...,
    ) -> Replies_co: ...

    @overload
    def __call__(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Sequence[Sampling] | None = ...,
        *,
        n: int = ...,
        model: str | None = ...,
        progress: Progress = ...,
        return_exceptions: bool,
    ) -> OrErrors_co: ...


class EngineFront:
    def __init__(self, thread: EngineThread) -> None:
        self._thread = thread

    @property
    def model_name(self) -> str:
        return self._thread.engine.model_name

    @property
    def model_names(self) -> tuple[str, ...]:
        """What `model` may be: the model's names, and those of its LoRA adapters."""
        return self._thread.engine.model_names

    @property
    def max_model_len(self) -> int:
        return self._thread.engine.max_model_len

    def statistics(self) -> Statistics:
        engine = self._thread.engine

        async def read() -> Statistics:  # there, so that it never sees half of a step's report
            return engine.statistics()

        self._thread.submit(call := Call.of(read))
        try:
            return call.wait()
        except (EngineError, RuntimeError):  # it has closed, or this is its thread
            return engine.statistics()

    @contextmanager
    def _prepare(
        self, method: Callable[..., Awaitable[T]], args: Iterable[Any], keywords: dict[str, Any]
    ) -> Iterator[Call[T]]:
        """The caller's own code stays with the caller: its iterables, and its `progress`."""
        args = list(map(_drained, args))
        keywords = {name: _drained(value) for name, value in keywords.items()}
        call = Call.of(lambda: method(self._thread.engine, *args, **keywords))
        with reporting(keywords.get("progress")) as report:
            if keywords.get("progress"):
                keywords["progress"] = lambda *counts: call.ask_waiter(partial(report, *counts))
            yield call


def _drained(value: Any) -> Any:
    """Any class's `__iter__` may be slow, be bound to its thread, or call the engine."""
    is_data = isinstance(value, str | bytes | list | tuple | Mapping) or hasattr(value, "tolist")
    return list(value) if isinstance(value, Iterable) and not is_data else value


class GenerationBlockFront:
    def __init__(
        self, thread: EngineThread, prompt: Prompt, sampling: Sampling | None, model: str | None
    ) -> None:
        self._thread = thread
        self._block = Call.holding(partial(thread.engine.generate, prompt, sampling, model=model))
        self._entered = False

    def _claim(self) -> None:
        if self._entered:
            raise RuntimeError("each call of generate() can be entered once")
        self._entered = True


async def _next_chunk(generation: Generation) -> Chunk | None:
    async for chunk in generation:
        return chunk
    return None


class GenerationFront:
    def __init__(self, thread: EngineThread, block: Call[Generation]) -> None:
        self._thread, self._generation = thread, block.result()
        self._read = ReadChunks(self._generation.so_far.usage.prompt_tokens)
        self._unclaimed: deque[Call[Chunk | None]] = deque()
        # For a block that is never left, as when Ctrl-C lands just before `__exit__` begins.
        weakref.finalize(self, block.cancel).atexit = False

    @property
    def so_far(self) -> PartialReply:
        """All the chunks that have been read, joined. It can still be asked after the block."""
        return self._read.joined()

    @contextmanager
    def _reading(self) -> Iterator[Call[Chunk | None]]:
        """A read whose waiter is interrupted goes to the next waiter, so no chunk is lost."""
        try:
            call = self._unclaimed.popleft()
        except IndexError:
            self._thread.submit(call := Call.of(partial(_next_chunk, self._generation)))
        try:
            yield call
        except BaseException as error:
            if error is not call.error:
                self._unclaimed.append(call)
            raise
