"""What a generation gives its caller."""

from collections.abc import Sequence
from typing import Literal

import attrs

FinishReason = Literal["stop", "length"]


@attrs.frozen
class Logprob:
    """A token's log-probability, before penalties, temperature and filters."""

    token_id: int
    token_bytes: bytes  # may be part of a character
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at its position, best first

    @property
    def token(self) -> str:
        return self.token_bytes.decode(errors="replace")


@attrs.frozen
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # those of `prompt_tokens` that came from the prefix cache


@attrs.frozen(kw_only=True)
class Chunk:
    """All that is new since the last chunk. Text can lag tokens, so it may be empty."""

    text: str
    token_ids: tuple[int, ...]
    usage: Usage  # so far
    logprobs: tuple[Logprob, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()  # in the first chunk: from the second token on
    finish_reason: FinishReason | None = None  # in the last chunk
    stop_reason: str | int | None = None  # the string of `stop` or id of `stop_token_ids` it met


@attrs.frozen(kw_only=True)
class Reply(Chunk):
    """A whole generation: its chunks, joined."""

    finish_reason: FinishReason


def fold(chunks: Sequence[Chunk]) -> Reply:
    last = chunks[-1]
    if last.finish_reason is None:
        raise ValueError("the generation has not finished")
    return Reply(
        text="".join(chunk.text for chunk in chunks),
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        usage=last.usage,
        logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
        prompt_logprobs=chunks[0].prompt_logprobs,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
    )
