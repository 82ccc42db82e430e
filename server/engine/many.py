"""Completes any number of prompts, a few at a time: enough to keep the engine full."""

from collections.abc import Sequence
from functools import partial

import trio

from triolet.server.common.errors import EngineError, GenerationError, OverloadedError, RequestError
from triolet.server.common.output import Reply, fold
from triolet.server.common.sampling import Sampling
from triolet.server.engine.arguments import one_prompt
from triolet.server.engine.core import EngineCore
from triolet.server.engine.generation import Generation
from triolet.server.engine.progress import Report
from triolet.server.engine.request import Inputs, Request
from triolet.server.text.prompts import Prompt

RETRY_SECONDS = 0.05  # while other callers keep the queue full


class Window:
    """The sequences that all of an engine's `complete_many` calls may hold together."""

    def __init__(self, max_num_seqs: int, most_sequences: int) -> None:
        # Twice the slots, so that one is waiting whenever a slot frees. Others keep half the queue.
        self._size = self._free = min(2 * max_num_seqs, (max_num_seqs + most_sequences) // 2)
        self._turn = trio.Lock()
        self._freed = trio.lowlevel.ParkingLot()

    async def take(self, sequences: int) -> None:
        """More than the window's size are taken when it is empty."""
        async with self._turn:
            while self._free < min(sequences, self._size):
                await self._freed.park()
            self._free -= sequences

    def give_back(self, sequences: int) -> None:
        self._free += sequences
        self._freed.unpark_all()


class Many:
    """One call of `complete_many`. Result `i` is choice `i % n` of prompt `i // n`."""

    def __init__(
        self, core: EngineCore, window: Window, n: int, report: Report, return_exceptions: bool
    ) -> None:
        self._core, self._window, self._n = core, window, n
        self._report, self._return_exceptions = report, return_exceptions
        self._results: dict[int, Reply | Exception] = {}
        self._total = 0

    async def run(
        self, prompts: Sequence[Prompt], samplings: Sequence[Sampling]
    ) -> list[Reply | Exception]:
        self._total = len(prompts) * self._n
        self._report(0, self._total)
        await trio.lowlevel.checkpoint()
        try:
            async with trio.open_nursery() as nursery:
                for index, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
                    await self._window.take(self._n)
                    nursery.start_soon(self._complete, index, prompt, sampling)
        except BaseExceptionGroup as group:
            first = _first_of(group)  # the nurseries are ours, and the caller expects no group
        else:
            return [self._results[place] for place in range(self._total)]
        raise first

    async def _complete(self, index: int, prompt: Prompt, sampling: Sampling) -> None:
        start, n = index * self._n, self._n
        try:
            request = await self._core.prepare(
                lambda: Inputs([one_prompt(prompt, "put them in the outer list")], sampling, n)
            )
            await self._generate(start, request)
        except (RequestError, OverloadedError) as error:
            if start in self._results:
                raise  # from the caller's `progress`
            self._record(range(start, start + n), error)
        finally:
            self._window.give_back(n)

    async def _generate(self, start: int, request: Request) -> None:
        while True:
            admission = self._core.admit(request, packed=False)
            try:
                async with admission:
                    return await admission.read_all(partial(self._read, start))
            except OverloadedError:
                if admission.leases:
                    raise
            await trio.sleep(RETRY_SECONDS)

    async def _read(self, start: int, choice: int, generation: Generation) -> None:
        result: Reply | Exception
        try:
            result = fold([chunk async for chunk in generation])
        except EngineError:
            raise  # no fault of this prompt's
        except GenerationError as error:
            result = error
        self._record([start + choice], result)

    def _record(self, places: Sequence[int], result: Reply | Exception) -> None:
        if isinstance(result, Exception):
            result.args = (f"prompts[{places[0] // self._n}]: {result}",)
            if not self._return_exceptions:
                raise result
            result = result.with_traceback(None)  # its frames hold the prompt's tokens
        self._results.update(dict.fromkeys(places, result))
        self._report(len(self._results), self._total)


def _first_of(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """Ctrl-C goes before a failure, and a failure before the cancellations that it caused."""
    leaves = [_first_of(e) if isinstance(e, BaseExceptionGroup) else e for e in group.exceptions]
    return min(leaves, key=lambda e: (isinstance(e, trio.Cancelled), isinstance(e, Exception)))
