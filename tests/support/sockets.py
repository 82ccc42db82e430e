"""What the raw HTTP clients share: connecting, and ending a connection abruptly."""

import socket
import struct

import trio


class Aborted(Exception):
    """The server reset the stream or ended the connection before the response was complete."""


async def connect(address, *, tls=None, receive_buffer=None):
    """A stream to `address`. A small `receive_buffer` makes a client that stops reading felt."""
    family = socket.AF_INET6 if ":" in (address.host or "") else socket.AF_INET
    sock = trio.socket.socket(socket.AF_UNIX if address.uds else family)
    try:
        if receive_buffer is not None:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        await sock.connect(address.uds or (address.host, address.port))
        stream = trio.SocketStream(sock)
        if tls is not None:
            stream = trio.SSLStream(stream, tls, server_hostname="localhost", https_compatible=True)
            await stream.do_handshake()
    except BaseException:
        sock.close()
        raise
    return stream


def raw_socket(stream):
    return getattr(stream, "transport_stream", stream).socket


def reset(stream):
    """Close with a TCP reset instead of a FIN."""
    sock = raw_socket(stream)
    if sock.fileno() != -1:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


async def read_to_end(stream):
    """Everything that arrives until the server closes or resets the connection."""
    received = bytearray()
    try:
        async for data in stream:
            received += data
    except trio.BrokenResourceError:
        pass
    return bytes(received)


class Call:
    """One request and its response. Both clients return these, so a test can run on either.

    Subclasses give `send(data, end=)`, `wait_for_head()`, `receive()` (empty at the body's end)
    and `cancel()`.
    """

    status = None
    headers = None

    async def read(self):
        body = bytearray()
        while data := await self.receive():
            body += data
        return bytes(body)
