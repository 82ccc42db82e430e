"""Python's share of a step: the real loop and runner, over a model that does nothing.

python -m tests.measure.host
"""

import statistics
import time
from contextlib import AsyncExitStack
from queue import SimpleQueue
from types import SimpleNamespace

import torch
import trio

import triolet
from tests.support.fake import open_fake_engine
from tests.support.oracle import prepare, random_prompts
from tests.support.processes import TRIOLET, open_child
from triolet.model.runtime.executor import Executor
from triolet.model.runtime.interface import Capacity
from triolet.model.runtime.runner import ModelRunner
from triolet.model.runtime.staging import buckets_up_to
from triolet.scheduler.batch import Job, Limits
from triolet.scheduler.scheduler import Scheduler
from triolet.server.api.request_log import SequenceLog
from triolet.server.cli.process import tune_interpreter
from triolet.server.engine.bridge import Bridge
from triolet.server.engine.engine import core_of
from triolet.server.engine.loop import StepLoop
from triolet.server.engine.messages import Stop, Submit

SEQUENCES, PROMPT, STEPS = 256, 1024, 400
TORCH_CALLS = 20  # about as many as sampling makes; each lets go of the GIL
DEVICE_SECONDS = 0.007  # about a large card's decode step


def scheduler_step_us(waiting):
    scheduler, times = Scheduler(Limits(8192, 16, 64, 64)), []
    for key in range(64 + waiting):
        scheduler.add(key, [Job((key, *range(31)), 1000)])
    for _ in range(500):
        began = time.perf_counter()
        batch = scheduler.schedule(512)
        scheduler.statistics()
        scheduler.commit(batch, [1] * 64)
        times.append(time.perf_counter() - began)
    return 1e6 * statistics.median(times)


class IdleDevice(ModelRunner):
    """Each step ends `seconds` after the one before it. Records the thread's own time."""

    seconds = 0

    def __init__(self):
        capacity = Capacity(
            limits=Limits(2**15, 16, SEQUENCES, SEQUENCES),
            vocab_size=320,
            max_model_len=2048,
            max_num_batched_tokens=8192,
            overlaps=True,
        )

        def sample(out, logits, plan):
            for _ in range(TORCH_CALLS):
                out.tokens.fill_(ord("a"))

        def nothing(*_):
            pass

        kernels = SimpleNamespace(device="cpu", capture=lambda _: nothing, sample=sample)
        model = SimpleNamespace(kernels=kernels, group=None, logits=torch.zeros(SEQUENCES, 1))
        model.forward = model.project = nothing
        super().__init__(Executor(model, [], capacity), buckets_up_to(SEQUENCES))
        self.full_steps, self.intervals, self._free_at, self._last = [], [], 0, (0, 0)

    def sample(self, rows):
        now = time.thread_time(), time.perf_counter()
        if len(rows) == SEQUENCES:
            self.full_steps.append(now[0] - self._last[0])
            self.intervals.append(now[1] - self._last[1])
        self._last = now
        done = self._free_at = max(self._free_at, time.perf_counter()) + self.seconds
        read = super().sample(rows)
        return lambda: time.sleep(max(0, done - time.perf_counter())) or read()


def loop_alone_ms(requests):
    """On this thread, so that nothing else wants the GIL, and with no wait for the device."""
    runner, inbox = IdleDevice(), SimpleQueue()
    for key, request in enumerate(requests):
        inbox.put(Submit(key, request.jobs, request.settings))
    StepLoop(runner, inbox, lambda update: update.statistics.running or inbox.put(Stop())).run()
    return 1000 * statistics.median(runner.full_steps)


async def main():
    for waiting in (100, 10_000):
        print(f"Scheduler, 64 running, {waiting} waiting: {scheduler_step_us(waiting):.0f} us")
    deliveries, deliver = [], Bridge._deliver

    def timed_deliver(bridge, update):
        began = time.thread_time()
        deliver(bridge, update)
        if len(update.reports) == SEQUENCES:
            deliveries.append(time.thread_time() - began)

    def report(name):
        loop, delivery = (
            1000 * statistics.median(each) for each in (runner.full_steps, deliveries)
        )
        pace = 1000 * statistics.median(runner.intervals)
        print(f"{name}: {loop:.2f} ms in the loop, {delivery:.2f} to deliver; every {pace:.1f}")
        for each in (runner.full_steps, runner.intervals, deliveries):
            each.clear()

    Bridge._deliver, runner = timed_deliver, IdleDevice()
    async with open_fake_engine(runner) as engine, trio.open_nursery() as nursery:
        tune_interpreter()
        sampling, core = triolet.Sampling(max_tokens=STEPS, temperature=0), core_of(engine)
        requests = [
            await prepare(engine, p, sampling) for p in random_prompts([PROMPT] * SEQUENCES)
        ]
        print(f"The loop's work alone: {loop_alone_ms(requests):.2f} ms")
        runner.seconds = DEVICE_SECONDS
        async with AsyncExitStack() as stack:
            admissions = [await stack.enter_async_context(core.admit(r)) for r in requests]
            await admissions[-1].leases[-1].released.wait()
        report("In an engine, unread")
        chunk_times = []
        note = SequenceLog.note
        SequenceLog.note = lambda record, chunk: (
            chunk_times.append(time.perf_counter()) or note(record, chunk)
        )
        address = await nursery.start(
            lambda task_status: triolet.serve(engine, port=0, task_status=task_status)
        )
        workload = f"clients={SEQUENCES},requests={SEQUENCES},input={PROMPT},output={STEPS}"
        async with open_child(
            *TRIOLET, "bench", address.url, "-w", workload, "--rounds=1", "--vocab-size=256"
        ) as child:
            await child.exit_status()
        nursery.cancel_scope.cancel()
    report("Over HTTP")
    middle = chunk_times[len(chunk_times) // 10 : -len(chunk_times) // 10]
    print(f"Meanwhile over HTTP: {len(middle) / (middle[-1] - middle[0]):.0f} chunks a second")


if __name__ == "__main__":
    trio.run(main)
