"""Finds the tokens of a reply that make its message: Responses gives logprobs for no others."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import attrs

from triolet.server.api.dialects.fields import JsonObject
from triolet.server.api.dialects.openai import token_text
from triolet.server.common.logprobs import Logprob, count_entries
from triolet.server.common.output import Chunk
from triolet.server.text.vocabulary import Vocabulary

_PART_BYTES, _ENTRY_BYTES = 512, 12
_REPLACEMENT = "\ufffd".encode()


class MessageLogprobs:
    """`add` each chunk, and `cover` each piece of the message. Text can lag its tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.size = 0  # in bytes
        self._vocabulary = vocabulary
        self._tokens = array("i")
        self._parts: list[Sequence[Logprob]] = []
        self._starts: list[int] = []
        self._first: int | None = None
        self._next = 0
        self._owed = 0  # bytes of text that no token covers yet

    def add(self, chunk: Chunk) -> None:
        if chunk.logprobs:
            self._starts.append(len(self._tokens))
            self._parts.append(chunk.logprobs)
            self._tokens.extend(chunk.token_ids)
            self.size += _PART_BYTES + _ENTRY_BYTES * count_entries(chunk.logprobs)
        if self._first is None:
            self._next = min(chunk.usage.reasoning_tokens, len(self._tokens))

    def cover(self, text: str) -> "Entries":
        data, tokens, piece_of = text.encode(), self._tokens, self._vocabulary.piece
        if self._first is None and data:
            # Markers and white space may lie between the reasoning and the message.
            while self._next < len(tokens) and not _opens(piece_of(tokens[self._next]), data):
                self._next += 1
            self._first = self._next
            if self._next < len(tokens) and not data[:1].isspace():
                piece = piece_of(tokens[self._next])
                self._owed = len(piece) - len(piece.lstrip())
        start = self._next
        self._owed += len(data)
        while self._owed > 0 and self._next < len(tokens):
            piece = piece_of(token := tokens[self._next])
            at = max(len(data) - self._owed, 0)
            if data.startswith(piece, at):
                self._owed -= len(piece)
            elif data.startswith(_REPLACEMENT, at) and len(piece) == 1:
                self._owed -= len(_REPLACEMENT)
            elif len(piece) == 1 and 0x80 <= piece[0] < 0xC0:
                pass  # the rest of a broken character, which has had its replacement
            elif token not in self._vocabulary.special:  # those are left out of the text
                self._owed -= len(piece)
            self._next += 1
        return Entries(self, start, self._next)

    def covered(self) -> "Entries":
        return Entries(self, self._next if self._first is None else self._first, self._next)

    def entry(self, index: int) -> Logprob:
        part = bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]


def _opens(piece: bytes, text: bytes) -> bool:
    forms = filter(None, (piece, piece.lstrip()))
    return text.startswith(_REPLACEMENT) or any(
        text.startswith(form) or form.startswith(text) for form in forms
    )


@attrs.frozen
class Entries:
    """For `Items`: they are made as they are written, and can be written again."""

    _source: MessageLogprobs
    _start: int
    _stop: int

    def __iter__(self) -> Iterator[JsonObject]:
        for entry in map(self._source.entry, range(self._start, self._stop)):
            yield _json(entry) | {"top_logprobs": list(map(_json, entry.top))}


def _json(entry: Logprob) -> JsonObject:
    piece = entry.token_bytes
    return {"token": token_text(piece), "logprob": entry.logprob, "bytes": list(piece)}
