"""Standard streams that never make a writer wait. What cannot be written is dropped and counted."""

import io
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TextIO

BACKLOG_BYTES = 2**20  # that may wait, besides those being written

_outlets: list["Outlet"] = []


def _as_warning(message: str) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S,000')} WARNING {message}"


class Outlet(io.RawIOBase):
    """Hands bytes to a thread, which does the waiting.

    O_NONBLOCK would not do: every process that shares the pipe would get it, and files ignore it.
    """

    def __init__(self, descriptor: int, backlog: int = BACKLOG_BYTES) -> None:
        self.name = descriptor  # as a file has
        self.dropped = 0  # lines
        self.as_warning: Callable[[str], str] = _as_warning  # in the log's format
        self._descriptor = descriptor
        self._backlog = backlog
        self._waiting = bytearray()
        self._writing = False
        self._reported = 0  # of the dropped lines
        self._inside_line = False
        self._changed = threading.Condition()  # re-entrant, for a finalizer that warns
        threading.Thread(target=self._run, name="triolet-output", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        data = bytes(data)
        with self._changed:
            if len(self._waiting) < self._backlog:
                self._waiting += data
                self._changed.notify_all()
            else:
                self.dropped += data.count(b"\n")
        return len(data)

    def drain(self, seconds: float) -> bool:
        """Whether all was written or dropped in that time. `flush` cannot wait: loggers call it."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._waiting and not self._writing, seconds)

    def close(self) -> None:
        with self._changed:
            super().close()
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or self.closed)
                if not self._waiting:
                    return
                data, self._waiting, self._writing = self._waiting, bytearray(), True
                dropped = self.dropped
            if rest := self._send(data):
                with self._changed:
                    self.dropped += rest.count(b"\n")
            elif dropped > self._reported:
                self._report(dropped)

    def _report(self, dropped: int) -> None:
        count = dropped - self._reported
        line = self.as_warning(f"Lines dropped because they could not be written: {count}") + "\n"
        if not self._send(bytearray(b"\n" * self._inside_line + line.encode())):
            self._reported = dropped

    def _send(self, data: bytearray) -> bytearray:
        """Returns what a closed pipe or a full disk refused."""
        while data:
            try:
                count = os.write(self._descriptor, data)
            except BlockingIOError:  # whoever shares the pipe has set O_NONBLOCK
                select.select([], [self._descriptor], [])
                continue
            except OSError:
                break
            self._inside_line = not data.endswith(b"\n", 0, count)
            del data[:count]
        return data


def replace_standard_streams() -> None:
    out, err = _descriptor_of(sys.stdout), _descriptor_of(sys.stderr)
    errors = Outlet(err)
    # Streams that go to one place share a queue, so that their lines stay whole and in order.
    output = errors if os.path.sameopenfile(out, err) else Outlet(out)
    _outlets.extend({errors, output})
    sys.stdout, sys.stderr = _as_text(output, sys.stdout), _as_text(errors, sys.stderr)


def format_warnings(as_warning: Callable[[str], str]) -> None:
    for each in _outlets:
        each.as_warning = as_warning


def dropped_lines() -> int:
    return sum(each.dropped for each in _outlets)


def drain(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for each in _outlets:
        each.drain(deadline - time.monotonic())


def _descriptor_of(stream: TextIO | None) -> int:
    # Python gives None for a stream that was closed when the process started.
    return os.open(os.devnull, os.O_WRONLY) if stream is None else stream.fileno()


def _as_text(outlet: Outlet, old: TextIO | None) -> TextIO:
    encoding = "utf-8" if old is None else old.encoding
    return io.TextIOWrapper(outlet, encoding, "backslashreplace", line_buffering=True)
