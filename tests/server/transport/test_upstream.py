"""Notices when upstream changes a method that we override, or a class that we stand in for.

When this fails: read the upstream change, carry it over or decide against it, and then write the
file again with `python -m tests.server.transport.test_upstream`.
"""

import hashlib
import inspect
import json
from pathlib import Path

from hypercorn.protocol.http_stream import HTTPStream
from hypercorn.trio.task_group import TaskGroup
from hypercorn.trio.tcp_server import TCPServer

from triolet.server.api import app
from triolet.server.transport import http1, http2

RECORD = Path(__file__).with_name("upstream.json")
STOOD_IN_FOR = (TCPServer, TaskGroup, HTTPStream)  # the last is used through its private state
FORKED = ("hypercorn.", "h2.", "quart_trio.asgi", "quart.asgi")


def overridden():
    for module in (http1, http2, app):
        for _, ours in inspect.getmembers(module, inspect.isclass):
            for name in vars(ours) if ours.__module__ == module.__name__ else ():
                theirs = inspect.getattr_static(ours.__mro__[1], name, None)
                theirs = theirs.fget if isinstance(theirs, property) else theirs
                if inspect.isfunction(theirs) and theirs.__module__.startswith(FORKED):
                    yield theirs


def digests():
    return {
        f"{each.__module__}.{each.__qualname__}": hashlib.sha256(
            inspect.getsource(each).encode()
        ).hexdigest()[:12]
        for each in (*overridden(), *STOOD_IN_FOR)
    }


def test_what_we_override_is_as_it_was_when_we_last_read_it():
    assert digests() == json.loads(RECORD.read_text())


if __name__ == "__main__":
    RECORD.write_text(json.dumps(digests(), indent=2, sort_keys=True) + "\n")
