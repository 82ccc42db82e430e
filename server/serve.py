"""Serving an engine over HTTP, from the first connection to the last error event."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import attrs
import trio
from quart_trio import QuartTrio

from triolet.server.api.app import App, EngineOrOpening
from triolet.server.api.options import ApiOptions
from triolet.server.engine.engine import Engine
from triolet.server.engine.keywords import engine_and
from triolet.server.transport.host import host
from triolet.server.transport.listener import Address, Listener, bind
from triolet.server.transport.options import HostOptions

FAREWELL = 2.0  # seconds in which the last clients may read their error events

Trigger = Callable[[], Awaitable[object]]

if TYPE_CHECKING:  # at run time, two classes with slots cannot be joined

    @attrs.frozen(kw_only=True)
    class _ServeKeywords(HostOptions, ApiOptions):
        shutdown_trigger: Trigger = trio.sleep_forever
        task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED

else:
    _ServeKeywords = object


@engine_and(ApiOptions)
def create_app(engine: EngineOrOpening | Sequence[EngineOrOpening], **options: Any) -> QuartTrio:
    """The HTTP API as a Quart application, to host or to add routes to.

    `engine` is an open engine, or what `open_engine` returns: the application then opens that when
    its server starts, and closes it when the server stops. A list of either serves several.
    The keywords are the flags of `triolet serve` that concern requests: `api_key`,
    `allowed_origins`, `stall_timeout`, `request_timeout`, `heartbeat_interval`,
    `response_store_mib`, `response_store_seconds`, `metric_prefix`, `root_path` and
    `otlp_traces_endpoint`.
    """
    return App(engine, ApiOptions(**options))


@engine_and(_ServeKeywords)
async def serve(
    engine: Engine | Sequence[Engine],
    *,
    shutdown_trigger: Trigger = trio.sleep_forever,
    task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED,
    **options: Any,
) -> None:
    """Serve one engine or several. The other keywords are the serving flags of `triolet serve`.

    `nursery.start` returns the bound address, which has `url`, `host`, `port` and `uds`. Once
    `shutdown_trigger` returns, new work is refused and requests in progress get `shutdown_timeout`
    seconds. Those that remain then, or when this is cancelled, end with an error event.

    Raises `OSError` if the address cannot be used, and `EngineError` if an engine ends first.
    """
    names = attrs.fields_dict(HostOptions).keys() & options.keys()
    hosting = HostOptions(**{name: options.pop(name) for name in names})
    api = ApiOptions(**options)
    with reserve(hosting) as listener:
        await serve_on(listener, engine, hosting, api, shutdown_trigger, task_status=task_status)


def reserve(hosting: HostOptions) -> AbstractContextManager[Listener]:
    return bind(
        hosting.host,
        hosting.port,
        uds=hosting.uds,
        ssl_certfile=hosting.ssl_certfile,
        ssl_keyfile=hosting.ssl_keyfile,
    )


async def serve_on(
    listener: Listener,
    engine: Engine | Sequence[Engine],
    hosting: HostOptions,
    api: ApiOptions,
    shutdown_trigger: Trigger,
    *,
    task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED,
) -> None:
    """`serve`, on an address that was reserved before the model was loaded."""
    app = App(engine, api)
    cores = app.server_state.models.cores
    endings = [core.ended.wait for core in cores]
    stop = trio.Event()

    async def run_host(task_status: trio.TaskStatus[Address]) -> None:
        # Shielded, so that it outlives a cancel for long enough to tell its clients.
        with trio.CancelScope(shield=True):
            await host(
                app,
                listener,
                stall_timeout=api.stall_timeout,
                until=stop.wait,
                grace=FAREWELL,
                task_status=task_status,
            )

    await trio.lowlevel.checkpoint()
    listener.listen()  # here, so that a failure is not wrapped in a group
    async with trio.open_nursery() as nursery:
        with trio.CancelScope(shield=True):  # a cancelled start would never reach the `finally`
            address = await nursery.start(run_host)
        try:
            task_status.started(address)
            await _first_of(shutdown_trigger, *endings)
            app.server_state.drain()
            with trio.move_on_after(hosting.shutdown_timeout):
                await _first_of(app.server_state.wait_until_idle, *endings)
            if any(core.ended.is_set() for core in cores):
                with trio.move_on_after(FAREWELL):  # requests report the engine's own error
                    await app.server_state.wait_until_idle()
        finally:
            app.server_state.drain()
            app.server_state.end_requests()
            stop.set()
    for core in cores:
        if core.ended.is_set():
            raise core.closed_error()


async def _first_of(*waits: Trigger) -> None:
    async def finish_after(wait: Trigger) -> None:
        await wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for wait in waits:
            nursery.start_soon(finish_after, wait)
