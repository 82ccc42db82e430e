"""Turns tokens into text as they come, and finds stop strings in it."""

import codecs
from bisect import bisect_right
from collections.abc import Iterable

from triolet.server.common.sampling import Sampling
from triolet.server.text.vocabulary import Vocabulary


class Detokenizer:
    """Turns one sequence's tokens into text, up to its first stop string.

    Holds back a partial character, and text that may turn out to begin a stop string.
    """

    def __init__(
        self, vocabulary: Vocabulary, sampling: Sampling, markers: Iterable[str] = ()
    ) -> None:
        """`markers` are kept for the parser, even where special tokens are skipped."""
        self.stop_found: str | None = None
        self._vocabulary = vocabulary
        self._sampling = sampling
        self._skipped = vocabulary.special if sampling.skip_special_tokens else frozenset()
        self._kept = {vocabulary.special_ids.get(marker) for marker in markers}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = sorted(sampling.stop)
        self._held = ""
        self._tokens = 0

    def push(self, *tokens: int) -> str:
        """The text that these tokens make certain."""
        self._tokens += len(tokens)
        shown = [token for token in tokens if token not in self._skipped or token in self._kept]
        text = self._decoder.decode(b"".join(map(self._vocabulary.piece, shown)))
        if not self._sampling.stop:
            return text
        text, searched = self._held + text, len(self._held)
        if self._tokens >= self._sampling.min_tokens and (found := self._find_stop(text, searched)):
            end, self.stop_found = found
            included = self._sampling.include_stop_str_in_output
            return text[: end if included else end - len(self.stop_found)]
        # The search starts where the last one ended, so each character is passed over once.
        certain = 0
        while certain < len(text) and not self._begins_a_stop(text[certain:]):
            certain += 1
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """What was held back, now that nothing follows."""
        return "" if self.stop_found else self._held + self._decoder.decode(b"", final=True)

    def _begins_a_stop(self, text: str) -> bool:
        after = bisect_right(self._stops, text)
        return after < len(self._stops) and self._stops[after].startswith(text)

    def _find_stop(self, text: str, searched: int) -> tuple[int, str] | None:
        """The stop that ends first, so that where the tokens were cut makes no difference."""
        matches = [
            (start + len(stop), start, stop)
            for stop in self._sampling.stop
            if (start := text.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if not matches:
            return None
        end, _, stop = min(matches)
        return end, stop


def start_of_partial(text: str, marker: str) -> int:
    """Where the longest tail of `text` that could still grow into `marker` starts."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
