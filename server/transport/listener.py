"""Binding an address, and the TLS settings that go with it."""

import contextlib
import errno
import os
import socket
import ssl
import stat
from collections.abc import Iterator

import attrs

from triolet.server.transport.options import AnyPath

_BACKLOG = 2048


class ListenError(OSError):
    """The address or the certificate cannot be used. The message is one line."""


@attrs.frozen
class Address:
    """Where a server listens: `host` and `port`, or the Unix socket `uds`."""

    host: str | None = None
    port: int | None = None
    uds: str | None = None
    tls: bool = False

    @property
    def url(self) -> str:
        if self.host is None:
            return f"unix:{self.uds}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}"


@attrs.frozen
class Listener:
    socket: socket.socket
    address: Address
    tls: ssl.SSLContext | None

    def listen(self) -> None:
        try:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.listen(_BACKLOG)
        except OSError as error:
            raise ListenError(f"Cannot listen on {self.address.url}: {error.strerror}") from error


@contextlib.contextmanager
def bind(
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    uds: AnyPath | None = None,
    ssl_certfile: AnyPath | None = None,
    ssl_keyfile: AnyPath | None = None,
) -> Iterator[Listener]:
    """Reserve an address. A TCP port refuses connections until it is hosted."""
    tls = _tls_context(ssl_certfile, ssl_keyfile)
    secure = tls is not None
    with contextlib.ExitStack() as stack:
        try:
            if uds is not None:
                uds = os.fspath(uds)
                address = Address(uds=uds, tls=secure)
                bound = stack.enter_context(_bind_unix(uds))
            else:
                address = Address(host, port, tls=secure)
                bound = stack.enter_context(_bind_tcp(host, port))
                host, port = bound.getsockname()[:2]
                address = Address(host, port, tls=secure)
        except (OSError, OverflowError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ListenError(f"Cannot listen on {address.url}: {cause}") from error
        yield Listener(bound, address, tls)


@contextlib.contextmanager
def _bind_tcp(host: str, port: int) -> Iterator[socket.socket]:
    found = socket.getaddrinfo(host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family) as bound:
        # SO_REUSEADDR lets two servers share a port until one listens, so it is a last resort,
        # for the closed connections of an earlier server.
        try:
            bound.bind((address[0], port, *address[2:]))
        except OSError:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind((address[0], port, *address[2:]))
        yield bound


@contextlib.contextmanager
def _bind_unix(path: str) -> Iterator[socket.socket]:
    _remove_if_stale(path)
    with socket.socket(socket.AF_UNIX) as bound:
        bound.bind(path)
        created = os.stat(path)
        try:
            bound.listen(_BACKLOG)  # at once, or a second server would take it for stale
            yield bound
        finally:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.stat(path), created):  # not a successor's
                    os.unlink(path)


def _remove_if_stale(path: str) -> None:
    """Remove a socket that a dead server left behind, and nothing else."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _tls_context(certfile: AnyPath | None, keyfile: AnyPath | None) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile is not None:
            raise ListenError("A TLS key was given without a certificate")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # RFC 9113, 9.2: TLS 1.2 or later, with ephemeral keys and AEAD, and no renegotiation.
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
    context.set_alpn_protocols(["h2", "http/1.1"])
    try:
        # With no password at all, OpenSSL would prompt for one on an encrypted key.
        context.load_cert_chain(certfile, keyfile, password="")
    except OSError as error:
        raise ListenError(
            f"Cannot load the TLS certificate {certfile} with the key {keyfile or certfile}: "
            f"{error.strerror}"
        ) from error
    return context
