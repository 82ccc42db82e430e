"""Receives a request's body and parses it, under limits on time, size and shape."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import trio
from quart import Request
from werkzeug.exceptions import RequestEntityTooLarge

from triolet.server.api.failures import Failure

MAX_BODY_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2**21
MAX_CONTAINERS = 2**18
MIN_UPLOAD_RATE = 1024  # bytes a second, on average, once the stall timeout has passed
LARGE_BODY_BYTES = 256 * 2**10

_SCAN_BYTES = 2**20


async def receive_body(
    request: Request, stall_timeout: float, reserve: Callable[[int], None]
) -> bytearray:
    """`reserve` is told of each part as it arrives, and may refuse it by raising."""
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise Failure(415, "The body must not be compressed.", code="unsupported_encoding")
    body = bytearray()
    began = trio.current_time()
    # Quart raises if the declared length, or what it holds unread, is past the limit.
    with trio.move_on_after(stall_timeout) as patience, suppress(RequestEntityTooLarge):
        async for part in request.body:
            if len(body) + len(part) > MAX_BODY_BYTES:
                break
            reserve(len(part))
            body += part
            earned = began + len(body) / MIN_UPLOAD_RATE
            patience.deadline = min(trio.current_time(), earned) + stall_timeout
        else:
            return body
    if patience.cancelled_caught:
        raise Failure(408, "The body arrived too slowly.", code="upload_timeout", cause="stalled")
    raise Failure(413, f"The body is larger than {MAX_BODY_BYTES} bytes.", code="body_too_large")


def parse_body(body: bytearray) -> dict[str, Any]:
    """NaN and infinities pass, so that the field which holds one can be named."""
    if len(body) > LARGE_BODY_BYTES or body.count(b"[") + body.count(b"{") > MAX_DEPTH:
        _check_shape(body)
    try:
        text = body.decode("utf-8-sig")
        # The C parser holds the GIL from start to end, unless it has Python to call.
        parsed = json.loads(text, parse_int=_integer if len(body) > LARGE_BODY_BYTES else None)
    except ValueError as error:
        raise Failure(400, f"The body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise Failure(400, "The body must be a JSON object.", code="invalid_json")
    return parsed


def _integer(digits: str) -> int:
    return int(digits)


def _check_shape(body: bytearray) -> None:
    """Measure the JSON without building it, a slice at a time."""
    depth = values = containers = 0
    in_string = False
    carried = b""
    for start in range(0, len(body), _SCAN_BYTES):
        part = (carried + body[start : start + _SCAN_BYTES]).replace(b"\\\\", b"")
        carried = b"\\" if part.endswith(b"\\") else b""
        codes = np.frombuffer(part.replace(b'\\"', b"") + b" ", np.uint8)
        quoted = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        in_string = bool(quoted[-1])
        bare = codes[~quoted]
        folded = bare | 0x20  # square brackets become braces
        opens = folded[(folded == ord("{")) | (folded == ord("}"))] == ord("{")
        depths = depth + np.cumsum(np.where(opens, 1, -1))
        depth = int(depths[-1]) if len(depths) else depth
        containers += int(opens.sum())
        values += int(np.count_nonzero(bare == ord(",")))
        if depths.max(initial=0) > MAX_DEPTH:
            raise Failure(400, f"The body nests more than {MAX_DEPTH} deep.", code="json_too_deep")
        if values >= MAX_VALUES or containers > MAX_CONTAINERS:
            message = f"The body has over {MAX_VALUES} values, or {MAX_CONTAINERS} containers."
            raise Failure(413, message, code="body_too_large")
