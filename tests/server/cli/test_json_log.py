"""`--log-format json`, in a process of its own."""

import json
import sys

from tests.support.fake_process import DIE
from tests.support.processes import open_child
from tests.support.server import COMPLETIONS, Server
from triolet.server.transport.listener import Address

NOISY = """
import sys, threading, warnings
from tests.support import fake_process as fake

def read_model(*given):
    assert "opentelemetry.sdk" not in sys.modules
    sys.stderr.stream.buffer.dropped += 1
    warnings.warn("a library warns")
    print("a library", "prints\\u2028", file=sys.stderr)
    (thread := threading.Thread(target=lambda: 1 / 0)).start()
    thread.join()
    return fake._read_model(*given)

fake.engine.read_model = read_model
fake.main()
"""


async def test_every_line_is_one_object(tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "model: fake\nlog-format: json\napi-key: [a, sesame]"
    )
    command = sys.executable, "-c", NOISY, "serve", "--config", config, "--port", "0"
    async with open_child(*command, "--log-level", "debug") as child:
        port = int((await child.says(r'"url": "http://127\.0\.0\.1:(\d+)"'))[1])
        server, key = Server(None, None, Address("127.0.0.1", port)), {"x-api-key": "sesame"}
        body = {"prompt": [5, 6], "max_tokens": 2, "n": 3, "request_id": 'a\n"b'}
        assert (await server.post(COMPLETIONS, body, key)).status == 200
        await server.post(COMPLETIONS, {"prompt": [DIE]}, key)
        assert await child.exit_status() == 1
    assert "sesame" not in child.output
    lines = [json.loads(line) for line in child.output.splitlines()]
    assert all({"time", "level", "logger", "message"} <= line.keys() for line in lines)
    request = next(line for line in lines if line["logger"] == "triolet.requests")
    wanted = {"label": 'a\n"b', "model": "fake", "status": 200, "completion_tokens": 6}
    assert {name: request[name] for name in wanted} == wanted
    first, last = map(int, request["sequences"].split("-"))
    assert request["sequence_count"] == last - first + 1 == 3
    assert isinstance(request["total_ms"], float)
    assert f"sequences={first}-{last} sequence_count=3 " in request["message"]
    by_logger = {line["logger"]: line["message"] for line in lines}
    assert "a library warns" in by_logger["py.warnings"]
    assert by_logger["stderr"] == "a library prints"
    assert "Lines dropped" in child.output
    tracebacks = "".join(line.get("exception", "") for line in lines)
    assert "ZeroDivisionError" in tracebacks
    assert "fell off the bus" in tracebacks
    assert lines[-1]["level"] == "ERROR"
