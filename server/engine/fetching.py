"""Fetches a request's images from hosts that the operator has listed, in the request's own task."""

from collections.abc import Mapping
from urllib.parse import urljoin

import trio

from triolet.server.client import ClientError, open_exchange
from triolet.server.text.images.pictures import MAX_BYTES, bad_image
from triolet.server.text.images.sources import host_of

SECONDS = 20  # for all of one request's
MAX_FETCHED_BYTES = 2**26  # likewise
AT_ONCE = 8  # requests of one engine that fetch
MAX_REDIRECTS = 3

_REDIRECTS = (301, 302, 303, 307, 308)


async def fetch_all(params: Mapping[str, str]) -> dict[str, bytes]:
    """By URL. `params` says where the request has each."""
    fetched: dict[str, bytes] = {}
    deadline, left = trio.current_time() + SECONDS, MAX_FETCHED_BYTES
    for url, param in params.items():
        with trio.move_on_at(deadline) as timer:
            try:
                fetched[url] = await _fetch(url, min(left, MAX_BYTES))
            except ClientError as error:
                raise bad_image(param, f"could not be fetched: {str(error)[:300]}") from None
        if timer.cancelled_caught:
            raise bad_image(param, f"did not come within {SECONDS} s")
        left -= len(fetched[url])
    return fetched


async def _fetch(url: str, most: int) -> bytes:
    for _ in range(1 + MAX_REDIRECTS):
        async with open_exchange(url, [("accept", "image/*"), ("user-agent", "triolet")]) as reply:
            if (status := await reply.status()) == 200:
                return await reply.read(most)
            # The body of a refusal is not passed on: the client may have no right to read it.
            if status not in _REDIRECTS or b"location" not in reply.headers:
                raise ClientError(f"its host answered {status}")
            target = urljoin(url, reply.headers[b"location"].decode("latin-1"))
        old, new = host_of(url), host_of(target)
        if old is None or new not in (old, (old[0], 443) if old[1] == 80 else old):
            raise ClientError("it redirects to another host")
        url = target
    raise ClientError(f"it redirects more than {MAX_REDIRECTS} times")
