"""`--log-format json`: every line of the log is one JSON object."""

import io
import json
import logging
import sys
import threading
from contextlib import AbstractContextManager, nullcontext, redirect_stderr
from datetime import UTC, datetime
from typing import Any, TextIO, cast

from triolet.server import outlet

logger = logging.getLogger("triolet.cli")


def json_line(level: str, message: str, **fields: Any) -> str:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    entry = {"time": now, "level": level, "logger": logger.name, "message": message}
    return json.dumps(entry | fields, default=str)  # in ASCII, so nothing in it can break a line


class JsonFormatter(logging.Formatter):
    """The line of a request has `triolet_fields`, which become members of its object."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {"logger": record.name, **getattr(record, "triolet_fields", {})}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            fields["stack"] = record.stack_info
        return json_line(record.levelname, record.getMessage().rstrip(), **fields)


def is_on() -> bool:
    return any(isinstance(each.formatter, JsonFormatter) for each in logging.root.handlers)


class JsonStream(io.TextIOBase):
    """Stands in for standard error, to which libraries also write without the log."""

    encoding = "utf-8"

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self._begun = threading.local()  # each thread's unfinished line

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.stream.fileno()

    def write(self, text: str) -> int:
        self._begun.text = getattr(self._begun, "text", "") + text
        if text.endswith("\n"):
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._begun.text = getattr(self._begun, "text", "").rstrip(), ""
        if text:
            self.stream.write(json_line("WARNING", text, logger="stderr") + "\n")


def early_output(as_json: bool) -> AbstractContextManager[object]:
    """For the warnings about flags, which come before the log has started."""
    return redirect_stderr(cast(TextIO, JsonStream(sys.stderr))) if as_json else nullcontext()


def capture_other_output() -> None:
    """Warnings, uncaught exceptions and whatever else Python code writes to standard error."""
    logging.captureWarnings(True)
    outlet.format_warnings(lambda message: json_line("WARNING", message))
    sys.excepthook = lambda _, error, __: _log_uncaught(error)
    threading.excepthook = lambda given: _log_uncaught(given.exc_value)
    sys.unraisablehook = lambda given: _log_uncaught(given.exc_value)
    sys.stderr = JsonStream(sys.stderr)
    # Some libraries gave themselves a handler when they were imported.
    for each in list(logging.root.manager.loggerDict.values()):
        for handler in getattr(each, "handlers", ()):
            if type(handler) is logging.StreamHandler and handler.stream is sys.__stderr__:
                handler.setStream(sys.stderr)


def _log_uncaught(error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):
        logger.error("Nothing caught this exception", exc_info=error)
