"""From a checkpoint and options to a runner that is ready for its first step."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from triolet.kernels.interface import BLOCK_SIZE, Kernels
from triolet.kernels.plain import PlainKernels
from triolet.model import host, sizing
from triolet.model.checkpoint import Checkpoint
from triolet.model.errors import LoadError
from triolet.model.options import ModelOptions
from triolet.model.parameters import ParameterReader
from triolet.model.runner import ModelRunner
from triolet.model.step import Capacity, LogitRow, Runner, SamplerSettings
from triolet.model.transformer import Transformer
from triolet.model.weights import DummyTensors, StoredTensors, TensorSource
from triolet.scheduler.batch import Batch, Limits, Span

logger = logging.getLogger("triolet.model")

CPU_SEQUENCES, CPU_BATCHED_TOKENS = 64, 512
CPU_STEP_SECONDS = 0.15
CPU_DRAFT_ROWS = 12  # up to about here, a step's time is that of reading the weights
FEWEST_LOGIT_ROWS = 64  # so that scoring a prompt is not slowed by a small --max-num-seqs


@contextmanager
def open_runner(
    checkpoint: Checkpoint, options: ModelOptions, check_stop: Callable[[], None]
) -> Iterator[Runner]:
    with _open_kernels(options) as kernels:
        runner = _load(checkpoint, options, kernels, check_stop)
        check_stop()
        _warm_up(runner)
        yield runner


@contextmanager
def _open_kernels(options: ModelOptions) -> Iterator[Kernels[Any, Any]]:
    if options.device not in ("auto", "cpu") or options.kernels == "triton":
        raise LoadError("only --device cpu is supported, with the cpu or torch kernels")
    if options.kernels != "torch":
        from triolet.kernels.cpu.backend import open_cpu_kernels
        from triolet.kernels.cpu.target import TARGET

        if TARGET.supported:
            with open_cpu_kernels(host.compute_threads()) as kernels:
                yield kernels
            return
        if options.kernels == "cpu":
            raise LoadError("--kernels cpu needs AVX2, FMA and F16C, which this processor lacks")
        logger.warning("This processor lacks AVX2, so the slower torch kernels are used.")
    yield PlainKernels(torch.device("cpu"), torch.float32)


def _load(
    checkpoint: Checkpoint,
    options: ModelOptions,
    kernels: Kernels[Any, Any],
    check_stop: Callable[[], None],
) -> ModelRunner:
    shape = checkpoint.architecture
    context = sizing.wanted_context(shape, options)
    sequences = options.max_num_seqs or CPU_SEQUENCES
    rows = options.max_num_batched_tokens or max(CPU_BATCHED_TOKENS, sequences)
    sequences = min(sequences, rows)  # each running sequence has a row in every step
    logit_rows = max(sequences, FEWEST_LOGIT_ROWS)

    source = _open_source(checkpoint, options)
    # Arithmetic is float32 anyway, so widening stored weights would only slow reading them.
    dtype = None if options.dtype in ("auto", "float32") else getattr(torch, options.dtype)
    weight_size = 17 / 16 if options.quantization else (dtype or source.dtype).itemsize
    weight_size = 4 if isinstance(kernels, PlainKernels) else weight_size
    if (needed := int(shape.parameters * weight_size)) > (available := host.available_memory()):
        raise LoadError(
            f"too little memory: the weights need {sizing.in_gib(needed)} "
            f"and {sizing.in_gib(available)} is available"
        )
    reader = ParameterReader(shape, source, kernels, dtype, options.quantization)
    parameters = reader.read(context, check_stop)
    model = Transformer(shape, parameters, kernels, rows, logit_rows)

    fits_half = options.dtype != "float32" and parameters.kv_bound < torch.finfo(torch.float16).max
    kv_dtype = torch.float16 if fits_half else torch.float32
    token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_size * kv_dtype.itemsize
    available = host.available_memory()
    most_useful = sequences * -(-context // BLOCK_SIZE) * BLOCK_SIZE * token_bytes
    default_bytes = min(most_useful, sizing.default_cpu_pool(available, context * token_bytes))
    blocks, context = sizing.fit_pool(options, context, token_bytes, default_bytes, available)
    logger.info(
        "Weights take %s. The KV pool holds %d tokens in %s; the context is %d.",
        sizing.in_gib(needed),
        blocks * BLOCK_SIZE,
        sizing.in_gib(blocks * BLOCK_SIZE * token_bytes),
        context,
    )
    draft_rows = CPU_DRAFT_ROWS if options.speculative == "ngram" else 0
    capacity = Capacity(
        limits=Limits(blocks, BLOCK_SIZE, sequences, logit_rows, draft_rows),
        vocab_size=shape.vocab_size,
        max_model_len=context,
        max_num_batched_tokens=rows,
        step_seconds=CPU_STEP_SECONDS,
    )
    return ModelRunner(model, model.new_caches(blocks, kv_dtype), capacity)


def _open_source(checkpoint: Checkpoint, options: ModelOptions) -> TensorSource:
    if options.load_format == "dummy":
        named = checkpoint.architecture.config.dtype
        return DummyTensors(named if isinstance(named, torch.dtype) else torch.bfloat16)
    return StoredTensors(checkpoint.folder)


def _warm_up(runner: Runner) -> None:
    """One step compiles every kernel that this model uses, so that no request waits for that."""
    runner.forward(Batch(0, (Span(0, 0, (0,), (0,), 1),)))
    runner.sample([LogitRow(SamplerSettings(prompt_length=1), (0,), 1)])()
