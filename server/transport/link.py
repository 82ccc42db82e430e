"""The bytes of one connection: a single writer, bounded buffering and a stall deadline."""

import contextlib
import errno
import os
import socket
import struct

import trio

Stream = trio.SocketStream | trio.SSLStream[trio.SocketStream]

HIGH_WATER = 64 * 1024
_READ_SIZE = 32 * 1024
# A client that takes less than this in a whole stall timeout has stopped reading.
_WRITE_SIZE = 16 * 1024
_LINGER_SILENCE = 1.0
# When the kernel gives up on a peer, it reports the last routing error if there was one.
_PEER_VANISHED = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


class Link:
    """A connection's socket, with the buffer that its one writer task empties."""

    def __init__(self, stream: Stream, stall_timeout: float) -> None:
        self.stream = stream
        plain = stream.transport_stream if isinstance(stream, trio.SSLStream) else stream
        self.socket = plain.socket
        self.stall_timeout = stall_timeout
        self.closing = False
        self.stalled = False
        self._outbox = bytearray()
        self._pushed_back = b""
        self._linger = False
        self._writer = trio.lowlevel.ParkingLot()
        self._waiting_for_room = trio.lowlevel.ParkingLot()
        self._reading = trio.CancelScope()
        self._writing = trio.CancelScope()
        self._lingering = trio.CancelScope()

    def detect_silent_peer(self) -> None:
        """Have the kernel fail the socket when the peer acknowledges nothing for too long."""
        if self.socket.family not in (socket.AF_INET, socket.AF_INET6):
            return
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        timeout = min(self.stall_timeout, 32767)  # the kernel's ceiling for keepalive times
        interval = max(1, int(timeout / 4))
        for name, value in (
            ("TCP_KEEPIDLE", interval),
            ("TCP_KEEPINTVL", interval),
            ("TCP_KEEPCNT", 3),
            ("TCP_USER_TIMEOUT", max(1000, int(timeout * 1000))),
        ):
            if hasattr(socket, name):
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    async def read(self) -> bytes:
        """The next input, or nothing once the peer has closed or gone."""
        received = b""
        if self._pushed_back:
            await trio.lowlevel.checkpoint()
        else:
            with trio.CancelScope() as self._reading:
                try:
                    received = bytes(await self.stream.receive_some(_READ_SIZE))
                except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
                    self._fail(error)
                if not received:
                    self._lingering.cancel()
                    return b""
        if self.closing:
            self._lingering.deadline = trio.current_time() + _LINGER_SILENCE
        received, self._pushed_back = self._pushed_back + received, b""
        return received

    def push_back(self, data: bytes) -> None:
        """Make `data` the next thing read."""
        if data:
            self._pushed_back = data
            self._reading.cancel()

    @property
    def unsent(self) -> int:
        return len(self._outbox)

    @property
    def full(self) -> bool:
        return len(self._outbox) >= HIGH_WATER and not self.closing

    def write(self, data: bytes) -> None:
        if not self.closing:
            self._outbox += data
            self._writer.unpark_all()

    def write_through(self, data: bytes) -> None:
        """As `write`, but the writer is not woken for what can go to the socket at once."""
        if self._outbox or self.closing:
            return self.write(data)
        self._outbox += data
        try:
            self._write_at_once()
        except OSError as error:
            self._fail(error)
        if self._outbox:
            self._writer.unpark_all()

    async def wait_for_room(self) -> None:
        while self.full:
            await self._waiting_for_room.park()

    def close(self, *, linger: bool) -> None:
        """Send what was written, then close.

        Linger if the peer may still be sending: closing a socket with unread input resets it,
        which destroys the reply on its way.
        """
        if not self.closing:
            self.closing, self._linger = True, linger
            self._writer.unpark_all()
            self._waiting_for_room.unpark_all()

    def abort(self, *, stalled: bool = False) -> None:
        """Reset the connection, dropping unsent output here and in the kernel."""
        self.stalled |= stalled
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close(linger=False)
        self._writing.cancel()

    async def write_until_closed(self) -> None:
        with self._writing:
            try:
                while self._outbox or not self.closing:
                    if not self._outbox:
                        await self._writer.park()
                    elif not self._write_at_once():
                        await self._write_some()
                    if self._waiting_for_room and not self.full:
                        self._waiting_for_room.unpark_all()
                if self._linger:
                    await self._wait_for_peer_to_finish()
            except (trio.BrokenResourceError, trio.ClosedResourceError, OSError) as error:
                self._fail(error)

    def _write_at_once(self) -> bool:
        """A chunk nearly always fits the kernel's buffer, and a deadline would double its cost."""
        if not isinstance(self.stream, trio.SocketStream) or self._writing.cancel_called:
            return False
        try:
            del self._outbox[: os.write(self.socket.fileno(), self._outbox)]
        except BlockingIOError:
            return False
        return True

    async def _write_some(self) -> None:
        data = self._outbox[:_WRITE_SIZE]
        with trio.move_on_after(self.stall_timeout) as deadline:
            await self.stream.send_all(data)
        if deadline.cancelled_caught:
            self._outbox.clear()
            self.abort(stalled=True)
        del self._outbox[: len(data)]

    async def _wait_for_peer_to_finish(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)
        self._lingering.deadline = trio.current_time() + _LINGER_SILENCE
        with trio.move_on_after(self.stall_timeout), self._lingering:
            await trio.sleep_forever()

    def _fail(self, error: BaseException) -> None:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__cause__
        self.abort(stalled=cause is not None and cause.errno in _PEER_VANISHED)
