"""A rank other than the first: it holds a share of the weights, and runs the steps it is told."""

import json
import os
import signal
import sys
import threading
import traceback
from typing import NoReturn

from triolet.model.errors import LoadError, one_line
from triolet.model.options import ModelOptions
from triolet.model.parallel.membership import Membership


def follow(model: str, options: ModelOptions, member: Membership) -> NoReturn:
    """Ends the process: with 0 if the first rank closed, or else with 1 after a line of cause."""
    # A signal to the whole job is for the first rank, which needs the others while it drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    from triolet.model.checkpoint.adapted_model import find_model
    from triolet.model.parallel.heartbeat import run_heartbeat
    from triolet.model.parallel.rendezvous import RankLost
    from triolet.model.runtime.loader import fetch_weights, open_runner
    from triolet.model.runtime.runner import ModelRunner

    dismissed = threading.Event()

    def watch() -> None:
        try:
            run_heartbeat(member, threading.Event())
        except RankLost as error:
            _exit(None if dismissed.wait(1) else error)

    try:
        checkpoint, options = find_model(model, options)
        fetch_weights(checkpoint, options, member)
        heartbeat = threading.Thread(target=watch, name="triolet-heartbeat", daemon=True)
        heartbeat.start()
        with open_runner(checkpoint, options, lambda: None, member) as runner:
            assert isinstance(runner, ModelRunner)  # an encoder has one rank
            executor = runner.executor
            while (shape := executor.listen()) is not None:
                executor.run(shape)
            dismissed.set()
            heartbeat.join()  # the first rank leaves first, or it would take this exit for a death
    except Exception as error:
        if not isinstance(error, LoadError):
            traceback.print_exc()
        _exit(error)
    _exit(None)


def _exit(error: BaseException | None) -> NoReturn:
    """At once: the other thread may be in a collective that will never end."""
    try:
        if error is not None:
            print(f"Error: {one_line(error)}", flush=True)
    finally:
        os._exit(int(error is not None))


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, and its end closes however it dies
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    folder, given_options, given_member = sys.argv[1:]
    follow(
        folder, ModelOptions(**json.loads(given_options)), Membership(**json.loads(given_member))
    )
