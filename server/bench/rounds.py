"""Sends a round of requests to one server, and times what comes back."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import trio

from triolet.server.bench.workloads import Call
from triolet.server.client import ClientError, open_reply


@attrs.frozen
class Timing:
    call: Call
    arrivals: tuple[float, ...]  # of each event with a choice, in seconds since the request
    usage: tuple[int, int] | None = None  # of a real prompt

    @property
    def lengths(self) -> tuple[int, int]:
        """Of the prompt and the reply."""
        return self.usage or (len(self.call.prompt), self.call.output)


@attrs.frozen
class Round:
    seconds: float
    timings: tuple[Timing, ...]


@attrs.frozen
class BenchedServer:
    url: str
    model: str
    api_key: str | None
    adapters: Sequence[str] = ()
    sampling: Mapping[str, Any] = attrs.Factory(dict)

    async def run(self, calls: Sequence[Call], clients: int) -> Round:
        pending, timings = iter(calls), list[Timing]()

        async def client() -> None:
            for call in pending:
                # Timed from its arrival, so that a wait for a free client counts too.
                sent = trio.current_time() if call.arrival is None else began + call.arrival
                await trio.sleep_until(sent)
                timings.append(await (self._embed if call.texts else self._complete)(call, sent))

        began = trio.current_time()
        async with trio.open_nursery() as nursery:
            for _ in range(clients):
                nursery.start_soon(client)
        return Round(trio.current_time() - began, tuple(timings))

    async def _embed(self, call: Call, began: float) -> Timing:
        body = {"model": self.model, "input": call.texts, "encoding_format": "base64"}
        async with open_reply(f"{self.url}/v1/embeddings", self.api_key, body) as reply:
            if (count := len(json.loads(await reply.read())["data"])) != len(call.texts):
                raise ClientError(f"{self.url} gave {count} vectors for {len(call.texts)} texts")
        return Timing(call, (trio.current_time() - began,))

    async def _complete(self, call: Call, began: float) -> Timing:
        body = {
            "model": self.model if call.adapter is None else self.adapters[call.adapter],
            "temperature": 0,
            **self.sampling,
            **(call.given or {"prompt": call.prompt, "ignore_eos": True}),
            "max_tokens": call.output,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals: list[float] = []
        usage: dict[str, int] = {}
        route = "chat/completions" if "messages" in body else "completions"
        async with open_reply(f"{self.url}/v1/{route}", self.api_key, body) as reply:
            if call.abort_after == 0:
                return Timing(call, ())
            async for event in reply:
                if "error" in event:
                    raise ClientError(f"{self.url} failed in a stream: {event['error']}")
                usage = event.get("usage") or usage
                if any(map(_carries_a_token, event.get("choices") or ())):
                    arrivals.append(trio.current_time() - began)
                if len(arrivals) == call.abort_after:
                    return Timing(call, tuple(arrivals))
        done = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
        if call.given and not all(done):
            raise ClientError(f"{self.url} reports no usage; it must honour stream_options")
        if not call.given and done != (len(call.prompt), call.output):
            raise ClientError(
                f"{self.url} was asked for {len(call.prompt)} + {call.output} tokens and reports "
                f"{done[0]} + {done[1]}; it must honour ignore_eos and stream_options"
            )
        call = attrs.evolve(call, abort_after=None)  # a real reply may end before its abort
        # A lone token may be half a character, for which no text is sent.
        return Timing(call, tuple(arrivals) or (trio.current_time() - began,), done)


def _carries_a_token(choice: dict[str, Any]) -> bool:
    if (delta := choice.get("delta")) is not None:
        return any(value for key, value in delta.items() if key != "role")
    return bool(choice.get("text")) or not choice.get("finish_reason")
