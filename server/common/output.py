"""What a generation gives its caller."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs

from triolet.server.common.logprobs import Logprob, join_logprobs

FinishReason = Literal["stop", "length", "tool_calls"]


@attrs.frozen
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # those of `prompt_tokens` that came from the prefix cache
    reasoning_tokens: int = 0  # those of `completion_tokens` that were reasoning


@attrs.frozen
class ToolCall:
    """In a `Reply`, a whole call. In a `Chunk`, a piece: only the first has an id and a name."""

    index: int
    id: str
    name: str
    arguments: str  # JSON


@attrs.frozen(kw_only=True)
class Chunk:
    """All that is new since the last chunk. Text can lag tokens, so it may be empty."""

    text: str
    token_ids: tuple[int, ...]
    usage: Usage  # so far
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()  # in the first chunk: from the second token on
    finish_reason: FinishReason | None = None  # in the last chunk
    stop_reason: str | int | None = None  # the string of `stop` or id of `stop_token_ids` it met


@attrs.frozen(kw_only=True)
class Reply(Chunk):
    """A whole generation: its chunks, joined."""

    finish_reason: FinishReason

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a chat message, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


def fold(chunks: Sequence[Chunk]) -> Reply:
    if chunks[-1].finish_reason is None:
        raise ValueError("the generation has not finished")
    return Reply(**attrs.asdict(join(chunks), recurse=False))


def join(chunks: Sequence[Chunk]) -> Chunk:
    """One chunk with all that these consecutive ones have."""
    last = chunks[-1]
    calls: dict[int, list[ToolCall]] = {}
    for chunk in chunks:
        for piece in chunk.tool_calls:
            calls.setdefault(piece.index, []).append(piece)
    return Chunk(
        text="".join(chunk.text for chunk in chunks),
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        usage=last.usage,
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=tuple(
            attrs.evolve(pieces[0], arguments="".join(piece.arguments for piece in pieces))
            for pieces in calls.values()
        ),
        logprobs=join_logprobs(chunk.logprobs for chunk in chunks),
        prompt_logprobs=chunks[0].prompt_logprobs,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
    )
