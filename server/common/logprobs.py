"""Log-probabilities, as a caller sees them and as they are kept."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, repeat
from typing import Any

import attrs

from triolet.model.runtime.interface import Score


@attrs.frozen
class Logprob:
    """A token's log-probability, before penalties, temperature and filters."""

    token_id: int
    token_bytes: bytes  # may be part of a character
    logprob: float
    top: tuple["Logprob", ...] = ()  # the likeliest tokens at its position, best first
    rank: int = attrs.field(default=1, eq=False)  # 1 for the likeliest token

    @property
    def token(self) -> str:
        return self.token_bytes.decode(errors="replace")


class PackedLogprobs(Sequence[Logprob]):
    """Eight bytes for each token and each alternative, and four for a rank. A `Logprob` is made
    when it is read."""

    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        self._width = 1  # a token and its alternatives
        self._tokens, self._values, self._ranks = array("i"), array("f"), array("i")

    def extend(self, rows: Iterable[Score]) -> None:
        for token, logprob, top, rank in rows:
            tokens, values = zip((token, logprob), *top, strict=True)
            self._tokens.extend(tokens)
            self._values.extend(values)
            self._ranks.append(rank)
            self._width = len(tokens)

    def __len__(self) -> int:
        return len(self._tokens) // self._width

    def __getitem__(self, index: Any) -> Any:
        found = range(len(self))[index]
        return self._entry(found) if isinstance(found, int) else tuple(map(self._entry, found))

    def __iter__(self) -> Iterator[Logprob]:
        return map(self._entry, range(len(self)))

    def _entry(self, index: int) -> Logprob:
        row = slice(index * self._width, (index + 1) * self._width)
        (token, *others), (value, *values) = self._tokens[row], self._values[row]
        top = tuple(map(Logprob, others, map(self._piece, others), values, repeat(()), count(1)))
        # Among the alternatives, tokens that are equally likely have a place each.
        rank = others.index(token) + 1 if token in others else self._ranks[index]
        return Logprob(token, self._piece(token), value, top, rank)


def count_entries(logprobs: Sequence[Logprob]) -> int:
    """Alternatives included."""
    if isinstance(logprobs, PackedLogprobs):
        return len(logprobs._tokens)
    return sum([1 + len(entry.top) for entry in logprobs])


def join_logprobs(parts: Iterable[Sequence[Logprob]]) -> Sequence[Logprob]:
    """Packed, if the parts are."""
    filled = [part for part in parts if part]
    if not (packed := [part for part in filled if isinstance(part, PackedLogprobs)]):
        return tuple(entry for part in filled for entry in part)
    joined = PackedLogprobs(packed[0]._piece)
    joined._width = packed[0]._width
    for part in packed:
        joined._tokens += part._tokens
        joined._values += part._values
        joined._ranks += part._ranks
    return joined
