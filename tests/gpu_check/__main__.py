"""Checks and measures Triolet on a GPU, offline, on made-up weights.

Without a GPU it rehearses every part at a tiny shape, and its figures mean nothing. The exit status
is 1 if any part failed or ran out of time. One that lacks a package is skipped, and says which.
"""

import argparse
import sys
from pathlib import Path

from tests.gpu_check.harness import Harness, describe_machine
from tests.gpu_check.stages import STAGE_SECONDS, STAGES


def parse():
    listing = [f"{stage}: {' '.join(p.name for p in parts)}" for stage, parts in STAGES.items()]
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu_check",
        description=__doc__,
        epilog="\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a stage or a part; all stages by default")
    add("--output", type=Path, default=Path("build/gpu-check"), help="gets STAGE.json, STAGE.log")
    add("--seconds", type=float, default=STAGE_SECONDS, help="the most that a stage may take")
    add("--rehearse", action="store_true", help="even if there is a GPU")
    options = parser.parse_args()
    known = {*STAGES, *(part.name for parts in STAGES.values() for part in parts)}
    if unknown := set(options.names) - known:
        parser.error(f"no such stage or part: {', '.join(sorted(unknown))}")
    return options


def main():
    options = parse()
    machine = describe_machine(options.rehearse)
    print(machine["gpu"] or "No GPU: a rehearsal, whose figures mean nothing", flush=True)
    harness, names, results = Harness(machine, options.output), set(options.names or STAGES), {}
    for stage, parts in STAGES.items():
        if chosen := [part for part in parts if {stage, part.name} & names]:
            results |= harness.run_stage(stage, chosen, options.seconds)
    print(f"\nThe figures and logs are in {options.output}")
    for status in sorted({result["status"] for result in results.values()}):
        print(f"{status}:", *(name for name in results if results[name]["status"] == status))
    return any(result["status"] not in ("passed", "skipped") for result in results.values())


if __name__ == "__main__":
    sys.exit(int(main()))
