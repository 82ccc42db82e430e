"""What the requests of one application share, and the handle by which its host winds it down."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from triolet.server.api.errors import ApiError, overloaded, shutting_down
from triolet.server.api.metrics import ServerMetrics
from triolet.server.api.models import Models
from triolet.server.api.options import ApiOptions
from triolet.server.api.store import Store

MAX_PENDING_BYTES = 512 * 2**20  # of all the bodies that are arriving or waiting to be read
REQUEST_OVERHEAD_BYTES = 32 * 2**10  # so that empty bodies are bounded too

Abort = Callable[[ApiError], None]


class ServerState:
    """The models, options, metrics and requests in progress of one application."""

    def __init__(self, models: Models, options: ApiOptions) -> None:
        self.models = models
        self.options = options
        self.metrics = ServerMetrics(models, options.metric_prefix)
        self.store = Store(options.response_store_mib * 2**20, options.response_store_seconds)
        self.started = int(time.time())
        self.draining = False
        self._requests: set[Abort] = set()
        self._idle = trio.lowlevel.ParkingLot()
        self._pending_bytes = 0

    def drain(self) -> None:
        """Fail readiness and refuse new work. Requests in progress go on."""
        self.draining = True

    async def wait_until_idle(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._requests:
            await self._idle.park()

    def end_requests(self) -> None:
        """Drain, and end every request in progress with an error."""
        self.drain()
        for abort in self._requests:
            abort(shutting_down())

    @contextmanager
    def tracking(self, abort: Abort) -> Iterator[None]:
        self._requests.add(abort)
        try:
            yield
        finally:
            self._requests.remove(abort)
            if not self._requests:
                self._idle.unpark_all()

    @contextmanager
    def body_allowance(self, share: float = 1) -> Iterator[Callable[[int], None]]:
        """Gives a function that reserves memory for a body until the block ends. It raises if all
        bodies would then pass that share of their bound."""
        held = 0

        def reserve(size: int) -> None:
            nonlocal held
            if size and self._pending_bytes + size > share * MAX_PENDING_BYTES:
                raise overloaded("The server is full: too many bodies are waiting to be read.")
            self._pending_bytes += size
            held += size

        try:
            yield reserve
        finally:
            self._pending_bytes -= held
