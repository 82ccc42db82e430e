"""Compiles grammars in child processes, and keeps the latest ones."""

import copy
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import attrs
import trio
from tokenizers import Tokenizer

from triolet.server.text.grammar.process import (
    GrammarProcess,
    GrammarRefused,
    Lost,
    OutOfTime,
    SchemaRefused,
    open_first_process,
)

QUICK_SECONDS = 0.25  # of processor time. A grammar that needs more starts again, as a slow one.
MOST_SECONDS = 10.0
CACHED_GRAMMARS = 32
CACHED_BYTES = 256 * 2**20

T = TypeVar("T")
Relaxed = tuple[str, list[str]]  # a schema that compiles, and the keywords that it has lost


@attrs.define(eq=False)
class _Compiled:
    process: GrammarProcess
    memory: int
    users: int = 0


@attrs.define
class _Index:
    """The process that has indexed the vocabulary; or, once `ready`, why there is none."""

    ready: trio.Event = attrs.Factory(trio.Event)
    process: GrammarProcess | None = None
    special: frozenset[int] = frozenset()
    error: Exception = attrs.Factory(lambda: Lost("the grammar processes have ended"))


class GrammarCompiler:
    """One engine's grammar processes, and its cache of compiled grammars.

    Its methods raise `GrammarRefused` for a grammar's fault, and `OSError` for the machine's.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        tokenizer: Tokenizer | None,
        end_tokens: frozenset[int],
        vocab_size: int,
    ) -> None:
        self._nursery = nursery
        self._tokenizer = tokenizer
        self._end_tokens = sorted(token for token in end_tokens if token < vocab_size)
        self._vocab_size = vocab_size
        self._index: _Index | None = None
        self._cache: dict[str, _Compiled] = {}  # the least lately used first
        self._relaxed: dict[str, list[Relaxed]] = {}  # likewise
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        # Apart, so that an ordinary schema never waits behind costly ones.
        self._quick, self._slow = trio.CapacityLimiter(4), trio.CapacityLimiter(2)

    async def special_tokens(self) -> frozenset[int]:
        """Those that no text in a grammar can match."""
        return (await self._indexed()).special

    async def relax(self, job: str, count: int) -> list[Relaxed]:
        """`job` is the JSON that `worker.relax_schemas` takes, with `count` schemas."""
        async with self._locks.setdefault(job, trio.Lock()):
            if (results := self._relaxed.pop(job, None)) is None:
                done: list[Relaxed] = []
                await self._indexed()  # its failure is no schema's
                try:
                    await self._in_time(partial(self._try_relaxing, job, count, done))
                except GrammarRefused as error:
                    raise SchemaRefused(str(error), len(done)) from None
                results = done
            self._relaxed[job] = results
            if len(self._relaxed) > CACHED_GRAMMARS:
                del self._relaxed[next(iter(self._relaxed))]
            return results

    async def check(self, grammar: str) -> None:
        async with self._compiled(grammar):
            pass

    @asynccontextmanager
    async def open_matcher(self, grammar: str) -> AsyncIterator[GrammarProcess]:
        """A process that computes one request's masks."""
        async with self._compiled(grammar) as compiled:
            with closing(await compiled.fork()) as matcher:
                yield matcher

    @asynccontextmanager
    async def _compiled(self, grammar: str) -> AsyncIterator[GrammarProcess]:
        # Whoever compiles does so in their own scope. If they leave, the next in line starts over.
        async with self._locks.setdefault(grammar, trio.Lock()):
            if (entry := self._cache.pop(grammar, None)) is None or entry.process.has_ended():
                if entry is not None:
                    entry.process.close()
                entry = await self._in_time(partial(self._try, grammar))
            self._cache[grammar] = entry
            entry.users += 1
        try:
            yield entry.process
        finally:
            entry.users -= 1
            self._evict()

    async def _in_time(self, attempt: Callable[[float, bool], Awaitable[T]]) -> T:
        await self._indexed()  # first, and outside the limits: it is no fault of this grammar's
        try:
            async with self._quick:
                return await attempt(QUICK_SECONDS, False)
        except OutOfTime:
            pass
        try:
            async with self._slow:
                return await attempt(MOST_SECONDS, True)
        except OutOfTime:
            raise GrammarRefused(f"it takes more than {MOST_SECONDS:g} s to compile") from None

    async def _fork(self) -> GrammarProcess:
        index = (await self._indexed()).process
        assert index is not None
        return await index.fork()

    async def _try_relaxing(
        self, job: str, count: int, done: list[Relaxed], seconds: float, slow: bool
    ) -> None:
        """Results come one by one, so `done` shows which schema a process died of."""
        done.clear()
        with closing(await self._fork()) as process:
            await process.send(json.dumps({"job": job, "seconds": seconds, "slow": slow}).encode())
            for _ in range(count):
                await trio.lowlevel.checkpoint()  # a result that has already come has none
                schema, pointers = await process.receive()
                done.append((schema, pointers))

    async def _try(self, grammar: str, seconds: float, slow: bool) -> _Compiled:
        process = await self._fork()
        try:
            message = {"grammar": grammar, "seconds": seconds, "slow": slow}
            await process.send(json.dumps(message).encode())
            return _Compiled(process, await process.receive())
        except BaseException:
            process.close()
            raise

    def _evict(self) -> None:
        idle = {grammar: entry for grammar, entry in self._cache.items() if not entry.users}
        count, memory = len(idle), sum([entry.memory for entry in idle.values()])
        for grammar, entry in idle.items():
            if count <= CACHED_GRAMMARS and memory <= CACHED_BYTES:
                break
            self._cache.pop(grammar).process.close()
            count, memory = count - 1, memory - entry.memory

    async def _indexed(self) -> _Index:
        if self._tokenizer is None or not self._end_tokens:
            raise GrammarRefused("this model has no tokenizer, or no end token")
        if self._nursery.cancel_scope.cancel_called:
            raise Lost("the engine has closed")
        if (index := self._index) is None:
            # In the engine's nursery, so that a first caller who leaves wastes nothing.
            self._nursery.start_soon(self._keep_index, index := _Index())
            self._index = index
        await index.ready.wait()
        if index.process is None:
            raise copy.copy(index.error)
        return index

    async def _keep_index(self, index: _Index) -> None:
        """Runs until the engine closes, or the process dies. The next grammar starts another."""
        try:
            async with open_first_process() as (handle, process):
                await handle.send(await trio.to_thread.run_sync(self._vocabulary))
                index.special, index.process = frozenset(await handle.receive()), handle
                index.ready.set()
                await process.wait()
        except OSError as error:
            index.error = Lost(str(error))
        except Exception as error:  # it must not reach the engine's nursery
            index.error = GrammarRefused(f"the vocabulary cannot be indexed: {error}")
        finally:
            self._index = index.process = None
            index.ready.set()
            while self._cache:
                self._cache.popitem()[1].process.close()

    def _vocabulary(self) -> bytes:
        assert self._tokenizer is not None
        message = {
            "tokenizer": self._tokenizer.to_str(),
            "size": max(self._vocab_size, self._tokenizer.get_vocab_size()),
            "end_tokens": self._end_tokens,
        }
        return json.dumps(message).encode()
