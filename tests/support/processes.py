"""Servers in processes of their own."""

import contextlib
import functools
import pathlib
import re
import subprocess
import sys

import attrs
import trio

from triolet.server.transport.listener import Address

ROOT = pathlib.Path(__file__).parents[2]
TRIOLET = (sys.executable, "-m", "triolet")
FAKE_TRIOLET = (sys.executable, "-m", "tests.support.fake_process")


@attrs.define
class Child:
    process: trio.Process
    output: str = ""  # standard output and standard error together
    _ended: bool = False
    _changed: trio.lowlevel.ParkingLot = attrs.Factory(trio.lowlevel.ParkingLot)

    async def collect(self):
        async with self.process.stdout as stdout:
            async for data in stdout:
                self.output += data.decode(errors="replace")
                self._changed.unpark_all()
        self._ended = True
        self._changed.unpark_all()

    async def says(self, pattern):
        while not (found := re.search(pattern, self.output)):
            assert not self._ended, f"it ended without saying {pattern!r}:\n{self.output}"
            await self._changed.park()
        return found

    async def address(self):
        found = await self.says(r" on (https?)://127\.0\.0\.1:(\d+)\s")
        return Address("127.0.0.1", int(found[2]), tls=found[1] == "https")

    async def exit_status(self):
        while not self._ended:
            await self._changed.park()
        return await self.process.wait()


@contextlib.asynccontextmanager
async def open_child(*command, **options):
    async def kill(process):
        process.kill()

    run = functools.partial(
        trio.run_process,
        [str(word) for word in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
        deliver_cancel=kill,
        **{"cwd": ROOT} | options,
    )
    async with trio.open_nursery() as nursery:
        child = Child(await nursery.start(run))
        try:
            nursery.start_soon(child.collect)
            yield child
        finally:
            # Await nothing after this: its Cancelled would replace the test's failure.
            nursery.cancel_scope.cancel()
