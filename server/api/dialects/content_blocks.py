"""For dialects whose reply is a list of blocks, each opened, filled and closed in turn."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Literal

import attrs

from triolet.server.api.dialects.base import Dialect, new_id
from triolet.server.api.dialects.fields import JsonObject
from triolet.server.api.encoding import LazyText
from triolet.server.api.models import Models
from triolet.server.common.output import Chunk

BlockKind = Literal["reasoning", "text", "call"]


def in_turn(texts: list[LazyText]) -> LazyText:
    """A string if they all are, since only a string can go straight to the socket."""
    if len(strings := [text for text in texts if isinstance(text, str)]) == len(texts):
        return "".join(strings)
    return chain.from_iterable([text] if isinstance(text, str) else text for text in texts)


@attrs.define
class ContentBlock:
    index: int
    kind: BlockKind
    id: str  # random, with no prefix
    name: str = ""
    pieces: list[str] = attrs.Factory(list)

    @property
    def content(self) -> str:
        return "".join(self.pieces)


class BlockDialect(Dialect):
    """The whole reply is made from the same blocks as the streamed one."""

    last: Chunk

    def __init__(self, models: Models, request_id: str) -> None:
        super().__init__(models, request_id)
        self.blocks: list[ContentBlock] = []

    @abstractmethod
    def _opened(self, block: ContentBlock) -> LazyText: ...

    @abstractmethod
    def _grew(self, block: ContentBlock, piece: str) -> LazyText: ...

    @abstractmethod
    def _closed(self, block: ContentBlock) -> LazyText: ...

    @abstractmethod
    def _finished(self) -> JsonObject:
        """The whole reply, once `last` has a finish reason."""

    def frames(self, index: int, chunk: Chunk) -> LazyText:
        frames = []
        for block, piece, is_new in self._absorb(chunk):
            if is_new and block.index:
                frames.append(self._closed(self.blocks[-2]))
            if is_new:
                frames.append(self._opened(block))
            if piece:
                frames.append(self._grew(block, piece))
        if chunk.finish_reason:
            frames.append(self._closed(self.blocks[-1]))
        return in_turn(frames)

    def whole(self, sequences: Sequence[Sequence[Chunk]]) -> JsonObject:
        for chunk in sequences[0]:
            list(self._absorb(chunk))
        return self._finished()

    def _absorb(self, chunk: Chunk) -> Iterator[tuple[ContentBlock, str, bool]]:
        self.last = chunk
        if chunk.reasoning:
            yield self._add("reasoning", chunk.reasoning)
        if chunk.text:
            yield self._add("text", chunk.text)
        for call in chunk.tool_calls:
            yield self._add("call", call.arguments, call.name)
        if chunk.finish_reason and not self.blocks:
            yield self._add("text", "")  # clients read the first block without looking

    def _add(self, kind: BlockKind, piece: str, name: str = "") -> tuple[ContentBlock, str, bool]:
        if is_new := bool(name) or not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(ContentBlock(len(self.blocks), kind, new_id(""), name))
        self.blocks[-1].pieces.append(piece)
        return self.blocks[-1], piece, is_new
