"""The rate and the peak memory of `triolet run-batch`, on a tiny checkpoint.

python -m tests.measure.batch_files 10000 100000

Each size is answered as JSONL and as an indented array. Then a first line is added to the JSONL,
which is the costliest way to resume: every record is found again, and the output is rewritten.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.processes import TRIOLET

SAVE = "import sys; from tests.support.checkpoints import save_tiny; save_tiny(sys.argv[1])"


def request(number, indent=None):
    messages = [{"role": "user", "content": f"{number}: say something about this line."}]
    body = {"messages": messages, "max_tokens": 8, "ignore_eos": True}
    entry = {"custom_id": str(number), "url": "/v1/chat/completions", "body": body}
    return json.dumps(entry, indent=indent)


def write(path, numbers, as_array=False):
    with path.open("w") as file:
        for place, number in enumerate(numbers):
            before = ("," if place else "[") if as_array else ""
            file.write(f"{before}{request(number, 2 if as_array else None)}\n")
        file.write("]" * as_array)


def run(model, source, target, count):
    """Seconds from start to exit, and the peak of resident memory in MiB."""
    command = *TRIOLET, "run-batch", model, "-i", source, "-o", target, "--kv-cache-tokens", "16384"
    began = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    assert status == 0, said
    with target.open() as records:
        replies = sum(json.loads(record)["error"] is None for record in records)
    assert replies == count, said
    return seconds, usage.ru_maxrss / 1024


def main(sizes):
    with tempfile.TemporaryDirectory() as scratch:
        model, source, target = (Path(scratch, name) for name in ("model", "in", "out"))
        # In a child, since a process's peak starts from its parent's, and torch is large.
        subprocess.run([sys.executable, "-c", SAVE, model], check=True, capture_output=True)
        write(source, [0])
        for _ in range(2):  # the first may compile kernels
            target.unlink(missing_ok=True)
            start, peak = run(model, source, target, 1)
        print("| Lines | Input | Seconds | Lines a second, after the start | Peak MiB |")
        print(f"|---|---|---|---|---|\n| 1 | JSONL | {start:.1f} | | {peak:.0f} |", flush=True)
        for size in sizes:
            for form in ("Array", "JSONL", "Resumed, all moved"):
                numbers = range(-1 if form.startswith("Resumed") else 0, size)
                if numbers.start == 0:
                    target.unlink()
                write(source, numbers, as_array=form == "Array")
                seconds, peak = run(model, source, target, len(numbers))
                rate = "" if numbers.start else f"{size / (seconds - start):.0f}"
                print(f"| {size:,} | {form} | {seconds:.1f} | {rate} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [10_000])
