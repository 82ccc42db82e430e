"""Keeps the chunks of a whole reply until the last has come, compactly and under a limit."""

from triolet.server.api.errors import ApiError
from triolet.server.common.logprobs import count_entries
from triolet.server.common.output import Chunk, join

MAX_TOKENS = 2**23
MAX_LOGPROBS = 2**23  # alternatives included

_LOOSE_CHUNKS = 32


class Transcripts:
    """The chunks of each of a request's sequences."""

    def __init__(self, sequences: int) -> None:
        self.chunks: list[list[Chunk]] = [[] for _ in range(sequences)]
        self._joined = [0] * sequences  # how many of a sequence's chunks are joins
        self._tokens = self._logprobs = 0

    def add(self, index: int, chunk: Chunk) -> None:
        self._tokens += len(chunk.token_ids)
        self._logprobs += count_entries(chunk.logprobs)
        if self._tokens > MAX_TOKENS or self._logprobs > MAX_LOGPROBS:
            message = (
                f"A whole reply may hold {MAX_TOKENS} tokens and {MAX_LOGPROBS} logprobs. "
                "Stream it, or ask for less in one request."
            )
            raise ApiError(400, message, code="reply_too_large")
        chunks, joined = self.chunks[index], self._joined[index]
        # The last chunk stays apart: its text may follow tool calls, and a join puts text first.
        if len(chunks) - joined > (1 if chunk.finish_reason else _LOOSE_CHUNKS):
            chunks[joined:] = [join(chunks[joined:])]
            self._joined[index] += 1
        chunks.append(chunk)
