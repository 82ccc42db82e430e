"""Requests that end in every way, beside clients that behave. `make soak` runs 100,000."""

import gc
import itertools
import json
import os
import subprocess
import sys

import pytest
import trio

from tests.soak.clients import Crowd
from tests.soak.clock import PausableClock
from tests.support.checkpoints import save_tiny
from tests.support.hosts import PATIENCE
from tests.support.images import save_reader
from tests.support.processes import open_child
from tests.support.tls import issue_certificate
from triolet.server.transport.listener import Address

REQUESTS = int(os.environ.get("TRIOLET_SOAK_REQUESTS", 2000))
SEED = int(os.environ.get("TRIOLET_SOAK_SEED", 0))
IS_LONG = REQUESTS >= 20_000  # in a shorter run, the allocator is still warming up
WORKERS = 32
MIB = 2**20
# For each kind of cache, a family that has it and reads images, and whether steps overlap.
RUNS = {
    "full": (None, "plain"),
    "window": ("gemma3", "overlapped"),
    "state": ("qwen3_5", "overlapped"),
}


@pytest.fixture
def clock():
    return PausableClock()


@pytest.fixture(autouse=True)
def short_collections():
    """A collection that walked all that earlier tests left could outlast the stall timeout."""
    gc.freeze()
    yield
    gc.unfreeze()


class Inspector:
    def __init__(self, child):
        self._child = child
        self._numbers = itertools.count()

    async def snapshot(self):
        number = next(self._numbers)
        await self._child.process.stdin.send_all(b"%d\n" % number)
        return json.loads((await self._child.says(rf"snapshot {number} (.*)\n"))[1])

    async def at_rest(self):
        earlier, now = None, await self.snapshot()
        while earlier is None or earlier["resources"] != now["resources"]:
            await trio.sleep(0.7)  # longer than an idle worker thread lives
            earlier, now = now, await self.snapshot()
        return now

    async def back_at(self, resources):
        deadline = trio.current_time() + PATIENCE
        while (now := await self.snapshot())["resources"] != resources:
            if trio.current_time() > deadline:
                break
            await trio.sleep(0.5)
        return now


@pytest.mark.parametrize("cache", RUNS)
async def test_chaos(cache, clock, tmp_path_factory):
    folder, (family, loop) = tmp_path_factory.mktemp("soak"), RUNS[cache]
    model = tmp_path_factory.mktemp(cache)
    model = save_reader(model, family) if family else save_tiny(model)
    certificate = issue_certificate(folder)
    command = [sys.executable, "-W", "error", "-m", "tests.soak.server", model, loop]
    command += [5 if IS_LONG else 3, certificate.certfile, certificate.keyfile, folder / "s"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # the other core is the clients'
    async with open_child(*command, stdin=subprocess.PIPE, env=environment) as child:
        listed = json.loads((await child.says(r"addresses (.*)\n"))[1])
        addresses = {name: Address(**a) for name, a in listed.items()}
        crowd = Crowd(SEED, addresses, certificate, image_share=0.3 if family else 0)
        inspector = Inspector(child)
        await crowd.ask_each_alone()
        before = await inspector.at_rest()
        began, resident = trio.current_time(), []
        send, numbers = trio.open_memory_channel(0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(crowd.run, numbers, WORKERS)
            async with send:
                for number in range(1, REQUESTS + 1):
                    await send.send(number)
                    if IS_LONG and number % (REQUESTS // 20) == 0:
                        resident.append((await inspector.snapshot())["resident"] / MIB)
                        print(f"{number} requests, {resident[-1]:.1f} MiB resident", flush=True)
        seconds = trio.current_time() - began
        after = await inspector.back_at(before["resources"])
        await child.process.stdin.aclose()
        assert await child.exit_status() == 0, child.output

    print(f"{REQUESTS} requests of seed {SEED} in {seconds:.0f} s; {crowd.verified} verified")
    for name, value in [("acts", crowd.acts), ("statuses", crowd.statuses), *after.items()]:
        print(f"{name}: {json.dumps(value, sort_keys=True)}")
    assert not after["complaints"]
    assert after["resources"] == before["resources"]
    for name in ("running", "waiting", *(n for n in after["engine"] if n.endswith("_used"))):
        assert after["engine"][name] == 0, name
    if IS_LONG:
        second_half = resident[len(resident) // 2 - 1 :]
        assert max(second_half) - second_half[0] < 8
    # The run must have reached what it claims to test.
    assert crowd.verified > REQUESTS / 5
    assert bool(after["engine"]["window_blocks_total"]) == (cache == "window")
    assert bool(after["engine"]["states_total"]) == (cache == "state")
    assert bool(after["engine"]["encoded_tiles"]) == bool(family)
    assert after["engine"]["preemptions"]
    assert after["engine"]["cached_prompt_tokens"]
    phases = ("upload or tokenizing", "queue", "prefill", "decode")
    reached = {"completed", "stalled", "timeout", "overloaded", "rejected"}
    assert set(after["outcomes"]) == reached | {f"disconnected in {phase}" for phase in phases}
