"""Builds the chunks of one sequence's reply from its tokens."""

from collections.abc import Iterable, Sequence

import attrs

from triolet.model.runtime.interface import Score
from triolet.scheduler.batch import Job
from triolet.server.common.logprobs import Logprob, PackedLogprobs
from triolet.server.common.output import Chunk, FinishReason, Usage
from triolet.server.common.sampling import Sampling
from triolet.server.text.detokenizer import Detokenizer
from triolet.server.text.reply_parser import ReplyParser
from triolet.server.text.template import ReplyFormat
from triolet.server.text.vocabulary import Vocabulary


class ChunkBuilder:
    """`add` tokens as they come, and `take` a chunk with all that is new.

    If `packed`, the chunks' logprobs are not tuples, and need a twentieth of the memory.
    """

    def __init__(
        self,
        job: Job,
        sampling: Sampling,
        reply_format: ReplyFormat,
        vocabulary: Vocabulary,
        packed: bool,
    ) -> None:
        self._job = job
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._packed = packed
        self._detokenizer = Detokenizer(vocabulary, sampling, reply_format.markers)
        self._parser: ReplyParser | None = None
        if reply_format.thinking or reply_format.calls or reply_format.wrapping:
            self._parser = ReplyParser(reply_format, sampling.structured_outputs is not None)
        self._prompt_scores = PackedLogprobs(vocabulary.piece) if job.score_prompt else None
        self._tokens: list[int] = []
        self._scores: list[Score] = []
        self._text = ""
        self._stop_token: int | None = None
        self._completion_tokens = self._reasoning_tokens = self._routed = 0

    def add(
        self, tokens: Sequence[int], scores: Iterable[Score], prompt_scores: Iterable[Score]
    ) -> bool:
        """Whether a stop string has ended the reply. No token after it is taken."""
        sampling, detokenizer = self._sampling, self._detokenizer
        if self._prompt_scores is not None:
            self._prompt_scores.extend(prompt_scores)
        self._scores += scores
        # Only stop strings and the parser need to know where each token ends.
        by_token = sampling.stop or self._parser is not None
        runs: Iterable[Sequence[int]] = zip(tokens) if by_token or not tokens else [tokens]
        for run in runs:
            self._tokens += run
            if run[-1] in self._job.stop_ids:  # nothing follows one
                self._stop_token = run[-1] if run[-1] in sampling.stop_token_ids else None
                run = run if sampling.include_stop_str_in_output else run[:-1]
            if run:
                self._text += self._route(detokenizer.push(*run))
            if detokenizer.stop_found is not None:
                return True
        return False

    def take(self, cached_tokens: int, finish_reason: FinishReason | None) -> list[Chunk]:
        """None if nothing is new, and two if text has followed a tool call."""
        if finish_reason is None and not self._tokens:
            return []
        taken, self._tokens, text, self._text = self._tokens, [], self._text, ""
        self._completion_tokens += len(taken)
        counts = len(self._job.prompt), self._completion_tokens, cached_tokens
        chunk = Chunk(
            text=text if finish_reason is None else text + self._detokenizer.flush(),
            token_ids=tuple(taken),
            usage=Usage(*counts, self._reasoning_tokens),
            logprobs=() if self._sampling.logprobs is None else self._take_logprobs(len(taken)),
            prompt_logprobs=self._take_prompt_scores(),
            finish_reason=finish_reason,
            stop_reason=self._detokenizer.stop_found or self._stop_token,
        )
        return [chunk] if self._parser is None else self._split(chunk, self._parser)

    def _route(self, text: str) -> str:
        """One token's text goes to the parser, if there is one, and otherwise to the chunk."""
        if (parser := self._parser) is None:
            return text
        was_thinking = parser.thinking
        parser.feed(text)
        self._routed += 1
        if was_thinking or parser.thinking:  # the opener counts whole, as the closer does
            self._reasoning_tokens = (self._reasoning_tokens or self._routed - 1) + 1
        return ""

    def _split(self, chunk: Chunk, parser: ReplyParser) -> list[Chunk]:
        last = []
        if (finish_reason := chunk.finish_reason) is not None:
            parser.feed(chunk.text, last=True)
            if finish_reason == "stop" and parser.called:
                finish_reason = "tool_calls"
        reasoning, text, calls = parser.take()
        stop_reason = chunk.stop_reason
        if finish_reason is not None and parser.afterword:
            # A chunk's text comes before its calls, so text that followed them needs its own.
            afterword = Chunk(
                text=parser.afterword,
                token_ids=(),
                usage=chunk.usage,
                finish_reason=finish_reason,
                stop_reason=stop_reason,
            )
            last, finish_reason, stop_reason = [afterword], None, None
        first = attrs.evolve(
            chunk,
            text=text,
            reasoning=reasoning,
            tool_calls=calls,
            finish_reason=finish_reason,
            stop_reason=stop_reason,
        )
        return [first, *last]

    def _take_logprobs(self, count: int) -> Sequence[Logprob]:
        logprobs = PackedLogprobs(self._vocabulary.piece)
        logprobs.extend(self._scores[:count])  # the rest came after a stop string
        self._scores.clear()
        return logprobs if self._packed else tuple(logprobs)

    def _take_prompt_scores(self) -> Sequence[Logprob]:
        scores, self._prompt_scores = self._prompt_scores, None
        return () if scores is None else scores if self._packed else tuple(scores)
