"""One accepted connection, from the TLS handshake to the close. Replaces Hypercorn's TCPServer."""

import math
import time
from typing import Any

import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import AppWrapper, ConnectionState
from hypercorn.utils import parse_socket_addr

from triolet.server.transport.http1 import Http1
from triolet.server.transport.http2 import Http2
from triolet.server.transport.link import Link, Stream
from triolet.server.transport.requests import Requests, logger

COSTLY_READ_SECONDS = 0.02
TURNS_GIVEN = 100


async def serve_connection(
    app: AppWrapper,
    config: Config,
    context: WorkerContext,
    state: ConnectionState,
    stream: Stream,
    *,
    stall_timeout: float,
) -> None:
    """Serve a connection to its end. Whatever goes wrong in it stays in it."""
    link = Link(stream, stall_timeout)
    try:
        with link.socket:
            try:
                link.detect_silent_peer()
                client = parse_socket_addr(link.socket.family, link.socket.getpeername())
                server = parse_socket_addr(link.socket.family, link.socket.getsockname())
                alpn = await _handshake(link)
            except (OSError, trio.BrokenResourceError, trio.TooSlowError):
                return
            async with trio.open_nursery() as nursery:
                requests = Requests(nursery)
                secure = isinstance(stream, trio.SSLStream)
                arguments = (app, config, context, requests, state, secure, client, server)
                await _Connection(link, requests, config, context, arguments).run(alpn)
    except* Exception:
        logger.exception("A connection failed")


async def _handshake(link: Link) -> str | None:
    if not isinstance(link.stream, trio.SSLStream):
        return None
    with trio.fail_after(link.stall_timeout):
        await link.stream.do_handshake()
    alpn: str | None = link.stream.selected_alpn_protocol()
    return alpn


async def _give_way() -> None:
    """One read can hold thousands of tiny frames. Another request needs several turns of the loop
    to be answered, so it gets them before this connection reads again."""
    for _ in range(TURNS_GIVEN):
        await trio.lowlevel.checkpoint()


class _Connection:
    def __init__(
        self,
        link: Link,
        requests: Requests,
        config: Config,
        context: WorkerContext,
        arguments: tuple[Any, ...],
    ) -> None:
        self._link = link
        self._requests = requests
        self._keep_alive_timeout = config.keep_alive_timeout
        self._terminated = context.terminated
        self._arguments = (*arguments, self._on_event)
        self._protocol: Http1 | Http2 = Http1(link, self._time_head, *self._arguments)
        self._idle_timer = trio.CancelScope()
        self._idle_deadline = math.inf

    async def run(self, alpn: str | None) -> None:
        try:
            self._time_head()
            if alpn == "h2":
                await self._switch_to_http2()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._read)
                nursery.start_soon(self._close_when_idle)
                await self._link.write_until_closed()
                nursery.cancel_scope.cancel()
        finally:
            await self._on_event(Closed())  # never suspends, so it needs no shield
            self._link.socket.close()  # without waiting for the handlers to clean up

    async def _read(self) -> None:
        while data := await self._link.read():
            if self._link.closing:
                continue
            began = time.thread_time()  # all this connection's own, since no handling suspends
            try:
                await self._protocol.handle(RawData(data))
            except H2ProtocolAssumedError as switch:
                await self._switch_to_http2(switch.data)
            except H2CProtocolRequiredError as switch:
                await self._switch_to_http2(switch.data, switch.headers, switch.settings)
            if time.thread_time() - began > COSTLY_READ_SECONDS:
                await _give_way()
            await self._requests.wait_for_room()
        await self._on_event(Closed())

    async def _switch_to_http2(
        self,
        data: bytes = b"",
        headers: list[tuple[bytes, bytes]] | None = None,
        settings: bytes | None = None,
    ) -> None:
        self._protocol = Http2(self._link, *self._arguments)
        await self._protocol.initiate(headers, settings)
        self._link.push_back(data)

    async def _on_event(self, event: Event) -> None:
        if isinstance(event, RawData):
            self._link.write(event.data)
        elif isinstance(event, Updated):
            self._close_if_idle_for(self._keep_alive_timeout if event.idle else math.inf)
        else:
            self._link.close(linger=True)
            await self._protocol.handle(event)

    def _time_head(self) -> None:
        # One deadline for the whole head, so that a trickle of bytes cannot renew it.
        self._close_if_idle_for(self._link.stall_timeout)

    def _close_if_idle_for(self, seconds: float) -> None:
        self._idle_timer.deadline = self._idle_deadline = trio.current_time() + seconds

    async def _close_when_idle(self) -> None:
        # The loop covers a request that arrives between the timer's firing and this task's waking.
        while trio.current_time() < self._idle_deadline and not self._terminated.is_set():
            with trio.CancelScope(deadline=self._idle_deadline) as self._idle_timer:
                await self._terminated.wait()
        await self._protocol.close_when_idle()
