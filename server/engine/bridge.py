"""The Trio half of the engine: a memory channel for each sequence, and the thread's supervision."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from queue import SimpleQueue

import attrs
import trio

from triolet.model.runtime.interface import Capacity, Runner, Sampled
from triolet.scheduler.batch import Progress, Statistics
from triolet.scheduler.encoder_scheduler import scheduler_for
from triolet.server.common.errors import (
    EngineError,
    GenerationError,
    GrammarError,
    OverloadedError,
    RequestError,
)
from triolet.server.engine.flushing import FlushClock
from triolet.server.engine.lease import Lease, Outcome
from triolet.server.engine.loop import StepLoop
from triolet.server.engine.messages import (
    Abort,
    Command,
    Masks,
    Release,
    Stop,
    Submit,
    Update,
)
from triolet.server.engine.request import Request
from triolet.server.engine.thinking_budget import binding_budget

OpenRunner = Callable[[Callable[[], None]], AbstractContextManager[Runner]]
"""Entered on the step thread. It calls its argument often while loading; that may raise."""

# The watchdog counts ticks, not seconds, so that a suspended process is not taken for a frozen one.
TICKS_TO_FROZEN = 8
TICKS_TO_UNHEALTHY = 2

NOT_FINITE = "No token could be chosen: the logits were not finite."
NOTHING_ALLOWED = (
    "No token could be chosen: allowed_token_ids, bad_words or a grammar forbids each."
)


class _StoppedWhileLoading(BaseException):
    """Not an Exception, so that no loader mistakes it for a fault of the checkpoint."""


def emptied(statistics: Statistics) -> Statistics:
    """Of an engine that has ended, and so holds nothing."""
    used = [name for name in attrs.fields_dict(Statistics) if name.endswith("_used")]
    zeros = dict.fromkeys(("running", "prefilling", "kv_blocks_cached", *used), 0)
    return attrs.evolve(statistics, **zeros)


class Bridge:
    """Trio's side of the step thread: sends it commands, hands out its reports, and watches it."""

    capacity: Capacity  # set once `loaded` is, unless loading failed

    def __init__(self, max_queued: int, step_timeout: float) -> None:
        self.loaded = trio.Event()
        self.error: BaseException | None = None  # what ended the thread, if it did not stop cleanly
        self.ended = trio.Event()
        self._max_queued = max_queued
        self._step_timeout = step_timeout
        self._inbox: SimpleQueue[Command] = SimpleQueue()
        self._leases: dict[int, Lease] = {}
        self._clock = FlushClock(self._report)
        self._next_id = 0
        self._sizes: dict[int, int] = {}  # leases by `first_id`, of requests that have several
        self._resting = False
        self._stopping = False
        self._has_work = trio.Event()
        self._silent_ticks = 0
        self._token = trio.lowlevel.current_trio_token()
        self._statistics: Statistics
        self._thread_scope = trio.CancelScope()

    @property
    def healthy(self) -> bool:
        return not self.ended.is_set() and self._silent_ticks <= TICKS_TO_UNHEALTHY

    def statistics(self) -> Statistics:
        # What the thread has not yet taken from its inbox is waiting too.
        return attrs.evolve(self._statistics, waiting=len(self._leases) - self._statistics.running)

    @property
    def most_sequences(self) -> int:
        return self.capacity.limits.max_num_seqs + self._max_queued

    def check_open(self) -> None:
        if self.ended.is_set() or self._stopping:
            raise self.closed_error()

    def check_size(self, sequences: int, param: str = "n") -> None:
        """Raise if a request of this many sequences would never fit. Any thread may ask."""
        if sequences > (most := self.most_sequences):
            cause = (
                f"The request needs {sequences} sequences, and this server holds {most} at most."
            )
            raise RequestError(cause, param)

    def check_room(self, sequences: int) -> None:
        """Raise unless this many more sequences could be submitted now."""
        self.check_open()
        self.check_size(sequences)
        if (excess := len(self._leases) + sequences - self.most_sequences) <= 0:
            return
        # One request fills at most half of the room, or it alone could turn everyone else away.
        if excess > max(self._sizes.values(), default=0) - (self.most_sequences + 1) // 2:
            raise OverloadedError(f"The server is full: it holds {len(self._leases)} sequences.")

    def closed_error(self) -> EngineError:
        if self.error is None:
            return EngineError("The engine has closed.")
        error = EngineError(f"The engine failed: {type(self.error).__name__}: {self.error}")
        error.__cause__ = self.error
        return error

    def submit(self, request: Request) -> list[Lease]:
        """Queue all of the request's sequences or none."""
        self.check_room(count := len(request.jobs))
        first, self._next_id = self._next_id, self._next_id + count
        leases = [Lease(sequence_id, first) for sequence_id in range(first, first + count)]
        self._leases.update((lease.sequence_id, lease) for lease in leases)
        if count > 1:
            self._sizes[first] = count
        masked = request.grammar is not None or binding_budget(request) is not None
        self._put(Submit(first, request.jobs, request.settings, request.sampling.priority, masked))
        self._has_work.set()
        return leases

    def send_masks(self, masks: Masks) -> None:
        self._put(masks)

    def abort(self, sequence_ids: tuple[int, ...], error: GenerationError) -> None:
        self._put(Abort(sequence_ids, error))

    def _put(self, command: Command) -> None:
        self._resting = False
        self._inbox.put(command)

    def release(self, lease: Lease) -> None:
        """Close the channel and tell the thread. Never blocks, so nothing can cancel it."""
        lease.stop_reading()
        if not lease.release_sent and not lease.released.is_set():
            lease.release_sent = True
            self._put(Release(lease.sequence_id))

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(Stop())
        self._has_work.set()

    def give_up(self, error: BaseException) -> None:
        """Abandon the thread, which may never return, and end every lease with this error."""
        if not self.ended.is_set() and self.error is None:
            self.error = error
            self._inbox.put(Stop())  # in case it ever thaws
            self._thread_scope.cancel()

    async def run(self, open_runner: OpenRunner) -> None:
        """Run the step thread until it stops, dies or freezes; then end every lease.

        Shielded: a cancelled generation still waits for its acknowledgement, and the watchdog is
        what bounds that wait. Only `stop` ends this from outside.
        """
        with trio.CancelScope(shield=True), self._thread_scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch)
                nursery.start_soon(self._clock.run)
                try:
                    await trio.to_thread.run_sync(
                        self._thread_main,
                        open_runner,
                        thread_name="triolet-step",
                        abandon_on_cancel=True,  # only `give_up` cancels
                        limiter=trio.CapacityLimiter(1),
                    )
                except trio.Cancelled:
                    raise
                except BaseException as error:
                    self.error = self.error or error
                nursery.cancel_scope.cancel()
        self.ended.set()
        if self.loaded.is_set():
            self._statistics = emptied(self._statistics)
        for sequence_id in list(self._leases):
            self._end_lease(sequence_id)
        self.loaded.set()

    async def _watch(self) -> None:
        while self._silent_ticks <= TICKS_TO_FROZEN:
            if not self._leases and not self._stopping:
                self._has_work = trio.Event()
                await self._has_work.wait()
            await trio.sleep(self._step_timeout / TICKS_TO_FROZEN)
            # A thread that rests with leases out is waiting for a grammar, which has its own limit.
            if (self._leases and not self._resting) or self._stopping:
                self._silent_ticks += 1
        self.give_up(TimeoutError(f"no step ended in {self._step_timeout:g} s (--step-timeout)"))

    def _thread_main(self, open_runner: OpenRunner) -> None:
        def check_stop() -> None:
            # Nothing can be submitted before loading ends, so any command is the stop.
            if not self._inbox.empty():
                raise _StoppedWhileLoading

        def publish(update: Update) -> None:
            self._token.run_sync_soon(self._deliver, update)

        with suppress(_StoppedWhileLoading), open_runner(check_stop) as runner:
            self._token.run_sync_soon(self._announce, runner.capacity)
            StepLoop(runner, self._inbox, publish).run()

    def _announce(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._statistics = scheduler_for(capacity.limits).statistics()
        self.loaded.set()

    def _deliver(self, update: Update) -> None:
        """The one crossing of a step. An exception here would end the whole Trio program."""
        if self.ended.is_set():
            return  # from a thread that was given up
        self._silent_ticks, self._resting = 0, update.resting
        self._statistics = update.statistics
        for sequence_id in update.started:
            if (lease := self._leases.get(sequence_id)) is not None:
                lease.started_at = time.monotonic()
                lease.started.set()
        for request in update.mask_requests:
            if (lease := self._leases.get(request.sequence_id)) and lease.mask_requests:
                lease.mask_requests.send_nowait(request)
        self._hand_out(update.progress, update.sampled)
        for sequence_id, error in update.failures:
            if (lease := self._leases.get(sequence_id)) is not None:
                self._report(lease, "error", error)
                self._end_lease(sequence_id)
        for sequence_id in update.released:
            self._end_lease(sequence_id)
        self._clock.after_step(update.statistics.running)

    def _hand_out(self, progress: Progress, sampled: Sampled) -> None:
        """A first token and an ending never wait for the clock."""
        leases, held, (tokens, scores, vectors) = self._leases, self._clock.held, sampled
        for sequence_id, first, draw, end, cached_tokens, ending in zip(*progress, strict=True):
            if (lease := leases.get(sequence_id)) is None:
                continue
            lease.tokens += tokens[draw:end]
            if scores:
                lease.prompt_scores += filter(None, map(scores.get, range(first, draw)))
                lease.scores += filter(None, map(scores.get, range(draw, end)))
            if ending is None and lease.has_reported_a_token:
                held[sequence_id] = lease
                continue
            lease.cached_tokens = cached_tokens
            if vectors is not None and ending == "length" and draw == end:
                lease.vector = vectors[draw]
            if ending == "dead end":
                self._report(lease, "error", GrammarError(NOTHING_ALLOWED))
            else:
                error = GenerationError(NOT_FINITE) if ending == "error" else None
                self._report(lease, ending, error)
            if ending is not None:
                self._end_lease(sequence_id)

    def _report(
        self, lease: Lease, ending: Outcome | None = None, error: GenerationError | None = None
    ) -> None:
        if ending == "error":
            self._report(lease)  # a reader takes nothing else from the report of an error
        if lease.tokens or lease.prompt_scores or ending:
            try:
                lease.channel[0].send_nowait(lease.take_report(ending, error))
            except trio.BrokenResourceError:
                self.release(lease)

    def _end_lease(self, sequence_id: int) -> None:
        # When a finish crosses a release, the finish comes first and the second finds nothing.
        if (lease := self._leases.pop(sequence_id, None)) is not None:
            self._report(lease)  # what the clock still holds
            lease.end()
            if (left := self._sizes.pop(lease.first_id, 0) - 1) > 0:
                self._sizes[lease.first_id] = left
