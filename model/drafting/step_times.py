"""What a step takes by its number of rows, as measured while serving."""

from collections import deque
from statistics import median

import numpy as np

SAMPLES = 5
LIFETIME = 200  # in steps; the machine's load and the contexts' lengths change
# Up to twice the most rows that were measured, each is taken to add this share of an average
# row's time. That is too little, so that they get tried.
OPTIMISM = 0.3


class StepTimes:
    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}
        self._latest: dict[int, tuple[int, float]] = {}  # by rows: when, and the median
        self._steps = 0

    def add(self, rows: int, seconds: float) -> None:
        self._steps += 1
        if (samples := self._samples.get(rows)) is None:  # a first step is also captured
            self._samples[rows] = deque(maxlen=SAMPLES)
            return
        if not self._is_fresh(rows):
            samples.clear()
        samples.append(seconds)
        self._latest[rows] = self._steps, median(samples)

    def from_rows(self, rows: int, more: int) -> list[float] | None:
        """Of steps of `rows` rows, and of up to `more` more. None until the first is measured."""
        if not self._is_fresh(rows):
            return None
        known = sorted(each for each in self._latest if each >= rows and self._is_fresh(each))
        times = [self._latest[each][1] for each in known]
        sizes = np.arange(rows, 2 * known[-1] + 1)
        curve = np.interp(sizes, [*known, sizes[-1]], [*times, times[-1] * (1 + OPTIMISM)])
        # These two bounds keep one disturbed step from barring its size.
        curve = np.minimum.accumulate(curve[::-1])[::-1]  # fewer rows take no longer
        curve = np.minimum.accumulate(curve / sizes) * sizes  # nor does a row among more
        return curve[: more + 1].tolist()  # type: ignore[no-any-return]

    def _is_fresh(self, rows: int) -> bool:
        return rows in self._latest and self._steps - self._latest[rows][0] < LIFETIME
