"""Notices a rank that has died or hung. Collectives have no timeout, so nothing else would."""

import threading
from datetime import timedelta

from triolet.model.errors import one_line
from triolet.model.parallel.membership import Membership
from triolet.model.parallel.rendezvous import RankLost, gloo_group, meet

HEARTBEAT_SECONDS = 1.0
SILENCE = timedelta(seconds=8)  # after which a rank counts as hung, or its link as cut


def run_heartbeat(member: Membership, stop: threading.Event) -> None:
    """Meet the other ranks every second, idle or busy. Raises as soon as one fails to come."""

    def check_stop() -> None:
        if stop.is_set():
            raise RankLost("stopped before every rank arrived")

    try:
        group = gloo_group(meet(member, "heartbeat", check_stop), member, SILENCE)
        while not stop.wait(HEARTBEAT_SECONDS):
            group.barrier().wait()
    except (RuntimeError, RankLost) as error:
        if not stop.is_set():
            raise RankLost(f"a rank died or stopped answering: {one_line(error)[:200]}") from error
