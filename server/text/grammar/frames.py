"""The messages on a socket to a grammar process: a kind, a length, and that many bytes."""

import enum
import struct

HEADER = struct.Struct("<BI")
MOST_FORCED = 16


class FrameKind(enum.IntEnum):
    JSON = 0
    # For each position: as int32, `MOST_FORCED` tokens that must come from there on, or else -1;
    # and then a bit for every token.
    MASKS = 1
    REFUSED = 2  # why, as text
    DIED = 3  # the exit status as JSON, from the process's parent


def frame(kind: FrameKind, payload: bytes) -> bytes:
    return HEADER.pack(kind, len(payload)) + payload
