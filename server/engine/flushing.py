"""Under load, streams take turns to get their tokens, on a short clock.

Waking a reader and writing its chunk costs far more than another token inside a chunk does. With
hundreds of streams, doing it at every step would keep the GIL from the step thread. So would doing
it for all of them at one moment.
"""

import time
from collections.abc import Callable
from itertools import islice

import trio

from triolet.server.engine.lease import Lease

FEW_STREAMS = 8  # up to this many, every token goes out at once
TURN_SECONDS = 0.0004  # between one stream's report and the next one's
LONGEST_ROUND = 0.1  # turns come faster if all the streams would take longer than this
TICK_SECONDS = 0.02  # between flushes, while no step ends


class FlushClock:
    """Holds leases that have tokens to report. A step that is slower than a round is not held."""

    def __init__(self, report: Callable[[Lease], None]) -> None:
        self.held: dict[int, Lease] = {}  # the longest held first
        self._report = report
        self._turn_seconds = 0.0
        self._latest_turn = 0.0
        self._is_holding = trio.Event()

    def after_step(self, streams: int) -> None:
        is_loaded = streams > FEW_STREAMS
        self._turn_seconds = min(TURN_SECONDS, LONGEST_ROUND / streams) if is_loaded else 0
        self._flush()
        if self.held:
            self._is_holding.set()

    async def run(self) -> None:
        """Keeps the turns coming, however long the next step takes."""
        while True:
            await self._is_holding.wait()
            self._is_holding = trio.Event()
            while self.held:
                await trio.sleep(TICK_SECONDS)
                self._flush()

    def _flush(self) -> None:
        now, turns = time.monotonic(), len(self.held)
        if not turns:
            return
        if self._latest_turn + turns * self._turn_seconds <= now:
            self._latest_turn = now  # unused turns are not saved up
        else:
            # A loop that is late skips turns, or chunks would crowd out new requests.
            self._latest_turn = max(self._latest_turn, now - TICK_SECONDS)
            turns = int((now - self._latest_turn) / self._turn_seconds)
            self._latest_turn = min(now, self._latest_turn + turns * self._turn_seconds)
        for sequence_id in list(islice(self.held, turns)):
            self._report(self.held.pop(sequence_id))
