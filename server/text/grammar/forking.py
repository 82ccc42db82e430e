"""A fork server: it forks a child for each socket that it is sent, and kills the child when the
other end of that socket closes. So to release a process is to close a socket, which cannot fail."""

import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from triolet.server.text.grammar.frames import FrameKind, frame


def serve_forks(control: socket.socket, run: Callable[[socket.socket], None]) -> None:
    """Returns when `control` closes. The process must have only one thread."""
    children: dict[int, socket.socket] = {}  # by pid, which is not reused until it is reaped
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    for each in (control, woken):
        poller.register(each, select.POLLIN)
    while True:
        ready = dict(poller.poll())
        for pid, own in children.items():
            if own.fileno() in ready:
                os.kill(pid, signal.SIGKILL)
                poller.unregister(own)
        if woken.fileno() in ready:
            woken.recv(4096)
            while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with suppress(KeyError):
                    poller.unregister(children[ended[0]])
                status = b"%d" % os.waitstatus_to_exitcode(ended[1])
                _say_last(children.pop(ended[0]), frame(FrameKind.DIED, status))
        if control.fileno() not in ready:
            continue
        data, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not data:
            return
        for own in (socket.socket(fileno=descriptor) for descriptor in descriptors):
            try:
                pid = os.fork()
            except OSError:
                own.close()
                continue
            if not pid:
                _be_child(own, run, [control, woken, waker, *children.values()])
            children[pid] = own
            poller.register(own, select.POLLHUP)


def _be_child(
    own: socket.socket, run: Callable[[socket.socket], None], inherited: list[socket.socket]
) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        for each in inherited:
            each.close()
        run(own)
    finally:
        os._exit(0)


def _say_last(own: socket.socket, message: bytes) -> None:
    with own, suppress(OSError):
        own.send(message, socket.MSG_DONTWAIT)
