"""A small HTTP/1.1 client, for the commands that call a server and for fetching images.

It is h11 on a Trio stream. httpx reads through nested async generators, which stay open when a
stream is left early.
"""

import json
import math
import string
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from urllib.parse import quote, urlsplit

import h11
import trio

SILENCE = 600  # seconds without a byte, after which a server counts as hung


class ClientError(Exception):
    """A server could not be reached, or did not do what it was asked."""


@contextmanager
def blamed_on(url: str) -> Iterator[None]:
    try:
        yield
    except trio.TooSlowError as error:
        raise ClientError(f"{url} said nothing for {SILENCE} s") from error
    except (OSError, trio.BrokenResourceError, h11.ProtocolError) as error:
        raise ClientError(f"cannot talk to {url}: {error.__cause__ or error}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ClientError(f"{url} does not answer as OpenAI does: {error!r}") from error


class StreamedReply:
    """Iterating gives the JSON of each server-sent event, up to [DONE]."""

    def __init__(self, stream: trio.abc.Stream, connection: h11.Connection) -> None:
        self._stream = stream
        self._connection = connection
        self._lines: deque[bytes] = deque()
        self._unfinished = b""
        self.headers: dict[bytes, bytes] = {}

    async def status(self) -> int:
        while not isinstance(event := await self._next_event(), h11.Response):
            pass
        self.headers = dict(event.headers)
        return event.status_code

    async def read(self, most: float = math.inf) -> bytes:
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            if len(body) > most:
                raise ClientError(f"it has more than {most} bytes")
        return bytes(body)

    def __aiter__(self) -> "StreamedReply":
        return self

    async def __anext__(self) -> Any:
        while True:
            while self._lines:
                field, _, value = self._lines.popleft().partition(b":")
                if field == b"data":
                    if value.strip() == b"[DONE]":
                        raise StopAsyncIteration
                    return json.loads(value)
            if not isinstance(event := await self._next_event(), h11.Data):
                raise StopAsyncIteration
            *lines, self._unfinished = (self._unfinished + event.data).split(b"\n")
            self._lines += lines

    async def _next_event(self) -> object:
        while (event := self._connection.next_event()) is h11.NEED_DATA:
            with trio.fail_after(SILENCE):
                self._connection.receive_data(bytes(await self._stream.receive_some()))
        return event


@asynccontextmanager
async def open_exchange(
    url: str, headers: list[tuple[str, str]], data: bytes = b""
) -> AsyncIterator[StreamedReply]:
    """POST `data`, or GET without any. Leaving the block disconnects."""
    with blamed_on(url):
        parts = urlsplit(url)
        host = parts.hostname or ""
        stream: trio.abc.Stream
        if parts.scheme == "https":
            stream = await trio.open_ssl_over_tcp_stream(
                host, parts.port or 443, https_compatible=True
            )
        else:
            stream = await trio.open_tcp_stream(host, parts.port or 80)
        async with stream:
            headers = [("host", parts.netloc), ("connection", "close"), *headers]
            if data:
                headers += ("content-type", "application/json"), ("content-length", str(len(data)))
            target = (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
            head = h11.Request(
                method="POST" if data else "GET",
                target=quote(target, safe=string.punctuation),
                headers=headers,
            )
            connection = h11.Connection(h11.CLIENT)
            events = head, h11.Data(data), h11.EndOfMessage()
            await stream.send_all(b"".join(connection.send(event) or b"" for event in events))
            yield StreamedReply(stream, connection)


@asynccontextmanager
async def open_reply(
    url: str, api_key: str | None, body: object = None
) -> AsyncIterator[StreamedReply]:
    """With `body` as JSON, and expecting a 200."""
    headers = [("authorization", f"Bearer {api_key}")] if api_key else []
    data = b"" if body is None else json.dumps(body).encode()
    async with open_exchange(url, headers, data) as reply:
        if (status := await reply.status()) != 200:
            text = " ".join((await reply.read()).decode(errors="replace").split())
            raise ClientError(f"{url} answered {status}: {text[:300]}")
        yield reply


async def model_cards(base_url: str, api_key: str | None) -> list[dict[str, Any]]:
    async with open_reply(f"{base_url}/v1/models", api_key) as reply:
        return list(json.loads(await reply.read())["data"])


async def first_model(base_url: str, api_key: str | None, task: str = "generate") -> str:
    """The first that can do the task, if the server says which can."""
    cards = await model_cards(base_url, api_key)
    able = [card for card in cards if task in card.get("tasks", ())]
    made_for_it = [card for card in able if card["tasks"][0] == task]
    return str((made_for_it or able or cards)[0]["id"])
