"""The thread half of the engine: the only owner of sequences, blocks and tensors."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from queue import Empty, SimpleQueue

import attrs

from triolet.model.drafting.drafter import Candidate, Drafter
from triolet.model.runtime.interface import Draws, Runner, Sampled, SamplerSettings, StepOutOfMemory
from triolet.scheduler.batch import Batch, Progress
from triolet.scheduler.encoder_scheduler import scheduler_for
from triolet.server.common.errors import GenerationError
from triolet.server.engine.mask_state import MaskStates
from triolet.server.engine.messages import (
    Abort,
    Command,
    MaskRequest,
    Masks,
    Release,
    Submit,
    Update,
)
from triolet.server.engine.pacing import Pacer

logger = logging.getLogger("triolet.engine")

MASK_PATIENCE = 0.003  # seconds that a step waits for masks, beyond its own forward pass
OUT_OF_MEMORY = "The device ran out of memory; lower --gpu-memory-utilization or --max-num-seqs."
ABANDONED = SamplerSettings()  # for the rows of a sequence that has left since they were launched


@attrs.frozen
class _Launched:
    batch: Batch
    results: Callable[[], Sampled]


class StepLoop:
    """The step thread's loop: take commands, schedule, run the model, commit, and report."""

    def __init__(
        self, runner: Runner, inbox: SimpleQueue[Command], publish: Callable[[Update], None]
    ) -> None:
        self._runner = runner
        self._inbox = inbox
        self._publish = publish
        self._scheduler = scheduler_for(runner.capacity.limits)
        self._pacer = Pacer(runner.capacity.step_seconds)
        self._drafter = Drafter(runner)
        self._settings: dict[int, SamplerSettings] = {}
        self._masks = MaskStates(self._scheduler)
        self._scoring: set[int] = set()  # sequences whose prompt is scored
        self._committed: tuple[Progress, Sampled] | None = None
        self._failures: list[tuple[int, GenerationError]] = []
        self._released: list[int] = []
        self._in_flight: _Launched | None = None
        self._crossed_early = False
        self._stopped = False

    def run(self) -> None:
        """Step until told to stop."""
        capacity, scheduler, drafter = self._runner.capacity, self._scheduler, self._drafter
        resting = False
        while self._take_commands(wait=resting):
            drafts = self._in_flight is None and drafter.wants_rows
            batch = scheduler.schedule(capacity.max_num_batched_tokens, self._pacer.budget, drafts)
            resting = not batch and self._in_flight is None and scheduler.is_stalled
            try:
                batch = self._with_drafts(batch)
                began = self._launch(batch, resting)
                # Between the two halves of the next step: a grammar's mask needs this token.
                self._commit()
                self._collect_masks(batch)
                if batch:
                    self._in_flight = _Launched(batch, self._runner.sample(self._draws(batch)))
            except StepOutOfMemory:
                self._commit()
                self._recover_from_oom(batch)
            overlaps = capacity.overlaps and not drafter.wants_commit(batch)
            if self._in_flight is not None and not overlaps:
                self._commit()
                seconds = time.perf_counter() - began
                self._pacer.observe(batch.cost, seconds)
                drafter.observe(batch, seconds)

    def _with_drafts(self, batch: Batch) -> Batch:
        if batch.reserved and self._drafter.has_model:  # no token or acknowledgement waits for it
            self._send_update((), ())
            self._crossed_early = True
        candidates = []
        for _, span, tokens in self._scheduler.spans_of(batch, batch.reserved):
            forced = self._masks.forced_after(key := span.sequence_id, tokens)
            candidates.append(Candidate(span, tokens, self._settings[key], forced))
        return self._drafter.fill(batch, candidates)

    def _launch(self, batch: Batch, resting: bool) -> float:
        """Send the turn's update, and start the forward pass. Returns when that began."""
        requests = self._masks.ask(batch)
        # No acknowledgement waits for a step or a sleep. Plain tokens follow a launch that does
        # not block, so that Trio writes them while this thread waits for the device, and the two
        # do not compete for the GIL.
        is_urgent = self._released or self._failures or requests
        launches_first = bool(batch) and self._runner.capacity.overlaps and not is_urgent
        if not launches_first:
            self._send_update(batch.started, requests, resting)
        began = time.perf_counter()
        try:
            if batch:
                self._runner.forward(batch)
        finally:
            if launches_first:
                self._send_update(batch.started, ())
        return began

    def _take_commands(self, wait: bool) -> bool:
        # Only those already there: a flood of commands must not keep the next step from running.
        for _ in range(max(self._inbox.qsize(), wait and not self._stopped)):
            self._obey(self._inbox.get())
        return not self._stopped

    def _obey(self, command: Command) -> None:
        match command:
            case Masks():
                self._masks.receive(command)
            case Submit(first_id, jobs, settings, priority, masked):
                self._scheduler.add(first_id, jobs, priority)
                for sequence_id, own in enumerate(settings, first_id):
                    self._settings[sequence_id] = own
                    if masked:
                        self._masks.add(sequence_id, own.prompt_length)
                    if own.prompt_logprobs is not None:
                        self._scoring.add(sequence_id)
            case Release(sequence_id):
                self._release(sequence_id, "its caller left")
                self._released.append(sequence_id)
            case Abort(sequence_ids, error):
                for sequence_id in filter(self._settings.__contains__, sequence_ids):
                    self._fail(sequence_id, error)
            case _:
                self._stopped = True

    def _release(self, sequence_id: int, cause: str) -> None:
        self._scheduler.release(sequence_id)
        self._drafter.release(sequence_id)
        self._masks.release(sequence_id)
        self._scoring.discard(sequence_id)
        if self._settings.pop(sequence_id, None) is not None:
            free = self._scheduler.pool.free
            logger.debug("sequence %d released (%s); %d blocks free", sequence_id, cause, free)

    def _send_update(
        self, started: tuple[int, ...], requests: tuple[MaskRequest, ...], resting: bool = False
    ) -> None:
        has_crossed, self._crossed_early = self._crossed_early, False
        has_news = self._committed or self._failures or self._released
        if has_crossed and not (started or requests or resting or has_news):
            return
        statistics = self._scheduler.statistics()
        for sequence_id in started:
            logger.debug(
                "sequence %d admitted with %d prompt tokens; %d running, %d waiting",
                sequence_id,
                self._settings[sequence_id].prompt_length,
                statistics.running,
                statistics.waiting,
            )
        committed, self._committed = self._committed or (Progress(), Sampled()), None
        failures, self._failures = tuple(self._failures), []
        released, self._released = tuple(self._released), []
        self._publish(
            Update(statistics, *committed, failures, started, released, requests, resting)
        )

    def _collect_masks(self, batch: Batch) -> None:
        """Wait a moment for them. A sequence whose masks are late sits out until they come."""
        if requests := self._masks.ask(batch):
            # An overlapped step learns its tokens only now, so the next crossing comes early.
            self._send_update((), requests)
            self._crossed_early = True
        deadline = time.perf_counter() + MASK_PATIENCE
        with suppress(Empty):
            for sequence_id in self._masks.drawing_ids(batch):
                while self._masks.is_awaited(sequence_id):
                    self._obey(self._inbox.get(timeout=max(0, deadline - time.perf_counter())))
        self._masks.pause_late(batch)

    def _draws(self, batch: Batch) -> Draws:
        ends = list(accumulate(batch.logit_rows))
        scored: dict[int, int] = {}
        for index, span, tokens in self._scheduler.spans_of(batch, self._scoring):
            prompt_length = self._settings[span.sequence_id].prompt_length
            following = tokens[span.end - span.logit_rows + 1 : min(span.end + 1, prompt_length)]
            scored.update(enumerate(following, ends[index] - span.logit_rows))
        settings = [self._settings.get(key, ABANDONED) for key in batch.sequence_ids]
        return Draws(settings, scored, self._masks.by_row(batch, ends))

    def _commit(self) -> None:
        launched, self._in_flight = self._in_flight, None
        if launched is None:
            return
        if self._committed is not None:  # two steps end in one turn when overlap stops
            self._send_update((), ())
        sampled = launched.results()
        progress = self._scheduler.commit(launched.batch, sampled.tokens)
        self._committed = progress, sampled
        for sequence_id, ending in zip(progress.sequence_ids, progress.endings, strict=True):
            if ending is not None:
                self._release(sequence_id, ending)

    def _recover_from_oom(self, batch: Batch) -> None:
        """The step's newest sequence fails, so the same step is never tried twice."""
        owners = self._scheduler.participants(batch)
        logger.warning("A step of %d sequences ran out of memory.", len(owners))
        if owners:
            self._fail(owners.pop(), GenerationError(OUT_OF_MEMORY))
        for sequence_id in owners:
            self._scheduler.preempt(sequence_id)

    def _fail(self, sequence_id: int, error: GenerationError) -> None:
        self._release(sequence_id, "error")
        self._failures.append((sequence_id, error))
