"""LoRA adapters over HTTP."""

import pytest

import triolet
from tests.support.adapters import save_adapter
from tests.support.server import COMPLETIONS, open_server
from triolet.server.api.metrics import ServerMetrics
from triolet.server.api.models import Models
from triolet.server.engine.engine import core_of

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


async def test_model_chooses_an_adapter_and_all_count_as_one_engine(tiny_model, tmp_path):
    save_adapter(tmp_path, tiny_model)
    options = {"served_model_name": "base", "lora_modules": {"tuned": tmp_path}}
    body = {"prompt": [*range(40)], "max_tokens": 3, "temperature": 0, "logprobs": 0}
    async with triolet.open_engine(tiny_model, **options) as engine, open_server(engine) as server:
        cards = (await server.get("/v1/models")).json["data"]
        assert [(c["id"], c["parent"]) for c in cards] == [("base", None), ("tuned", "base")]
        scores = []
        for chosen in ({}, {"model": "base"}, {"model": "tuned"}):
            reply = (await server.post(COMPLETIONS, body | chosen)).json
            assert reply["model"] == chosen.get("model", "base")
            scores.append(reply["choices"][0]["logprobs"]["token_logprobs"])
        assert scores[0] == scores[1] != scores[2]
        missing = await server.post(COMPLETIONS, body | {"model": "other"})
        assert missing.status == 404
        assert "tuned" in missing.error["message"]
        await server.settle()
        assert await server.ended("completed") >= 3
        assert await server.metric("triolet_prefix_cache_hits_total", model_name="base") == 32
        # As under `triolet serve ADAPTER`, where the adapter is the default.
        (metrics,) = ServerMetrics(Models([core_of(engine).variants["tuned"]]), "x").of.values()
        assert metrics._core.name == "base"
