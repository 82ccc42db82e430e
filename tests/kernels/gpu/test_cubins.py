import json
import os
import sys

import pytest
import trio

from tests.support.clients import gather
from tests.support.processes import ROOT

SHARED_KB = {80: 163, 89: 99, 90: 227}  # the most that one block may have
KERNELS = {"_attend", "_merge", "_rotate_and_store", "_norm", "_activate", "_matmul"}


@pytest.mark.parametrize("capability", SHARED_KB)
async def test_every_kernel_compiles_within_shared_memory_and_with_no_spills(capability):
    async def compile_for(dtype):
        command = [sys.executable, "-m", "tests.kernels.gpu.cubins", str(capability), dtype]
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        done = await trio.run_process(command, capture_stdout=True, env=environment, cwd=ROOT)
        return list(map(json.loads, done.stdout.splitlines()))

    for usages in await gather(compile_for, ["bfloat16", "float16"]):
        assert {usage["kernel"] for usage in usages} == KERNELS
        assert [
            u for u in usages if u["spilled"] or u["shared"] > 1024 * SHARED_KB[capability]
        ] == []
