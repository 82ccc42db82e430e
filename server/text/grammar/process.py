"""The engine's handle on one grammar process."""

import array
import json
import os
import select
import signal
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio

from triolet.server.common import child_python
from triolet.server.text.grammar.frames import HEADER, FrameKind, frame


class GrammarRefused(Exception):
    """The grammar is at fault. The message completes a sentence about it."""


class OutOfTime(GrammarRefused):
    pass


class SchemaRefused(GrammarRefused):
    """The fault is in one of several schemas."""

    def __init__(self, problem: str, index: int) -> None:
        super().__init__(problem)
        self.index = index


class Lost(OSError):
    """The process, or the one that should have forked it, is gone through no fault of a grammar."""


class GrammarProcess:
    """The socket to one grammar process. Closing it kills the process."""

    def __init__(self, ours: socket.socket) -> None:
        self._socket = trio.socket.from_stdlib_socket(ours)
        self._received = bytearray()
        self._forking = trio.Lock()

    def close(self) -> None:
        """The process's parent then kills it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a fork of this program may hold a copy
        self._socket.close()

    def has_ended(self) -> bool:
        """For a fork server, which is silent for as long as it lives."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return bool(poller.poll(0))

    async def fork(self) -> "GrammarProcess":
        async with self._forking:
            ours, theirs = socket.socketpair()
            child = GrammarProcess(ours)
            try:
                with theirs:
                    rights = (
                        socket.SOL_SOCKET,
                        socket.SCM_RIGHTS,
                        array.array("i", [theirs.fileno()]),
                    )
                    await self._socket.sendmsg([b"f"], [rights])
            except BaseException as error:
                child.close()
                if isinstance(error, ConnectionError | trio.ClosedResourceError):
                    raise Lost("a grammar process has ended") from None
                raise
            return child

    async def send(self, message: bytes) -> None:
        """`message` is JSON."""
        rest = memoryview(frame(FrameKind.JSON, message))
        with suppress(ConnectionError):  # `receive` says why
            while rest:
                rest = rest[await self._socket.send(rest) :]

    async def receive(self) -> Any:
        """A JSON value, or the bytes of masks."""
        kind, size = HEADER.unpack(await self._read(HEADER.size))
        payload = await self._read(size)
        if kind == FrameKind.REFUSED:
            raise GrammarRefused(payload.decode(errors="replace"))
        if kind == FrameKind.DIED and int(payload) == -signal.SIGPROF:
            raise OutOfTime("it needs too much time")
        if kind == FrameKind.DIED:
            raise GrammarRefused("it nests too deeply, or needs too much memory")
        return payload if kind == FrameKind.MASKS else json.loads(payload)

    async def _read(self, size: int) -> bytes:
        while len(self._received) < size:
            try:
                data = await self._socket.recv(2**18)
            except ConnectionError:
                data = b""
            if not data:
                raise Lost("a grammar process has ended")
            self._received += data
        taken = bytes(self._received[:size])
        del self._received[:size]
        return taken


@asynccontextmanager
async def open_first_process() -> AsyncIterator[tuple[GrammarProcess, trio.Process]]:
    """Leaving the block kills it and all that it has forked."""
    ours, theirs = socket.socketpair()
    handle = GrammarProcess(ours)
    try:
        with theirs:
            process = await trio.lowlevel.open_process(
                child_python.command("triolet.server.text.grammar.worker"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a crash would quote the client's grammar there
                env=child_python.environment() | {"TOKENIZERS_PARALLELISM": "false"},
                start_new_session=True,
            )
        try:
            yield handle, process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with trio.CancelScope(shield=True):
                await process.wait()
    finally:
        handle.close()
