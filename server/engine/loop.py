"""The thread half of the engine: the only owner of sequences, blocks and tensors."""

import logging
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import attrs

from triolet.model.step import (
    LogitRow,
    Runner,
    Sampled,
    SamplerSettings,
    StepOutOfMemory,
    TokenMask,
)
from triolet.scheduler.batch import Batch, Span
from triolet.scheduler.scheduler import Scheduler
from triolet.server.engine.messages import Command, Release, Report, Submission, Submit, Update
from triolet.server.engine.pacing import Pacer

logger = logging.getLogger("triolet.engine")

NOT_FINITE = "No token could be chosen: the logits were not finite, or every token was forbidden."
OUT_OF_MEMORY = "The device ran out of memory; lower --gpu-memory-utilization or --max-num-seqs."
_ABANDONED_ROW = LogitRow(SamplerSettings(), (), 0)


@attrs.frozen
class _Launched:
    batch: Batch
    results: Callable[[], Sequence[Sampled]]


class StepLoop:
    def __init__(
        self, runner: Runner, inbox: SimpleQueue[Command], publish: Callable[[Update], None]
    ) -> None:
        self._runner = runner
        self._inbox = inbox
        self._publish = publish
        self._scheduler = Scheduler(runner.capacity.limits)
        self._pacer = Pacer(runner.capacity)
        self._submissions: dict[int, Submission] = {}
        self._reports: list[Report] = []
        self._released: list[int] = []
        self._in_flight: _Launched | None = None

    def run(self) -> None:
        """Step until told to stop."""
        idle = False
        while self._take_commands(wait=idle):
            batch = self._scheduler.schedule(self._pacer.budget(len(self._scheduler.running)))
            # Before the step and before any sleep, so that no acknowledgement waits for either.
            self._send_update(batch)
            idle = self._in_flight is None and not self._submissions
            began = time.perf_counter()
            try:
                if batch.spans:
                    self._runner.forward(batch)
                # Between the two halves of the next step: a grammar's mask needs this token.
                self._commit()
                if batch.spans:
                    self._in_flight = _Launched(batch, self._runner.sample(self._logit_rows(batch)))
            except StepOutOfMemory:
                self._commit()
                self._shed(batch)
            if self._in_flight is not None and not self._runner.capacity.overlaps:
                self._commit()
                rows = sum([len(span.tokens) for span in batch.spans])
                self._pacer.observe(rows, time.perf_counter() - began)

    def _take_commands(self, wait: bool) -> bool:
        # Only those already there: a flood of commands must not keep the next step from running.
        for _ in range(max(self._inbox.qsize(), wait)):
            match self._inbox.get():
                case Submit(submissions):
                    for submission in submissions:
                        self._scheduler.add(submission.job)
                        self._submissions[submission.job.id] = submission
                case Release(sequence_id):
                    self._release(sequence_id, "its caller left")
                    self._released.append(sequence_id)
                case _:
                    return False
        return True

    def _release(self, sequence_id: int, cause: str) -> None:
        self._scheduler.release(sequence_id)
        if self._submissions.pop(sequence_id, None) is not None:
            free = self._scheduler.pool.free
            logger.debug("sequence %d released (%s); %d blocks free", sequence_id, cause, free)

    def _send_update(self, batch: Batch) -> None:
        statistics = self._scheduler.statistics()
        for sequence_id in batch.started:
            logger.debug(
                "sequence %d admitted with %d prompt tokens; %d running, %d waiting",
                sequence_id,
                len(self._submissions[sequence_id].job.prompt),
                statistics.running,
                statistics.waiting,
            )
        update = Update(statistics, tuple(self._reports), batch.started, tuple(self._released))
        self._reports.clear()
        self._released.clear()
        self._publish(update)

    def _logit_rows(self, batch: Batch) -> list[LogitRow]:
        rows: list[LogitRow] = []
        for span, sequence in zip(batch.spans, self._scheduler.owners(batch), strict=True):
            if not span.logit_rows:
                continue
            if sequence is None:
                rows += [_ABANDONED_ROW] * span.logit_rows
                continue
            submission = self._submissions[span.sequence_id]
            if span.logit_rows == 1 and submission.constraint is None:  # the usual case, kept short
                rows.append(LogitRow(submission.settings, sequence.tokens, span.end))
            else:
                rows += self._rows_of(span, submission, sequence.tokens)
        return rows

    def _rows_of(self, span: Span, submission: Submission, tokens: list[int]) -> list[LogitRow]:
        drafts = span.tokens[len(span.tokens) - span.drafts :]
        masks: Sequence[TokenMask | None] = ()
        if submission.constraint is not None and span.end >= len(tokens):
            try:
                masks = submission.constraint.masks(drafts)
            except Exception as error:
                self._fail(span.sequence_id, error)
                return [_ABANDONED_ROW] * span.logit_rows
        history = tokens + list(drafts)
        mask_at = dict(enumerate(masks, start=len(tokens)))
        positions = range(span.end - span.logit_rows + 1, span.end + 1)
        return [LogitRow(submission.settings, history, at, mask_at.get(at)) for at in positions]

    def _commit(self) -> None:
        launched, self._in_flight = self._in_flight, None
        if launched is None:
            return
        results = tuple(launched.results())
        for progress in self._scheduler.commit(launched.batch, [row.token for row in results]):
            sequence_id, first, scored, generated, cached_tokens, ending = progress
            drawn = first + scored
            tokens, scores = results[drawn : drawn + generated], results[first:drawn]
            error = NOT_FINITE if ending == "error" else ""
            self._reports.append(Report(sequence_id, tokens, scores, cached_tokens, ending, error))
            if ending is not None:
                self._release(sequence_id, ending)
            elif (constraint := self._submissions[sequence_id].constraint) is not None:
                try:
                    for sampled in tokens:
                        constraint.advance(sampled.token)
                except Exception as failure:
                    self._fail(sequence_id, failure)

    def _shed(self, batch: Batch) -> None:
        """The step's newest sequence fails, so the same step is never tried twice."""
        owners = [each.job.id for each in self._scheduler.owners(batch) if each is not None]
        logger.warning("A step of %d sequences ran out of memory.", len(owners))
        if owners:
            self._fail(owners.pop(), MemoryError(OUT_OF_MEMORY))
        for sequence_id in owners:
            self._scheduler.preempt(sequence_id)

    def _fail(self, sequence_id: int, error: Exception) -> None:
        self._release(sequence_id, "error")
        self._reports.append(Report(sequence_id, (), (), 0, "error", str(error)))
