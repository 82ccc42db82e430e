"""deploy/haproxy.cfg, in front of two replicas."""

import contextlib
import os
import shutil
import socket

import pytest
import trio

import triolet
from tests.support.completions import body_of, complete, finish, start
from tests.support.fake import FakeRunner, open_fake_engine
from tests.support.hosts import happens
from tests.support.http1 import open_http1
from tests.support.http2 import open_http2
from tests.support.processes import open_child
from triolet.server.transport.listener import Address

HAPROXY = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")

pytestmark = pytest.mark.skipif(HAPROXY is None, reason="needs HAProxy")


class Replica:
    def __init__(self, engine, nursery):
        self.engine, self._nursery, self.port = engine, nursery, 0

    async def start(self):
        self._stop, self._stopped = trio.Event(), trio.Event()

        async def serve(task_status):
            options = {"port": self.port, "shutdown_trigger": self._stop.wait}
            await triolet.serve(self.engine, **options, task_status=task_status)
            self._stopped.set()

        self.port = (await self._nursery.start(serve)).port

    async def stop(self):
        self._stop.set()
        await self._stopped.wait()

    def tokens(self):
        return self.engine.statistics().generated_tokens


@contextlib.asynccontextmanager
async def open_proxy():
    def open_engine():
        return open_fake_engine(FakeRunner(step_seconds=0.02))

    async with open_engine() as one, open_engine() as two, trio.open_nursery() as nursery:
        replicas, environment = [Replica(one, nursery), Replica(two, nursery)], {}
        for number, replica in enumerate(replicas, start=1):
            await replica.start()
            environment[f"TRIOLET_REPLICA_{number}"] = f"127.0.0.1:{replica.port}"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            environment["TRIOLET_LISTEN"] = f"fd@{listener.fileno()}"
            options = {"env": environment, "pass_fds": [listener.fileno()]}
            async with open_child(HAPROXY, "-db", "-f", "deploy/haproxy.cfg", **options):
                yield Address(*listener.getsockname()), replicas
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("open_client", [open_http1, open_http2])
@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
async def test_an_abort_reaches_the_replica(open_client, stream):
    async with open_proxy() as (address, replicas), open_client(address) as client:

        def held():
            return sum(replica.engine.statistics().kv_blocks_used for replica in replicas)

        call = await start(client, [9], max_tokens=2000, stream=stream)
        assert await happens(held)
        before = sum(replica.tokens() for replica in replicas)
        await call.cancel()
        assert await happens(lambda: not held())
        assert sum(replica.tokens() for replica in replicas) - before < 25


async def test_a_session_stays_on_its_replica():
    async with open_proxy() as (address, replicas), open_http1(address) as client:
        for _ in range(6):
            body, session = body_of([9], max_tokens=1), [("x-session-id", "a")]
            await finish(await client.request("POST", "/v1/completions", body, session))
        assert sorted(replica.tokens() for replica in replicas) == [0, 6]


async def test_restarting_the_replicas_in_turn_loses_no_request():
    done = trio.Event()

    async def keep_asking(open_client, stream):
        async with open_client(address) as client:
            while not done.is_set():
                outcome = await complete(client, [9], max_tokens=5, stream=stream)
                assert (outcome.status, outcome.finished) == (200, True)

    async with open_proxy() as (address, replicas), trio.open_nursery() as nursery:
        for number in range(12):
            nursery.start_soon(keep_asking, [open_http1, open_http2][number % 2], number % 3 > 0)
        for replica in [*replicas, *replicas]:
            assert await happens(replica.tokens)
            await replica.stop()
            before = replica.tokens()
            await replica.start()
            assert await happens(lambda r=replica, before=before: r.tokens() > before + 100)
        done.set()
