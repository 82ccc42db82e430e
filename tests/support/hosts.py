"""A probe application, hosted on Triolet's transport or on stock Hypercorn."""

import contextlib
import logging

import attrs
import hypercorn.trio
import psutil
import trio
from hypercorn.config import Config

from tests.support.sockets import Aborted
from triolet.server.transport.host import host
from triolet.server.transport.listener import Address, bind

PATIENCE = 30
CHUNK = b"x" * 8192
CHOKED = {"receive_buffer": 4096, "window": 2**30}  # an HTTP/2 client limited by TCP alone


async def happens(condition, within=PATIENCE):
    """Whether `condition()` comes true in time. It polls, for state that has no event."""
    with trio.move_on_after(within):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)
    return bool(condition())


async def settles(read):
    """Wait until `read()` stops changing, as it does when a sender has filled every buffer."""
    before = None
    while (now := read()) != before or not now:
        before = now
        await trio.sleep(0.2)
    return now


async def answers(client):
    """Whether the probe still serves this connection."""
    try:
        return await (await client.request("GET", "/alive")).read() == b"/alive"
    except Aborted:
        return False


def count_tasks():
    def below(task):
        return 1 + sum(below(c) for nursery in task.child_nurseries for c in nursery.child_tasks)

    return below(trio.lowlevel.current_root_task())


def count_resources():
    return {"tasks": count_tasks(), "descriptors": psutil.Process().num_fds()}


class Probe:
    """A bare ASGI application that, like Quart, cancels its handler on a disconnect."""

    def __init__(self):
        self.started = 0
        self.running = 0
        self.flooded = 0  # bytes that /flood has been allowed to send
        self.stalled = 0
        self.release = trio.Event()

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in range(2):
                await send({"type": (await receive())["type"] + ".complete"})
            return
        self.started += 1
        self.running += 1
        try:
            if scope["path"] == "/refuse":  # replies without reading anything
                await _reply(send, b"too large", status=413)
                return
            async with trio.open_nursery() as nursery:
                upload, uploaded = trio.open_memory_channel(1)
                nursery.start_soon(self._listen, receive, upload, nursery.cancel_scope)
                await self._respond(scope, uploaded, send)
                nursery.cancel_scope.cancel()
        finally:
            self.running -= 1
            self.stalled += scope["extensions"].get("triolet.transport", {}).get("stalled", False)

    async def _listen(self, receive, uploaded, cancel_scope):
        body = bytearray()
        while (event := await receive())["type"] == "http.request":
            body += event["body"]
            if not event["more_body"]:
                uploaded.send_nowait(bytes(body))
        cancel_scope.cancel()

    async def _respond(self, scope, uploaded, send):
        match scope["path"]:
            case "/echo":
                await _reply(send, await uploaded.receive())
            case "/late":
                await self.release.wait()
                await _reply(send, b"late", [(b"x-query", scope["query_string"])])
            case "/hold":
                await _start(send, b"first")
                await self.release.wait()
                await send({"type": "http.response.body", "body": b"last"})
            case "/flood":
                await _start(send, b"")
                while self.flooded < 2**25:
                    await send({"type": "http.response.body", "body": CHUNK, "more_body": True})
                    self.flooded += len(CHUNK)
                await trio.sleep_forever()
            case "/large":
                await _reply(send, CHUNK * 128)
            case "/break":
                await _start(send, b"first")
                await self.release.wait()
                raise RuntimeError("a fault in mid-response")
            case "/raise":
                raise RuntimeError("a fault before the response")
            case path:
                await _reply(send, path.encode())


async def _reply(send, body, headers=(), status=200):
    headers = [(b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _start(send, body):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": body, "more_body": True})


@attrs.define
class Hosted:
    address: Address
    stock: bool
    stop: trio.Event = attrs.Factory(trio.Event)
    stopped: trio.Event = attrs.Factory(trio.Event)
    crash: BaseException | None = None

    @property
    def patience(self):
        """How long to wait for what stock Hypercorn is expected never to do."""
        return 1 if self.stock else PATIENCE


@contextlib.asynccontextmanager
async def hosted(app, *, stock=False, stock_settings=(), listen=(), **options):
    with bind(**dict(listen)) as listener:
        server = Hosted(listener.address, stock)
        async with trio.open_nursery() as nursery:

            async def run(task_status):
                if stock:
                    await _run_stock(app, listener, dict(stock_settings), server, task_status)
                else:
                    await host(
                        app, listener, until=server.stop.wait, task_status=task_status, **options
                    )
                server.stopped.set()

            await nursery.start(run)
            yield server
            nursery.cancel_scope.cancel()


async def _run_stock(app, listener, settings, server, task_status):
    config = Config.from_mapping(
        bind=f"fd://{listener.socket.dup().detach()}",
        errorlog=logging.getLogger("hypercorn"),
        graceful_timeout=0,
        **settings,
    )
    try:
        await hypercorn.trio.serve(app, config, task_status=task_status)
    except* Exception as group:
        server.crash = group
