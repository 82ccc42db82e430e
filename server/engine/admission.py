"""The blocks that own a request's sequences. Leaving the block is the release."""

import copy
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

import numpy as np
import trio

from triolet.model.runtime.interface import Vectors
from triolet.server.common.errors import GenerationError
from triolet.server.common.output import ReadChunks
from triolet.server.engine.bridge import Bridge
from triolet.server.engine.generation import Generation
from triolet.server.engine.lease import Lease
from triolet.server.engine.masking import MaskServer
from triolet.server.engine.pixels import PixelStore
from triolet.server.engine.request import Request
from triolet.server.engine.thinking_budget import ThinkingBudget, binding_budget
from triolet.server.text.chunks import ChunkBuilder
from triolet.server.text.vocabulary import Vocabulary

Reader = Callable[[int, Generation], Awaitable[None]]


class Admission:
    """Owns the sequences of one request: all enter the queue or none, and all leave with it.

    Entering has no await between taking the leases and returning, so no cancel can fall between
    acquiring and the block. Ctrl-C is held off in both methods for the same reason.
    """

    def __init__(
        self,
        bridge: Bridge,
        vocabulary: Vocabulary,
        request: Request,
        serve_masks: Callable[[str | None, ThinkingBudget | None, list[Lease]], MaskServer],
        packed: bool,
        pixels: PixelStore | None,
    ) -> None:
        self.leases: list[Lease] = []
        self._bridge = bridge
        self._vocabulary = vocabulary
        self._request = request
        self._serve_masks = serve_masks
        self._packed, self._pixels = packed, pixels
        self._masks: MaskServer | None = None

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> "Admission":
        await trio.lowlevel.checkpoint()
        with ExitStack() as holding:
            request = self._request
            if request.images and self._pixels is not None:
                request = await self._pixels.load(request, holding)
            self.leases = self._bridge.submit(request)
            self._holding = holding.pop_all()
        thinking = binding_budget(self._request)
        budget = None if thinking is None else ThinkingBudget(thinking, self._vocabulary)
        if self._request.grammar is not None or budget is not None:
            self._masks = self._serve_masks(self._request.grammar, budget, self.leases)
        return self

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        # Every release is sent before the first await, so even a Ctrl-C there leaks nothing.
        for lease in self.leases:
            self._bridge.release(lease)
        self._holding.close()
        if self._masks is not None:
            self._masks.scope.cancel()
        with trio.CancelScope(shield=True):
            for lease in self.leases:
                if not lease.released.is_set():
                    await lease.released.wait()
            if self._masks is not None:
                await self._masks.done.wait()

    def generation(self, index: int, *, remember: bool = False) -> Generation:
        """Ask once for each sequence. Only one that is to `remember` has a reply so far."""
        request = self._request
        builder = ChunkBuilder(
            request.jobs[index],
            request.sampling,
            request.reply_format,
            self._vocabulary,
            self._packed,
        )
        read = ReadChunks(len(request.jobs[index].prompt)) if remember else None
        return Generation(self._bridge, self.leases[index], builder, read)

    async def vectors(self, note: Callable[[int, int], None] | None = None) -> list[Vectors]:
        """Of a pooled request. `note` is told each text's index and cached tokens as it ends."""
        vectors = []
        for index, lease in enumerate(self.leases):
            try:
                report = await lease.channel[1].receive()
            except trio.EndOfChannel:
                raise self._bridge.closed_error() from self._bridge.error
            if report.error is not None:
                raise copy.copy(report.error)
            if report.vector is None or not np.isfinite(report.vector).all():
                raise GenerationError(f"The model's output for text {index} was not finite.")
            vectors.append(report.vector)
            if note is not None:
                note(index, report.cached_tokens)
        return vectors

    async def read_all(self, reader: Reader) -> None:
        """Run `reader` on each sequence, in a task that is made when the one before has started.

        Sequences start in order, so none goes unread, and thousands that wait cost no tasks.
        """
        if len(self.leases) == 1:
            return await reader(0, self.generation(0))
        async with trio.open_nursery() as nursery:
            for index, lease in enumerate(self.leases):
                nursery.start_soon(reader, index, self.generation(index))
                await lease.started.wait()


class GenerationBlock:
    """What `Engine.generate` returns: an admission of one, prepared on entry."""

    def __init__(self, prepare: Callable[[], Awaitable[Admission]]) -> None:
        self._prepare = prepare
        self._entered = False

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Generation:
        if self._entered:
            raise RuntimeError("each call of generate() can be entered once")
        self._entered = True
        self._admission = await self._prepare()
        await self._admission.__aenter__()
        return self._admission.generation(0, remember=True)

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        await self._admission.__aexit__()
