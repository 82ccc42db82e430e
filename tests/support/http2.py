"""An HTTP/2 client that does only what a test tells it to.

A stream's window reopens only as its `Call` is read, so a call left unread stalls alone.
"""

import collections
import contextlib

import h2.events
import trio
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

from tests.support import sockets
from tests.support.sockets import Aborted, Call


@contextlib.asynccontextmanager
async def open_http2(address, *, window=65535, connection_window=2**30, **options):
    stream = await sockets.connect(address, **options)
    with sockets.raw_socket(stream):
        client = Http2Client(stream)
        client.h2.initiate_connection()
        client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
        if connection_window > 65535:
            client.h2.increment_flow_control_window(connection_window - 65535)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client.read_frames)
                nursery.start_soon(client.write_frames)
                await client.flush()
                yield client
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            if len(group.exceptions) > 1:
                raise
            raise group.exceptions[0] from group.exceptions[0].__cause__


class Http2Client:
    def __init__(self, stream):
        self.stream = stream
        config = H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        self.h2 = H2Connection(config)
        self.calls = {}
        self.failure = None  # why the connection ended: a GOAWAY's code, or an exception
        self.ended = trio.Event()
        self._outbox = bytearray()
        self._writer = trio.lowlevel.ParkingLot()
        self._flushing = trio.lowlevel.ParkingLot()
        self._reading = trio.CancelScope()
        self._pong = trio.Event()

    async def request(self, method, path, body=b"", headers=(), *, length=None):
        """Send a request. With a `length` above the body's, the rest is left to `Call.send`."""
        length = len(body) if length is None else length
        call = self.start(method, path, headers, length=length)
        await call.send(body, end=0 < length == len(body))
        return call

    def start(self, method, path, headers=(), *, length=0):
        """Queue a request's head, to be sent with the next flush."""
        if self.failure is not None:
            raise Aborted(self.failure)
        fields = [(":method", method), (":scheme", "http"), (":authority", "localhost")]
        fields += [(":path", path), ("content-length", str(length)), *headers]
        call = _Http2Call(self, self.h2.get_next_available_stream_id())
        self.h2.send_headers(call.id, fields, end_stream=not length)
        self.calls[call.id] = call
        return call

    async def flush(self):
        self._queue_output()
        await trio.lowlevel.checkpoint()
        while self._outbox and self.failure is None:
            await self._flushing.park()

    async def ping(self):
        """A round trip: the server has then handled every frame sent before."""
        if self.failure is None:
            self._pong = trio.Event()
            self.h2.ping(b"12345678")
            await self.flush()
            await self._pong.wait()
        if self.failure is not None:
            raise Aborted(self.failure)

    def ignore_stream_limit(self):
        self.h2.remote_settings[SettingCodes.MAX_CONCURRENT_STREAMS] = 2**30
        self.h2.remote_settings.acknowledge()

    def stop_reading(self):
        self._reading.cancel()

    def close(self):
        sockets.raw_socket(self.stream).close()

    def reset(self):
        sockets.reset(self.stream)

    def _queue_output(self):
        self._outbox += self.h2.data_to_send()
        if self._outbox:
            self._writer.unpark_all()

    async def write_frames(self):
        try:
            while True:
                while not self._outbox:
                    self._flushing.unpark_all()
                    await self._writer.park()
                data = bytes(self._outbox)
                await self.stream.send_all(data)
                del self._outbox[: len(data)]
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            self._fail(error)

    async def read_frames(self):
        with trio.CancelScope() as self._reading:
            try:
                async for data in self.stream:
                    for event in self.h2.receive_data(data):
                        self._handle(event)
                    self._queue_output()
                self._fail(EOFError())
            except (trio.BrokenResourceError, trio.ClosedResourceError, ProtocolError) as error:
                self._fail(error)

    def _handle(self, event):
        if isinstance(event, h2.events.ConnectionTerminated):
            self._fail(event.error_code)
        elif isinstance(event, h2.events.PingAckReceived):
            self._pong.set()
        elif call := self.calls.get(getattr(event, "stream_id", None)):
            call.handle(event)
        elif isinstance(event, h2.events.WindowUpdated | h2.events.RemoteSettingsChanged):
            for call in self.calls.values():
                call.changed.unpark_all()

    def _fail(self, cause):
        if self.failure is None:
            self.failure = cause
        for call in list(self.calls.values()):
            call.fail(self.failure)
        self._flushing.unpark_all()
        self._pong.set()
        self.ended.set()


class _Http2Call(Call):
    def __init__(self, client, stream_id):
        self.id = stream_id
        self.failure = None  # an RST_STREAM's code, or the connection's failure
        self.changed = trio.lowlevel.ParkingLot()
        self._client = client
        self._received = collections.deque()
        self._ended = False

    def handle(self, event):
        if isinstance(event, h2.events.ResponseReceived):
            self.headers = {name.decode(): value.decode() for name, value in event.headers}
            self.status = int(self.headers.pop(":status"))
        elif isinstance(event, h2.events.DataReceived) and event.data:
            self._received.append(event.data)
        elif isinstance(event, h2.events.StreamEnded):
            self._ended = True
            wire = self._client.h2.streams.get(self.id)
            if wire is None or wire.closed:
                del self._client.calls[self.id]
        elif isinstance(event, h2.events.StreamReset):
            self.fail(event.error_code)
        self.changed.unpark_all()

    def fail(self, cause):
        self.failure = cause
        self._client.calls.pop(self.id, None)
        self.changed.unpark_all()

    async def send(self, data, *, end=False):
        connection = self._client.h2
        while data and self.failure is None:
            size = min(connection.local_flow_control_window(self.id), 16384)
            if size > 0:
                connection.send_data(self.id, data[:size], end_stream=end and len(data) <= size)
                data = data[size:]
            else:
                self._client._queue_output()
                await self.changed.park()
        if data:
            raise Aborted(self.failure)
        await self._client.flush()

    async def wait_for_head(self):
        while self.status is None:
            await self._wait()
        return self.status

    async def wait_for_reset(self):
        while self.failure is None:
            await self.changed.park()
        return self.failure

    async def receive(self):
        await trio.lowlevel.checkpoint_if_cancelled()
        while not (self._received or self._ended):
            await self._wait()
        if not self._received:
            return b""
        data = self._received.popleft()
        if self._client.failure is None:
            self._client.h2.acknowledge_received_data(len(data), self.id)
            self._client._queue_output()
        return data

    def queue_reset(self):
        with contextlib.suppress(ProtocolError):  # it has ended already
            if self._client.failure is None:
                self._client.h2.reset_stream(self.id, ErrorCodes.CANCEL)
        self.fail(ErrorCodes.CANCEL)

    async def cancel(self):
        self.queue_reset()
        await self._client.flush()

    async def _wait(self):
        if self.failure is not None:
            raise Aborted(self.failure)
        await self.changed.park()
