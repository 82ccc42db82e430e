"""Receives a request's body and parses it, under limits on time, size and shape."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio
from quart import Request
from werkzeug.exceptions import RequestEntityTooLarge

from triolet.server.api.errors import ApiError
from triolet.server.common.json_limits import JsonReader, TooDeep, TooLarge

MAX_BODY_BYTES = 32 * 2**20
MIN_UPLOAD_RATE = 1024  # bytes a second, on average, once the stall timeout has passed
LARGE_BODY_BYTES = 256 * 2**10


async def receive_body(
    request: Request, stall_timeout: float, reserve: Callable[[int], None]
) -> bytearray:
    """`reserve` is told of each part as it arrives, and may refuse it by raising."""
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise ApiError(415, "The body must not be compressed.", code="unsupported_encoding")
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
        raise ApiError(408, "The body arrived too slowly.", code="upload_timeout", cause="stalled")
    raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes.", code="body_too_large")


def parse_body(body: bytes | bytearray) -> dict[str, Any]:
    try:
        parsed = JsonReader().parse(body)
    except TooDeep as error:
        raise ApiError(400, f"The body {error}.", code="json_too_deep") from None
    except TooLarge as error:
        raise ApiError(413, f"The body {error}.", code="body_too_large") from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return parsed
