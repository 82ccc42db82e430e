"""Each fault of stock Hypercorn, run against both hosts.

The stock half of a test asserts that the fault is still there. When it fails after an upgrade,
upstream has mended the fault and the repair can go.
"""

import contextlib

import pytest
import trio
import trio.testing
from h2.errors import ErrorCodes
from quart import request
from quart_trio import QuartTrio

from tests.support import sockets
from tests.support.hosts import CHOKED, Probe, answers, count_resources, happens, hosted, settles
from tests.support.http1 import open_http1
from tests.support.http2 import open_http2
from tests.support.sockets import Aborted
from triolet.server.transport.http2 import MAX_STREAMS

pytestmark = pytest.mark.parametrize("stock", [False, True], ids=["triolet", "stock"])


async def test_data_after_an_early_reply_is_dropped(stock):
    async with hosted(Probe(), stock=stock) as server, open_http2(server.address) as client:
        call = await client.request("POST", "/refuse", length=3_000_000)
        assert await call.read() == b"too large"
        with contextlib.suppress(Aborted):
            await call.send(b"x" * 3_000_000, end=True)
        assert await answers(client) is not stock
        if stock:
            await server.stopped.wait()
            assert server.crash.subgroup(KeyError)


async def test_a_path_that_is_not_ascii_fails_alone(stock):
    async with hosted(Probe(), stock=stock) as server, open_http2(server.address) as client:
        call = await client.request("GET", "/café")
        if stock:
            await server.stopped.wait()
            assert server.crash.subgroup(UnicodeDecodeError)
        else:
            assert await call.wait_for_head() == 400
            assert await answers(client)


async def test_cancelling_a_stream_that_waits_to_write_spares_its_siblings(stock):
    """Its head is in the HPACK table already, so the client must receive it all the same."""
    cancelled, replying = trio.CancelScope(), trio.Event()
    probe = Probe()

    async def app(scope, receive, send):
        if scope.get("path") != "/victim":
            return await probe(scope, receive, send)
        await replying.wait()
        with cancelled:
            headers = [(b"x-query", b"shared"), (b"x-other", b"entry")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await trio.sleep_forever()

    async with (
        hosted(app, stock=stock) as server,
        open_http2(server.address, **CHOKED) as client,
    ):
        await client.request("GET", "/victim")
        sibling = await client.request("GET", "/late?shared")
        await client.ping()
        client.stop_reading()
        flood = await client.request("GET", "/flood")
        await settles(lambda: probe.flooded)
        replying.set()
        await trio.testing.wait_all_tasks_blocked()
        cancelled.cancel()
        await trio.testing.wait_all_tasks_blocked()
        await flood.cancel()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.read_frames)
            probe.release.set()
            with contextlib.suppress(Aborted):
                await sibling.wait_for_head()
            assert ((sibling.headers or {}).get("x-query") == "shared") is not stock
            nursery.cancel_scope.cancel()


async def test_a_client_that_stops_reading_is_dropped(stock):
    probe = Probe()
    async with (
        hosted(probe, stock=stock, stall_timeout=0.3) as server,
        open_http1(server.address, receive_buffer=4096) as client,
    ):
        await client.request("GET", "/flood")
        assert await happens(lambda: probe.flooded)
        assert await happens(lambda: not probe.running, server.patience) is not stock
        assert probe.stalled == (not stock)


async def test_a_blocked_write_does_not_hold_up_shutdown(stock):
    probe = Probe()
    async with trio.open_nursery() as nursery:

        async def serve(task_status):
            with trio.CancelScope() as scope:
                async with hosted(probe, stock=stock) as server:
                    task_status.started((server, scope))
                    await trio.sleep_forever()

        server, scope = await nursery.start(serve)
        async with open_http1(server.address, receive_buffer=4096) as client:
            await client.request("GET", "/flood")
            await settles(lambda: probe.flooded)
            scope.cancel()
            assert await happens(lambda: not nursery.child_tasks, server.patience) is not stock


async def test_a_closed_window_holds_the_sender_back(stock):
    probe = Probe()
    async with hosted(probe, stock=stock) as server, open_http2(server.address) as client:
        await client.request("GET", "/flood")
        if stock:
            assert await happens(lambda: probe.flooded > 2**20)
        else:
            assert await settles(lambda: probe.flooded) <= 2**17
            assert await answers(client)


async def test_a_stream_that_is_never_read_is_reset_alone(stock):
    probe = Probe()
    async with (
        hosted(probe, stock=stock, stall_timeout=1) as server,
        open_http2(server.address) as client,
    ):
        sibling = await client.request("GET", "/hold")
        unread = await client.request("GET", "/flood")
        await happens(lambda: unread.failure is not None, 2 * server.patience)
        assert unread.failure == (None if stock else ErrorCodes.CANCEL)
        # The reset can reach the client before the handler has unwound.
        expected = (2, 0) if stock else (1, 1)
        assert await happens(lambda: (probe.running, probe.stalled) == expected)
        probe.release.set()
        assert await sibling.read() == b"firstlast"


async def test_request_1001_does_not_cut_off_a_live_stream(stock):
    probe = Probe()
    async with hosted(probe, stock=stock) as server, open_http2(server.address) as client:
        live = await client.request("GET", "/hold")
        for _ in range(1010):
            await answers(client)
        probe.release.set()
        if stock:
            with pytest.raises(Aborted):
                await live.read()
        else:
            assert await live.read() == b"firstlast"


async def test_reset_streams_are_forgotten(stock):
    probe = Probe()
    async with (
        hosted(probe, stock=stock, stock_settings={"keep_alive_max_requests": 10**6}) as server,
        open_http2(server.address) as client,
    ):
        with contextlib.suppress(Aborted):
            for _ in range(30):
                calls = [client.start("GET", "/hold") for _ in range(50)]
                await client.flush()
                for call in calls:
                    await call.receive()
                await client.ping()
                for call in calls:
                    call.queue_reset()
                await client.ping()
        assert await answers(client) is not stock
        if stock:
            await server.stopped.wait()
            assert "TooManyStreamsError" in repr(server.crash)
        else:
            assert await happens(lambda: not probe.running)


@pytest.mark.parametrize(
    "extra",
    [b"\r\n", b"GET / HTTP/1.1\r\nhost: x\r\n\r\n", b"\r\n" * 2**20],
    ids=["blank-line", "request", "megabytes"],
)
async def test_input_after_a_request_does_not_hide_a_disconnect(stock, extra):
    probe = Probe()
    async with hosted(probe, stock=stock) as server:
        async with open_http1(server.address) as client:
            await client.request("POST", "/late", b"body")
            assert await happens(lambda: probe.running)
            with trio.move_on_after(server.patience):
                await client.stream.send_all(extra)
        assert await happens(lambda: not probe.running, server.patience) is not stock


def quart_app():
    app = QuartTrio("probe")
    app.config["MAX_CONTENT_LENGTH"] = 1000

    @app.route("/", methods=["GET", "POST"])
    async def index():
        return f"{len(await request.get_data())} bytes"

    return app


@pytest.mark.parametrize("headers", [b"connection: close\r\n", b""], ids=["asked", "idle"])
async def test_a_connection_is_closed_after_a_reply_from_quart(stock, headers):
    timeout = {"keep_alive_timeout": 0.2}
    async with hosted(quart_app(), stock=stock, stock_settings=timeout, **timeout) as server:
        # Stock Hypercorn loses a race, in Trio's random order of tasks: give it many tries.
        replies = []

        async def fetch():
            async with await sockets.connect(server.address) as stream:
                await stream.send_all(b"GET / HTTP/1.1\r\nhost: x\r\n" + headers + b"\r\n")
                replies.append(await sockets.read_to_end(stream))

        with trio.move_on_after(server.patience):
            async with trio.open_nursery() as nursery:
                for _ in range(30):
                    nursery.start_soon(fetch)
        assert (len(replies) == 30) is not stock
        assert all(reply.endswith(b"0 bytes") for reply in replies)


async def test_code_after_the_last_send_runs(stock):
    app, finished = quart_app(), []

    async def outer(scope, receive, send):
        async def recording_send(message):
            await send(message)
            if message["type"] == "http.response.body" and not message["more_body"]:
                finished.append(True)

        await app(scope, receive, recording_send)

    async with hosted(outer, stock=stock) as server:
        for _ in range(30):
            async with open_http1(server.address) as client:
                await (await client.request("GET", "/")).read()
                await trio.testing.wait_all_tasks_blocked()
    assert (len(finished) == 30) is not stock


async def test_a_failure_in_mid_response_resets_the_stream(stock):
    probe = Probe()
    async with hosted(probe, stock=stock) as server, open_http2(server.address) as client:
        call = await client.request("GET", "/break")
        assert await call.receive() == b"first"
        probe.release.set()
        await happens(lambda: call.failure is not None, server.patience)
        assert call.failure == (None if stock else ErrorCodes.INTERNAL_ERROR)
        assert await answers(client)


async def test_only_the_stream_past_the_limit_is_refused(stock):
    probe = Probe()
    async with hosted(probe, stock=stock) as server, open_http2(server.address) as client:
        await client.ping()
        limit = client.h2.remote_settings.max_concurrent_streams
        client.ignore_stream_limit()
        *within, extra = [client.start("GET", "/hold") for _ in range(limit + 1)]
        await client.flush()
        await extra.wait_for_reset()
        if stock:
            assert client.failure == ErrorCodes.PROTOCOL_ERROR
            return
        assert extra.failure == ErrorCodes.REFUSED_STREAM
        assert await happens(lambda: probe.running == MAX_STREAMS >= 256)
        probe.release.set()
        assert {await call.read() for call in within} == {b"firstlast"}
        assert await answers(client)


@pytest.mark.parametrize("make_app", [Probe, quart_app])
async def test_an_early_413_reaches_the_client_and_leaks_nothing(stock, make_app):
    """The client sends its whole body before it reads, as most do."""
    path = "/refuse" if make_app is Probe else "/"
    async with hosted(make_app(), stock=stock) as server:
        before = count_resources()
        statuses = []
        # Stock Hypercorn's fault is a race, which ten tries can miss.
        for _ in range(1 if make_app is Probe else 50 if stock else 10):
            with trio.move_on_after(server.patience), contextlib.suppress(Aborted):
                async with open_http1(server.address) as client:
                    call = await client.request("POST", path, b"x" * 8_000_000)
                    statuses.append(await call.wait_for_head())
                    continue
            statuses.append(None)
            break
        clean = await happens(lambda: count_resources() == before, server.patience)
        assert (clean and set(statuses) == {413}) is not stock


async def test_a_reset_is_seen_while_the_tcp_window_is_full(stock):
    probe = Probe()
    async with (
        hosted(probe, stock=stock) as server,
        open_http2(server.address, **CHOKED) as client,
    ):
        call = await client.request("GET", "/late")
        await client.ping()
        client.stop_reading()
        await client.request("GET", "/flood")
        await settles(lambda: probe.flooded)
        client.h2.ping(b"blocked!")  # the answer to this cannot be written
        await client.flush()
        await trio.sleep(0.1)  # so that the reset arrives in a read of its own
        await call.cancel()
        assert await happens(lambda: probe.running == 1, server.patience) is not stock
        assert not probe.stalled
