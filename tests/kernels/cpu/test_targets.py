import platform
import sys
import time

import psutil
import pytest
import torch
import trio

from tests.support import kernel_cases as cases
from tests.support.clients import gather
from tests.support.processes import ROOT
from triolet.kernels.cpu.backend import open_cpu_kernels
from triolet.kernels.cpu.target import TARGET

EXPECTED = {
    "avx2": {"vfmadd231ps", "vpmaddwd", "vpmaddubsw", "vcvtph2ps"},
    "avx512": {"vfmadd231ps", "vpdpbusd", "vpdpwssd", "zmm"},
    "neon": {"fmla", "sdot", "fcvtl"},
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the x86 kernels could not run")
async def test_the_kernels_for_other_processors_are_right_and_compile_to_their_instructions():
    async def check(name):
        command = [sys.executable, "-m", "tests.kernels.cpu.foreign", name]
        done = await trio.run_process(command, capture_stdout=True, cwd=ROOT)
        assert EXPECTED[name] <= set(done.stdout.decode().split())

    await gather(check, ["neon", "avx512" if TARGET.has_only_pairs else "avx2"])


def test_idle_workers_sleep():
    def workers():
        return [psutil.Process(t.id) for t in psutil.Process().threads() if t.id not in before]

    weight, x = cases.random_weight("float32", 256, 64), torch.ones(40, 64)
    before = {thread.id for thread in psutil.Process().threads()}
    with open_cpu_kernels(threads=3) as kernels:
        started = workers()
        kernels.matmul(torch.empty(40, 256), x, kernels.pack(weight))
        earlier, now = None, 0
        for _ in range(100):  # a thread that spins is never asleep, and one that polls keeps waking
            time.sleep(0.05)
            earlier, now = now, [(each.status(), each.num_ctx_switches()) for each in started]
            if now == earlier:
                break
        assert now == earlier
        assert [status for status, _ in now] == [psutil.STATUS_SLEEPING] * 2
