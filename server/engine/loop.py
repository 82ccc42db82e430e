"""The thread half of the engine: the only owner of sequences, blocks and tensors."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

import attrs

from triolet.model.runtime.interface import (
    LogitRow,
    Runner,
    Sampled,
    SamplerSettings,
    StepOutOfMemory,
)
from triolet.scheduler.batch import Batch, Span
from triolet.scheduler.scheduler import Scheduler
from triolet.server.common.errors import GenerationError
from triolet.server.engine.messages import (
    Abort,
    Command,
    MaskRequest,
    Masks,
    Release,
    Report,
    Submit,
    Update,
)
from triolet.server.engine.pacing import Pacer
from triolet.server.engine.sampling_state import SamplingState

logger = logging.getLogger("triolet.engine")

MASK_PATIENCE = 0.003  # seconds that a step waits for masks, beyond its own forward pass
NOT_FINITE = "No token could be chosen: the logits were not finite, or every token was forbidden."
OUT_OF_MEMORY = "The device ran out of memory; lower --gpu-memory-utilization or --max-num-seqs."
_ABANDONED_ROW = LogitRow(SamplerSettings(), (), 0)


@attrs.frozen
class _Launched:
    batch: Batch
    results: Callable[[], Sequence[Sampled]]


class StepLoop:
    """The step thread's loop: take commands, schedule, run the model, commit, and report."""

    def __init__(
        self, runner: Runner, inbox: SimpleQueue[Command], publish: Callable[[Update], None]
    ) -> None:
        self._runner = runner
        self._inbox = inbox
        self._publish = publish
        self._scheduler = Scheduler(runner.capacity.limits)
        self._pacer = Pacer(runner.capacity.step_seconds)
        self._states: dict[int, SamplingState] = {}
        self._masked: set[int] = set()
        self._reports: list[Report] = []
        self._released: list[int] = []
        self._in_flight: _Launched | None = None
        self._crossed_early = False
        self._stopped = False

    def run(self) -> None:
        """Step until told to stop."""
        capacity, scheduler, resting = self._runner.capacity, self._scheduler, False
        while self._take_commands(wait=resting):
            batch = scheduler.schedule(capacity.max_num_batched_tokens, self._pacer.budget)
            resting = not batch.spans and self._in_flight is None and scheduler.is_stalled
            # Before the step and before any sleep, so that no acknowledgement waits for either.
            self._send_update(batch.started, self._mask_requests(batch), resting)
            began = time.perf_counter()
            try:
                if batch.spans:
                    self._runner.forward(batch)
                # Between the two halves of the next step: a grammar's mask needs this token.
                self._commit()
                self._collect_masks(batch)
                if batch.spans:
                    self._in_flight = _Launched(batch, self._runner.sample(self._logit_rows(batch)))
            except StepOutOfMemory:
                self._commit()
                self._recover_from_oom(batch)
            if self._in_flight is not None and not capacity.overlaps:
                self._commit()
                self._pacer.observe(batch.cost, time.perf_counter() - began)

    def _take_commands(self, wait: bool) -> bool:
        # Only those already there: a flood of commands must not keep the next step from running.
        for _ in range(max(self._inbox.qsize(), wait and not self._stopped)):
            self._obey(self._inbox.get())
        return not self._stopped

    def _obey(self, command: Command) -> None:
        match command:
            case Masks(sequence_id, masks):
                if sequence_id in self._states:
                    self._states[sequence_id].masks = masks
                    self._scheduler.resume(sequence_id)
            case Submit(first_id, jobs, settings, priority, masked):
                self._scheduler.add(first_id, jobs, priority)
                for sequence_id, own in enumerate(settings, first_id):
                    self._states[sequence_id] = SamplingState(own, masked)
                if masked:
                    self._masked.update(range(first_id, first_id + len(jobs)))
            case Release(sequence_id):
                self._release(sequence_id, "its caller left")
                self._released.append(sequence_id)
            case Abort(sequence_ids, error):
                for sequence_id in filter(self._states.__contains__, sequence_ids):
                    self._fail(sequence_id, error)
            case _:
                self._stopped = True

    def _release(self, sequence_id: int, cause: str) -> None:
        self._scheduler.release(sequence_id)
        self._masked.discard(sequence_id)
        if self._states.pop(sequence_id, None) is not None:
            free = self._scheduler.pool.free
            logger.debug("sequence %d released (%s); %d blocks free", sequence_id, cause, free)

    def _send_update(
        self, started: tuple[int, ...], requests: tuple[MaskRequest, ...], resting: bool = False
    ) -> None:
        has_crossed, self._crossed_early = self._crossed_early, False
        if has_crossed and not (started or requests or resting or self._reports or self._released):
            return
        statistics = self._scheduler.statistics()
        for sequence_id in started:
            logger.debug(
                "sequence %d admitted with %d prompt tokens; %d running, %d waiting",
                sequence_id,
                self._states[sequence_id].settings.prompt_length,
                statistics.running,
                statistics.waiting,
            )
        reports, released = tuple(self._reports), tuple(self._released)
        self._reports.clear()
        self._released.clear()
        self._publish(Update(statistics, reports, started, released, requests, resting))

    def _masked_draws(self, batch: Batch) -> list[tuple[Span, SamplingState, list[int]]]:
        if not self._masked:
            return []
        return [
            (span, state, sequence.tokens)
            for span, sequence in zip(batch.spans, self._scheduler.owners(batch), strict=True)
            if sequence and (state := self._states[sequence.id]).needs_masks(span, sequence.tokens)
        ]

    def _mask_requests(self, batch: Batch) -> tuple[MaskRequest, ...]:
        requests = [state.ask(span, tokens) for span, state, tokens in self._masked_draws(batch)]
        return tuple(filter(None, requests))

    def _collect_masks(self, batch: Batch) -> None:
        """Wait a moment for them. A sequence whose masks are late sits out until they come."""
        if requests := self._mask_requests(batch):
            # An overlapped step learns its tokens only now, so the next crossing comes early.
            self._send_update((), requests)
            self._crossed_early = True
        deadline = time.perf_counter() + MASK_PATIENCE
        with suppress(Empty):
            for span, state, _ in self._masked_draws(batch):
                while not state.masks and span.sequence_id in self._states:
                    self._obey(self._inbox.get(timeout=max(0, deadline - time.perf_counter())))
        for span, state, _ in self._masked_draws(batch):
            if not state.has_masks(span):
                self._scheduler.pause(span.sequence_id)
                if state.masks:  # they were for other drafts
                    self._scheduler.resume(span.sequence_id)

    def _logit_rows(self, batch: Batch) -> list[LogitRow]:
        rows: list[LogitRow] = []
        for span, sequence in zip(batch.spans, self._scheduler.owners(batch), strict=True):
            if not span.logit_rows:
                continue
            if sequence is None:
                rows += [_ABANDONED_ROW] * span.logit_rows
                continue
            state = self._states[sequence.id]
            if span.logit_rows == 1 and not state.masked:  # the usual case, kept short
                rows.append(LogitRow(state.settings, sequence.tokens, span.end, None, state.counts))
            else:
                rows += state.rows(span, sequence.tokens)
        return rows

    def _commit(self) -> None:
        launched, self._in_flight = self._in_flight, None
        if launched is None:
            return
        results = tuple(launched.results())
        for progress in self._scheduler.commit(launched.batch, [row.token for row in results]):
            sequence_id, first, scored, generated, cached_tokens, ending = progress
            drawn = first + scored
            tokens, scores = results[drawn : drawn + generated], results[first:drawn]
            error = GenerationError(NOT_FINITE) if ending == "error" else None
            if tokens or scores or ending:
                report = Report(sequence_id, tokens, scores, cached_tokens, ending, error)
                self._reports.append(report)
            if ending is not None:
                self._release(sequence_id, ending)
            elif (counts := self._states[sequence_id].counts) is not None:
                for sampled in tokens:
                    counts.add(sampled.token)

    def _recover_from_oom(self, batch: Batch) -> None:
        """The step's newest sequence fails, so the same step is never tried twice."""
        owners = [each.id for each in self._scheduler.owners(batch) if each is not None]
        logger.warning("A step of %d sequences ran out of memory.", len(owners))
        if owners:
            self._fail(owners.pop(), GenerationError(OUT_OF_MEMORY))
        for sequence_id in owners:
            self._scheduler.preempt(sequence_id)

    def _fail(self, sequence_id: int, error: GenerationError) -> None:
        self._release(sequence_id, "error")
        self._reports.append(Report(sequence_id, (), (), 0, "error", error))
