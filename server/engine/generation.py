"""`Generation`: the reading end of one sequence's channel."""

import copy
from typing import Self

import trio

from triolet.server.common.errors import GenerationError
from triolet.server.common.output import Chunk, FinishReason, PartialReply, ReadChunks
from triolet.server.engine.bridge import Bridge
from triolet.server.engine.lease import Lease, Report
from triolet.server.text.chunks import ChunkBuilder


class Generation:
    """An async iterator of chunks, valid inside the block that opened it.

    It ends after the chunk that has a `finish_reason`. Any other end raises `GenerationError`.
    """

    # A class, because `break` does not close an async generator, and one that yields inside a
    # cancel scope misdirects cancellation (PEP 789).

    def __init__(
        self, bridge: Bridge, lease: Lease, builder: ChunkBuilder, read: ReadChunks | None = None
    ) -> None:
        self._read = read  # None for the HTTP API, whose streams keep nothing
        self._bridge = bridge
        self._lease = lease
        _, self._reports = lease.channel
        self._builder = builder
        self._ready: list[Chunk] = []
        self._finished = False
        self._failure: GenerationError | None = None

    @property
    def so_far(self) -> PartialReply:
        """All the chunks that have been read, joined. It can still be asked after the block."""
        assert self._read is not None
        return self._read.joined()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if self._finished or self._failure is not None:
            await trio.lowlevel.checkpoint()
        while not self._ready:
            if self._finished:
                raise StopAsyncIteration
            if self._failure is not None:
                raise copy.copy(self._failure)  # the request's other sequences may have it too
            # No await follows the receive, so a cancelled call loses nothing.
            self._ready = self._merge(await self._receive())
        chunk = self._ready.pop(0)
        return chunk if self._read is None else self._read.add(chunk)

    async def _receive(self) -> list[Report]:
        channel = self._reports
        try:
            reports = [await channel.receive()]
        except trio.EndOfChannel:
            raise self._bridge.closed_error() from self._bridge.error
        except trio.ClosedResourceError:
            raise GenerationError("The generation was read after its block ended.") from None
        try:
            while True:
                reports.append(channel.receive_nowait())
        except (trio.WouldBlock, trio.EndOfChannel, trio.ClosedResourceError):
            return reports

    def _merge(self, reports: list[Report]) -> list[Chunk]:
        cached_tokens = 0
        finish_reason: FinishReason | None = None
        for report in reports:
            if report.ending == "error":
                self._failure = report.error  # raised once the tokens before it have been read
                break
            cached_tokens, finish_reason = report.cached_tokens, report.ending
            if self._builder.add(report.tokens, report.scores, report.prompt_scores):
                # Whatever the device has produced since the stop string is no part of the reply.
                finish_reason = "stop"
                self._bridge.release(self._lease)
                break
        self._finished = finish_reason is not None
        return self._builder.take(cached_tokens, finish_reason)
