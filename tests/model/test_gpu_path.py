"""As much of the GPU's runner as a CPU can prove."""

import gc
import os
import weakref
from collections import deque
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import attrs
import pytest
import torch
import trio
from torch._subclasses import FakeTensorMode
from triton.runtime.interpreter import InterpretedFunction

import triolet
from tests.support.completions import complete
from tests.support.fake import FakeRunner, assert_idle, open_fake_engine
from tests.support.families import save_family
from tests.support.http1 import open_http1
from tests.support.oracle import (
    INTERPRETER,
    assert_matches_reference,
    assert_same_bits,
    complete_together,
    load_reference,
    random_prompts,
)
from tests.support.processes import TRIOLET, open_child
from triolet.kernels.cpu.backend import CpuKernels
from triolet.kernels.cpu.pool import Pool
from triolet.kernels.gpu import elementwise
from triolet.kernels.gpu.sampling import Sampler
from triolet.model.checkpoint.locate import find_checkpoint
from triolet.model.networks.transformer import Transformer
from triolet.model.options import ModelOptions
from triolet.model.runtime import backends, selfcheck, staging
from triolet.model.runtime.device_memory import GpuMemory
from triolet.model.runtime.interface import (
    Draws,
    SamplerSettings,
    Sharing,
    StepOutOfMemory,
    logit_bias,
)
from triolet.model.runtime.loader import Loader, open_runner
from triolet.model.runtime.sizing import GIB, GRAPH_RESERVE, Demand
from triolet.model.runtime.streams import CpuStream
from triolet.scheduler.batch import PLACEHOLDER, Batch, Span

SCORED = triolet.Sampling(max_tokens=40, seed=1, ignore_eos=True, logprobs=2)


@pytest.fixture
def padded_and_overlapped(monkeypatch):
    defaults = attrs.evolve(backends.GPU_DEFAULTS, sequences=24, batched_tokens=64)
    return lambda: monkeypatch.setattr(backends, "CPU_DEFAULTS", defaults)


@pytest.mark.parametrize("family", ["llama3", "qwen3_moe", "qwen3_5", "deepseek_v3"])
async def test_padded_overlapped_steps_give_the_bits_of_eager_ones(
    family, tmp_path, padded_and_overlapped
):
    folder, prompts = save_family(tmp_path, family), random_prompts(range(1, 60, 5))
    samplings = [attrs.evolve(SCORED, max_tokens=5 + 3 * index) for index in range(len(prompts))]
    async with triolet.open_engine(folder, device="cpu") as engine:
        eager = await complete_together(engine, prompts, samplings)
    padded_and_overlapped()
    async with triolet.open_engine(folder, device="cpu", kv_cache_tokens=400) as engine:
        padded = await complete_together(engine, prompts, samplings)
        assert engine.statistics().preemptions
        assert_idle(engine)
    assert [reply.logprobs for reply in padded] == [reply.logprobs for reply in eager]
    await assert_same_bits(folder, device="cpu")


class LateStream(CpuStream):
    """Runs each copy and kernel only when the host waits for it, as a busy device may."""

    def __init__(self):
        self.is_late, self.queue, self.ran = False, deque(), 0

    def launch(self, work):
        self.queue.append(work)
        if not self.is_late:
            self.run_until(self.ran + 1)

    def run_until(self, count):
        while self.ran < count:
            self.queue.popleft()()
            self.ran += 1

    def copy(self, target, source):
        self.launch(partial(target.copy_, source))

    def new_event(self):
        marks = [0]
        return SimpleNamespace(
            record=lambda: marks.append(self.ran + len(self.queue)),
            synchronize=lambda: self.run_until(marks[-1]),
        )


async def test_a_stream_that_delays_its_copies_exposes_no_race(
    tiny_model, padded_and_overlapped, monkeypatch
):
    prompts = random_prompts(range(1, 200, 17))
    edited = attrs.evolve(SCORED, repetition_penalty=1.2, logit_bias={5: 2}, prompt_logprobs=1)
    samplings = [attrs.evolve(edited, max_tokens=5 + 3 * index) for index in range(len(prompts))]
    async with triolet.open_engine(tiny_model, device="cpu") as engine:
        expected = await complete_together(engine, prompts, samplings)
    stream, run = LateStream(), Pool.run
    padded_and_overlapped()
    monkeypatch.setattr("triolet.model.runtime.runner.stream_of", lambda _: stream)
    monkeypatch.setattr(Pool, "run", lambda *arguments: stream.launch(partial(run, *arguments)))
    async with triolet.open_engine(tiny_model, device="cpu", kv_cache_tokens=400) as engine:
        stream.is_late = True
        late = await complete_together(engine, prompts, samplings)
        assert engine.statistics().preemptions
    assert [(r.logprobs, r.prompt_logprobs) for r in late] == [
        (r.logprobs, r.prompt_logprobs) for r in expected
    ]


async def test_the_command_serves_on_the_interpreter_and_matches_transformers(tiny_model):
    flags = "--kernels", "triton", "--device", "cpu", "--dtype", "float32", "--port", "0"
    flags += "--max-model-len", "32"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    (prompt,) = random_prompts([20])
    expected = load_reference(tiny_model).generate(torch.tensor([prompt]), max_new_tokens=4)
    async with (
        open_child(*TRIOLET, "serve", tiny_model, *flags, env=environment) as child,
        open_http1(await child.address()) as client,
    ):
        assert (await complete(client, prompt, max_tokens=4)).tokens[0] == expected[0, 20:].tolist()


async def test_a_ragged_batch_on_the_triton_kernels(tiny_model, quick_start):
    async with triolet.open_engine(tiny_model, max_num_batched_tokens=24, **INTERPRETER) as engine:
        reference = load_reference(tiny_model)
        await assert_matches_reference(engine, reference, random_prompts([2, 40, 5]), 3)


async def test_deterministic_gives_the_same_bits_in_company(tiny_model, quick_start, ordered_dot):
    prompts, sampling = random_prompts([37, 9]), attrs.evolve(SCORED, max_tokens=3)
    options = INTERPRETER | {"deterministic": True}
    async with triolet.open_engine(tiny_model, **options) as engine:
        alone = await engine.complete(prompts[0], sampling)
    async with triolet.open_engine(tiny_model, max_num_batched_tokens=18, **options) as engine:
        assert (await complete_together(engine, prompts, sampling))[0].logprobs == alone.logprobs


async def test_a_wrong_kernel_stops_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(selfcheck, "LENGTHS", (2,))
    folder = save_family(tmp_path, "mixtral")
    right = elementwise.activate
    monkeypatch.setattr(elementwise, "activate", lambda out, x, _: right(out, x, "gelu_tanh"))
    with pytest.raises(triolet.LoadError, match=r"activate differs from torch.*--kernels torch"):
        async with triolet.open_engine(folder, **INTERPRETER):
            pass


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3", "gemma4_moe", "gpt_oss"])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_start_checks_the_newer_operations(family, is_faulty, tmp_path, monkeypatch):
    """The CPU's kernels stand in for Triton's, whose interpreter would take a minute."""

    def forget(states):
        states *= 0.9

    def swap(routing):
        routing.experts.copy_(routing.experts.flip(1))

    operation, argument, spoil = {
        "qwen3_5_moe": ("delta_rule", -1, forget),
        "deepseek_v3": ("route", 0, swap),
        "gemma4_moe": ("add", 0, forget),
        "gpt_oss": ("attend", 0, forget),
    }[family]
    right = getattr(CpuKernels, operation)

    def faulty(kernels, *arguments):
        right(kernels, *arguments)
        spoil(arguments[argument])

    if is_faulty:
        monkeypatch.setattr(CpuKernels, operation, faulty)
    monkeypatch.setattr(Loader, "load", _check_and_stop)
    options = ModelOptions(device="cpu", dtype="float32", model_impl="native")
    checkpoint = find_checkpoint(str(save_family(tmp_path, family)), options)
    outcome = f"kernel {operation} (differs|chooses)" if is_faulty else "the check passed"
    with (
        pytest.raises(triolet.LoadError, match=outcome),
        open_runner(checkpoint, options, lambda: None),
    ):
        pass


def _check_and_stop(loader):
    loader.check_kernels(loader._trial_capacity())
    raise triolet.LoadError("the check passed")


def test_models_are_freed_without_the_collector(tiny_model, monkeypatch):
    """A card has no room for the trial model beside the real one, nor for a closed engine's."""
    models, options = weakref.WeakSet(), ModelOptions(**INTERPRETER)

    def remembered(*arguments):
        models.add(model := Transformer(*arguments))
        return model

    monkeypatch.setattr(selfcheck, "LENGTHS", (1,))
    monkeypatch.setattr("triolet.model.runtime.loader.Transformer", remembered)
    gc.disable()
    try:
        with open_runner(
            find_checkpoint(str(tiny_model), options), options, lambda: None
        ) as runner:
            assert list(models) == [runner.executor.model]
        assert not models
    finally:
        gc.enable()


async def test_a_wrong_replay_stops_the_start(tiny_model, padded_and_overlapped, monkeypatch):
    padded_and_overlapped()
    monkeypatch.setattr("triolet.kernels.cpu.backend.CpuKernels.capture", lambda *_: lambda: None)
    with pytest.raises(triolet.LoadError, match=r"graph differs.*--enforce-eager"):
        async with triolet.open_engine(tiny_model, device="cpu"):
            pass
    async with triolet.open_engine(tiny_model, device="cpu", enforce_eager=True) as engine:
        assert (await engine.complete("a", SCORED)).finish_reason == "length"


async def test_a_failed_capture_names_the_flag_that_avoids_it(
    tiny_model, padded_and_overlapped, monkeypatch
):
    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    padded_and_overlapped()
    monkeypatch.setattr("triolet.kernels.cpu.backend.CpuKernels.capture", refuse)
    with pytest.raises(triolet.LoadError, match=r"stream is capturing.*--enforce-eager"):
        async with triolet.open_engine(tiny_model, device="cpu"):
            pass


async def test_wrong_sampling_stops_the_start(tiny_model, monkeypatch):
    monkeypatch.setattr(selfcheck, "LENGTHS", (1,))
    right = Sampler.__call__

    def without_top_k(sampler, out, logits, plan, history):
        rows = plan.rows.copy()
        rows["top_k"] = 0
        right(sampler, out, logits, attrs.evolve(plan, rows=rows), history)

    monkeypatch.setattr(Sampler, "__call__", without_top_k)
    with pytest.raises(triolet.LoadError, match=r"sample differs from torch.*--kernels torch"):
        async with triolet.open_engine(tiny_model, **INTERPRETER):
            pass


def test_a_gpus_pool_is_no_larger_than_is_useful_and_leaves_room_for_the_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70 * GIB, 80 * GIB))

    def sizes(token_bytes, **options):
        memory = GpuMemory(torch.device("cuda"), ModelOptions(**options))
        demand = Demand(2048 * token_bytes, 256 * 2048 * token_bytes)
        return memory.pool_bytes(demand, free_before=79 * GIB)

    share = int(80 * GIB * ModelOptions().gpu_memory_utilization) - 9 * GIB - GRAPH_RESERVE
    assert sizes(256) == (2 * 256 * 2048 * 256, share)
    assert sizes(147456) == (share, share)
    assert sizes(147456, kv_cache_tokens=10**6)[1] == 70 * GIB - GRAPH_RESERVE


def test_several_models_split_one_share_of_the_card(monkeypatch):
    used, weights, demand = [0], [2 * GIB, 16 * GIB, 6 * GIB], Demand(GIB, 1000 * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80 * GIB - used[0], 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: used[0])
    monkeypatch.setattr(GpuMemory, "release_spare", lambda _: None)
    used[0], pools = weights.pop(0), []  # an encoder, which has no pool
    while weights:
        sharing = Sharing(2, len(weights), sum(weights[1:]))
        memory = GpuMemory(torch.device("cuda"), ModelOptions()).shared(sharing)
        before = memory.free()
        used[0] += weights.pop(0)
        pools.append(memory.pool_bytes(demand, before)[0])
        used[0] += pools[-1] + GRAPH_RESERVE
    assert pools[0] == pools[1]
    assert used[0] == 0.9 * 80 * GIB


def test_an_old_card_gets_the_torch_kernels_unless_triton_was_named(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    card = torch.device("cuda", 0)
    backend = backends._on_gpu(ModelOptions(), card, torch.bfloat16)
    assert (backend.is_triton, backend.defaults.pads, backend.kernels.dtype) == (
        False,
        False,
        torch.half,
    )
    assert backends._on_gpu(ModelOptions(), card, torch.half, True).kernels.dtype == torch.float32
    assert "Tesla V100 is older" in caplog.text
    with pytest.raises(triolet.LoadError, match="use --kernels torch"):
        backends._on_gpu(ModelOptions(kernels="triton"), card, torch.bfloat16)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2", "gpt2"])
def test_a_decode_step_reads_nothing_back_from_the_device(
    family, tmp_path, quick_start, monkeypatch
):
    """A fake tensor has no values, so any read of one raises."""
    options = ModelOptions(**INTERPRETER, quantization="int8")
    checkpoint = find_checkpoint(str(save_family(tmp_path, family)), options)
    filters = {"temperature": 1, "top_p": 0.9, "top_k": 5, "logit_bias": logit_bias({3: 1.0})}
    settings = SamplerSettings(repetition_penalty=2, logprobs=2, **filters)
    with open_runner(checkpoint, options, lambda: None) as runner:
        launches = []
        monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: launches.append(1))
        with FakeTensorMode(allow_non_fake_inputs=True):
            for start, token in enumerate([7, PLACEHOLDER]):
                runner.forward(Batch.of(Span(key, start, (token,), (key,), 1) for key in range(3)))
                runner.sample(Draws([settings] * 3))
            with pytest.raises(Exception, match=r"local_scalar|data-dependent|unbacked"):
                bool(runner.executor.model.logits.sum() > 0)
        assert len(launches) > 20


@pytest.mark.parametrize("sequences", [1, 3, 64, 100, 256, 8192])
def test_buckets_rise_to_exactly_the_most_sequences(sequences):
    buckets = staging.buckets_up_to(sequences)
    assert list(buckets) == sorted(set(buckets))
    assert (buckets[0], buckets[-1]) == (1, sequences)
    assert all(high - low <= max(16, low / 8) for low, high in pairwise(buckets))
    assert len(buckets) < 64


@pytest.mark.parametrize("overlaps", [False, True])
async def test_a_step_out_of_memory_fails_its_newest_request_and_the_rest_go_on(overlaps):
    def before_step(batch):
        if len(batch.spans) == 3 and batch.spans[0].start > 5:
            raise StepOutOfMemory

    outcomes, sampling = {}, triolet.Sampling(max_tokens=200, temperature=0)

    async def ask(engine, prompt):
        try:
            outcomes[prompt] = (await engine.complete(prompt, sampling)).text
        except triolet.GenerationError as error:
            outcomes[prompt] = error

    runner = FakeRunner(overlaps=overlaps, before_step=before_step, step_seconds=0.001)
    async with open_fake_engine(runner) as engine:
        async with trio.open_nursery() as nursery:
            for prompt in "abc":
                nursery.start_soon(ask, engine, prompt)
        (failed,) = [prompt for prompt in outcomes if not isinstance(outcomes[prompt], str)]
        assert "ran out of memory" in str(outcomes.pop(failed))
        for prompt, text in outcomes.items():
            assert text == (await engine.complete(prompt, sampling)).text
        assert_idle(engine)
