"""What became of one request: its log line and its share of the metrics."""

import json
import logging
import time
from collections.abc import Callable
from typing import Any

import attrs

from triolet.scheduler.batch import Job
from triolet.server.api.errors import ApiError, Cause
from triolet.server.api.metrics import Metrics, ServerMetrics
from triolet.server.common.output import Chunk, Usage
from triolet.server.engine.core import EngineCore
from triolet.server.engine.lease import Lease

logger = logging.getLogger("triolet.requests")

MAX_LOGGED = 128  # characters of anything that a client chose

Fields = dict[str, Any]
_QUOTED = ("label", "route", "model")


class SequenceLog:
    """One sequence's times and token counts, for the metrics and the log line."""

    def __init__(self, metrics: Metrics, arrived: float, lease: Lease, job: Job) -> None:
        self.lease = lease
        self.usage = Usage(len(job.prompt), 0, 0)
        self.first_at: float | None = None
        self.finished = False
        self.reason: str | None = None  # why its reply ended
        self._metrics = metrics
        self._arrived = self._last_at = arrived
        self._max_tokens = job.max_tokens

    def note(self, chunk: Chunk) -> None:
        now, metrics = time.monotonic(), self._metrics
        if self.first_at is None:
            self.first_at = now
            metrics.first_token.observe(now - self._arrived)
        elif count := len(chunk.token_ids):
            metrics.between_tokens.observe((now - self._last_at) / count, count)
        self._last_at, self.usage = now, chunk.usage
        if chunk.finish_reason is None:
            return
        self.reason = chunk.finish_reason
        started = self._finish(now, "length" if chunk.finish_reason == "length" else "stop")
        metrics.prefill.observe(self.first_at - started)
        metrics.decode.observe(now - self.first_at)
        if (generated := chunk.usage.completion_tokens) > 1:
            metrics.per_token.observe((now - self.first_at) / (generated - 1))
        metrics.generated.observe(generated)
        metrics.max_tokens.observe(self._max_tokens)

    def note_vector(self, cached_tokens: int) -> None:
        self.usage = attrs.evolve(self.usage, cached_tokens=cached_tokens)
        self._finish(time.monotonic(), "stop")

    def _finish(self, now: float, reason: str) -> float:
        """Returns when it started."""
        self.finished, metrics, started = True, self._metrics, self.lease.started_at or now
        metrics.finished[reason] += 1
        metrics.latency.observe(now - self._arrived)
        metrics.queue.observe(started - self.lease.submitted_at)
        metrics.inference.observe(now - started)
        metrics.prompt_tokens.observe(self.usage.prompt_tokens)
        return started


class RequestLog:
    """Collects what happens to one HTTP request, and logs it as one line at the end."""

    def __init__(self, method: str, path: str) -> None:
        self.id: str | None = None  # only a request for the model's work has one
        self.label: str | None = None  # what the caller called it
        self.core: EngineCore | None = None  # its model, or its route's until the body names one
        self.status: int | None = None
        self.failure: ApiError | None = None
        self.answered = False  # the last of the reply was handed over
        self.sequences: list[SequenceLog] = []
        self.n = 1
        self.arrived = time.monotonic()
        self.method, self._path = method, path
        self.rule: str | None = None  # the route that the path matched
        self.settings: Fields = {}  # how it was sampled, for its span

    def close(
        self,
        metrics: ServerMetrics,
        *,
        stalled: bool,
        quiet: bool,
        trace: Callable[["RequestLog", Fields], Fields] | None = None,
    ) -> None:
        """`trace` records a span, and returns the fields that name it."""
        cause = self._cause(stalled)
        if self.core is not None:
            own = metrics.of[self.core.base]
            own.ended[cause] += 1
            own.finished["abort"] += sum([not each.finished for each in self.sequences])
        level = logging.DEBUG if quiet else logging.WARNING if cause == "error" else logging.INFO
        if trace is None and not logger.isEnabledFor(level):
            return
        fields = self._fields(cause)
        if trace is not None:
            fields |= trace(self, fields)
        line = _line(fields, names_model=len(metrics.of) > 1)
        logger.log(level, "%s", line, extra={"triolet_fields": fields})

    def _cause(self, stalled: bool) -> Cause:
        if self.failure is not None:
            return self.failure.cause
        if stalled:
            return "stalled"
        # A client may hang up on seeing the finish reason, before the stream's last frame.
        finished = bool(self.sequences) and all(each.finished for each in self.sequences)
        return "completed" if self.answered or finished else "disconnected"

    def _fields(self, cause: Cause) -> Fields:
        # Never an error's message, which may quote the prompt.
        fields: Fields = {
            "id": self.id,
            "label": self.label and self.label[:MAX_LOGGED],
            "route": f"{self.method} {self._path}"[:MAX_LOGGED],
            "model": self.core and self.core.name[:MAX_LOGGED],
            "status": self.status,
            "outcome": cause,
            "code": self.failure and self.failure.code,
        }
        if sequences := self.sequences:
            ids = sequences[0].lease.sequence_id, sequences[-1].lease.sequence_id
            starts = [s.lease.started_at for s in sequences if s.lease.started_at is not None]
            firsts = [s.first_at for s in sequences if s.first_at is not None]
            fields |= {
                "sequences": str(ids[0]) if len(sequences) == 1 else f"{ids[0]}-{ids[1]}",
                "sequence_count": len(sequences),
                "prompt_tokens": sum([s.usage.prompt_tokens for s in sequences[:: self.n]]),
                "cached_tokens": sum([s.usage.cached_tokens for s in sequences[:: self.n]]),
                "completion_tokens": sum([s.usage.completion_tokens for s in sequences]),
                "queue_ms": _ms(min(starts) - sequences[0].lease.submitted_at) if starts else None,
                "first_token_ms": _ms(min(firsts) - self.arrived) if firsts else None,
            }
        fields["total_ms"] = _ms(time.monotonic() - self.arrived)
        return {name: value for name, value in fields.items() if value is not None}


def _line(fields: Fields, names_model: bool) -> str:
    return " ".join(
        f"{name}={_quoted(value) if name in _QUOTED else value}"
        for name, value in fields.items()
        if names_model or name != "model"
    )


def _quoted(text: str) -> str:
    return json.dumps(text).replace("\x7f", "\\u007f")


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 1)
