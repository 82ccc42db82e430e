"""What is added to a row's logits. No step's work here grows with a sequence's length."""

from collections.abc import Iterable, Mapping

import attrs
import numpy as np
from numpy.typing import NDArray

NO_TOKENS = np.zeros(0, np.int32)


@attrs.frozen(eq=False)
class LogitBias:
    """Built once, and shared by every sequence of a request."""

    tokens: NDArray[np.int32]
    values: NDArray[np.float32]


def logit_bias(values: Mapping[int, float], forbidden: Iterable[int] = ()) -> LogitBias | None:
    if not (merged := {**values, **dict.fromkeys(forbidden, -np.inf)}):
        return None
    return LogitBias(np.fromiter(merged, np.int32), np.fromiter(merged.values(), np.float32))


class TokenCounts:
    """The distinct tokens that one sequence's penalties fall on, kept as its tokens arrive.

    The repetition penalty counts the prompt, as in transformers; OpenAI's two do not.
    """

    def __init__(self, prompt_tokens: NDArray[np.int32], presence: float, frequency: float) -> None:
        """`prompt_tokens` are distinct and sorted."""
        self.generated = 0
        self._prompt_tokens = prompt_tokens
        self._presence, self._frequency = presence, frequency
        self._size = len(prompt_tokens)
        self._tokens, self._shifts = prompt_tokens, np.zeros(self._size, np.float32)
        self._counts: dict[int, tuple[int, int]] = {}  # of a generated token: its place and count

    def add(self, token: int) -> None:
        place, count = self._counts.get(token) or (self._place(token), 0)
        if place is None:
            place, self._size = self._size, self._size + 1
            if place == len(self._tokens):  # a copy, so the prompt's own array is never written
                self._tokens = np.resize(self._tokens, 2 * place + 16)
                self._shifts = np.resize(self._shifts, 2 * place + 16)
            self._tokens[place] = token
        self._counts[token] = place, count + 1
        self._shifts[place] = self._shift(count + 1)
        self.generated += 1

    def edits(self, drafts: Iterable[int] = ()) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The tokens, and what to add to each one's logit, as if `drafts` had been added too."""
        tokens, shifts = self._tokens[: self._size], self._shifts[: self._size]
        guessed: dict[int, tuple[int, int]] = {}
        for token in drafts:
            known = guessed.get(token) or self._counts.get(token)
            place, count = known or (self._place(token), 0)
            if place is None:
                place, tokens = len(tokens), np.append(tokens, np.int32(token))
            if not guessed or place == len(shifts):
                shifts = np.resize(shifts, len(tokens))
            guessed[token] = place, count + 1
            shifts[place] = self._shift(count + 1)
        return tokens, shifts

    def _place(self, token: int) -> int | None:
        place = int(self._prompt_tokens.searchsorted(np.int32(token)))
        found = place < len(self._prompt_tokens) and self._prompt_tokens[place] == token
        return place if found else None

    def _shift(self, count: int) -> float:
        return -(self._presence + count * self._frequency)
