"""Serving under a prefix."""

import pytest

from tests.support.fake import open_fake_engine
from tests.support.hosts import hosted
from tests.support.server import CHAT, Server, open_fake_server, say
from triolet.server.api.app import App
from triolet.server.api.options import ApiOptions

KEY = {"x-api-key": "k"}


@pytest.mark.parametrize("prefix", ["/team/llm", "/v1", "/page"])
async def test_routes_answer_whether_or_not_the_proxy_takes_the_prefix_off(prefix):
    body = {"messages": say(), "max_tokens": 1}
    async with open_fake_server(root_path=f"{prefix[1:]}/", api_key="k") as server:
        for sent in ("", prefix):
            assert (await server.post(sent + CHAT, body, KEY)).status == 200
            assert (await server.post(sent + CHAT, body)).status == 401
            assert (await server.get(sent + CHAT, KEY)).status == 405
            assert (await server.get(f"{sent}/v1/models/fake", KEY)).json["id"] == "fake"
            assert (await server.get(f"{sent}/health")).status == 200
            assert "text/html" in (await server.get(f"{sent}/")).headers["content-type"]
            described = (await server.get(f"{sent}/openapi.json", KEY)).json
            assert described["servers"] == [{"url": prefix}]
        moved = await server.get(f"{prefix}?a=1")
        assert (moved.status, moved.headers["location"]) == (307, f"{prefix}/?a=1")
        assert (await server.get(f"{prefix}x/health", KEY)).status == 404
        assert (await server.get(f"{prefix}/health/../v1/models")).status in (401, 404)


@pytest.mark.parametrize(("root_path", "seen"), [(None, "/llm"), ("/outer/llm", "/outer/llm")])
async def test_a_host_may_mount_it(root_path, seen):
    async with open_fake_engine() as engine:
        app = App(engine, ApiOptions(root_path=root_path))

        async def mounted(scope, receive, send):
            await app(scope | {"root_path": "/llm"}, receive, send)

        async with hosted(mounted) as hosting:
            server = Server(engine, app, hosting.address)
            assert (await server.get("/llm/openapi.json")).json["servers"] == [{"url": seen}]
            assert (await server.get("/llm")).headers["location"] == f"{seen}/"


@pytest.mark.parametrize("given", ["//evil", "http://a/b", "/a b", "/a/../b", "/a?b", "/a\n", 1])
def test_what_is_no_path_is_refused(given):
    with pytest.raises(ValueError, match="root_path must be"):
        ApiOptions(root_path=given)
