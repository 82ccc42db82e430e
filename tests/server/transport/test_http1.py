import re

import pytest
import trio

from tests.support import sockets
from tests.support.hosts import CHUNK, Probe, answers, count_resources, happens, hosted, settles
from tests.support.http1 import open_http1
from tests.support.sockets import Aborted


def get(path, *headers):
    return b"\r\n".join([b"GET %s HTTP/1.1" % path, b"host: x", *headers, b"", b""])


async def exchange(server, data):
    async with await sockets.connect(server.address) as stream:
        await stream.send_all(data)
        return await sockets.read_to_end(stream)


async def test_a_connection_is_reused_and_bodies_arrive_whole():
    body = bytes(range(256)) * 20_000
    async with hosted(Probe()) as server, open_http1(server.address) as client:
        for _ in range(3):
            assert await (await client.request("POST", "/echo", body)).read() == body


@pytest.mark.parametrize("piece", [1, 7, 10**6])
async def test_pipelined_requests_are_answered_in_order(piece):
    paths = [b"/n%d" % number for number in range(20)]
    data = b"\r\n".join(map(get, paths)) + get(b"/last", b"connection: close")
    async with hosted(Probe()) as server, await sockets.connect(server.address) as stream:
        for start in range(0, len(data), piece):
            await stream.send_all(data[start : start + piece])
        replies = await sockets.read_to_end(stream)
    assert re.findall(rb"\r\n\r\n(/n\d+|/last)", replies) == [*paths, b"/last"]


async def test_too_much_pipelining_ends_the_connection_after_the_reply():
    probe = Probe()
    async with hosted(probe) as server, open_http1(server.address) as client:
        call = await client.request("GET", "/late")
        await client.stream.send_all(get(b"/next") * 500_000)
        probe.release.set()
        assert await call.read() == b"late"
        assert call.headers["connection"] == "close"
        assert await sockets.read_to_end(client.stream) == b""
        assert probe.started == 1


async def test_pipelined_replies_wait_for_a_client_that_does_not_read():
    probe = Probe()
    async with hosted(probe) as server, open_http1(server.address, receive_buffer=4096) as client:
        await client.stream.send_all(get(b"/large") * 100)
        assert await settles(lambda: probe.started) == 2


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01\x02\x00\x01", 400),  # TLS, to a port without it
        (b"nonsense\r\n\r\n", 400),
        (get("/café".encode()), 400),
        (get(b"?no-path"), 400),
        (get(b"http://[/a"), 200),
        (get(b"/", b"content-length: -1"), 400),
        (get(b"/", b"transfer-encoding: gzip"), 400),
        (get(b"/echo", b"transfer-encoding: chunked") + b"zz\r\n", 400),
        (b"CONNECT example.invalid:443 HTTP/1.1\r\nhost: x\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nlong: " + b"x" * 200_000, 431),
        (get(b"/", b"connection: upgrade", b"upgrade: websocket"), 200),
        (get(b"/", b"connection: upgrade", b"upgrade: h2c", b"http2-settings: AAAA"), 101),
    ],
    ids=lambda value: repr(value)[:60],
)
async def test_odd_input_gets_a_status_and_no_traceback(data, status, caplog):
    async with hosted(Probe(), keep_alive_timeout=0.05) as server:
        before = count_resources()
        assert (await exchange(server, data)).startswith(b"HTTP/1.1 %d" % status)
        assert await happens(lambda: count_resources() == before)
    assert not caplog.records


async def test_expect_100_continue():
    async with hosted(Probe()) as server, open_http1(server.address) as client:
        call = await client.request("POST", "/echo", b"", [("expect", "100-continue")], length=4)
        assert (await client.stream.receive_some()).startswith(b"HTTP/1.1 100")
        await call.send(b"body", end=True)
        assert await call.read() == b"body"


async def test_a_head_that_trickles_in_gets_408():
    async with hosted(Probe(), stall_timeout=0.5) as server, open_http1(server.address) as client:
        assert await answers(client)
        await client.stream.send_all(b"GET / HTTP/1.1\r\nslow: ")
        reply = None
        while reply is None:
            await client.stream.send_all(b"x")
            with trio.move_on_after(0.02):
                reply = await client.stream.receive_some()
        assert reply.startswith(b"HTTP/1.1 408")


async def test_a_connection_that_says_nothing_is_closed():
    async with hosted(Probe(), stall_timeout=0.1) as server:
        assert await exchange(server, b"") == b""


async def test_a_client_that_waits_for_its_reply_has_no_deadline():
    probe = Probe()
    async with (
        hosted(probe, stall_timeout=0.3, keep_alive_timeout=0.1) as server,
        open_http1(server.address) as client,
    ):
        call = await client.request("GET", "/late")
        await trio.sleep(0.7)
        probe.release.set()
        assert await call.read() == b"late"


async def test_a_slow_reader_is_not_a_stalled_one():
    async with (
        hosted(Probe(), stall_timeout=1) as server,
        open_http1(server.address, receive_buffer=16384) as client,
    ):
        call, received = await client.request("GET", "/large"), 0
        while data := await call.receive():
            received += len(data)
            await trio.sleep(len(data) / 2**19)  # two seconds in all
        assert received == 128 * len(CHUNK)


async def test_an_upload_that_outlasts_an_early_reply_is_cut_off():
    async with hosted(Probe(), stall_timeout=0.3) as server, open_http1(server.address) as client:
        call = await client.request("POST", "/refuse", length=10**12)
        assert await call.wait_for_head() == 413
        assert call.headers["connection"] == "close"

        async def upload():
            while True:
                await call.send(CHUNK)

        with pytest.raises(Aborted):
            await upload()


async def test_a_body_that_the_application_leaves_unread_is_not_buffered():
    async def deaf(scope, receive, send):
        if scope["type"] == "lifespan":
            return await Probe()(scope, receive, send)
        await trio.sleep_forever()

    sent = 0
    async with hosted(deaf) as server, open_http1(server.address) as client:
        call = await client.request("POST", "/", length=2**27)
        with trio.move_on_after(0.5):
            while sent < 2**27:
                await call.send(CHUNK * 32)
                sent += len(CHUNK) * 32
    assert sent < 2**26  # the kernel's buffers take most of this


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
async def test_a_failure_in_mid_response_never_looks_like_its_end(version, caplog):
    probe = Probe()
    async with hosted(probe) as server, await sockets.connect(server.address) as stream:
        await stream.send_all(b"GET /break HTTP/%s\r\nhost: x\r\n\r\n" % version)
        assert b"first" in await stream.receive_some()
        probe.release.set()
        if version == b"1.0":
            with pytest.raises(trio.BrokenResourceError):
                await stream.receive_some()
        else:
            assert await sockets.read_to_end(stream) == b""  # and so no last chunk
    assert "a fault in mid-response" in caplog.text


async def test_a_failure_before_the_response_is_a_500():
    async with hosted(Probe()) as server:
        assert (await exchange(server, get(b"/raise"))).startswith(b"HTTP/1.1 500")
