"""Compiles Triton kernels for one card and type, with no GPU, and prints what each needs.

python -m tests.kernels.gpu.cubins usual 90 bfloat16

It fails if a kernel spills, needs too much shared memory, or has a loop that waits for memory.
"""

import json
import sys

import torch
import triton

from tests.kernels.gpu import family_launches, launches
from tests.kernels.gpu.compiling import intercept_launches, loop_of, usage_of

SHARED_KB = {80: 163, 89: 99, 90: 227}  # the most that one block may have


def run_attention(capability, dtype):
    kernels = launches.kernels_for(capability, dtype)
    launches.run_attention(kernels, *launches.SHAPES["8B"][2:], 2048)


SWEEPS = {"attention": run_attention, "usual": launches.run_usual, "wide": launches.run_wide}
SWEEPS |= {"families-sample": family_launches.run_sample, "families": family_launches.run_all}


def faults_of(usage, capability):
    faults = {
        "spills": usage["spilled"],
        "exceeds shared memory": usage["shared"] > 1024 * SHARED_KB[capability],
    }
    # Experts with an order of inputs gather them one by one, which cannot be asynchronous.
    if usage["kernel"] in ("_attend", "_matmul") and not usage["gathers"]:
        faults["awaits a load"] = usage["awaited_loads"]
        faults["is not pipelined"] = usage["async_copies"] < 2 or usage["buffers"] < 2
    return [fault for fault, has_it in faults.items() if has_it]


def main(sweep, capability, dtype):
    capability, faulty = int(capability), []

    def report(name, arguments, compile):
        if sweep == "attention" and name != "_attend":
            return
        compiled = compile()
        usage = {"kernel": name, **usage_of(compiled), **loop_of(compiled)}
        usage |= {"gathers": arguments.get("order") is not None, "triton": triton.__version__}
        usage["faults"] = faults_of(usage, capability)
        usage["constants"] = {key: value for key, value in arguments.items() if key.isupper()}
        faulty.extend(usage["faults"])
        print(json.dumps(usage), flush=True)

    intercept_launches(capability, report)
    SWEEPS[sweep](capability, getattr(torch, dtype))
    sys.exit(1 if faulty else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
