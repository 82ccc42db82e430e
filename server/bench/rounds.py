"""Sends a round of requests to one server, and times what comes back."""

import json
from collections.abc import Sequence
from typing import Any

import attrs
import trio

from triolet.server.bench.workloads import Call
from triolet.server.client import ClientError, open_reply


@attrs.frozen
class Timing:
    call: Call
    arrivals: tuple[float, ...]  # of each event with a choice, in seconds since the request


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

    async def run(self, calls: Sequence[Call], clients: int) -> Round:
        pending, timings = iter(calls), list[Timing]()

        async def client() -> None:
            for call in pending:
                timings.append(await (self._embed if call.texts else self._complete)(call))

        began = trio.current_time()
        async with trio.open_nursery() as nursery:
            for _ in range(clients):
                nursery.start_soon(client)
        return Round(trio.current_time() - began, tuple(timings))

    async def _embed(self, call: Call) -> Timing:
        body = {"model": self.model, "input": call.texts, "encoding_format": "base64"}
        began = trio.current_time()
        async with open_reply(f"{self.url}/v1/embeddings", self.api_key, body) as reply:
            if (count := len(json.loads(await reply.read())["data"])) != len(call.texts):
                raise ClientError(f"{self.url} gave {count} vectors for {len(call.texts)} texts")
        return Timing(call, (trio.current_time() - began,))

    async def _complete(self, call: Call) -> Timing:
        body = {
            "model": self.model if call.adapter is None else self.adapters[call.adapter],
            "prompt": call.prompt,
            "max_tokens": call.output,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals: list[float] = []
        usage: dict[str, int] = {}
        began = trio.current_time()
        async with open_reply(f"{self.url}/v1/completions", self.api_key, body) as reply:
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
        done = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if done != (len(call.prompt), call.output):
            raise ClientError(
                f"{self.url} was asked for {len(call.prompt)} + {call.output} tokens and reports "
                f"{done[0]} + {done[1]}; it must honour ignore_eos and stream_options"
            )
        # A lone token may be half a character, for which no text is sent.
        return Timing(call, tuple(arrivals) or (trio.current_time() - began,))


def _carries_a_token(choice: dict[str, Any]) -> bool:
    return bool(choice.get("text")) or not choice.get("finish_reason")
