"""Sizes steps by how long they take, so that a long prompt delays neither a cancel nor a stream."""

import math

from triolet.scheduler.budget import SMALLEST_CHUNK

FIRST_BUDGET = 64


class Pacer:
    """Learns from each step's time how much the next may compute.

    `budget` is what the next step may cost, in the scheduler's unit.
    """

    def __init__(self, target_seconds: float | None) -> None:
        self._target = target_seconds
        self.budget = math.inf if target_seconds is None else FIRST_BUDGET

    def observe(self, cost: float, seconds: float) -> None:
        # A step far below the budget says little about a full one.
        if self._target is None or 2 * cost < self.budget:
            return
        fitting = cost * self._target / max(seconds, 1e-6)
        # Halfway there, so that one disturbed step does not swing the next.
        self.budget = max(SMALLEST_CHUNK, (self.budget + min(fitting, 3 * self.budget)) / 2)
