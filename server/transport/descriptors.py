"""Keeps new connections from taking the last descriptors, which requests in progress may need."""

import errno
import os
import resource
import socket

import trio

RESERVE = 32  # or an eighth of the limit, if that is less


async def room_for_a_connection(listening: socket.socket) -> None:
    """Raises what `accept` would, if a connection waits and only the reserve is left for it."""
    if not _has_room(listening):
        await trio.lowlevel.wait_readable(listening)
        if not _has_room(listening):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def _has_room(listening: socket.socket) -> bool:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A new descriptor gets the lowest free number. So the reserve is the highest numbers, and
    # nothing has to be counted.
    try:
        lowest = os.dup(listening.fileno())
    except OSError:
        return False
    os.close(lowest)
    return limit == resource.RLIM_INFINITY or lowest < limit - min(RESERVE, limit // 8)
