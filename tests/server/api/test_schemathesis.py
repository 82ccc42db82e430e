"""Schemathesis sends requests made from /openapi.json, and checks the replies against it.

TRIOLET_SCHEMATHESIS_EXAMPLES=200 makes a long run: that many for each operation, a new seed, and
every boundary value of every field as well.
"""

import json
import logging
import os
import sys
from collections import Counter
from urllib.parse import urlsplit

import trio

import triolet
from tests.support.encoders import save_encoder
from tests.support.fake import assert_idle
from tests.support.processes import ROOT
from tests.support.server import open_server
from triolet.server.api.routes import ENDPOINTS

EXAMPLES = os.environ.get("TRIOLET_SCHEMATHESIS_EXAMPLES")
LONG = [f"--max-examples={EXAMPLES}", "--continue-on-failure"]
SHORT = ["--max-examples=5", "--seed=1", "--phases=examples,fuzzing", "--no-shrink"]
LEFT_OUT = [
    # A schema cannot know the models' names, their vocabularies, or which fields conflict.
    "positive_data_acceptance",
    # The server does not look at a value that it has no use for, as at `tools` beside a `prompt`.
    "negative_data_rejection",
]


async def test_schemathesis_finds_nothing(tiny_model, tmp_path, caplog):
    embedder = save_encoder(tmp_path / "embedder")
    reranker = save_encoder(tmp_path / "reranker", labels=["score"])
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "SCHEMATHESIS_HOOKS": "tests.support.schemathesis_hooks",
        "no_proxy": "127.0.0.1",
    }
    async with (
        triolet.open_engine(tiny_model, max_model_len=768) as first,
        triolet.open_engine(embedder) as second,
        triolet.open_engine(reranker) as third,
        open_server([first, second, third], api_key="key") as server,
    ):
        command = [sys.executable, "-m", "schemathesis.cli", "run", *(LONG if EXAMPLES else SHORT)]
        command += [f"http://127.0.0.1:{server.address.port}/openapi.json", "--max-redirects=0"]
        command += ["--header=Authorization: Bearer key", "--generation-database=none"]
        command += ["--checks=all", f"--exclude-checks={','.join(LEFT_OUT)}"]
        command += ["--suppress-health-check=all", "--report-har-path=calls.har"]
        run = await trio.run_process(
            command, cwd=tmp_path, env=environment, capture_stdout=True, check=False
        )
        await server.app.server_state.wait_until_idle()
        for engine in (first, second, third):
            assert_idle(engine)
    print(run.stdout.decode())
    calls = json.loads((tmp_path / "calls.har").read_text())["log"]["entries"]
    print("Statuses:", dict(Counter(call["response"]["status"] for call in calls)))
    served = Counter(
        urlsplit(call["request"]["url"]).path for call in calls if call["response"]["status"] == 200
    )
    print("Served:", {path: served[path] for path in ENDPOINTS})
    assert run.returncode == 0
    assert served.keys() >= ENDPOINTS.keys()  # each example, at least
    # A failure after a stream's status line is an event, which the description allows.
    assert [each.getMessage() for each in caplog.records if each.levelno >= logging.ERROR] == []
