"""Writes a reply to an ASGI server, whole or as server-sent events."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import quote

import trio

from triolet.server.api.encoding import LazyText, Outbox
from triolet.server.api.errors import ApiError
from triolet.server.api.request_log import RequestLog
from triolet.server.text.grammar.schemas import MORE

RETRY_AFTER = 1  # seconds
MAX_BACKLOG_BYTES = 64 * 2**20  # of a stream, beyond what the transport holds
MAX_RELAXED_BYTES = 2048  # nginx has 4 KiB for all of a reply's headers

Headers = list[tuple[bytes, bytes]]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def failure_headers(failure: ApiError) -> dict[str, str]:
    if failure.status == 401:
        return {"www-authenticate": "Bearer"}
    if failure.status == 408:  # the SDKs would run it twice more, to the same end
        return {"x-should-retry": "false"}
    return {"retry-after": str(RETRY_AFTER)} if failure.status == 503 else {}


class Responder:
    """Sends one request's status line, headers and body."""

    def __init__(
        self,
        send: Callable[[Any], Awaitable[None]],
        send_now: Callable[[bytes], bool] | None,
        headers: Headers,
        log: RequestLog,
    ) -> None:
        self._send = send
        self.send_now = send_now  # only our own transport has it
        self._headers = headers
        self._log = log

    def note_relaxed(self, keywords: Sequence[str]) -> None:
        """Tell the client which keywords of its schemas are not enforced."""
        # They hold the client's own property names, which may be any text.
        value = ", ".join(quote(each, safe="#/$:", errors="replace") for each in keywords)
        if len(value) > MAX_RELAXED_BYTES:
            whole = value[: MAX_RELAXED_BYTES - len(MORE)].split(", ")[:-1]
            value = ", ".join([*whole, MORE])
        if value:
            self._headers = [*self._headers, (b"x-relaxed-keywords", value.encode())]

    async def send_head(self, status: int, headers: Headers) -> None:
        self._log.status = status
        headers = self._headers + headers
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def send_body(self, body: bytes, *, last: bool) -> None:
        # Noted first: the task may be cancelled inside its last send, for having finished.
        self._log.answered = last
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def send_json(self, body: LazyText, failure: ApiError | None = None) -> None:
        """One that is larger than a slice is made as it is sent, so it has no stated length."""
        outbox = Outbox()
        outbox.put(body)
        data, headers = outbox.take(), {"content-type": "application/json"}
        if not outbox:
            headers["content-length"] = str(len(data))
        if failure is not None:
            headers |= failure_headers(failure)
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.send_head(200 if failure is None else failure.status, encoded)
        await self.send_body(data, last=not outbox)
        while outbox:
            await trio.lowlevel.checkpoint()  # a send that finds room has none
            await self.send_body(outbox.take(), last=not outbox)


class EventStream:
    """Frames are put without waiting, so a client that does not read holds up no generation.

    `check_backlog` bounds what can pile up, and the transport for how long.
    """

    def __init__(self, responder: Responder) -> None:
        self._responder = responder
        self._waiting = Outbox()
        self._writer = trio.lowlevel.ParkingLot()
        self._closed = False
        self._last_put = trio.current_time()
        self._beating = trio.CancelScope()

    def put(self, frames: LazyText, held: int = 0) -> None:
        if not frames or self._closed:
            return
        self._last_put = trio.current_time()
        # A parked writer has sent all before this. Waking it would double a chunk's cost.
        send_now = self._responder.send_now if self._writer else None
        if not (send_now and isinstance(frames, str) and send_now(frames.encode())):
            self._waiting.put(frames, held)
            self._writer.unpark_all()

    def check_backlog(self) -> None:
        if self._waiting.held > MAX_BACKLOG_BYTES:
            message = "The reply is being read much more slowly than it is made."
            raise ApiError(408, message, code="reply_not_read", cause="stalled")

    def close(self, frames: LazyText) -> None:
        self.put(frames)
        self._closed = True
        self._writer.unpark_all()
        self._beating.cancel()

    async def write(self) -> None:
        await self._responder.send_head(200, _STREAM_HEADERS)
        last = False
        while not last:
            if self._waiting:
                await trio.lowlevel.checkpoint()
            else:
                await self._writer.park()
            data = self._waiting.take()
            last = self._closed and not self._waiting
            await self._responder.send_body(data, last=last)

    async def beat(self, heartbeat: str, interval: float) -> None:
        """A proxy learns that its client has left only when it has something to pass on."""
        with self._beating:
            while True:
                seen = self._last_put
                await trio.sleep_until(seen + interval)
                if self._waiting:
                    self._last_put = trio.current_time()
                elif self._last_put == seen:
                    self.put(heartbeat)
