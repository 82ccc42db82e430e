"""Hypercorn's HTTP/1.1 protocol, made to keep reading while a response is in progress."""

from collections.abc import Callable
from typing import Any

import h11
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol import events
from hypercorn.protocol.h11 import STREAM_ID, H11Protocol
from hypercorn.protocol.http_stream import HTTPStream

from triolet.server.transport.link import Link
from triolet.server.transport.requests import mark_stalled, served_path

_MAX_PIPELINED = 1024 * 1024


class Http1(H11Protocol):
    """One HTTP/1.1 connection's parser and state."""

    connection: h11.Connection
    stream: HTTPStream | None

    def __init__(self, link: Link, head_started: Callable[[], None], *args: Any) -> None:
        super().__init__(*args)
        self._link = link
        self._head_started = head_started
        self._between_requests = True
        self._request_complete = False
        self._pipelined = bytearray()
        self._has_sent_ahead = False
        self._reusable = True

    async def handle(self, event: Event) -> None:
        if not isinstance(event, RawData):
            if self.stream is not None and self._link.stalled:
                mark_stalled(self.stream)
            await super().handle(event)
        elif self._request_complete:
            self._hold(event.data)
        elif not self._between_requests:
            await super().handle(event)
        elif head := event.data.lstrip(b"\r\n"):  # RFC 9112, 2.2: ignore blank lines here
            self._between_requests = False
            self._head_started()
            await super().handle(RawData(head))

    async def close_when_idle(self) -> None:
        self._reusable = False
        if self.stream is None:
            if not self._between_requests and not self.context.terminated.is_set():
                await self._send_error_response(408)
            await self._close()

    async def stream_send(self, event: events.Event) -> None:
        if isinstance(event, events.Body | events.Response):
            await self._link.wait_for_room()
        if isinstance(event, events.Response) and not (self._request_complete and self._reusable):
            self._reusable = False
            event.headers.append((b"connection", b"close"))
        if self.stream is not None:
            await super().stream_send(event)

    def send_now(self, handler: HTTPStream, data: bytes) -> bool:
        is_open = handler is self.stream and self.connection.our_state is h11.SEND_BODY
        if not is_open or self._link.full:
            return False
        self._link.write_through(self.connection.send(h11.Data(data)))
        return True

    def _hold(self, data: bytes) -> None:
        # To stop reading would hide a disconnect. So too much input is dropped, and the
        # connection closed after this response: a client that pipelines must then retry.
        self._has_sent_ahead |= bool(data)
        if len(self._pipelined) + len(data) > _MAX_PIPELINED:
            self._reusable = False
        if self._reusable:
            self._pipelined += data

    async def _handle_events(self) -> None:
        while not (self._request_complete or self._link.closing):
            try:
                event = self.connection.next_event()
            except h11.RemoteProtocolError as error:
                await self._refuse(error.error_status_hint)
                return
            if isinstance(event, h11.Request):
                await self._check_protocol(event)
                await self._create_stream(event)
            elif isinstance(event, h11.Data) and self.stream is not None:
                await self.stream.handle(events.Body(STREAM_ID, event.data))
            elif isinstance(event, h11.EndOfMessage) and self.stream is not None:
                self._request_complete = True
                self._hold(self.connection.trailing_data[0])
                await self.stream.handle(events.EndBody(STREAM_ID))
            else:
                if self.connection.they_are_waiting_for_100_continue:
                    go_on = h11.InformationalResponse(status_code=100, headers=[])
                    await self._send_h11_event(go_on)
                return

    async def _create_stream(self, request: h11.Request) -> None:
        path = served_path(request.method, request.target)
        if path is None:
            await self._refuse(400)
            return
        await self.send(Updated(idle=False))
        self.stream = HTTPStream(
            self.app,
            self.config,
            self.context,
            self.task_group,
            self.ssl,
            self.client,
            self.server,
            self.stream_send,
            STREAM_ID,
        )
        await self.stream.handle(
            events.Request(
                stream_id=STREAM_ID,
                headers=list(request.headers),
                http_version=request.http_version.decode(),
                method=request.method.decode().upper(),
                raw_path=path,
                state=self.connection_state,
            )
        )

    async def _refuse(self, status: int) -> None:
        if self.connection.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            # h11 hints at 501 for an unknown transfer coding, but the fault is the client's.
            await self._send_error_response(status if status < 500 else 400)
        await self._close()

    async def _maybe_recycle(self) -> None:
        await self._close_stream()
        ours, theirs = self.connection.our_state, self.connection.their_state
        if self._reusable and ours is h11.DONE and theirs is h11.DONE:
            # A new parser, because the old one still holds the input that _hold has copied.
            self.connection = h11.Connection(h11.SERVER, self.config.h11_max_incomplete_size)
            self._between_requests, self._request_complete = True, False
            self._link.push_back(bytes(self._pipelined))
            self._pipelined.clear()
            await self.send(Updated(idle=True))
            return
        if ours is h11.SEND_BODY and self.connection.their_http_version == b"1.0":
            self._link.abort()  # with no chunks, a plain close would pass for the body's end
        await self._close()

    async def _close(self) -> None:
        quiet = self._between_requests or (self._request_complete and not self._has_sent_ahead)
        self._link.close(linger=not quiet)
        await self.send(Closed())
