"""Tensor parallelism on Gloo: the right results, and no rank that lingers or dies unnoticed."""

import json
import os
import signal
import sys

import psutil
import pytest
import trio
from transformers import AutoTokenizer

import triolet
from tests.support.checkpoints import REAL_MODEL, save_tiny
from tests.support.completions import finish, start
from tests.support.families import save_family
from tests.support.founding import ENGINE_OPTIONS, SCENARIOS, run_scenario
from tests.support.hosts import happens
from tests.support.http1 import open_http1
from tests.support.namespaces import two_hosts
from tests.support.oracle import (
    assert_matches_reference,
    complete_together,
    load_reference,
    random_prompts,
)
from tests.support.packed import save_packed
from tests.support.processes import TRIOLET, open_child
from tests.support.server import open_server


def workers_of(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if "triolet.model.runtime.worker" in child.cmdline()]


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("ranks", "family", "format"),
    [
        (2, "gpt2", None),
        (4, "llama3", None),
        (2, "qwen3_moe", None),
        (2, "qwen3_5_moe", None),
        (2, "phi3", "awq"),
        (4, "mixtral", "gptq-act-order"),
    ],
)
async def test_ranks_match_transformers_with_the_same_bits_in_any_batch(
    ranks, family, format, tmp_path
):
    folder = save_family(tmp_path / "model", family)
    reference = load_reference(save_packed(folder, format) if format else folder)
    prompts, sampling = (
        random_prompts([45, 3, 17], 320),
        triolet.Sampling(max_tokens=5, seed=1, logprobs=1),
    )
    options = {"tensor_parallel_size": ranks, "max_num_batched_tokens": 29}
    async with triolet.open_engine(folder, **options) as engine:
        workers = workers_of()
        assert len(workers) == ranks - 1
        await assert_matches_reference(engine, reference, prompts)
        together = await complete_together(engine, prompts, sampling)
        assert (await engine.complete(prompts[1], sampling)).logprobs == together[1].logprobs
        for process in (psutil.Process(), *workers):
            listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1"}
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.real_model
async def test_two_ranks_on_a_real_model_whose_heads_they_share_unevenly():
    tokens = AutoTokenizer.from_pretrained(REAL_MODEL).encode("Two keepers share one light. " * 3)
    async with triolet.open_engine(
        REAL_MODEL, tensor_parallel_size=2, kv_cache_tokens=8192
    ) as engine:
        await assert_matches_reference(engine, load_reference(REAL_MODEL), [tokens, tokens[:2]])


async def test_the_founding_reports_at_two_ranks(tmp_path):
    folder = save_tiny(tmp_path, num_hidden_layers=1)
    async with (
        triolet.open_engine(folder, tensor_parallel_size=2, **ENGINE_OPTIONS) as engine,
        open_server(engine) as server,
    ):
        for scenario in SCENARIOS:
            await run_scenario(scenario, server.address)


async def test_a_rank_that_dies_while_loading_fails_the_start(tiny_model):
    async def kill_it():
        assert await happens(workers_of)
        workers_of()[0].kill()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(kill_it)
        with pytest.raises(triolet.LoadError, match="rank 1 exited with status -9"):
            async with triolet.open_engine(tiny_model, tensor_parallel_size=2):
                pass


async def test_a_rank_that_dies_while_idle_ends_the_engine(tiny_model):
    async def idle():
        async with triolet.open_engine(tiny_model, tensor_parallel_size=2):
            workers_of()[0].kill()
            await trio.sleep_forever()

    with pytest.raises(triolet.EngineError, match="rank"):
        await idle()


@pytest.mark.parametrize("fate", ["worker hangs", "first rank is killed"])
async def test_no_process_outlives_a_failure(fate, tiny_model):
    async with open_child(*TRIOLET, "serve", tiny_model, "--tp", "2", "--port", "0") as child:
        address = await child.address()
        (worker,) = workers_of(child.process.pid)
        if fate == "first rank is killed":
            child.process.kill()
        else:
            worker.send_signal(signal.SIGSTOP)
            async with open_http1(address) as client:
                call = await start(client, [1], stream=True)
                assert (await finish(call)).error == "engine_failed"
            assert await child.exit_status() == 1
            assert "stopped answering" in child.output.splitlines()[-1]
        assert await happens(lambda: is_gone(worker))


async def test_two_hosts_under_torchrun_serve_and_both_end_when_the_link_is_cut(tiny_model):
    body = {"prompt": [5, 6, 7], "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    async with triolet.open_engine(tiny_model) as engine:
        expected = await engine.complete(
            body["prompt"], triolet.Sampling(max_tokens=6, temperature=0)
        )

    def open_node(host, number):
        launch = "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"
        launch += f"--master-addr={first.address}", "--max-restarts=0", "--monitor-interval=0.1"
        serve = "-m", "triolet", "serve", tiny_model, "--tp", "2"
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire"}
        return open_child(*host.running(sys.executable, *launch, *serve), env=environment)

    with two_hosts() as (first, second):
        async with open_node(first, 0) as leader, open_node(second, 1) as follower:
            await leader.address()
            ranks = [psutil.Process(node.process.pid).children()[0] for node in (leader, follower)]
            try:
                url = "http://127.0.0.1:8000/v1/completions"
                ask = first.running("curl", "-s", "--noproxy", "*", url, "-d", json.dumps(body))
                reply = json.loads((await trio.run_process(ask, capture_stdout=True)).stdout)
                assert reply["choices"][0]["token_ids"] == list(expected.token_ids)
                second.unplug()
                assert b"engine_failed" in (await trio.run_process(ask, capture_stdout=True)).stdout
                assert await leader.exit_status() != 0
                await follower.says("stopped answering")
                assert await happens(lambda: all(map(is_gone, ranks)))
            finally:
                for rank in ranks:
                    if rank.is_running():
                        rank.kill()
