"""`triolet serve` with its defaults, under streaming HTTP clients that ask for varied lengths."""

import json
import sys
import time

import trio

from tests.gpu_check.models import dummy_checkpoint
from tests.gpu_check.monitor import open_monitor
from tests.gpu_check.report import REPORT
from tests.gpu_check.served import open_served
from tests.gpu_check.workload import SAMPLINGS, config_of, runs_of


def run(rehearsal):
    with (
        dummy_checkpoint(config_of(rehearsal), tokenizer=True) as folder,
        open_monitor(rehearsal) as monitor,
    ):
        trio.run(measure, folder, monitor, rehearsal)
    return REPORT.figures


async def measure(folder, monitor, rehearsal):
    began = time.time()
    async with open_served(folder, rehearsal) as address:
        with REPORT.case("start") as figures:
            figures["seconds"] = round(time.time() - began, 1)
            figures["peak_gib"] = monitor.figures(began, time.time())["peak_gib"]
        for name, kind, flags in runs_of(rehearsal):
            with REPORT.case(name) as figures:
                command = [sys.executable, "-m", "tests.support.load", address.url, *flags]
                command += ["--patience=30", "--fields", json.dumps(SAMPLINGS[kind])]
                figures |= json.loads((await trio.run_process(command, capture_stdout=True)).stdout)
                figures |= monitor.figures(*figures.pop("window"))
