"""The other ranks of a tensor-parallel engine: children of its nursery, or torchrun's."""

import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs
import trio

from triolet.model.errors import LoadError
from triolet.model.options import ModelOptions
from triolet.model.parallel.membership import Membership, from_torchrun
from triolet.server.common import child_python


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


async def run_ranks(folder: Path, options: ModelOptions, member: Membership) -> None:
    """Raises when a rank dies or hangs. Once cancelled, it returns with every child gone."""
    if member.size == 1:
        return
    from triolet.model.parallel.heartbeat import run_heartbeat

    stop = threading.Event()

    async def stop_heartbeat() -> None:
        try:
            await trio.sleep_forever()
        finally:
            stop.set()

    async def heartbeat() -> None:
        limiter = trio.CapacityLimiter(1)
        await trio.to_thread.run_sync(run_heartbeat, member, stop, limiter=limiter)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop_heartbeat)
        nursery.start_soon(heartbeat)
        for rank in range(1, member.size if member.meeting_file else 1):
            own = attrs.evolve(member, rank=rank, local_rank=rank)
            nursery.start_soon(_run_worker, folder, options, own)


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
