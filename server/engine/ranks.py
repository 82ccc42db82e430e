"""The other ranks of a tensor-parallel engine: children of its nursery, or torchrun's."""

import json
import os
import subprocess
import tempfile
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import trio

from triolet.model.errors import LoadError
from triolet.model.options import ModelOptions
from triolet.model.parallel.membership import Membership, from_torchrun
from triolet.model.runtime.interface import Runner
from triolet.server.common import child_python

if TYPE_CHECKING:
    from triolet.model.parallel.collectives import TensorParallelGroup

UNWINDING = 5.0  # seconds in which an aborted step thread may free its model


@contextmanager
def join_group(size: int) -> Iterator[Membership]:
    """Rank 0's membership in the tensor-parallel group."""
    if size == 1:
        yield Membership()
    elif (member := from_torchrun(size)) is not None:
        if member.rank > 0:
            raise LoadError("under torchrun, start the ranks after the first with `triolet serve`")
        yield member
    else:
        # A file that only this user can reach, so that no store listens on the network.
        with tempfile.TemporaryDirectory(prefix="triolet-", ignore_cleanup_errors=True) as folder:
            yield Membership(size=size, local_size=size, meeting_file=f"{folder}/ranks")


class Ranks:
    """Starts and watches the other ranks, and frees a step thread that waits for a lost one."""

    def __init__(self, folder: Path, options: ModelOptions, member: Membership) -> None:
        self._folder, self._options, self._member = folder, options, member
        self._group: TensorParallelGroup | None = None
        self._ended = threading.Event()  # nothing that the step thread says is heard any more
        self._runner_closed = threading.Event()

    @contextmanager
    def open_runner(
        self,
        open_runner: Callable[..., AbstractContextManager[Runner]],
        check_stop: Callable[[], None],
    ) -> Iterator[Runner]:
        """On the step thread."""
        hooks = {"joined": self._joined} if self._member.size > 1 else {}
        try:
            with open_runner(check_stop, member=self._member, **hooks) as runner:
                yield runner
        except Exception as error:
            if self._group is not None:
                traceback.clear_frames(error.__traceback__)  # they hold the model
            raise
        finally:
            self._runner_closed.set()

    def _joined(self, group: "TensorParallelGroup") -> None:
        self._group = group
        if self._ended.is_set():
            group.abort()

    async def run(self, lose_rank: Callable[[Exception], None]) -> None:
        """Calls `lose_rank` when one dies or hangs. Cancel this once the step thread has stopped or
        been given up, for any reason: the group is then aborted, and every child is killed."""
        member = self._member
        if member.size == 1:
            return
        from triolet.model.parallel.heartbeat import SILENCE

        async def report(run: Callable[..., Awaitable[None]], *arguments: Any) -> None:
            try:
                await run(*arguments)
            except Exception as error:
                lose_rank(error)

        async def heartbeat() -> None:
            with thread_scope:
                await trio.to_thread.run_sync(
                    self._beat_then_abort,
                    lambda error: token.run_sync_soon(lose_rank, error),
                    thread_name="triolet-heartbeat",
                    abandon_on_cancel=True,
                    limiter=trio.CapacityLimiter(1),
                )

        token, thread_scope = trio.lowlevel.current_trio_token(), trio.CancelScope(shield=True)
        async with trio.open_nursery() as nursery:
            try:
                nursery.start_soon(report, heartbeat)
                for rank in range(1, member.size if member.meeting_file else 1):
                    own = attrs.evolve(member, rank=rank, local_rank=rank)
                    nursery.start_soon(report, _run_worker, self._folder, self._options, own)
                await trio.sleep_forever()
            finally:
                self._ended.set()
                # NCCL's abort never returns if the step thread is frozen for some other reason.
                thread_scope.deadline = trio.current_time() + SILENCE.total_seconds() + UNWINDING

    def _beat_then_abort(self, lose_rank: Callable[[Exception], None]) -> None:
        from triolet.model.parallel.heartbeat import run_heartbeat

        try:
            run_heartbeat(self._member, self._ended)
        except Exception as error:
            lose_rank(error)
        # No sooner: an aborted step on a GPU ends with wrong tokens, which must reach nobody.
        self._ended.wait()
        if self._group is not None:
            self._group.abort()
            self._runner_closed.wait(UNWINDING)


async def _run_worker(folder: Path, options: ModelOptions, member: Membership) -> None:
    shared = {name: getattr(options, name) for name in attrs.fields_dict(ModelOptions)}
    arguments = os.fspath(folder), json.dumps(shared), json.dumps(attrs.asdict(member))
    process = await trio.lowlevel.open_process(
        [*child_python.command("triolet.model.runtime.worker"), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=child_python.environment(),
        start_new_session=True,
    )
    assert process.stdin is not None
    assert process.stdout is not None
    try:
        said = b""
        async for data in process.stdout:
            said = (said + data)[-1000:]
        status = await process.wait()
    finally:
        process.kill()  # it holds nothing that needs putting away
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdin.aclose()
            await process.stdout.aclose()
    cause = said.decode(errors="replace").rpartition("Error: ")[2].strip()
    raise ChildProcessError(f"rank {member.rank} exited with status {status}. {cause}".strip())
