"""The chaos run's server: one small engine behind four listeners.

It prints its addresses, then a snapshot of itself for each line on standard input.
"""

import collections
import functools
import gc
import json
import logging
import os
import sys

import attrs
import psutil
import trio
from trio._core import _thread_cache

import triolet
from tests.soak.clock import PausableClock
from tests.support.hosts import count_resources
from triolet.model.runtime import backends


class Tally(logging.Handler):
    """Counts request lines by outcome, and those of departed clients by how far they had got."""

    def __init__(self):
        super().__init__()
        self.outcomes = collections.Counter()
        self.complaints = []

    def emit(self, record):
        line = self.format(record)
        if record.levelno >= logging.WARNING:
            self.complaints.append(line)
        elif record.name == "triolet.requests":
            outcome = line.split(" outcome=")[1].split()[0]
            if outcome == "disconnected":
                marks = {"first_token_ms": "decode", "queue_ms": "prefill", "sequences": "queue"}
                phases = (phase for mark, phase in marks.items() if f" {mark}=" in line)
                outcome += " in " + next(phases, "upload or tokenizing")
            self.outcomes[outcome] += 1


async def main(model, loop, stall_timeout, certfile, keyfile, uds):
    if loop == "overlapped":  # the GPU's runner, a step behind, over the CPU's kernels
        backends.CPU_DEFAULTS = backends.GPU_DEFAULTS
    _thread_cache.IDLE_TIMEOUT = 0.5  # idle worker threads would be counted for ten seconds
    tally = Tally()
    logging.getLogger().addHandler(tally)
    logging.getLogger("triolet").setLevel(logging.INFO)
    listeners = {
        "tcp": {},
        "tls": {"ssl_certfile": certfile, "ssl_keyfile": keyfile},
        "unix": {"uds": uds},
        "impatient": {"request_timeout": 0.02},
    }
    async with (
        triolet.open_engine(
            model,
            device="cpu",
            kv_cache_tokens=384,
            max_model_len=384,
            max_num_seqs=12,
            max_num_batched_tokens=48,
            max_queued_requests=24,
            tool_call_parser="hermes",  # or the start would warn that the template has no tools
        ) as engine,
        trio.open_nursery() as nursery,
    ):
        serve = functools.partial(triolet.serve, engine, port=0, stall_timeout=float(stall_timeout))
        addresses = {
            name: attrs.asdict(await nursery.start(functools.partial(serve, **options)))
            for name, options in listeners.items()
        }
        print("addresses", json.dumps(addresses), flush=True)
        async with trio.lowlevel.FdStream(os.dup(0)) as questions:
            async for question in questions:
                gc.collect()
                snapshot = {
                    "resources": count_resources() | {"threads": psutil.Process().num_threads()},
                    "engine": attrs.asdict(engine.statistics()),
                    "resident": psutil.Process().memory_info().rss,
                    "outcomes": tally.outcomes,
                    "complaints": tally.complaints[:5],
                }
                print("snapshot", question.decode().strip(), json.dumps(snapshot), flush=True)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:], clock=PausableClock())
