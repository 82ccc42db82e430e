"""One sequence's guesses for the next step, and the record of its earlier ones."""

from collections.abc import Iterable
from itertools import accumulate
from operator import mul
from typing import Literal, get_args

from triolet.model.drafting.hits import HitRecord
from triolet.model.drafting.ngrams import Ngrams
from triolet.model.runtime.interface import SamplerSettings

Source = Literal["grammar", "ngrams", "model"]


class Guesses:
    def __init__(self, settings: SamplerSettings) -> None:
        self.settings = settings  # for the draft model
        self.ngrams = Ngrams()
        self.source: Source = "ngrams"
        self.tokens: list[int] = []
        self._claimed: list[float] = []
        self._position = 0  # of the first guess
        self._records = {source: HitRecord() for source in get_args(Source)}

    def begin_step(self, tokens: list[int]) -> None:
        """Score the latest guesses against what came, whether or not a step checked them."""
        came = tokens[self._position :]
        for guess, claimed, token in zip(self.tokens, self._claimed, came, strict=False):
            self._records[self.source].add(claimed, guess == token)
            if guess != token:
                break
        for record in self._records.values():
            record.fade()
        self._position = len(tokens)
        self.replace("ngrams", ())

    def replace(self, source: Source, guesses: Iterable[tuple[int, float]]) -> None:
        self.source, self.tokens, self._claimed = source, [], []
        for guess in guesses:
            self.append(*guess)

    def append(self, token: int, claimed: float) -> None:
        self.tokens.append(token)
        self._claimed.append(claimed)

    def add_failure(self, usual: float) -> None:
        """The draft model gave no token, which costs as much as a wrong one."""
        self._records["model"].add(usual, was_hit=False)

    def chances(self) -> list[float]:
        """That each guess is accepted, which needs all those before it to be."""
        return list(accumulate(map(self._records[self.source].corrected, self._claimed), mul))

    def chances_after_a_pass(self, usual: float) -> list[float]:
        """If the draft model made one more guess. What that will claim is not known yet."""
        so_far = self.chances() if self.source == "model" else []
        return [*so_far, (so_far[-1] if so_far else 1) * self._records["model"].share(usual)]
