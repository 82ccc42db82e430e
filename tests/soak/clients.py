"""The chaos run's clients. Each act is one request, and is drawn from a seed of its own."""

import collections
import contextlib
import random
import socket

import trio
from h2.errors import ErrorCodes

from tests.support import sockets
from tests.support.completions import body_of, complete, finish, start
from tests.support.costly import AMBIGUOUS, STOPS, chained_gbnf, chained_schema, empty_arrays
from tests.support.http1 import open_http1
from tests.support.http2 import open_http2
from tests.support.images import asking, picture, saved
from tests.support.server import CHAT
from tests.support.tokenizer import VOCAB_SIZE

PATH = "/v1/completions"
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n"
HANG = 120  # seconds after which a request counts as lost
GRAMMARS = [{"guided_grammar": AMBIGUOUS}, {"guided_json": {"type": "object"}}]
COSTLY = [
    *(grammar | {"n": 8, "max_tokens": 200, "ignore_eos": False} for grammar in GRAMMARS),
    {"guided_json": chained_schema()},
    {"guided_grammar": chained_gbnf(20_000)},
    {"guided_json": empty_arrays(300_000)},
    {"n": 12, "repetition_penalty": 1.05, "logit_bias": dict.fromkeys(range(VOCAB_SIZE), 1)},
    {"stop": STOPS, "logit_bias": {ord("a"): 100}, "max_tokens": 200},
    {"n": 8, "logprobs": 20, "echo": True},
    {"prompt": [[7]] * 30, "n": 1, "priority": -100},
    {"prompt": [[7]] * 2048, "n": 128},
]


def draw_order(rng, image_share=0):
    """Prompts share prefixes, so that the cache and its eviction take part."""

    def prompt():
        shared = random.Random(rng.randrange(4)).choices(range(256), k=rng.choice([0, 16, 48]))
        return shared + rng.choices(range(256), k=rng.choice([1, 5, 20, 90]))

    shape = rng.choice(["one", "one", "one", "choices", "list"])
    chat = {}
    if rng.random() < image_share:
        count, opening = rng.choice([1, 1, 2]), rng.choice(["", "See these."])
        images = [picture(rng.randrange(500), 60, rng.choice([20, 40])) for _ in range(count)]
        chat["messages"] = asking(opening, *images)
    return chat | {
        "prompt": [prompt(), prompt()] if shape == "list" else prompt(),
        "n": 2 if shape == "choices" else 1,
        "max_tokens": rng.choice([1, 4, 8, 16]),
        "temperature": rng.choice([0, 0.9]),
        "seed": rng.randrange(2**32),
    }


class Crowd:
    def __init__(self, seed, addresses, certificate, image_share):
        self.image_share = image_share
        self.seed = seed
        self.addresses = addresses
        self.tls = {open_http1: certificate.client(), open_http2: certificate.client("h2")}
        self.orders = [
            draw_order(random.Random(f"{seed} order {n}"), image_share) for n in range(100)
        ]
        self.expected = []
        self.acts = collections.Counter()
        self.statuses = collections.Counter()
        self.verified = 0
        self._latency = 0.05
        self._shared = []
        self._lingering = trio.Semaphore(64)

    async def ask_each_alone(self):
        async with open_http1(self.addresses["tcp"]) as client:
            # The tokenizer starts its fixed pool of threads when it is first used.
            assert (await complete(client, "text", max_tokens=1)).finished
            for grammar in GRAMMARS:  # each then has a process, for good
                assert (await complete(client, "text", max_tokens=1, **grammar)).finished
            for order in self.orders:
                outcome = await complete(client, **order)
                assert outcome.finished
                self.expected.append(outcome.tokens)

    async def run(self, numbers, workers):
        """Play every numbered act. Some HTTP/2 connections last for all of them."""
        async with contextlib.AsyncExitStack() as stack:
            self._shared = [
                await stack.enter_async_context(self._open(open_http2, name))
                for name in ("tcp", "tls", "unix")
            ]
            for client in self._shared:  # or a short stall timeout would close it unused
                await self._behave(random.Random(self.seed), client)
            async with trio.open_nursery() as nursery:
                for _ in range(workers):
                    nursery.start_soon(self._work, numbers, nursery)

    async def _work(self, numbers, nursery):
        acts = {
            self.behave: 330,
            self.leave: 250,
            self.reset_stream: 250,
            self.leave_in_upload: 60,
            self.leave_in_head: 15,
            self.pipeline_and_leave: 20,
            self.time_out: 35,
            self.send_nonsense: 25,
            self.cost_much: 10,
        }
        slow_acts = {
            self.stall_head: 4,
            self.stall_body: 6,
            self.stall_stream: 4,
            self.stall_tcp: 1,
        }
        weights = acts | slow_acts
        async for number in numbers:
            rng = random.Random(f"{self.seed} act {number}")
            (act,) = rng.choices(list(weights), list(weights.values()))
            self.acts[act.__name__] += 1
            if act in slow_acts:  # these only wait, so they do so beside the workers
                await self._lingering.acquire()
                nursery.start_soon(self._play, act, rng, number, self._lingering.release)
            else:
                await self._play(act, rng, number)

    async def _play(self, act, rng, number, then=lambda: None):
        try:
            with trio.fail_after(HANG):
                await act(rng)
        except Exception as error:
            error.add_note(f"in act {number} ({act.__name__}) of seed {self.seed}")
            raise
        then()

    def _open(self, open_client, name, **options):
        tls = self.tls[open_client] if name == "tls" else None
        return open_client(self.addresses[name], tls=tls, **options)

    def _open_any(self, rng):
        (name,) = rng.choices(["tcp", "unix", "tls"], [16, 3, 1])
        return self._open(rng.choice([open_http1, open_http1, open_http2]), name)

    def _note(self, call, *allowed):
        if call.status is not None:
            self.statuses[call.status] += 1
            assert call.status in (*allowed, 503), call.status
            assert call.status != 503 or "retry-after" in call.headers

    async def behave(self, rng):
        if rng.random() < 0.5:
            await self._behave(rng, rng.choice(self._shared))
        else:
            async with self._open_any(rng) as client:
                await self._behave(rng, client)

    async def _behave(self, rng, client):
        index, began = rng.randrange(len(self.orders)), trio.current_time()
        call = await start(client, **self.orders[index], stream=rng.random() < 0.5)
        outcome = await finish(call)
        self._note(call, 200)
        if outcome.status == 503:
            assert outcome.error == "overloaded"
            await trio.sleep(self._latency)
            return
        assert outcome.finished, outcome
        assert outcome.tokens == self.expected[index]
        self.verified += 1
        self._latency += (trio.current_time() - began - self._latency) / 50

    async def _start_and_tire(self, rng, client):
        """Start a request that is long, and wait for a random part of it."""
        order = draw_order(rng, self.image_share)
        order |= {"max_tokens": 200, "stream": rng.random() < 0.5}
        if rng.random() < 0.15:
            order["prompt"] = rng.choices(range(256), k=180)  # several steps of prefill
        call = await start(client, **order)
        if order["stream"] and rng.random() < 0.5:
            for _ in range(rng.randint(1, 6)):
                await call.receive()
        else:
            with trio.move_on_after(rng.random() ** 2 * self._latency):
                await call.read()
        self._note(call, 200)
        return call

    async def leave(self, rng):
        async with self._open_any(rng) as client:
            await self._start_and_tire(rng, client)
            rng.choice([client.close, client.reset])()

    async def reset_stream(self, rng):
        await (await self._start_and_tire(rng, rng.choice(self._shared))).cancel()

    async def _start_upload(self, rng, client):
        body = body_of(**draw_order(rng))
        return await client.request(
            "POST", PATH, body[: rng.randrange(len(body))], length=len(body)
        )

    async def leave_in_upload(self, rng):
        if rng.random() < 0.5:
            await (await self._start_upload(rng, rng.choice(self._shared))).cancel()
        else:
            async with self._open_any(rng) as client:
                await self._start_upload(rng, client)
                await trio.sleep(rng.random() * 0.005)
                rng.choice([client.close, client.reset])()

    async def leave_in_head(self, rng):
        async with self._open(open_http1, "tcp") as client:
            await client.stream.send_all(HEAD[: rng.randrange(1, 50)])
            rng.choice([client.close, client.reset])()

    async def pipeline_and_leave(self, rng):
        body = body_of(**draw_order(rng) | {"max_tokens": 200})
        request = HEAD % len(body) + body
        async with self._open(open_http1, "tcp") as client:
            await client.stream.send_all(request + rng.choice([b"\r\n", request]))
            await trio.sleep(rng.random() * self._latency)

    async def time_out(self, rng):
        async with self._open(rng.choice([open_http1, open_http2]), "impatient") as client:
            order = draw_order(rng) | {"max_tokens": 200, "stream": rng.random() < 0.5}
            call = await start(client, **order)
            outcome = await finish(call)
            self._note(call, 200, 408)
            assert outcome.finished or outcome.error in ("request_timeout", "overloaded")

    async def send_nonsense(self, rng):
        path, body, status = rng.choice(
            [
                (PATH, b'{"prompt": [-1]}', 400),
                (PATH, b'{"prompt": "a", "temperature": NaN}', 400),
                (PATH, body_of([7] * 500), 400),
                (PATH, rng.randbytes(100), 400),
                (CHAT, body_of(None, messages=asking(saved(picture(0))[:-200])), 400),
                ("/nowhere", b"x" * 300_000, 404),
            ]
        )
        async with contextlib.AsyncExitStack() as stack:
            client = rng.choice([*self._shared, None, None])
            client = client or await stack.enter_async_context(self._open_any(rng))
            call = await client.request("POST", path, body)
            await call.read()
            self._note(call, status)

    async def cost_much(self, rng):
        """Its neighbours' replies must still be exact. It leaves if it takes long."""
        order = draw_order(rng) | {"stream": rng.random() < 0.5} | rng.choice(COSTLY)
        async with self._open_any(rng) as client:
            call = await start(client, **order)
            with trio.move_on_after(rng.random() * 10 * self._latency):
                await call.read()
            self._note(call, 200, 400)

    async def stall_head(self, rng):
        async with self._open(open_http1, "tcp") as client:
            await client.stream.send_all(HEAD[: rng.randrange(1, 50)])
            assert (await sockets.read_to_end(client.stream)).startswith(b"HTTP/1.1 408")

    async def stall_body(self, rng):
        async with self._open_any(rng) as client:
            call = await self._start_upload(rng, client)
            await call.read()
            self._note(call, 408)

    async def stall_stream(self, rng):
        async with self._open(open_http2, "tcp", window=0) as client:
            call = await start(client, **draw_order(rng), stream=True)
            assert await call.wait_for_reset() == ErrorCodes.CANCEL
            self._note(call, 200)

    async def stall_tcp(self, rng):
        async with self._open(open_http1, "tcp", receive_buffer=4096) as client:
            prompt = rng.choices(range(256), k=300)
            call = await start(client, prompt, max_tokens=1, echo=True, logprobs=20, n=3)
            if await call.wait_for_head() == 200:
                sock = sockets.raw_socket(client.stream)
                # If the server's kernel gives up before the server does, it sends no reset unasked.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
                while not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):  # noqa: ASYNC110
                    await trio.sleep(0.1)
            self._note(call, 200)
