"""`Generation`: turns one sequence's reports into chunks."""

import copy
from collections.abc import Sequence
from typing import Self

import attrs
import trio

from triolet.model.runtime.interface import Sampled
from triolet.scheduler.batch import Job
from triolet.server.common.errors import GenerationError
from triolet.server.common.logprobs import Logprob, PackedLogprobs
from triolet.server.common.output import Chunk, FinishReason, Usage
from triolet.server.engine.bridge import Bridge, Lease
from triolet.server.engine.messages import Report
from triolet.server.engine.request import Request
from triolet.server.text.detokenizer import Detokenizer
from triolet.server.text.reply_parser import ReplyParser
from triolet.server.text.vocabulary import Vocabulary


class Generation:
    """An async iterator of chunks, valid inside the block that opened it.

    It ends after the chunk that has a `finish_reason`. Any other end raises `GenerationError`.
    """

    # A class, because `break` does not close an async generator, and one that yields inside a
    # cancel scope misdirects cancellation (PEP 789).

    def __init__(
        self,
        bridge: Bridge,
        lease: Lease,
        job: Job,
        request: Request,
        vocabulary: Vocabulary,
        packed: bool,
    ) -> None:
        """If `packed`, logprobs are not tuples, but take a twentieth of their memory."""
        self._job = job
        self._packed = packed
        self._bridge = bridge
        self._lease = lease
        _, self._reports = lease.channel
        self._request = request
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary, request.sampling, request.reply_format.markers)
        self._parser: ReplyParser | None = None
        if request.reply_format.thinking or request.reply_format.calls:
            structured = request.sampling.structured_outputs is not None
            self._parser = ReplyParser(request.reply_format, structured)
        self._last: Chunk | None = None
        self._reasoning_tokens = 0
        self._prompt_scores = PackedLogprobs(vocabulary.piece) if job.score_prompt else None
        self._completion_tokens = 0
        self._finished = False
        self._failure: GenerationError | None = None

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
                raise copy.copy(self._failure)  # the request's other sequences may have it too
            # No await follows the receive, so a cancelled call loses nothing.
            if (chunk := self._merge(await self._receive())) is not None:
                return chunk
        raise StopAsyncIteration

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
            if self._prompt_scores is not None:
                self._prompt_scores.extend(report.prompt_scores)
            for sampled in report.tokens:
                taken.append(sampled)
                is_stop = sampled.token in self._job.stop_ids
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
        prompt_tokens, reasoning_tokens = len(self._job.prompt), self._reasoning_tokens
        chunk = Chunk(
            text=text,
            token_ids=tuple([sampled.token for sampled in taken]),
            usage=Usage(prompt_tokens, self._completion_tokens, cached_tokens, reasoning_tokens),
            logprobs=() if sampling.logprobs is None else self._logprobs(taken),
            prompt_logprobs=self._take_prompt_scores(),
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

    def _logprobs(self, rows: list[Sampled]) -> Sequence[Logprob]:
        logprobs = PackedLogprobs(self._vocabulary.piece)
        logprobs.extend(rows)
        return logprobs if self._packed else tuple(logprobs)

    def _take_prompt_scores(self) -> Sequence[Logprob]:
        scores, self._prompt_scores = self._prompt_scores, None
        return () if scores is None else scores if self._packed else tuple(scores)
