"""The engine as the rest of the server sees it. `Engine` is its public face."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

import attrs
import trio

from triolet.model.defaults import GenerationDefaults
from triolet.model.errors import LoadError
from triolet.server.engine.bridge import Bridge, OpenRunner
from triolet.server.engine.errors import EngineError, RequestError
from triolet.server.engine.generation import Admission
from triolet.server.engine.messages import Constraint
from triolet.server.engine.options import EngineOptions
from triolet.server.engine.prompts import Prompt, PromptEncoder
from triolet.server.engine.request import Request, build_request
from triolet.server.engine.sampling import Sampling

if TYPE_CHECKING:
    from triolet.server.engine.constraints import GrammarCompiler

COMPILE_SECONDS = 10.0
GRACE_AFTER_DEATH = 0.1  # seconds in which readers see the error before their tasks are cancelled

T = TypeVar("T")


async def _in_thread(work: Callable[[], T], limiter: trio.CapacityLimiter) -> T:
    return await trio.to_thread.run_sync(
        work, thread_name="triolet-prepare", abandon_on_cancel=True, limiter=limiter
    )


class Core:
    def __init__(
        self, name: str, bridge: Bridge, encoder: PromptEncoder, defaults: GenerationDefaults
    ) -> None:
        self.name = name
        self.bridge = bridge
        self.encoder = encoder
        self._defaults = defaults
        # Apart, so that an ordinary request never waits behind large ones or behind grammars.
        self._ordinary = trio.CapacityLimiter(4)
        self._large = trio.CapacityLimiter(2)
        self._compiling = trio.CapacityLimiter(2)

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        # Imported late, so that the engine runs where llguidance is not installed.
        from triolet.server.engine.constraints import GrammarCompiler

        vocab_size = self.bridge.capacity.vocab_size
        return GrammarCompiler(self.encoder.backend, self._defaults.end_tokens, vocab_size)

    async def prepare(self, prompt: Prompt, sampling: Sampling) -> Request:
        """Tokenize and validate. Holds nothing of the engine's, so there is nothing to release."""
        request = await self.off_loop(partial(self.build, prompt, sampling))
        return (await self.compile([request]))[0]

    async def off_loop(self, work: Callable[[], T], *, large: bool = False) -> T:
        # An abandoned call keeps its place in the limiter until it ends, which bounds them.
        return await _in_thread(work, limiter=self._large if large else self._ordinary)

    def build(self, prompt: Prompt, sampling: Sampling) -> Request:
        """For `off_loop`. What it returns must pass `compile` before it is admitted."""
        capacity = self.bridge.capacity
        encoded = self.encoder.encode(prompt, capacity.vocab_size, capacity.max_model_len)
        return build_request(encoded, sampling, self._defaults, capacity)

    async def compile(self, requests: list[Request]) -> list[Request]:
        """Give the requests their grammar. They differ only in their prompts."""
        if not requests[0].needs_grammar:
            return requests
        structure, layout = requests[0].sampling.structured_outputs, requests[0].layout
        limit = trio.CancelScope()

        def work() -> Callable[[], Constraint]:
            # Counted from here: time spent waiting for a thread is no fault of this grammar's.
            trio.from_thread.run_sync(setattr, limit, "relative_deadline", COMPILE_SECONDS)
            return self._grammars.compile(structure, layout)

        with limit:
            new_constraint = await _in_thread(work, limiter=self._compiling)
            return [attrs.evolve(request, new_constraint=new_constraint) for request in requests]
        param = "tools" if structure is None else "structured_outputs"
        cause = f"{param} took more than {COMPILE_SECONDS:g} s to compile."
        raise RequestError(cause, param, "invalid_grammar")

    def admit(self, requests: Sequence[Request]) -> Admission:
        return Admission(self.bridge, self.encoder.vocabulary, requests)


@asynccontextmanager
async def open_core(
    name: str,
    open_runner: OpenRunner,
    encoder: PromptEncoder,
    defaults: GenerationDefaults,
    options: EngineOptions,
    watch_ranks: Callable[[], Awaitable[None]] = trio.sleep_forever,
) -> AsyncIterator[Core]:
    bridge = Bridge(options.max_queued_requests, options.step_timeout)
    opened = False

    async def watch() -> None:
        try:
            await watch_ranks()
        except* Exception as group:
            error = group.exceptions[0]
            bridge.give_up(error if opened else LoadError(str(error)))

    async def supervise(body: trio.CancelScope) -> None:
        # Shielded: the thread needs the other ranks until it has stopped.
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as ranks:
                ranks.start_soon(watch)
                await bridge.run(open_runner)
                ranks.cancel_scope.cancel()
        if bridge.error is not None:
            await trio.sleep(GRACE_AFTER_DEATH)
            body.cancel()

    escaped: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            try:
                nursery.start_soon(supervise, nursery.cancel_scope)
                await bridge.loaded.wait()
                if bridge.error is None:
                    opened = True
                    yield Core(name, bridge, encoder, defaults)
            finally:
                bridge.stop()
    except BaseExceptionGroup as group:
        # The nursery is ours, not the caller's: what their block raised comes out as it was.
        escaped = group.exceptions[0] if len(group.exceptions) == 1 else group
    if bridge.error is not None and not opened and escaped is None:
        raise bridge.error
    if bridge.error is not None and _only_echoes_death(escaped):
        raise bridge.closed_error()
    if escaped is not None:
        raise escaped


def _only_echoes_death(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_only_echoes_death, error.exceptions))
    return error is None or isinstance(error, EngineError | trio.Cancelled)
