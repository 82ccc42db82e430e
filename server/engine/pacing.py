"""Sizes steps by how long they take, so that a long prompt delays neither a cancel nor a stream."""

from triolet.model.step import Capacity

SMALLEST_CHUNK = 16  # below this, reading the weights is most of a step's cost
FIRST_BUDGET = 64


class Pacer:
    def __init__(self, capacity: Capacity) -> None:
        self._most = capacity.max_num_batched_tokens
        self._target = capacity.step_seconds
        self._rows = self._most if self._target is None else FIRST_BUDGET

    def budget(self, running: int) -> int:
        """Rows for the next step: always one for each running sequence, and some prefill."""
        return min(self._most, max(self._rows, running + SMALLEST_CHUNK))

    def observe(self, rows: int, seconds: float) -> None:
        # A step far below the budget says little about a full one.
        if self._target is None or 2 * rows < self._rows:
            return
        fitting = rows * self._target / max(seconds, 1e-6)
        # Halfway there, so that one disturbed step does not swing the next.
        halfway = int(self._rows + min(fitting, 3 * self._rows)) // 2
        self._rows = min(self._most, max(SMALLEST_CHUNK, halfway - halfway % 8))
