"""The messages on a socket to a grammar process: a kind, a length, and that many bytes."""

import enum
import struct

HEADER = struct.Struct("<BI")


class FrameKind(enum.IntEnum):
    JSON = 0
    MASKS = 1  # one after another, each a bit for every token
    REFUSED = 2  # why, as text
    DIED = 3  # the exit status as JSON, from the process's parent


def frame(kind: FrameKind, payload: bytes) -> bytes:
    return HEADER.pack(kind, len(payload)) + payload
