import json
import random
from functools import partial
from xml.etree import ElementTree

import pytest
import trio
from click.testing import CliRunner

import triolet
from tests.support.encoders import save_encoder
from tests.support.fake import FakeRunner, open_fake_engine, script
from tests.support.server import open_fake_server, open_server
from triolet.scheduler.batch import FAILED
from triolet.server.bench.prompt_files import read_prompts
from triolet.server.bench.results import Percentiles, summarise
from triolet.server.bench.rounds import BenchedServer, Round, Timing
from triolet.server.bench.workloads import Call, Workload, draw_calls, parse_workload
from triolet.server.cli.main import main


async def bench(*arguments):
    command = ["bench", "--vocab-size", "256", *map(str, arguments)]
    return await trio.to_thread.run_sync(partial(CliRunner().invoke, main, command))


async def test_two_servers_give_a_table_json_and_a_chart(tmp_path):
    async with open_fake_server() as one, open_fake_server() as other:
        result = await bench(
            *(f"a<b={one.address.url}", f"{other.address.url}/v1/", "--rounds", 2),
            *("-w", "prefill", "-w", "clients=3,requests=5,shared=32,input=4,output=6"),
            *("--json", tmp_path / "all.json", "--chart", tmp_path / "all.svg"),
        )
        assert result.exit_code == 0, result.output
        for server in (one, other):
            warm_up, statistics = 2 * 8, server.engine.statistics()
            assert statistics.generated_tokens == warm_up + 2 * (1 + 5 * 6)
            assert statistics.cached_prompt_tokens == 2 * 4 * 32
    figures = json.loads((tmp_path / "all.json").read_text())
    assert [entry["completed"] for entry in figures] == [2, 2, 10, 10]
    assert [entry["inter_token_ms"] is None for entry in figures] == [True, True, False, False]
    for entry, line in zip(figures, result.output.splitlines()[2:], strict=True):
        assert f"| {entry['tokens_per_second']:.1f} " in line
    labels = [node.text for node in ElementTree.parse(tmp_path / "all.svg").iter()]
    assert labels.count("a<b") == 2


async def test_each_workload_goes_to_the_model_that_can_do_it(tmp_path):
    async with (
        triolet.open_engine(save_encoder(tmp_path)) as embedder,
        open_fake_engine() as chat,
        open_server([embedder, chat]) as server,
    ):
        workloads = "-w", "clients=2,requests=5,texts=3,input=9", "-w", "output=4"
        result = await bench(server.address.url, *workloads, "--json", tmp_path / "all.json")
        assert result.exit_code == 0, result.output
        labels = {"finished_reason": "stop", "model_name": embedder.model_name}
        assert await server.metric("triolet_request_success_total", **labels) == 8 * 4 + 3 * 15
    embedding, generating = json.loads((tmp_path / "all.json").read_text())
    assert f"| {embedding['texts_per_second']:.1f} texts" in result.output
    assert generating["texts_per_second"] is None


async def test_aborted_requests_really_disconnect():
    async with open_fake_server(FakeRunner(step_seconds=0.002)) as server:
        workload = "clients=10,output=400"
        result = await bench(server.address.url, "-w", workload, "--rounds", 1, "--abort-rate", 0.3)
        assert "3 of 10" in result.output
        await server.settle()
        assert await server.ended("disconnected") == 3


async def test_a_server_that_refuses_or_fails_gives_no_figure():
    async with open_fake_server(api_key="secret") as server:
        refused = await bench(server.address.url, "-w", "single")
        bare = await bench(server.address.url, "-w", "adapters=2", "--api-key", "secret")
        too_long = await bench(server.address.url, "-w", "input=5000", "--api-key", "secret")
    gone = await bench(server.address.url)
    failing = FakeRunner(lambda prompt, generated, key: FAILED if generated else 97)
    async with open_fake_server(failing) as server:
        failed = await bench(server.address.url)
    causes = "answered 401", "lists 0 adapters", "answered 400", "cannot talk to", "not finite"
    for result, cause in zip((refused, bare, too_long, gone, failed), causes, strict=True):
        assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
        assert cause in result.output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["127.0.0.1:1"], "begins with http://"),
        (["http://127.0.0.1:1", "http://127.0.0.1:1/"], "same name"),
        (["http://127.0.0.1:1", "-w", "singel"], "'singel' is no workload"),
        (["http://127.0.0.1:1", "-w", "clients=0"], "clients must be a whole number from 1"),
        (["http://127.0.0.1:1", "-w", "input=0-5"], "input must be a whole number from 1"),
        (["http://127.0.0.1:1", "-w", "rate=nan"], "rate must be a number above 0"),
        (["http://127.0.0.1:1", "-w", "prompts=README.md"], "README.md, line 1 is not JSON"),
        (["http://127.0.0.1:1", "-w", "prompts=x,input=4"], "input cannot go with prompts"),
        (["http://127.0.0.1:1", "--sampling", '{"n": 2}'], "n is set by the workload"),
        (["http://127.0.0.1:1", "--sampling", '{"max_completion_tokens": 2}'], "is set by the"),
        (["http://127.0.0.1:1", "--sampling", "temperature=1"], "must be a JSON object"),
        (["http://127.0.0.1:1", "-w", "prompts=~no-such-user/p"], "cannot read ~no-such-user/p"),
        (["http://127.0.0.1:1", "--json", "no/such/folder.json"], "cannot create"),
    ],
)
async def test_a_wrong_argument_is_named(arguments, cause):
    result = await bench(*arguments)
    assert result.exit_code == 2
    assert cause in result.output


def test_the_figures_of_known_timings():
    whole, cut = Call([1] * 30, 3, None), Call([1] * 30, 3, 1)
    timings = Timing(whole, (0.25, 0.5, 1.0)), Timing(cut, (2.0,))
    rounds = [Round(seconds, timings) for seconds in (1, 6, 2)]
    result = summarise("s", Workload("w", shared=10, input=20, output=3), rounds)
    assert (result.tokens_per_second, result.completed, result.aborted) == (1.5, 3, 3)
    assert result.first_token_ms == Percentiles(250, 2000, 2000)
    assert result.inter_token_ms == Percentiles(250, 500, 500)
    reading = summarise("s", Workload("w", shared=10, input=20, output=1), rounds)
    assert reading.tokens_per_second == 15


def test_a_round_shares_its_prefix_and_nothing_more():
    calls = draw_calls(parse_workload("agents"), random.Random(0), 30_000, 0)
    assert len({tuple(call.prompt[:512]) for call in calls}) == 1
    assert len({tuple(call.prompt[512:]) for call in calls}) == 16
    assert {len(call.prompt) for call in calls} == {544}


def test_lengths_fill_their_ranges_and_arrivals_keep_the_rate():
    workload = parse_workload("requests=2000,input=3-6,output=1-2,rate=5e1")
    calls = draw_calls(workload, random.Random(0), 30_000, 0)
    assert {len(call.prompt) for call in calls} == {3, 4, 5, 6}
    assert {call.output for call in calls} == {1, 2}
    assert (workload.clients, workload.counts_input) == (2000, False)
    assert calls[-1].arrival == pytest.approx(40, rel=0.1)


async def test_real_prompts_end_by_themselves_and_take_the_sampling(tmp_path):
    lines = [{"prompt": "Hello"}, {"body": {"messages": [{"role": "user", "content": "Hi"}]}}]
    (file := tmp_path / "p.jsonl").write_text("\n\n".join(map(json.dumps, lines)))
    keys = []

    def model(prompt, generated, key):
        keys.append(key)
        return script("Yes")(prompt, generated)

    async with open_fake_server(FakeRunner(model)) as server:
        flags = "--sampling", '{"temperature": 1}', "--rounds", 1, "--json", tmp_path / "all.json"
        result = await bench(server.address.url, "-w", f"prompts={file},rate=1000", *flags)
        assert result.exit_code == 0, result.output
        assert server.engine.statistics().generated_tokens == 2 * 8 + 2 * 4
    assert all(keys)
    assert json.loads((tmp_path / "all.json").read_text())[0]["completed"] == 2


async def test_two_names_of_one_server_get_the_same_lengths_and_no_cached_prompt(tmp_path):
    workload = "clients=2,requests=6,shared=0,input=40-90,output=2-9,rate=1000.0,texts=0,adapters=0"
    lengths = []

    def model(prompt, generated, key):
        lengths.extend([] if generated else [len(prompt)])
        return ord("a")

    async with open_fake_server(FakeRunner(model)) as server:
        names = (f"{name}={server.address.url}" for name in "ab")
        result = await bench(*names, "-w", workload, "--rounds", 1, "--chart", tmp_path / "c.svg")
        assert result.exit_code == 0, result.output
        assert server.engine.statistics().cached_prompt_tokens == 0
    assert sorted(lengths[-12:-6]) == sorted(lengths[-6:])
    assert int(ElementTree.parse(tmp_path / "c.svg").getroot().get("width")) > 8 * len(workload)


async def test_a_real_reply_that_ends_before_its_abort_is_completed(tmp_path):
    (file := tmp_path / "p.jsonl").write_text('{"prompt": "Hello"}')
    async with open_fake_server(FakeRunner(script("Yes"))) as server:
        benched = BenchedServer(server.address.url, "fake", None)
        call = Call([], 100, abort_after=40, given=read_prompts(str(file))[0])
        result = summarise("s", Workload("w"), [await benched.run([call], clients=1)])
    assert (result.completed, result.aborted) == (1, 0)
