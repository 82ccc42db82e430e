"""The application's tasks on one connection, each cancelled when its request ends."""

import logging
import re
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

import trio
from hypercorn.config import Config
from hypercorn.protocol.http_stream import ASGIHTTPState, HTTPStream
from hypercorn.typing import AppWrapper, ASGIReceiveEvent, ASGISendEvent, Scope

logger = logging.getLogger("triolet.transport")

# scope["extensions"][EXTENSION] has two entries. "stalled" tells the application why it was
# cancelled. "send_now" takes more of a body if that needs no waiting, and says whether it did.
EXTENSION = "triolet.transport"

_MAX_UNREAD = 1024 * 1024
_METHOD = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_TARGET = re.compile(rb"(?:https?://[^/?]+(?=/))?(/[!-~]*|\*)", re.IGNORECASE)


def served_path(method: bytes, target: bytes) -> bytes | None:
    """The path and query of a request line, or None if no application could route it."""
    match = _TARGET.fullmatch(target)
    return match[1] if match and _METHOD.fullmatch(method) else None


def mark_stalled(stream: HTTPStream) -> None:
    stream.scope["extensions"][EXTENSION]["stalled"] = True


def _send_now(reference: "weakref.ref[Any]", data: bytes) -> bool:
    if (stream := reference()) is None or stream.closed:
        return False
    return bool(stream.send.__self__.send_now(stream, data))


class Requests:
    """Stands in for Hypercorn's TaskGroup, whose bounded queues block the parser for good once
    the application stops reading."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._unread = 0
        self._reader = trio.lowlevel.ParkingLot()

    def spawn(self, func: Callable[..., Awaitable[object]], *args: Any) -> None:
        self._nursery.start_soon(func, *args)

    async def spawn_app(
        self, app: AppWrapper, config: Config, scope: Scope, send: Any
    ) -> Callable[[ASGIReceiveEvent], Awaitable[None]]:
        # Hypercorn's own extensions (push, trailers, early hints) are not carried.
        call = _AsgiCall(stream := send.__self__, self._count_unread)
        # Weakly, since the stream holds the scope: a cycle would keep the request in memory.
        own = {"stalled": False, "send_now": partial(_send_now, weakref.ref(stream))}
        cast(Any, scope)["extensions"] = {EXTENSION: own}
        self._nursery.start_soon(call.run, app)
        return call.put

    async def wait_for_room(self) -> None:
        """Wait until the application has read enough of the bodies already received."""
        while self._unread > _MAX_UNREAD:
            await self._reader.park()

    def _count_unread(self, change: int) -> None:
        self._unread += change
        self._reader.unpark_all()


class _AsgiCall:
    """One request and its response, as the application sees them."""

    def __init__(self, stream: HTTPStream, count_unread: Callable[[int], None]) -> None:
        self._stream = stream
        self._count_unread = count_unread
        self._body = bytearray()
        self._end_unread = False
        self._receivers = trio.lowlevel.ParkingLot()
        self._cancel_scope = trio.CancelScope()

    async def run(self, app: AppWrapper) -> None:
        if self._stream.closed:  # reset in the packet that opened it
            return
        with self._cancel_scope:
            try:
                await app(
                    self._stream.scope,
                    self._receive,
                    self._send,
                    trio.to_thread.run_sync,
                    trio.from_thread.run,
                )
            except* Exception:
                logger.exception("The application failed")
        await self._stream.app_send(None)  # a 500 or a reset, if the response is unfinished

    async def put(self, event: ASGIReceiveEvent) -> None:
        if event["type"] == "http.request":
            self._body += event["body"]
            self._count_unread(len(event["body"]))
            self._end_unread = not event["more_body"]
        else:
            self._take_body()
            if self._stream.state is not ASGIHTTPState.CLOSED:
                self._cancel_scope.cancel()
        self._receivers.unpark_all()

    def _take_body(self) -> bytes:
        body = bytes(self._body)
        self._body.clear()
        self._count_unread(-len(body))
        return body

    async def _receive(self) -> ASGIReceiveEvent:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._stream.closed:
            if self._body or self._end_unread:
                more, self._end_unread = not self._end_unread, False
                return {"type": "http.request", "body": self._take_body(), "more_body": more}
            await self._receivers.park()
        await trio.lowlevel.cancel_shielded_checkpoint()
        return {"type": "http.disconnect"}

    async def _send(self, message: ASGISendEvent) -> None:
        # A send yields only when there is no room, so that a head, a body and its end leave in
        # one system call. Output that is dropped never fills the room, so it yields here.
        if self._stream.closed or self._stream.scope["method"] == "HEAD":
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.checkpoint_if_cancelled()
        if not self._stream.closed:
            await self._stream.app_send(message)
