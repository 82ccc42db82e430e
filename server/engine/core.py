"""The engine as the rest of the server sees it. `Engine` is its public face."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import trio

from triolet.model.defaults import GenerationDefaults
from triolet.server.engine.bridge import Bridge, OpenRunner
from triolet.server.engine.errors import EngineError
from triolet.server.engine.generation import Admission
from triolet.server.engine.options import EngineOptions
from triolet.server.engine.prompts import Prompt, PromptEncoder
from triolet.server.engine.request import Request, build_request
from triolet.server.engine.sampling import Sampling

PREPARING_THREADS = 4
GRACE_AFTER_DEATH = 0.1  # seconds in which readers see the error before their tasks are cancelled


class Core:
    def __init__(
        self, name: str, bridge: Bridge, encoder: PromptEncoder, defaults: GenerationDefaults
    ) -> None:
        self.name = name
        self.bridge = bridge
        self.encoder = encoder
        self._defaults = defaults
        self._preparing = trio.CapacityLimiter(PREPARING_THREADS)

    async def prepare(self, prompt: Prompt, sampling: Sampling) -> Request:
        """Tokenize and validate. Holds nothing of the engine's, so there is nothing to release."""
        # An abandoned call keeps its place in the limiter until it ends, which bounds them.
        return await trio.to_thread.run_sync(
            self._prepare,
            prompt,
            sampling,
            thread_name="triolet-prepare",
            abandon_on_cancel=True,
            limiter=self._preparing,
        )

    def _prepare(self, prompt: Prompt, sampling: Sampling) -> Request:
        capacity = self.bridge.capacity
        tokens = self.encoder.encode(prompt, capacity.vocab_size, capacity.max_model_len)
        is_plain = isinstance(prompt, Sequence) and isinstance(prompt[0], str | int)
        param = "prompt" if is_plain else "messages"
        return build_request(tokens, param, sampling, self._defaults, capacity)

    def admit(self, requests: Sequence[Request]) -> Admission:
        return Admission(self.bridge, self.encoder.vocabulary, requests)


@asynccontextmanager
async def open_core(
    name: str,
    open_runner: OpenRunner,
    encoder: PromptEncoder,
    defaults: GenerationDefaults,
    options: EngineOptions,
) -> AsyncIterator[Core]:
    bridge = Bridge(options.max_queued_requests, options.step_timeout)
    opened = False

    async def supervise(body: trio.CancelScope) -> None:
        await bridge.run(open_runner)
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
