import time

import trio


class PausableClock(trio.abc.Clock):
    """Leaves out time for which the process was suspended, so that no timeout fires for it."""

    def start_clock(self):
        self._last, self._skipped = time.monotonic(), 0.0

    def current_time(self):
        now = time.monotonic()
        if now - self._last > 1:
            self._skipped += now - self._last
        self._last = now
        return now - self._skipped

    def deadline_to_sleep_time(self, deadline):
        return min(deadline - self.current_time(), 0.25)
