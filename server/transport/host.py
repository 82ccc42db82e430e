"""Hosting an ASGI application on a bound address."""

import errno
import functools
import math
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.lifespan import Lifespan
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState, LifespanState

from triolet.server.transport.connection import serve_connection
from triolet.server.transport.descriptors import room_for_a_connection
from triolet.server.transport.link import Stream
from triolet.server.transport.listener import Address, Listener
from triolet.server.transport.requests import logger

KEEP_ALIVE_TIMEOUT = 75.0  # longer than most proxies', so that they close first

_OUT_OF_CAPACITY = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_ACCEPT_RETRY = 0.05
_WARNING_INTERVAL = 60.0


async def host(
    app: Callable[[Any, Any, Any], Awaitable[None]],
    listener: Listener,
    *,
    stall_timeout: float = 30.0,
    keep_alive_timeout: float = KEEP_ALIVE_TIMEOUT,
    until: Callable[[], Awaitable[object]] = trio.sleep_forever,
    grace: float = 2.0,
    task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve `app` until cancelled, which drops every connection, or until `until` returns, which
    stops accepting and leaves the responses in progress `grace` seconds to finish."""
    config = Config()
    config.errorlog = logger
    config.include_server_header = False
    config.keep_alive_timeout = keep_alive_timeout
    config.h11_max_incomplete_size = config.h2_max_header_list_size
    wrapped = ASGIWrapper(app)
    context = WorkerContext(max_requests=None)
    state: LifespanState = {}
    lifespan = Lifespan(wrapped, config, state)
    serve = functools.partial(
        serve_connection,
        wrapped,
        config,
        context,
        ConnectionState(state),
        stall_timeout=stall_timeout,
    )
    listener.listen()
    async with trio.open_nursery() as application:
        await application.start(lifespan.handle_lifespan)
        await lifespan.wait_for_startup()
        async with trio.open_nursery() as connections:
            async with trio.open_nursery() as accepting:
                accepting.start_soon(_accept, listener, connections, serve)
                task_status.started(listener.address)
                await until()
                accepting.cancel_scope.cancel()
            await context.terminated.set()
            connections.cancel_scope.deadline = trio.current_time() + grace
        await lifespan.wait_for_shutdown()
        application.cancel_scope.cancel()


async def _accept(
    listener: Listener, connections: trio.Nursery, serve: Callable[[Stream], Awaitable[None]]
) -> None:
    last_warning = -math.inf
    async with trio.SocketListener(trio.socket.from_stdlib_socket(listener.socket)) as accepting:
        while True:
            try:
                await room_for_a_connection(listener.socket)
                plain = await accepting.accept()
            except OSError as error:
                if error.errno not in _OUT_OF_CAPACITY:
                    raise
                if trio.current_time() > last_warning + _WARNING_INTERVAL:
                    last_warning = trio.current_time()
                    logger.warning("New connections are waiting: %s", error.strerror)
                await trio.sleep(_ACCEPT_RETRY)
                continue
            stream: Stream = plain
            if listener.tls is not None:
                stream = trio.SSLStream(
                    plain, listener.tls, server_side=True, https_compatible=True
                )
            connections.start_soon(serve, stream)
