"""How often one sequence's recent guesses were right, beside how often they should have been."""

MEMORY = 0.99  # of the record, from one step to the next
PRIOR = 1.5  # so many hits and misses are taken to have gone as expected


class HitRecord:
    """Corrects the chances that one source of guesses claims."""

    def __init__(self) -> None:
        self._counts = [0.0] * 4  # hits, expected hits, misses, expected misses

    def add(self, claimed: float, was_hit: bool) -> None:
        gains = was_hit, claimed, not was_hit, 1 - claimed
        self._counts = [count + gain for count, gain in zip(self._counts, gains, strict=True)]

    def fade(self) -> None:
        """So that a source which has been given up is tried again."""
        self._counts = [count * MEMORY for count in self._counts]

    def corrected(self, claimed: float) -> float:
        hits, expected_hits, misses, expected_misses = (PRIOR + count for count in self._counts)
        right = claimed * hits / expected_hits
        return right / (right + (1 - claimed) * misses / expected_misses)

    def share(self, usual: float) -> float:
        """Of guesses that were right, whatever they claimed. It starts as `usual`."""
        hits, _, misses, _ = self._counts
        return (usual + hits) / (1 + hits + misses)
