"""Weighs guesses against the time that they add to a step. The unit is one accepted token."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import attrs


class Choice(NamedTuple):
    gain: float  # the tokens that it should add, less the price of its rows
    counts: list[int]  # of each sequence's guesses
    tokens: float
    seconds: float  # of the step


@attrs.frozen
class Pricing:
    times: Sequence[float]  # of the step with no guess, with one, and so on
    per_second: float  # what the engine would make in a second that it did not spend on guesses

    def choose(self, chances: Sequence[Sequence[float]]) -> Choice:
        """The likeliest guesses of all sequences, as many as gain most. Chances never rise."""
        ranked = sorted((-chance, owner) for owner, own in enumerate(chances) for chance in own)
        expected = list(accumulate((-chance for chance, _ in ranked), initial=0.0))
        gains = [
            tokens - self.per_second * (seconds - self.times[0])
            for tokens, seconds in zip(expected, self.times, strict=False)
        ]
        best, counts = gains.index(max(gains)), [0] * len(chances)
        for _, owner in ranked[:best]:
            counts[owner] += 1
        return Choice(gains[best], counts, expected[best], self.times[best])
