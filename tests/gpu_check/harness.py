"""Runs each part in a process group of its own, within a stage's time, and keeps what it found.

It needs only the standard library, so that it can say what a bare machine lacks.
"""

import json
import os
import platform
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
OVERRUN = 2  # times its seconds that a part may take, if those after it do not need them
FIND_GPU = """
import json, torch
card = torch.cuda.is_available() and torch.cuda.get_device_properties(0)
print(json.dumps([card.name, card.total_memory / 2**30] if card else [None, 0]))
"""


class Part(NamedTuple):
    name: str
    target: str  # a module with `run(rehearsal) -> dict`, or `module:function`
    seconds: float  # its share of the stage
    needs: tuple[str, ...] = ()
    gib: float | None = None  # of the card, beside other parts; None has the machine to itself


def describe_machine(rehearse):
    gpu, gib = None, 0
    if not rehearse:  # in a process, so that this one holds none of the card
        said = subprocess.check_output([sys.executable, "-c", FIND_GPU], timeout=120)
        gpu, gib = json.loads(said.splitlines()[-1])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    machine = {"gpu": gpu, "gib": gib, "cores": cores, "python": platform.python_version()}
    installed = filter(find_spec, ("torch", "triton", "transformers"))
    return machine | {name: metadata.version(name) for name in installed}


class Harness:
    def __init__(self, machine, output):
        self._machine, self._output = machine, output
        self._rehearsal = machine["gpu"] is None

    def run_stage(self, stage, parts, seconds):
        """Each part's result, by name. The stage's files are brought up to date after every one."""
        deadline, finished = time.monotonic() + seconds, queue.SimpleQueue()
        waiting, running, results = list(parts), [], {}

        def run(part, limit):
            outcome = {"status": "failed", "error": "the harness could not run it"}, ""
            try:
                outcome = self._run_part(part, limit)
            finally:
                finished.put((part, *outcome))

        while waiting or running:
            while part := next((each for each in waiting if self._fits(each, running)), None):
                waiting.remove(part)
                running.append(part)
                limit = time_limit(part, waiting, deadline - time.monotonic())
                threading.Thread(target=run, args=(part, limit), daemon=True).start()
            part, result, log = finished.get()
            running.remove(part)
            results[part.name] = result
            self._keep(stage, part.name, result, log)
        return results

    def _fits(self, part, running):
        sizes = [each.gib for each in (part, *running)]
        if not running or None in sizes:
            return not running
        return sum(sizes) <= self._machine["gib"] and len(sizes) <= self._machine["cores"] // 2

    def _run_part(self, part, limit):
        if missing := [name for name in part.needs if find_spec(name) is None]:
            return {"status": "skipped", "error": f"it needs {', '.join(missing)}"}, ""
        if limit <= 0:
            return {"status": "not run", "error": "the stage's time was used up"}, ""
        began = time.monotonic()
        # Its temporary files go here too, so that a killed part leaves no checkpoint behind.
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
            report, log = Path(folder, "report.json"), Path(folder, "log")
            command = [sys.executable, "-u", "-m", "tests.gpu_check.child", part.target]
            command += [report, str(limit), "rehearsal" if self._rehearsal else "card"]
            status = _run_group(command, self._environment(folder), log, limit)
            result = json.loads(report.read_text()) if report.exists() else {}
            said = log.read_text(errors="replace")
        if status is None:
            result |= {"status": "timed out", "error": f"it was killed after {limit:.0f} s"}
        elif status != 0 or "status" not in result:
            result |= {"status": "crashed", "error": f"its process ended with status {status}"}
        return result | {"seconds": round(time.monotonic() - began, 1)}, said

    def _environment(self, folder):
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "TMPDIR": folder}
        environment |= {"OMP_WAIT_POLICY": "PASSIVE", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        environment["TRITON_INTERPRET"] = str(int(self._rehearsal))
        return environment | ({"CUDA_VISIBLE_DEVICES": ""} if self._rehearsal else {})

    def _keep(self, stage, name, result, log):
        """Beside the results of other parts from earlier runs, so each says where it ran."""
        self._output.mkdir(parents=True, exist_ok=True)
        path = self._output / f"{stage}.json"
        kept = json.loads(path.read_text()) if path.exists() else {}
        kept[name] = result | {"machine": self._machine, "ended": time.strftime("%F %T")}
        (fresh := path.with_suffix(".new")).write_text(json.dumps(kept, indent=1))
        fresh.replace(path)
        line = f"{name}: {result['status']} in {result.get('seconds', 0):.0f} s"
        line += f": {result['error']}" if "error" in result else ""
        with path.with_suffix(".log").open("a") as file:
            file.write(f"==== {line}\n{log}\n")
        print(line, json.dumps(result.get("figures", {}))[:600], sep="\n    ", flush=True)


def time_limit(part, waiting, left):
    """Time that earlier parts saved may be used, but not the shares of those still waiting."""
    reserved = sum(each.seconds for each in waiting if each.gib is None)
    reserved += max((each.seconds for each in waiting if each.gib is not None), default=0)
    return min(left, OVERRUN * part.seconds, max(part.seconds, left - reserved))


def _run_group(command, environment, log, limit):
    """The exit status, or None if the time ran out. Nothing in its process group outlives this."""
    expired = threading.Event()

    def expire():
        expired.set()
        os.killpg(process.pid, signal.SIGKILL)

    with log.open("wb") as file:
        pipes = {"stdin": subprocess.PIPE, "stdout": file, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            command, cwd=ROOT, env=environment, start_new_session=True, **pipes
        ) as process:
            timer = threading.Timer(limit, expire)
            try:
                timer.start()
                # Not yet reaped, so that its number cannot pass to another group.
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            finally:
                timer.cancel()
                timer.join()
                os.killpg(process.pid, signal.SIGKILL)
    return None if expired.is_set() else process.returncode
