"""The application on a real socket, and plain ways to call it."""

import json
from contextlib import asynccontextmanager

import attrs
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fake import assert_idle, open_fake_engine
from tests.support.hosts import happens, hosted
from tests.support.http1 import open_http1
from triolet.server.api.app import App
from triolet.server.api.options import ApiOptions

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"


def say(text="Hi"):
    return [{"role": "user", "content": text}]


@attrs.frozen
class Answer:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        """The data of each server-sent event but [DONE]."""
        *frames, rest = self.body.decode().split("\n\n")
        assert rest == "", "the stream ends inside a frame"
        lines = [line for frame in frames for line in frame.split("\n")]
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@attrs.frozen
class Server:
    engine: object
    app: App
    address: object

    @asynccontextmanager
    async def begin(self, path, body, headers=(), *, method="POST", **options):
        """Send a request and give its `Call`. Leaving the block closes the connection."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        async with open_http1(self.address) as client:
            yield await client.request(method, path, data, list(dict(headers).items()), **options)

    async def post(self, path, body, headers=(), *, method="POST"):
        async with self.begin(path, body, headers, method=method) as call:
            return await answer_of(call)

    async def get(self, path, headers=()):
        return await self.post(path, b"", headers, method="GET")

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.get("/metrics")).body.decode())
        (value,) = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return value

    async def ended(self, cause):
        return await self.metric("triolet_requests_ended_total", cause=cause)

    async def holds(self, running, waiting):
        def now():
            statistics = self.engine.statistics()
            return statistics.running, statistics.waiting

        assert await happens(lambda: now() == (running, waiting)), now()

    async def settle(self):
        """Wait until every request has ended, and check that the engine holds nothing."""
        await self.app.server_state.wait_until_idle()
        assert_idle(self.engine)


async def answer_of(call):
    body = await call.read()
    return Answer(call.status, call.headers, body)


@asynccontextmanager
async def open_server(engine, **options):
    app = App(engine, ApiOptions(**options))
    async with hosted(app, stall_timeout=app.server_state.options.stall_timeout) as hosting:
        yield Server(engine, app, hosting.address)


@asynccontextmanager
async def open_fake_server(runner=None, *, tokenizer=None, engine_options=(), **options):
    async with (
        open_fake_engine(runner, tokenizer=tokenizer, **dict(engine_options)) as engine,
        open_server(engine, **options) as server,
    ):
        yield server
