"""Spans, as a collector on loopback decodes them."""

import logging
import socket
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.fake import FakeRunner
from tests.support.hosts import happens
from tests.support.server import CHAT, open_fake_server, say
from triolet.server.api import tracing
from triolet.server.api.options import ApiOptions

TRACE, PARENT = "ab" * 16, "cd" * 8
BODY = {"messages": say("my secret plan"), "max_tokens": 2}


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        self.server.received.append((self.path, data))
        self.server.answering.wait()
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def open_collector(stalled=False):
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.received, server.answering = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        if not stalled:
            server.answering.set()
        (thread := threading.Thread(target=server.serve_forever, args=[0.01])).start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()
            thread.join()


def values_of(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def spans_of(collector):
    spans = []
    for path, data in collector.received:
        (batch,) = ExportTraceServiceRequest.FromString(data).resource_spans
        assert (path, values_of(batch.resource)["service.name"]) == ("/v1/traces", "triolet")
        assert b"secret" not in data
        spans += batch.scope_spans[0].spans
    return spans


def no_exporter_is_left():
    return not any(each.name.startswith("OtelBatch") for each in threading.enumerate())


async def test_a_span_follows_traceparent_and_is_named_in_the_log(caplog):
    caplog.set_level(logging.INFO)
    key = {"x-api-key": "secret-key"}
    sampled = key | {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b, c=d"}
    with open_collector() as collector:
        options = {"otlp_traces_endpoint": collector.url, "api_key": "secret-key"}
        async with open_fake_server(**options) as server:
            body = BODY | {"n": 2, "temperature": 0.5, "request_id": "half \ud800"}
            reply = await server.post(CHAT, body, sampled)
            await server.post(CHAT, BODY, key | {"traceparent": f"00-{'ef' * 16}-{PARENT}-00"})
            await server.post(CHAT, BODY | {"top_p": "secret"}, key | {"traceparent": "00-secret"})
            await server.post("/nowhere", BODY, sampled | {"tracestate": "secret!"})
            await server.get("/health")
        assert no_exporter_is_left()
    chat, refused, lost = spans_of(collector)
    assert (chat.trace_id.hex(), chat.parent_span_id.hex()) == (TRACE, PARENT)
    assert (chat.name, chat.kind) == (f"POST {CHAT}", chat.SPAN_KIND_SERVER)
    assert (chat.trace_state, chat.status.code) == ("a=b,c=d", chat.status.STATUS_CODE_UNSET)
    found = values_of(chat)
    wanted = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "fake",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.id": reply.json["id"],
        "gen_ai.usage.input_tokens": reply.json["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": 4,
        "http.response.status_code": 200,
        "triolet.outcome": "completed",
    }
    assert {name: found[name] for name in wanted} == wanted
    times = [found[f"gen_ai.latency.{n}"] for n in ("time_in_queue", "time_to_first_token", "e2e")]
    assert times == sorted(times)
    assert (chat.end_time_unix_nano - chat.start_time_unix_nano) / 1e9 == pytest.approx(times[-1])
    assert (refused.parent_span_id, values_of(refused)["triolet.outcome"]) == (b"", "rejected")
    assert (lost.name, lost.trace_id.hex(), lost.trace_state) == ("POST", TRACE, "")
    assert f"trace_id={TRACE} span_id={chat.span_id.hex()}" in caplog.text
    assert f"trace_id={'ef' * 16}" in caplog.text
    assert "secret" not in caplog.text


async def test_a_disconnect_and_a_shutdown_each_end_a_span():
    endless = {"messages": say(), "stream": True}
    with open_collector() as collector:
        runner = FakeRunner(step_seconds=0.02)
        async with open_fake_server(runner, otlp_traces_endpoint=collector.url) as server:
            async with server.begin(CHAT, endless):
                await server.holds(1, 0)
            await server.settle()
            async with server.begin(CHAT, endless) as call:
                await server.holds(1, 0)
                server.app.server_state.end_requests()
                await call.read()
            await server.settle()
    left, ended = spans_of(collector)
    assert (values_of(left)["triolet.outcome"], left.status.code) == ("disconnected", 0)
    assert values_of(ended)["error.type"] == "shutting_down"
    assert ended.status.code == ended.status.STATUS_CODE_ERROR


@pytest.mark.parametrize("is_dead", [False, True])
async def test_a_stalled_or_dead_collector_costs_only_spans(is_dead, monkeypatch, caplog):
    monkeypatch.setattr(tracing, "LAST_EXPORT", 0.05)
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "2")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
    with open_collector(stalled=True) as collector, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}" if is_dead else collector.url
        async with open_fake_server(otlp_traces_endpoint=url) as server:
            for _ in range(8):
                assert (await server.post(CHAT, BODY)).status == 200
            assert is_dead or await happens(lambda: collector.received)
        assert "The last spans are lost" in caplog.text
        collector.answering.set()
        assert await happens(no_exporter_is_left)


async def test_a_bad_variable_costs_only_spans(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "-1")
    with open_collector() as collector:
        async with open_fake_server(otlp_traces_endpoint=collector.url) as server:
            assert (await server.post(CHAT, BODY)).status == 200
    assert caplog.text.count("no spans are sent") == 1


@pytest.mark.parametrize(
    "url", ["grpc://127.0.0.1:1", "127.0.0.1:1", "", "http://127.0.0.1:x", "http://a:secret@b"]
)
def test_a_bad_endpoint_is_refused(url):
    with pytest.raises(ValueError, match=r"^otlp_traces_endpoint must") as caught:
        ApiOptions(otlp_traces_endpoint=url)
    assert "secret" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk", None)
    with pytest.raises(ValueError, match=r"pip install 'triolet\[otel\]'"):
        ApiOptions(otlp_traces_endpoint="http://127.0.0.1:1")
