"""What the commands that run an engine share: their log, and how they end."""

import atexit
import contextlib
import gc
import logging
import os
import sys
from typing import NoReturn

import click

from triolet.model.errors import one_line
from triolet.server import outlet
from triolet.server.cli.json_log import JsonFormatter, is_on, json_line
from triolet.server.common.errors import EngineError

logger = logging.getLogger("triolet.cli")

YOUNG_OBJECTS = 100_000  # more than hundreds of requests hold, so most die before a collection
SWITCH_INTERVAL = 0.001
LAST_WORDS = 2.0  # seconds that an exit waits for its output to be read


def start_logging(level: str | None = None, as_json: bool = False) -> None:
    """A command with no level to choose logs warnings, and the progress of a download."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if as_json:
        for handler in logging.root.handlers:
            handler.setFormatter(JsonFormatter())
    logging.getLogger("triolet").setLevel((level or "warning").upper())
    logging.getLogger("triolet.download").setLevel((level or "info").upper())


def never_wait_for_output() -> None:
    """From here on, a reader that stalls or leaves costs lines of output and nothing else."""
    blocking = sys.stderr
    outlet.replace_standard_streams()
    for handler in logging.root.handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is blocking:
            handler.setStream(sys.stderr)
    atexit.register(_flush)  # for the traceback of an exception that nothing caught


def defer_collections() -> None:
    """Until `tune_interpreter`. Imports make a million objects, of which few are garbage."""
    gc.set_threshold(YOUNG_OBJECTS)


def tune_interpreter() -> None:
    """For when the model has loaded."""
    # Or each full collection would walk all of torch.
    gc.collect()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    # Or a thread that prepares a large request would hold the GIL for 5 ms at each of the event
    # loop's system calls.
    sys.setswitchinterval(SWITCH_INTERVAL)


def fail(error: BaseException) -> NoReturn:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    # A fault in the engine is worth a traceback. A wrong name or a taken port is not.
    level = logging.ERROR if isinstance(error, EngineError) else logging.DEBUG
    logger.log(level, "The command failed", exc_info=error)
    say_error(one_line(error))
    leave(1)


def say_error(message: str) -> None:
    if is_on():
        logger.error("%s", message)
    else:
        click.echo(f"Error: {message}", err=True)


def announce(message: str, **fields: object) -> None:
    """On standard output and at any log level, for scripts that wait for the line."""
    click.echo(json_line("INFO", message, **fields) if is_on() else message)


def leave(status: int) -> NoReturn:
    """Skip the interpreter's teardown, in which a thread abandoned in native code (a frozen step,
    a download, a tokenizer) can hang or abort the process."""
    logging.shutdown()
    _flush()
    os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    outlet.drain(LAST_WORDS)
