"""The device's busy share and memory, as its driver reports them for all processes together."""

import threading
import time
from contextlib import contextmanager
from statistics import fmean

import torch

from tests.gpu_check.report import describe_error

INTERVAL = 0.1


def _read_gpu():
    """Through NVML, whose utilization is the share of the time in which any kernel ran."""
    return torch.cuda.utilization(0), torch.cuda.device_memory_used(0)


def _read_host():
    import psutil

    return psutil.cpu_percent(), psutil.virtual_memory().used


class Monitor:
    def __init__(self):
        self._samples, self._error = [], "no sample fell in the window"

    def figures(self, start, end):
        """Between two Unix times. A machine without NVML costs these figures and no others."""
        if not (inside := [values for at, *values in self._samples if start <= at <= end]):
            return {"busy_share": None, "peak_gib": None, "monitor_error": self._error}
        busy, used = zip(*inside, strict=True)
        return {"busy_share": round(fmean(busy) / 100, 3), "peak_gib": round(max(used) / 2**30, 2)}

    def watch(self, read, stop):
        try:
            while not stop.wait(INTERVAL):
                self._samples.append((time.time(), *read()))
        except Exception as error:
            self._error = describe_error(error)


@contextmanager
def open_monitor(rehearsal):
    monitor, stop = Monitor(), threading.Event()
    read = _read_host if rehearsal else _read_gpu
    (thread := threading.Thread(target=monitor.watch, args=(read, stop))).start()
    try:
        yield monitor
    finally:
        stop.set()
        thread.join()
