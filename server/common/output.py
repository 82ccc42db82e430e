"""What a generation gives its caller."""

from collections.abc import Sequence
from itertools import chain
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
        return _message_of(self)


@attrs.frozen(kw_only=True)
class PartialReply(Chunk):
    """The chunks that have been read so far, joined. Its last tool call may be cut short."""

    @property
    def message(self) -> dict[str, Any]:
        """What has been said as a chat message, to add to the conversation."""
        return _message_of(self)


class ReadChunks:
    """Keeps what a reader has been given, and joins it when asked."""

    def __init__(self, prompt_tokens: int) -> None:
        self._chunks: list[Chunk] = []
        nothing = PartialReply(text="", token_ids=(), usage=Usage(prompt_tokens, 0, 0))
        self._joined = 0, nothing  # of so many chunks

    def add(self, chunk: Chunk) -> Chunk:
        self._chunks.append(chunk)
        return chunk

    def joined(self) -> PartialReply:
        count, reply = self._joined
        if new := self._chunks[count:]:
            whole = join([reply, *new] if count else new)
            reply = PartialReply(**attrs.asdict(whole, recurse=False))
            self._joined = count + len(new), reply
        return reply


def _message_of(reply: Chunk) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning"] = reply.reasoning
    for call in reply.tool_calls:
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
        token_ids=tuple(chain.from_iterable(chunk.token_ids for chunk in chunks)),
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
