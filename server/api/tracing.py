"""An OpenTelemetry span for each request. Only a server that exports spans imports this."""

import logging
import re
import time
from collections.abc import Iterable
from http import HTTPMethod
from typing import Any

import trio
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_span_id, format_trace_id
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from triolet.server.api.request_log import RequestLog
from triolet.version import installed_version

logger = logging.getLogger("triolet.tracing")

LAST_EXPORT = 2.0  # seconds that a shutdown waits for the collector
MAX_HEADER = 512  # characters of a tracestate that W3C asks everyone to pass on
MAX_MEMBERS = 32

_FAILURES = ("error", "overloaded", "shutdown", "timeout")  # the other outcomes are the client's
_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/messages": "chat",
    "/v1/responses": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}
# By the field of the log line that each repeats.
_ATTRIBUTES = {
    "id": "gen_ai.response.id",
    "label": "triolet.label",
    "model": "gen_ai.request.model",
    "status": "http.response.status_code",
    "outcome": "triolet.outcome",
    "code": "triolet.code",
    "sequence_count": "gen_ai.usage.num_sequences",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}
_LATENCIES = {  # vLLM's names, in seconds
    "queue_ms": "gen_ai.latency.time_in_queue",
    "first_token_ms": "gen_ai.latency.time_to_first_token",
    "total_ms": "gen_ai.latency.e2e",
}
_KEY = r"[a-z][-a-z0-9_*/]{0,255}|[a-z0-9][-a-z0-9_*/]{0,240}@[a-z][-a-z0-9_*/]{0,13}"
_MEMBER = re.compile(rf"({_KEY})=[ -+\--<>-~]{{1,256}}")


class Tracing:
    """Spans wait in a bounded queue, from which a thread of the SDK's sends them."""

    def __init__(self, url: str) -> None:
        ours = Resource({"service.name": "triolet", "service.version": installed_version()})
        # OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES come last, and so win.
        resource = Resource.create().merge(ours).merge(OTELResourceDetector().detect())
        # Not the global provider, which belongs to the program that embeds us.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._exporter = OTLPSpanExporter(url)
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("triolet", installed_version())

    def record(
        self, log: RequestLog, fields: dict[str, Any], headers: Iterable[tuple[bytes, bytes]]
    ) -> dict[str, str]:
        """Make the whole span of a request that has ended, so that none is ever left open.

        Returns its ids, for the log line.
        """
        method, ended = log.method if log.method in HTTPMethod.__members__ else None, time.time_ns()
        span = self._tracer.start_span(
            f"{method or 'HTTP'} {log.rule or ''}".strip(),
            _parent(headers),
            SpanKind.SERVER,
            start_time=ended - int(fields["total_ms"] * 1e6),
        )
        if span.is_recording():
            span.set_attributes({"http.request.method": method or "_OTHER"} | _details(log, fields))
            if fields["outcome"] in _FAILURES:
                span.set_attribute("error.type", fields.get("code", fields["outcome"]))
                span.set_status(StatusCode.ERROR)
        span.end(ended)
        if not (ids := span.get_span_context()).is_valid:  # under OTEL_SDK_DISABLED
            return {}
        return {"trace_id": format_trace_id(ids.trace_id), "span_id": format_span_id(ids.span_id)}

    async def aclose(self) -> None:
        with trio.move_on_after(LAST_EXPORT, shield=True):
            await trio.to_thread.run_sync(self._provider.shutdown, abandon_on_cancel=True)
            return
        logger.warning("The last spans are lost: the collector took over %g s", LAST_EXPORT)
        # Its thread then ends with the export in progress, and tries no other.
        self._exporter.shutdown()  # type: ignore[no-untyped-call]


def _details(log: RequestLog, fields: dict[str, Any]) -> dict[str, Any]:
    found = {ours: fields.get(field) for field, ours in _ATTRIBUTES.items()}
    found |= {ours: fields[field] / 1000 for field, ours in _LATENCIES.items() if field in fields}
    found |= {f"gen_ai.request.{name}": value for name, value in log.settings.items()}
    found |= {
        "http.route": log.rule,
        "gen_ai.operation.name": _OPERATIONS.get(log.rule or ""),
        "gen_ai.provider.name": "triolet" if log.core else None,
        "gen_ai.response.finish_reasons": sorted({s.reason for s in log.sequences if s.reason}),
    }
    # One lone surrogate, which JSON lets a client write, would cost the whole batch.
    return {
        name: value.encode(errors="replace").decode() if isinstance(value, str) else value
        for name, value in found.items()
        if value not in (None, [])
    }


def _parent(headers: Iterable[tuple[bytes, bytes]]) -> Context:
    given: dict[bytes, list[bytes]] = {b"traceparent": [], b"tracestate": []}
    for name, value in headers:
        if name in given:
            given[name].append(value)
    parent, state = (b",".join(values).decode("latin-1") for values in given.values())
    carrier = {"traceparent": parent} if len(parent) <= MAX_HEADER else {}
    if _is_valid_state(state):  # the SDK would quote any other in a warning
        carrier["tracestate"] = state.strip(" \t")
    return TraceContextTextMapPropagator().extract(carrier, Context())


def _is_valid_state(state: str) -> bool:
    if len(state) > MAX_HEADER:
        return False
    members = [_MEMBER.fullmatch(member.strip(" \t")) for member in state.split(",")]
    return len({member[1] for member in members if member}) == len(members) <= MAX_MEMBERS
