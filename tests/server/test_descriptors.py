"""A process that has run out of descriptors serves the connections that it has."""

import contextlib
import json
import os
import re
import resource

import psutil
import pytest

from tests.support.completions import status_of
from tests.support.dialects import CHAT_PATHS, PATHS, POOLING_BODIES, request_for
from tests.support.encoders import save_encoder
from tests.support.hosts import happens
from tests.support.http1 import open_http1
from tests.support.http2 import open_http2
from tests.support.processes import FAKE_TRIOLET, ROOT, TRIOLET, open_child
from tests.support.server import CHAT, COMPLETIONS, say
from tests.support.tls import issue_certificate
from triolet.server.api.bodies import LARGE_BODY_BYTES
from triolet.server.api.openapi import describe
from triolet.server.api.routes import ENDPOINTS
from triolet.server.transport.listener import Address

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")

TEMPLATE = "{% if refuse %}{{ raise_exception('No') }}{% endif %}{{ messages | tojson }}"
SAMPLED = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "seed": 1, "n": 2}
STEERED = {"repetition_penalty": 1.1, "logit_bias": {"65": 2}, "stop": ["é"], "min_tokens": 1}
ODD_HEADERS = [
    ("authorization", "Basic YTpi"),
    ("content-type", "application/json; charset=utf-16"),
    ("cookie", "a=b"),
]


def calls():
    """Method, path, body and the status that is due. No request here has a grammar."""
    for path, operations in describe()["paths"].items():
        if "get" in operations:
            yield "GET", path.replace("{name}", "tiny"), b"", 404 if "{id}" in path else 200
    good = [
        *((path, request_for(path, "é", 2, stream=s)) for path in PATHS for s in (False, True)),
        (CHAT, request_for(CHAT, "Hi", 2, logprobs=True, top_logprobs=2, **SAMPLED)),
        (CHAT, request_for(CHAT, "Hi", 2, tools=True, tool_choice="none")),
        (COMPLETIONS, request_for(COMPLETIONS, "Hi " * 200, 2, echo=True, logprobs=2, **STEERED)),
        (COMPLETIONS, request_for(COMPLETIONS, [[5, 6], [7]], 2, pad="x" * LARGE_BODY_BYTES)),
        ("/v1/messages/count_tokens", {"messages": say("Hi")}),
        ("/v1/responses/input_tokens", {"input": "Hi"}),
        ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
        ("/tokenize", {"messages": say("Hi")}),
        ("/detokenize", {"tokens": [65, 200]}),
        *POOLING_BODIES.items(),
    ]
    assert {path for path, _ in good} == set(ENDPOINTS)
    for path, body in good:
        yield "POST", path, json.dumps(body).encode(), 200
    for path in ENDPOINTS:
        for body in (b"\xff", b"{", b'{"model": 1}', b"[" * 100, rb'{"a": "\N\x"}'):
            yield "POST", path, body, 400
    for path in CHAT_PATHS:
        yield "POST", path, json.dumps(request_for(path, "\ud800")).encode(), 400
    refused = request_for(CHAT, chat_template_kwargs={"refuse": True})
    yield "POST", CHAT, json.dumps(refused).encode(), 400
    yield "HEAD", "/", b"", 200
    yield "OPTIONS", CHAT, b"", 200
    yield "GET", CHAT, b"", 405
    yield "DELETE", "/v1/responses/resp_1", b"", 404
    yield "GET", "/%ff%c3%a9?%ff=1", b"", 404


@pytest.mark.parametrize("way", ["http1-unix", "http2-tls"])
async def test_every_route_is_served_with_no_descriptor_left(
    tiny_model, tmp_path, monkeypatch, way
):
    monkeypatch.chdir(tmp_path)  # the full path may be too long for a socket
    (tmp_path / "tiny").symlink_to(tiny_model)
    others = save_encoder(tmp_path / "embedder"), save_encoder(tmp_path / "judge", labels=["score"])
    command = [*TRIOLET, "serve", "tiny", *others, "--chat-template", TEMPLATE]
    if way == "http2-tls":
        certificate = issue_certificate(tmp_path)
        command += ["--port", "0", "--ssl-certfile", certificate.certfile]
        command += ["--ssl-keyfile", certificate.keyfile]
    else:
        command += ["--uds", "socket"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    async with open_child(*command, cwd=tmp_path, env=environment) as child:
        await child.says("Serving")
        if way == "http2-tls":
            opening = open_http2(await child.address(), tls=certificate.client("h2"))
        else:
            opening = open_http1(Address(uds="socket"))
        async with opening as client:
            sockets_of = psutil.Process(child.process.pid).net_connections
            if way == "http1-unix":  # no handshake shows that it has been accepted
                assert await happens(
                    lambda: sum(s.laddr == "socket" for s in sockets_of("unix")) > 1
                )
            resource.prlimit(child.process.pid, resource.RLIMIT_NOFILE, (3, 3))
            for method, path, body, status in calls():
                call = await client.request(method, path, body, ODD_HEADERS)
                reply = await call.read()
                assert call.status == status, (path, reply, child.output)
                assert not re.search(b"open files|internal_error", reply), path
        child.process.terminate()
        assert await child.exit_status() == 0
        assert "Traceback" not in child.output


@pytest.mark.parametrize(("limit", "reserve"), [(300, 32), (40, 5)])
async def test_new_connections_leave_a_reserve_of_descriptors(limit, reserve):
    async with (
        open_child(*FAKE_TRIOLET, "serve", "fake", "--port=0", "--stall-timeout=3600") as child,
        contextlib.AsyncExitStack() as first,
        contextlib.AsyncExitStack() as rest,
    ):
        address, process = await child.address(), psutil.Process(child.process.pid)
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (limit, limit))
        clients = [await first.enter_async_context(open_http1(address)) for _ in range(limit)]
        late = await rest.enter_async_context(open_http1(address))
        await child.says("New connections are waiting")
        assert await status_of(clients[0], "/health") == 200
        # One more is held for an instant, at each try.
        assert await happens(lambda: process.num_fds() == limit - reserve)
        await first.aclose()
        assert await status_of(late, "/health") == 200
