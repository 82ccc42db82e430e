"""Shows how many bytes of a download have come: in the log, and as a bar on a terminal."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub.utils.tqdm import are_progress_bars_disabled
from tqdm import tqdm

logger = logging.getLogger("triolet.download")

POLL = 0.2  # seconds
LONGEST_SILENCE = 10.0  # seconds between lines where no bar shows that the process is alive


class NoBar(tqdm):  # type: ignore[type-arg]
    """For the hub's `tqdm_class`. It draws nothing, and still counts."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        keywords["disable"] = True
        super().__init__(*arguments, **keywords)
        self.count = 0
        self._counting = threading.Lock()  # each file has a thread

    def update(self, n: float | None = 1) -> None:
        with self._counting:
            self.count += int(n or 0)


def in_bytes(size: float) -> str:
    return tqdm.format_sizeof(size, "B")


@contextmanager
def show_progress(name: str, total: int) -> Iterator[type[NoBar]]:
    """Gives the `tqdm_class` for a download of `total` bytes."""
    counters: list[NoBar] = []

    class Counter(NoBar):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            if keywords.get("unit") == "B":
                counters.append(self)

    logger.info("Downloading %s of weights for %s.", in_bytes(total), name)
    started, ended = time.monotonic(), threading.Event()
    # A thread of its own, so that a download which stalls is reported too.
    reporter = threading.Thread(
        target=_report, args=(counters, total, ended), name="triolet-download", daemon=True
    )
    reporter.start()
    try:
        yield Counter
    finally:
        ended.set()
        reporter.join()
    elapsed = tqdm.format_interval(time.monotonic() - started)
    logger.info("Downloaded %s in %s.", in_bytes(total), elapsed)


def _report(counters: list[NoBar], total: int, ended: threading.Event) -> None:
    """Logs each tenth, with the rate since the last line."""
    hidden = True if are_progress_bars_disabled() else None  # None shows it only on a terminal
    logged, logged_at = 0, time.monotonic()
    with tqdm(
        desc="Downloading", total=total, unit="B", unit_scale=True, disable=hidden, leave=False
    ) as bar:
        while not ended.wait(POLL):
            # The hub may count bytes received and bytes written apart, and either can lag.
            done = min(total, max((counter.count for counter in counters), default=0))
            bar.update(done - bar.n)
            seconds = time.monotonic() - logged_at
            is_next_tenth = 10 * logged // total < 10 * done // total < 10
            if is_next_tenth or (bar.disable and seconds >= LONGEST_SILENCE):
                rate = max(0, done - logged) / seconds
                with tqdm.external_write_mode(sys.stderr):
                    sizes = in_bytes(done), in_bytes(total), 100 * done // total, in_bytes(rate)
                    logger.info("Downloaded %s of %s (%d%%) at %s/s.", *sizes)
                logged, logged_at = done, time.monotonic()
