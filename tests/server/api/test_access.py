import logging

import pytest

import triolet
from tests.support.fake import open_fake_engine
from tests.support.hosts import hosted
from tests.support.server import CHAT, RESPONSES, Server, open_fake_server, say
from triolet.server.api.options import ApiOptions
from triolet.server.api.routes import ENDPOINTS

BODY = {"messages": say("my secret plan"), "max_tokens": 2}
PAGE = {"origin": "https://app.example"}


@pytest.mark.parametrize("from_environment", [False, True])
async def test_the_key_guards_everything_but_probes_and_metrics(from_environment, monkeypatch):
    if from_environment:
        monkeypatch.setenv("TRIOLET_API_KEY", "sesame")
    async with open_fake_server(api_key=None if from_environment else "sesame") as server:
        for path in (*ENDPOINTS, "/v1/models", "/openapi.json", "/nowhere", "/health/../tokenize"):
            for wrong in ({}, {"authorization": "Bearer sesam"}, {"x-api-key": "sesame!"}):
                assert (await server.post(path, BODY, wrong)).status == 401, path
        for right in ({"authorization": "bearer sesame"}, {"x-api-key": "sesame"}):
            assert (await server.post(CHAT, BODY, right)).status == 200
        for path in ("/health", "/ready", "/metrics"):
            assert (await server.get(path)).status == 200


@pytest.mark.parametrize("root_path", ["", "/llm"])
async def test_a_programs_own_routes_answer_and_need_the_key(root_path):
    async def own(**_):
        return {"own": True}

    async with open_fake_engine() as engine:
        app = triolet.create_app(engine, api_key="k", root_path=root_path)
        for rule in ("/page/admin", "/page/<name>", "/version", "/v1/embeddings", "/health"):
            app.get(rule)(own)
        async with hosted(app) as hosting:
            server, key = Server(engine, app, hosting.address), {"x-api-key": "k"}
            for path in ("/page/admin", "/page/7", "/version", "/v1/embeddings"):
                assert (await server.get(root_path + path)).status == 401, path
                assert (await server.get(root_path + path, key)).json == {"own": True}, path
            assert (await server.post("/v1/embeddings", {}, key)).status == 400
            assert (await server.get("/health")).json == {"status": "ok"}
            assert (await server.get(f"{root_path}/page/main.js")).status == 200


async def test_a_programs_views_may_have_the_names_of_newer_routes():
    async def _version():
        return {"own": True}

    async def _tokenizer_info():
        return {"own": True}

    async with open_fake_engine() as engine:
        app = triolet.create_app(engine)
        app.get("/version")(_version)
        app.get("/info")(_tokenizer_info)
        async with hosted(app) as hosting:
            for path in ("/version", "/info"):
                assert (await Server(engine, app, hosting.address).get(path)).json == {"own": True}


async def test_each_of_several_keys_opens_the_server_and_only_its_own_responses():
    one, two = {"authorization": "Bearer one"}, {"x-api-key": "two"}
    async with open_fake_server(api_key=["one", "two"]) as server:
        assert (await server.get("/v1/models", {"x-api-key": "o"})).status == 401
        for own, other in ((one, two), (two, one)):
            made = await server.post(RESPONSES, {"input": "Hi", "max_output_tokens": 1}, own)
            path = f"{RESPONSES}/{made.json['id']}"
            assert (await server.get(path, other)).status == 404
            assert (await server.get(path, dict.fromkeys(other, "Bearer no") | own)).status == 200


@pytest.mark.parametrize("keys", [[], "", ["one", ""], ["open sesame"], b"sesame", [["sesame"]]])
def test_bad_keys_are_refused_and_not_shown(keys):
    with pytest.raises(ValueError, match="api_key must be") as caught:
        ApiOptions(api_key=keys)
    assert "sesame" not in str(caught.value)


async def test_an_empty_key_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("TRIOLET_API_KEY", "")
    async with open_fake_engine() as engine:
        with pytest.raises(ValueError, match="TRIOLET_API_KEY"):
            triolet.create_app(engine)


async def test_only_listed_origins_may_call():
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
    async with open_fake_server(api_key="k", allowed_origins=PAGE["origin"]) as server:
        preflight = await server.post(CHAT, b"", PAGE | asking, method="OPTIONS")
        assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (204, "x-a")
        for key, status in (("k", 200), ("wrong", 401)):
            answer = await server.post(CHAT, BODY | {"stream": True}, PAGE | {"x-api-key": key})
            assert answer.status == status
            assert answer.headers["access-control-allow-origin"] == PAGE["origin"]
        for origin in ("https://app.example.evil", "http://app.example", "null"):
            answer = await server.post(CHAT, BODY, {"origin": origin, "x-api-key": "k"})
            assert answer.status == 403
            assert "access-control-allow-origin" not in answer.headers


async def test_with_no_list_only_the_servers_own_page_may_call():
    async with open_fake_server() as server:
        assert (await server.post(CHAT, BODY, PAGE)).status == 403
        assert (await server.post(CHAT, BODY, {"origin": "http://localhost"})).status == 200


async def test_the_log_has_a_line_for_each_request_and_nothing_that_a_client_must_not_put(caplog):
    caplog.set_level(logging.DEBUG, "triolet")
    forged = "x\r\nset-cookie: a=b\nINFO id=forged"
    async with open_fake_server(api_key="sesame") as server:
        key = {"x-api-key": "sesame"}
        answer = await server.post(CHAT, BODY | {"request_id": forged}, key)
        await server.post(CHAT, BODY | {"temperature": "my secret plan"}, key)
        await server.post("/a%0Ab", BODY, key)
        await server.settle()
    assert "set-cookie" not in answer.headers
    assert "secret" not in caplog.text
    assert "sesame" not in caplog.text
    assert not any("\n" in message or "\r" in message for message in caplog.messages)
    lines = [record.message for record in caplog.records if record.name == "triolet.requests"]
    assert len(lines) == 3
    wanted = (f"id={answer.json['id']}", "outcome=completed", "completion_tokens=2", "total_ms=")
    assert all(part in lines[0] for part in wanted)
    assert "admitted with" in caplog.text
    assert "released (length)" in caplog.text


async def test_metrics_count_what_happened_under_the_prefix():
    async with open_fake_server(metric_prefix="vllm:") as server:
        for _ in range(2):
            await server.post(CHAT, BODY)
        await server.post(CHAT, {})
        await server.settle()
        expected = {
            "generation_tokens_total": 4,
            "prefix_cache_hits_total": 32,
            "time_to_first_token_seconds_count": 2,
            "request_generation_tokens_sum": 4,
            "num_requests_running": 0,
            "kv_cache_usage_perc": 0,
        }
        assert {name: await server.metric(f"vllm:{name}") for name in expected} == expected
        assert await server.metric("vllm:request_success_total", finished_reason="length") == 2
        assert await server.metric("vllm:requests_ended_total", cause="rejected") == 1
