"""Hypercorn's HTTP/2 protocol, with streams that fail alone and output under back-pressure.

Hypercorn's sending task and priority tree go unused. RFC 9113 deprecates priorities, and the tree
costs time in proportion to the open streams on every chunk.
"""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import h2.events
import trio
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings
from hypercorn.events import Closed, Event, Updated
from hypercorn.protocol import events
from hypercorn.protocol.h2 import H2Protocol
from hypercorn.protocol.http_stream import HTTPStream
from hypercorn.utils import filter_pseudo_headers
from hyperframe.exceptions import HyperframeError

from triolet.server.transport.link import Link
from triolet.server.transport.requests import mark_stalled, served_path

MAX_STREAMS = 512
RESETS_PER_SECOND = 1000
RESET_BURST = 2000

_STREAM_HIGH_WATER = 32 * 1024
_UPLOAD_WINDOW = 1024 * 1024
# Bodies wait for room, so only answers to a flood of control frames can pile up this high.
_MAX_UNSENT = 1024 * 1024


class _Connection(H2Connection):
    MAX_CLOSED_STREAMS = 4096  # h2 remembers 65,536, several megabytes for each connection
    _next_sweep = 0

    @property
    def open_inbound_streams(self) -> int:
        """None, as far as h2 knows: it would end the connection at one stream too many.

        Its count also sweeps out closed streams, at a cost too high to pay for every request.
        """
        if len(self.streams) >= self._next_sweep:
            self._next_sweep = 2 * super().open_inbound_streams + 16
        return 0


@attrs.define(eq=False)
class _Stream:
    """A stream on the wire. It outlives its handler until both directions have ended."""

    id: int
    unsent: bytearray = attrs.Factory(bytearray)
    request_ended: bool = False
    body_ended: bool = False
    response_sent: bool = False
    waiter: trio.CancelScope | None = None
    room: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)
    window: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)


class Http2(H2Protocol):
    """One HTTP/2 connection's parser and streams."""

    def __init__(self, link: Link, *args: Any) -> None:
        super().__init__(*args)
        self.connection = _Connection(self.connection.config)
        self._link = link
        self._open: dict[int, _Stream] = {}
        self._winding_down = False
        self._resets_allowed = float(RESET_BURST)
        self._last_reset = trio.current_time()

    async def initiate(
        self, headers: list[tuple[bytes, bytes]] | None = None, settings: bytes | None = None
    ) -> None:
        limits = {
            SettingCodes.INITIAL_WINDOW_SIZE: _UPLOAD_WINDOW,
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: self.config.h2_max_header_list_size,
        }
        self.connection.local_settings = Settings(client=False, initial_values=limits)
        if headers is None:
            self.connection.initiate_connection()
        else:
            try:
                self.connection.initiate_upgrade_connection(settings)
            except (ValueError, HyperframeError, ProtocolError):
                await self._go_away(ErrorCodes.PROTOCOL_ERROR)
                return
        self.connection.increment_flow_control_window(_UPLOAD_WINDOW)
        if headers is not None:
            await self._create_stream(h2.events.RequestReceived(stream_id=1, headers=headers))
            await self._end_request(1)
        await self._flush()

    async def handle(self, event: Event) -> None:
        if isinstance(event, Closed):
            self.closed = True
            for stream in list(self._open.values()):
                await self._forget(stream, stalled=self._link.stalled)
        else:
            await super().handle(event)
            if self._link.unsent > _MAX_UNSENT:
                self._link.abort(stalled=True)

    async def close_when_idle(self) -> None:
        # No early GOAWAY: clients built on h2 take any frame after it for a protocol error.
        self._winding_down = True
        if not self._open:
            await self._go_away(ErrorCodes.NO_ERROR)

    async def _handle_events(self, events_: list[h2.events.Event]) -> None:
        for event in events_:
            if self.closed:
                return
            if isinstance(event, h2.events.RequestReceived):
                await self._create_stream(event)
            elif isinstance(event, h2.events.DataReceived):
                if handler := self.streams.get(event.stream_id):
                    await handler.handle(events.Body(event.stream_id, event.data))
                self.connection.acknowledge_received_data(
                    event.flow_controlled_length, event.stream_id
                )
            elif isinstance(event, h2.events.StreamEnded):
                await self._end_request(event.stream_id)
            elif isinstance(event, h2.events.StreamReset):
                if stream := self._open.get(event.stream_id):
                    await self._forget(stream)
                    await self._count_reset()
            elif isinstance(event, h2.events.WindowUpdated) and event.stream_id:
                if stream := self._open.get(event.stream_id):
                    stream.window.unpark_all()
            elif isinstance(event, h2.events.WindowUpdated | h2.events.RemoteSettingsChanged):
                for stream in self._open.values():
                    if stream.unsent:
                        stream.window.unpark_all()
            elif isinstance(event, h2.events.ConnectionTerminated):
                await self.send(Closed())
        await self._flush()

    async def _create_stream(self, request: h2.events.RequestReceived) -> None:
        if self._winding_down or len(self._open) >= MAX_STREAMS:
            with contextlib.suppress(ProtocolError):
                self.connection.reset_stream(request.stream_id, ErrorCodes.REFUSED_STREAM)
            await self._count_reset()
            return
        self._open[request.stream_id] = _Stream(request.stream_id)
        await self.send(Updated(idle=False))
        headers = [(bytes(name), bytes(value)) for name, value in request.headers]
        fields = dict(headers)
        path = served_path(fields[b":method"], fields.get(b":path", b""))
        if path is None:
            await self.stream_send(events.Response(request.stream_id, [], 400))
            await self.stream_send(events.EndBody(request.stream_id))
            return
        handler = self.streams[request.stream_id] = HTTPStream(
            self.app,
            self.config,
            self.context,
            self.task_group,
            self.ssl,
            self.client,
            self.server,
            self.stream_send,
            request.stream_id,
        )
        await handler.handle(
            events.Request(
                stream_id=request.stream_id,
                headers=filter_pseudo_headers(headers),
                http_version="2",
                method=fields[b":method"].decode().upper(),
                raw_path=path,
                state=self.connection_state,
            )
        )

    async def _end_request(self, stream_id: int) -> None:
        if stream := self._open.get(stream_id):
            stream.request_ended = True
            if stream.response_sent:
                await self._forget(stream)
            elif handler := self.streams.get(stream_id):
                await handler.handle(events.EndBody(stream_id))

    async def _count_reset(self) -> None:
        """Resets evade the limit on open streams, so their rate needs one of its own."""
        now = trio.current_time()
        earned = (now - self._last_reset) * RESETS_PER_SECOND
        self._resets_allowed = min(RESET_BURST, self._resets_allowed + earned) - 1
        self._last_reset = now
        if self._resets_allowed < 0:
            await self._go_away(ErrorCodes.ENHANCE_YOUR_CALM)

    async def stream_send(self, event: events.Event) -> None:
        stream = self._open.get(event.stream_id)
        if isinstance(event, events.StreamClosed):
            if stream is not None and not stream.body_ended:
                await self._reset(stream, ErrorCodes.INTERNAL_ERROR)
            await self._close_stream(event.stream_id)
        elif stream is None:
            return
        elif isinstance(event, events.Response):
            await super().stream_send(event)
        elif isinstance(event, events.Body):
            while len(stream.unsent) >= _STREAM_HIGH_WATER:
                await stream.room.park()
            stream.unsent += event.data
            await self._advance(stream)
        elif isinstance(event, events.EndBody):
            stream.body_ended = True
            await self._advance(stream)

    def send_now(self, handler: HTTPStream, data: bytes) -> bool:
        stream = self._open.get(handler.stream_id)
        if stream is None or stream.unsent or stream.body_ended or self._link.full:
            return False
        try:
            self.connection.send_data(stream.id, data)
        except ProtocolError:  # too large for the window or a frame, or the stream was reset
            return False
        self._link.write(self.connection.data_to_send())  # the streams share a system call
        return True

    async def _advance(self, stream: _Stream) -> None:
        if stream.waiter is None and stream.id in self._open:
            await self._send_what_fits(stream)
            if stream.unsent:
                self._start_waiter(stream, self._send_as_client_reads)
            elif stream.response_sent and stream.request_ended:
                await self._forget(stream)
            elif stream.response_sent:
                self._start_waiter(stream, self._bound_late_upload)

    async def _send_what_fits(self, stream: _Stream) -> None:
        try:
            while stream.unsent and not self._link.full:
                window = self.connection.local_flow_control_window(stream.id)
                if window <= 0:
                    break
                frame = bytes(stream.unsent[: min(window, _STREAM_HIGH_WATER // 2)])
                self.connection.send_data(stream.id, frame)
                del stream.unsent[: len(frame)]
                await self._flush()
            if stream.body_ended and not stream.unsent and not stream.response_sent:
                self.connection.end_stream(stream.id)
                stream.response_sent = True
                await self._flush()
        except ProtocolError:  # h2 has parsed a reset that _handle_events has yet to reach
            await self._reset(stream, ErrorCodes.INTERNAL_ERROR)
        if stream.room:
            stream.room.unpark_all()

    def _start_waiter(self, stream: _Stream, wait: Callable[[_Stream], Awaitable[None]]) -> None:
        scope = stream.waiter = trio.CancelScope()

        async def run() -> None:
            with scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                await wait(stream)

        self.task_group.spawn(run)

    async def _send_as_client_reads(self, stream: _Stream) -> None:
        deadline = trio.current_time() + self._link.stall_timeout
        while stream.id in self._open:
            await self._link.wait_for_room()  # under the link's own stall deadline
            if self._link.closing or stream.id not in self._open:
                return
            # Its own window being open means that it only competes for the connection's.
            wire = self.connection.streams.get(stream.id)
            if wire is not None and wire.outbound_flow_control_window > 0:
                deadline = trio.current_time() + self._link.stall_timeout
            await self._send_what_fits(stream)
            if not stream.unsent:
                stream.waiter = None
                await self._advance(stream)
                return
            if not self._link.full:
                with trio.move_on_at(deadline) as stall:
                    await stream.window.park()
                if stall.cancelled_caught:
                    await self._reset(stream, ErrorCodes.CANCEL, stalled=True)

    async def _bound_late_upload(self, stream: _Stream) -> None:
        # Many clients read no reply until they have sent all, and take a reset for a failure.
        await trio.sleep(self._link.stall_timeout)
        await self._reset(stream, ErrorCodes.NO_ERROR)

    async def _reset(self, stream: _Stream, code: ErrorCodes, *, stalled: bool = False) -> None:
        with contextlib.suppress(ProtocolError):
            self.connection.reset_stream(stream.id, code)
        await self._flush()
        await self._forget(stream, stalled=stalled)

    async def _forget(self, stream: _Stream, *, stalled: bool = False) -> None:
        if self._open.pop(stream.id, None) is None:
            return
        stream.unsent.clear()
        stream.room.unpark_all()
        if stream.waiter is not None:
            stream.waiter.cancel()
        # A handler that has ended its body is inside its last send, and closes itself.
        if not stream.body_ended:
            handler = self.streams.get(stream.id)
            if stalled and isinstance(handler, HTTPStream):
                mark_stalled(handler)
            await self._close_stream(stream.id)
        if not self._open and not self.closed:
            await self.send(Updated(idle=True))
            if self._winding_down:
                await self._go_away(ErrorCodes.NO_ERROR)

    async def _go_away(self, code: ErrorCodes) -> None:
        if not self.closed:
            self.connection.close_connection(code)
            await self._flush()
            await self.send(Closed())
