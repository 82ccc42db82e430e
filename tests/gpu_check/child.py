"""The process in which one part runs."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from importlib import import_module
from pathlib import Path

from tests.gpu_check.report import REPORT, describe_error


def end_with_harness():
    os.read(0, 1)  # the harness never writes, and its end closes however it dies
    os.killpg(os.getpid(), signal.SIGKILL)


def main(target, path, limit, mode):
    threading.Thread(target=end_with_harness, daemon=True).start()
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.97 * float(limit))  # so that the log shows where it hung
    REPORT.path = Path(path)
    module, _, function = target.partition(":")
    try:
        figures = getattr(import_module(module), function or "run")(mode == "rehearsal")
        REPORT.finish(figures)
    except Exception as error:
        traceback.print_exc()
        REPORT.save(status="failed", error=describe_error(error))
    os._exit(0)  # a thread that is stuck in the device must not cost the result


if __name__ == "__main__":
    main(*sys.argv[1:])
