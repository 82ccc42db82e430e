"""An HTTP/1.1 client that does only what a test tells it to."""

import contextlib

import h11
import trio

from tests.support import sockets
from tests.support.sockets import Aborted, Call


@contextlib.asynccontextmanager
async def open_http1(address, **options):
    stream = await sockets.connect(address, **options)
    with sockets.raw_socket(stream):
        yield Http1Client(stream)


class Http1Client:
    def __init__(self, stream):
        self.stream = stream
        self.parser = h11.Connection(h11.CLIENT)

    async def request(self, method, path, body=b"", headers=(), *, length=None):
        """Send a request. With a `length` above the body's, the rest is left to `Call.send`."""
        if self.parser.our_state is not h11.IDLE:
            self.parser.start_next_cycle()
        length = len(body) if length is None else length
        fields = [("host", "localhost"), ("content-length", str(length)), *headers]
        head = self.parser.send(h11.Request(method=method, target=path, headers=fields))
        call = _Http1Call(self)
        await call.send(body, end=length == len(body), head=head)
        return call

    def close(self):
        sockets.raw_socket(self.stream).close()

    def reset(self):
        sockets.reset(self.stream)


class _Http1Call(Call):
    def __init__(self, client):
        self._client = client
        self._ended = False

    async def send(self, data, *, end=False, head=b""):
        data = head + self._client.parser.send(h11.Data(data))
        if end:
            data += self._client.parser.send(h11.EndOfMessage())
        try:
            await self._client.stream.send_all(data)
        except trio.BrokenResourceError as error:
            raise Aborted(error) from error

    async def wait_for_head(self):
        while self.status is None:
            event = await self._next_event()
            if isinstance(event, h11.Response):
                self.status = event.status_code
                self.headers = {name.decode(): value.decode() for name, value in event.headers}
        return self.status

    async def receive(self):
        await self.wait_for_head()
        if not self._ended:
            event = await self._next_event()
            if isinstance(event, h11.Data):
                return bytes(event.data)
            self._ended = True
        return b""

    async def cancel(self):
        self._client.close()

    async def _next_event(self):
        try:
            while (event := self._client.parser.next_event()) is h11.NEED_DATA:
                self._client.parser.receive_data(await self._client.stream.receive_some())
        except (h11.RemoteProtocolError, trio.BrokenResourceError) as error:
            raise Aborted(error) from error
        return event
