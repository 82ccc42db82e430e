"""What one costly request does to `/health` and to a short request, on the real server and model.

It measures time, so only `make soak` runs it. Nothing else should be running.
"""

import os
import re
import time

import psutil
import pytest
import trio

from tests.support.checkpoints import REAL_MODEL
from tests.support.costly import MIB, catalogue
from tests.support.encoders import EMBEDDER, RERANKER
from tests.support.processes import TRIOLET, open_child
from tests.support.server import CHAT, Server, say

SECONDS = float(os.environ.get("TRIOLET_NEIGHBOUR_SECONDS", 0))  # for which each may run
ONLY = os.environ.get("TRIOLET_NEIGHBOUR", "")
HEALTH_LIMIT, FIRST_TOKEN_LIMIT = 0.25, 1.0
HEAD = b"POST %s HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"


def requests(*sizes):
    """Each as it goes on the wire."""
    for name, path, body, status in catalogue(*sizes):
        yield name, HEAD % (path.encode(), len(body)) + body, status
    head = b"POST /tokenize HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n"
    yield "a body in one-byte chunks", head + b"1\r\n \r\n" * 5_000_000, None


async def send_and_discard(address, request, statuses):
    async with await trio.open_tcp_stream(address.host, address.port) as stream:
        await stream.send_all(request)
        async for data in stream:
            statuses[:] = statuses or [int(data.split()[1])]


async def time_health(server):
    assert (await server.get("/health")).status == 200


async def time_first_token(server):
    body = {"messages": say("Name a colour."), "max_tokens": 1, "cache_salt": str(time.time())}
    assert (await server.post(CHAT, body)).status == 200


async def time_query(server):
    assert (await server.post("/v1/embeddings", {"input": "Name a colour."})).status == 200


async def probe(ask, server, delays, pause, done):
    while not done.is_set():
        began = time.perf_counter()
        await ask(server)
        delays.append(time.perf_counter() - began)
        await trio.sleep(pause)


def resident(process):
    """With its children, and without counting what they share twice."""
    return sum(each.memory_full_info().pss for each in (process, *process.children(True))) / MIB


@pytest.mark.real_model
@pytest.mark.skipif(not SECONDS, reason="only `make soak` measures time")
async def test_costly_neighbours():
    from transformers import AutoTokenizer

    tokenizer, worst = AutoTokenizer.from_pretrained(REAL_MODEL), {}
    async with open_child(
        *TRIOLET, "serve", REAL_MODEL, EMBEDDER, RERANKER, "--port", "0"
    ) as child:
        server = Server(None, None, await child.address())
        process = psutil.Process(child.process.pid)
        context = (await server.get("/v1/models")).json["data"][0]["max_model_len"]
        await time_first_token(server)
        print(
            f"\n{'neighbour':32} status  /health  first token  MiB after ({resident(process):.0f})"
        )
        for name, request, expected in requests(len(tokenizer), context, tokenizer.vocab["a"]):
            if not re.search(ONLY, name):
                continue
            health, first, statuses, done = [], [], [], trio.Event()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(probe, time_health, server, health, 0.02, done)
                nursery.start_soon(probe, time_first_token, server, first, 0.5, done)
                nursery.start_soon(probe, time_query, server, first, 0.5, done)
                with trio.move_on_after(SECONDS):
                    await send_and_discard(server.address, request, statuses)
                await trio.sleep(1)  # its release is part of its cost
                done.set()
            worst[name] = max(health), max(first)
            row = f"{max(health):7.3f}  {max(first):11.3f}  {resident(process):9.0f}"
            print(f"{name:32} {statuses[0] if statuses else 'left':>6}  {row}", flush=True)
            assert expected is None or statuses in ([], [expected]), name
            for model in (REAL_MODEL, EMBEDDER, RERANKER):
                assert await server.metric("triolet_kv_cache_usage_perc", model_name=model) == 0
    health, first = map(max, zip(*worst.values(), strict=True))
    print(f"Worst /health: {health:.3f} s. Worst first token: {first:.3f} s.")
    assert health < HEALTH_LIMIT
    assert first < FIRST_TOKEN_LIMIT
