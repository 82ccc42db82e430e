"""A generation, and the block that owns it. Leaving the block is the release."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Self

import attrs
import trio

from triolet.model.step import Sampled
from triolet.server.engine.bridge import Bridge, Lease
from triolet.server.engine.errors import GRAMMAR_FAILED, GenerationError, GrammarError
from triolet.server.engine.messages import Report
from triolet.server.engine.output import Chunk, FinishReason, Logprob, Usage
from triolet.server.engine.parser import ReplyParser
from triolet.server.engine.request import Request
from triolet.server.engine.text import Detokenizer
from triolet.server.engine.vocabulary import Vocabulary


class Generation:
    """An async iterator of chunks, valid inside the block that opened it.

    It ends after the chunk that has a `finish_reason`. Any other end raises `GenerationError`.
    """

    # A class, because `break` does not close an async generator, and one that yields inside a
    # cancel scope misdirects cancellation (PEP 789).

    def __init__(
        self, bridge: Bridge, lease: Lease, request: Request, vocabulary: Vocabulary
    ) -> None:
        self._bridge = bridge
        self._lease = lease
        self._request = request
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, request.sampling, request.layout.markers)
        self._parser: ReplyParser | None = None
        if request.layout.thinking or request.layout.calls:
            structured = request.sampling.structured_outputs is not None
            self._parser = ReplyParser(request.layout, structured)
        self._last: Chunk | None = None
        self._reasoning_tokens = 0
        self._prompt_scores: list[Logprob] = []
        self._completion_tokens = 0
        self._finished = False
        self._failure: str | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if self._finished or self._failure is not None:
            await trio.lowlevel.checkpoint()
        if (chunk := self._last) is not None:
            self._last = None
            return chunk
        while not self._finished:
            if self._failure is not None:
                kind = GrammarError if self._failure.startswith(GRAMMAR_FAILED) else GenerationError
                raise kind(self._failure)
            # No await follows the receive, so a cancelled call loses nothing.
            if (chunk := self._merge(await self._receive())) is not None:
                return chunk
        raise StopAsyncIteration

    async def _receive(self) -> list[Report]:
        channel = self._lease.reports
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

    def _merge(self, reports: list[Report]) -> Chunk | None:
        sampling, detokenizer = self._request.sampling, self._detokenizer
        text = ""
        taken: list[Sampled] = []
        cached_tokens = 0
        finish_reason: FinishReason | None = None
        stop_reason: str | int | None = None
        for report in reports:
            if report.ending == "error":
                self._failure = report.error  # raised once the tokens before it have been read
                break
            cached_tokens, finish_reason = report.cached_tokens, report.ending
            self._prompt_scores += map(self._logprob, report.prompt_scores)
            for sampled in report.tokens:
                taken.append(sampled)
                is_stop = sampled.token in self._request.settings.stop_ids
                if not is_stop or sampling.include_stop_str_in_output:
                    text += self._route(detokenizer.push(sampled.token))
                if is_stop and sampled.token in sampling.stop_token_ids:
                    stop_reason = sampled.token
                if detokenizer.stop_found is not None:
                    break
            if detokenizer.stop_found is not None:
                # Whatever the device has produced since is no part of the reply.
                finish_reason, stop_reason = "stop", detokenizer.stop_found
                self._bridge.release(self._lease)
                break
        if finish_reason is not None:
            self._finished = True
            text += detokenizer.flush()
        elif not taken:
            return None
        self._completion_tokens += len(taken)
        prompt_scores, self._prompt_scores = self._prompt_scores, []
        prompt_tokens, reasoning_tokens = len(self._request.prompt), self._reasoning_tokens
        chunk = Chunk(
            text=text,
            token_ids=tuple([sampled.token for sampled in taken]),
            usage=Usage(prompt_tokens, self._completion_tokens, cached_tokens, reasoning_tokens),
            logprobs=() if sampling.logprobs is None else tuple(map(self._logprob, taken)),
            prompt_logprobs=tuple(prompt_scores),
            finish_reason=finish_reason,
            stop_reason=stop_reason,
        )
        return chunk if self._parser is None else self._split(chunk, self._parser)

    def _route(self, text: str) -> str:
        """One token's text goes to the parser, if there is one, and otherwise to the chunk."""
        if (parser := self._parser) is None:
            return text
        was_thinking = parser.thinking
        parser.feed(text)
        self._reasoning_tokens += was_thinking or parser.thinking
        return ""

    def _split(self, chunk: Chunk, parser: ReplyParser) -> Chunk:
        if (finish_reason := chunk.finish_reason) is not None:
            parser.feed(chunk.text, last=True)
            if finish_reason == "stop" and parser.called:
                finish_reason = "tool_calls"
        reasoning, text, calls = parser.take()
        stop_reason = chunk.stop_reason
        if finish_reason is not None and parser.afterword:
            # A chunk's text comes before its calls, so text that followed them needs its own.
            self._last = Chunk(
                text=parser.afterword,
                token_ids=(),
                usage=chunk.usage,
                finish_reason=finish_reason,
                stop_reason=stop_reason,
            )
            finish_reason = stop_reason = None
        return attrs.evolve(
            chunk,
            text=text,
            reasoning=reasoning,
            tool_calls=calls,
            finish_reason=finish_reason,
            stop_reason=stop_reason,
        )

    def _logprob(self, sampled: Sampled) -> Logprob:
        assert sampled.logprob is not None
        piece = self._vocabulary.piece
        top = tuple(Logprob(token, piece(token), logprob) for token, logprob in sampled.top)
        return Logprob(sampled.token, piece(sampled.token), sampled.logprob, top)


class Admission:
    """Owns the sequences of one request: all enter the queue or none, and all leave with it.

    Entering has no await between taking the leases and returning, so no cancel can fall between
    acquiring and the block. Ctrl-C is held off in both methods for the same reason.
    """

    def __init__(self, bridge: Bridge, vocabulary: Vocabulary, requests: Sequence[Request]) -> None:
        self.leases: list[Lease] = []
        self._bridge = bridge
        self._vocabulary = vocabulary
        self._requests = requests

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> list[Generation]:
        await trio.lowlevel.checkpoint()
        self.leases = self._bridge.submit([request.submission for request in self._requests])
        return [
            Generation(self._bridge, lease, request, self._vocabulary)
            for lease, request in zip(self.leases, self._requests, strict=True)
        ]

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        # Every release is sent before the first await, so even a Ctrl-C there leaks nothing.
        for lease in self.leases:
            self._bridge.release(lease)
        with trio.CancelScope(shield=True):
            for lease in self.leases:
                await lease.released.wait()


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
        (generation,) = await self._admission.__aenter__()
        return generation

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        await self._admission.__aexit__()
