"""The embedding API."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

import trio

from triolet.scheduler.batch import Statistics
from triolet.server.common.output import Reply, fold
from triolet.server.common.sampling import Sampling
from triolet.server.engine.admission import Admission, GenerationBlock
from triolet.server.engine.core import EngineCore, open_core
from triolet.server.engine.generation import Generation
from triolet.server.engine.opening import read_model
from triolet.server.engine.options import EngineOptions
from triolet.server.engine.ranks import Ranks, join_group
from triolet.server.engine.request import Inputs
from triolet.server.text.prompts import Prompt


class Engine:
    """A loaded model. Get one from `open_engine`, and share it among any number of tasks."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core

    @property
    def model_name(self) -> str:
        return self._core.name

    @property
    def max_model_len(self) -> int:
        return self._core.capacity.max_model_len

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None
    ) -> AbstractAsyncContextManager[Generation]:
        """Stream a reply to text, token ids or chat messages.

        However the `async with` block is left, the sequence and its KV blocks have been released
        when it is. Entering raises `RequestError`, `OverloadedError` or `EngineError`.
        """
        core = self._core

        async def prepare() -> Admission:
            request = await core.prepare(lambda: Inputs([prompt], sampling or Sampling()))
            return core.admit(request, packed=False)

        return GenerationBlock(prepare)

    async def complete(self, prompt: Prompt, sampling: Sampling | None = None) -> Reply:
        """The whole reply at once."""
        async with self.generate(prompt, sampling) as generation:
            return fold([chunk async for chunk in generation])

    def statistics(self) -> Statistics:
        return self._core.statistics()


def core_of(engine: Engine) -> EngineCore:
    """For the HTTP API, which admits several sequences at once."""
    return engine._core


@asynccontextmanager
async def open_engine(model: str | os.PathLike[str], **options: Any) -> AsyncIterator[Engine]:
    """Load a model from a folder or the Hugging Face hub, and run it for the length of the block.

    The keywords are the engine flags of `triolet serve`. A model that cannot be opened raises
    `LoadError`. If the engine dies, the block is cancelled and `EngineError` is raised from it.
    """
    settings = EngineOptions(**options)
    name = os.fspath(model)
    # Importing and downloading cannot be interrupted, and hold nothing that needs releasing.
    folder, open_runner, encoder, defaults = await trio.to_thread.run_sync(
        read_model, name, settings, abandon_on_cancel=True
    )
    with join_group(settings.tensor_parallel_size) as member:
        ranks = Ranks(folder, settings, member)
        async with open_core(
            settings.served_model_name or name,
            partial(ranks.open_runner, open_runner),
            encoder,
            defaults,
            settings,
            ranks.run,
        ) as core:
            yield Engine(core)
