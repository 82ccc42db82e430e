import contextlib
import os
import random

import pytest
import trio
from h2.errors import ErrorCodes
from hyperframe.frame import PingFrame

from tests.support import sockets
from tests.support.hosts import CHOKED, CHUNK, Probe, answers, count_resources, happens, hosted
from tests.support.http2 import Http2Client, open_http2
from tests.support.sockets import Aborted
from triolet.server.transport.http2 import RESET_BURST, RESETS_PER_SECOND


async def test_a_reset_cancels_that_stream_alone():
    probe = Probe()
    async with hosted(probe) as server, open_http2(server.address) as client:
        calls = [await client.request("GET", "/hold") for _ in range(256)]
        assert {await call.receive() for call in calls} == {b"first"}
        for call in calls[::2]:
            await call.cancel()
        assert await happens(lambda: probe.running == 128)
        probe.release.set()
        assert {await call.read() for call in calls[1::2]} == {b"last"}


async def test_uploads_and_replies_larger_than_every_window():
    bodies = [random.Random(seed).randbytes(1_500_000) for seed in range(4)]
    replies = {}

    async def echo(index):
        replies[index] = await (await client.request("POST", "/echo", bodies[index])).read()

    async with (
        hosted(Probe()) as server,
        open_http2(server.address, connection_window=65535) as client,
        trio.open_nursery() as nursery,
    ):
        for index in range(4):
            nursery.start_soon(echo, index)
    assert replies == dict(enumerate(bodies))


async def test_a_slow_reader_is_not_a_stalled_one():
    async with hosted(Probe(), stall_timeout=1) as server, open_http2(server.address) as client:
        call, received = await client.request("GET", "/large"), 0
        while data := await call.receive():
            received += len(data)
            await trio.sleep(len(data) / 2**19)  # two seconds in all
        assert received == 128 * len(CHUNK)


@pytest.mark.parametrize("options", [{"window": 0}, {"window": 2**30, "connection_window": 65535}])
async def test_an_unread_reply_is_dropped_even_after_its_handler_has_returned(options):
    async with (
        hosted(Probe(), stall_timeout=0.3) as server,
        open_http2(server.address, **options) as client,
    ):
        assert await (await client.request("GET", "/large")).wait_for_reset() == ErrorCodes.CANCEL


async def test_a_connection_that_stops_reading_is_dropped():
    probe = Probe()
    async with (
        hosted(probe, stall_timeout=0.5) as server,
        open_http2(server.address, **CHOKED) as client,
    ):
        await (await client.request("GET", "/hold")).receive()
        client.stop_reading()
        await client.request("GET", "/flood")
        assert await happens(lambda: probe.stalled == 2)


async def test_an_upload_that_outlasts_an_early_reply_is_cut_off():
    async with hosted(Probe(), stall_timeout=0.3) as server, open_http2(server.address) as client:
        call = await client.request("POST", "/refuse", length=10)
        assert await call.read() == b"too large"
        assert await call.wait_for_reset() == ErrorCodes.NO_ERROR
        assert await answers(client)


async def reset_streams(client, count):
    for _ in range(count):
        client.start("GET", "/hold").queue_reset()
    await client.ping()


async def test_resets_are_limited_by_rate_and_not_by_count(mock_clock):
    assert RESETS_PER_SECOND >= 500
    async with hosted(Probe()) as server:
        async with open_http2(server.address) as client:
            await reset_streams(client, RESET_BURST)
            mock_clock.jump(1)
            await reset_streams(client, RESETS_PER_SECOND)
            assert await answers(client)
            with pytest.raises(Aborted):
                await reset_streams(client, 1)
            assert client.failure == ErrorCodes.ENHANCE_YOUR_CALM
        async with open_http2(server.address) as client:
            assert await answers(client)


async def test_pings_whose_answers_go_unread_do_not_pile_up(mock_clock):
    """The clock stands still, so it is not the stall timeout that ends this."""
    pings = PingFrame(0, b"12345678").serialize() * 1000
    async with hosted(Probe()) as server, open_http2(server.address, **CHOKED) as client:
        await client.ping()
        client.stop_reading()

        async def flood():
            for _ in range(2000):
                await client.stream.send_all(pings)

        with pytest.raises(trio.BrokenResourceError):
            await flood()


@pytest.mark.parametrize(
    ("method", "path"), [("GÉT", "/"), ("GET", "?x"), ("GET", "/a b"), ("GET", "/?é")]
)
async def test_an_unroutable_request_gets_400(method, path):
    async with hosted(Probe()) as server, open_http2(server.address) as client:
        assert await (await client.request(method, path, b"body")).wait_for_head() == 400
        assert await answers(client)


async def test_a_failure_before_the_response_is_a_500_on_that_stream():
    async with hosted(Probe()) as server, open_http2(server.address) as client:
        assert await (await client.request("GET", "/raise")).wait_for_head() == 500
        assert await answers(client)


@pytest.mark.parametrize("used", [False, True])
async def test_an_idle_connection_is_told_to_go_away(used):
    timeout = {"keep_alive_timeout" if used else "stall_timeout": 0.2}
    async with hosted(Probe(), **timeout) as server, open_http2(server.address) as client:
        if used:
            await (await client.request("GET", "/hold")).cancel()
        await client.ended.wait()
        assert client.failure == ErrorCodes.NO_ERROR


async def test_damaged_conversations_leave_nothing_behind(caplog):
    """A valid conversation with a few bytes changed, over and over."""
    async with hosted(Probe(), stall_timeout=0.2) as server:
        before = count_resources()
        recorder = Http2Client(None)
        recorder.h2.initiate_connection()
        for path in ("/echo", "/hold", "/refuse", "/large"):
            call = recorder.start("POST", path, length=4)
            recorder.h2.send_data(call.id, b"body", end_stream=True)
            recorder.h2.prioritize(call.id, weight=3)
            recorder.h2.increment_flow_control_window(100, call.id)
        call.queue_reset()
        conversation = recorder.h2.data_to_send()
        rng = random.Random(0)
        for _ in range(int(os.environ.get("TRIOLET_FUZZ_ROUNDS", 300))):
            damaged = bytearray(conversation)
            for _ in range(rng.randint(1, 3)):
                damaged[rng.randrange(24, len(damaged))] = rng.choice([0, 1, 3, rng.randrange(256)])
            async with await sockets.connect(server.address) as stream:
                await stream.send_all(damaged)
                with contextlib.suppress(trio.BrokenResourceError):
                    await stream.receive_some()
        assert await happens(lambda: count_resources() == before)
    assert not caplog.records
