"""From an encoder's checkpoint to a runner that is ready for its first step."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch

from triolet.kernels.interface import BLOCK_SIZE, Kernels
from triolet.model.checkpoint.encoder_module_reader import pack_linear_layers, read_encoder_module
from triolet.model.checkpoint.encoder_reader import EncoderReader, pack_matrix
from triolet.model.checkpoint.head_reader import HeadReader
from triolet.model.checkpoint.tensors import PackedSource, StoredTensors, TensorSource
from triolet.model.errors import LoadError, one_line
from triolet.model.networks.encoders.architecture import EncoderArchitecture
from triolet.model.networks.encoders.choice import EncoderDescription
from triolet.model.networks.encoders.module import EncoderModuleDescription, ModuleEncoder
from triolet.model.networks.encoders.network import EncoderNetwork
from triolet.model.networks.fallback.description import cannot_run
from triolet.model.networks.pipeline import Pipeline
from triolet.model.networks.step import Step
from triolet.model.options import ModelOptions
from triolet.model.runtime import selfcheck, sizing
from triolet.model.runtime.backends import Backend
from triolet.model.runtime.encoder_runner import EncoderRunner, blocks_for
from triolet.model.runtime.interface import Capacity, Draws, StepOutOfMemory, Vectors
from triolet.model.runtime.staging import Replay, buckets_up_to
from triolet.model.runtime.text_staging import TextStager
from triolet.model.runtime.vectors import VectorOutput
from triolet.scheduler.batch import Batch, Job, Limits, TextStep

logger = logging.getLogger("triolet.model")

TEXTS, FEWEST_ROWS = 256, 2048  # of a step, by default
TEXT_SLOTS = 4
TRIAL_LENGTHS = (150, 17, 3)


@attrs.frozen
class EncoderLoader:
    arch: EncoderDescription
    pipeline: Pipeline
    folder: Path
    source: TensorSource
    options: ModelOptions
    backend: Backend
    check_stop: Callable[[], None]

    def plan(self) -> Capacity:
        """Makes every check that needs no weights."""
        arch, options, defaults = self.arch, self.options, self.backend.defaults
        if (options.max_model_len or 0) > arch.max_positions:
            cause = f"--max-model-len {options.max_model_len} exceeds the model's"
            raise LoadError(f"{cause} {arch.max_positions}")
        if options.kv_cache_tokens is not None or options.kv_cache_dtype != "auto":
            raise LoadError("an encoder keeps no KV: leave out --kv-cache-tokens and -dtype")
        has_blocks = isinstance(self.source, PackedSource) and self.source.is_quantized
        if has_blocks and options.quantization is not None:
            raise LoadError("--quantization cannot apply: the file is quantized already")
        stored = sizing.weight_dtype(options) or self.source.dtype
        needed = self.backend.weight_bytes(arch, stored, options.quantization)
        sizing.check_weights_fit(needed, self.backend.memory.free())
        length = options.max_model_len or min(arch.max_positions, self.pipeline.max_length or 2**30)
        rows = options.max_num_batched_tokens or max(defaults.batched_tokens, FEWEST_ROWS)
        rows, is_native = max(rows, length), isinstance(arch, EncoderArchitecture)
        texts = options.max_num_seqs or TEXTS * (1 + defaults.overlaps)
        slots = TEXT_SLOTS if is_native and defaults.step_seconds else 0
        limits = Limits(
            blocks_for(rows, texts, slots, length),
            BLOCK_SIZE,
            texts,
            max_logit_rows=texts,
            attention_cost=arch.attention_cost,
            encoder_passes=len(arch.layers) + 1 if isinstance(arch, EncoderArchitecture) else 1,
            num_text_slots=slots,
        )
        return Capacity(
            limits=limits,
            vocab_size=arch.vocab_size,
            max_model_len=length,
            max_num_batched_tokens=rows,
            overlaps=defaults.overlaps,
            step_seconds=defaults.step_seconds,
            vector_size=self.pipeline.width_from(arch.hidden_size),
            generates=False,
        )

    def load(self) -> EncoderRunner:
        capacity, backend = self.plan(), self.backend
        if isinstance(self.arch, EncoderModuleDescription):
            return self._load_module(self.arch, capacity)
        logger.info(
            "Triolet's own encoder runs this model, on up to %d tokens.", capacity.max_model_len
        )
        if backend.is_triton:
            self.check_kernels(self.arch, capacity)
        reader = self._reader(self.arch, backend.kernels)
        build = partial(
            self._runner, reader.read_all(self.check_stop), backend.kernels, reader.root
        )
        replay: Replay = "exact"
        if backend.defaults.pads:
            replay = "off" if self.options.enforce_eager else "padded"
        expected = _try(build(capacity, "off"), TRIAL_LENGTHS) if replay == "padded" else None
        runner = build(capacity, replay)
        self._warm_up(runner)
        if expected is not None and not self._is_close(_try(runner, TRIAL_LENGTHS), expected):
            raise LoadError("a CUDA graph differs from the eager step; --enforce-eager avoids it")
        return runner

    def check_kernels(self, arch: EncoderArchitecture, capacity: Capacity) -> None:
        """The first two layers, with their real weights, and the head."""
        kernels: Any = selfcheck.Shadowed(self.backend.kernels)
        reader = self._reader(arch, kernels)
        network = reader.read(range(min(2, len(arch.layers))), self.check_stop)
        try:
            _try(self._runner(network, kernels, reader.root, capacity, "off"), TRIAL_LENGTHS)
        except (LoadError, StepOutOfMemory):
            raise
        except Exception as error:  # Triton needs a C compiler, and a driver that is new enough
            cause = f"the Triton kernels cannot run here: {one_line(error)[:300]}"
            raise LoadError(f"{cause}; --kernels torch avoids them") from error

    def _warm_up(self, runner: EncoderRunner) -> None:
        """Triton compiles for each choice of tiles. Elsewhere one step uses every kernel."""
        capacity, compiles = runner.capacity, self.backend.is_gpu and self.backend.is_triton
        longest = capacity.max_model_len
        for rows in reversed(buckets_up_to(capacity.max_num_batched_tokens)) if compiles else [1]:
            self.check_stop()
            _try(runner, [min(longest, rows - start) for start in range(0, rows, longest)])

    def _load_module(self, arch: EncoderModuleDescription, capacity: Capacity) -> EncoderRunner:
        kernels, options, why = self.backend.kernels, self.options, arch.native_refusal
        logger.info(
            "transformers' %s runs this model, with Triolet's matmuls%s, on up to %d tokens. "
            "It takes one text at a time, and cannot stop in the middle of one.",
            arch.module_class.__name__,
            f" (natively, {why})" if why else "",
            capacity.max_model_len,
        )
        folder = self.folder if isinstance(self.source, StoredTensors) else None
        pack = partial(
            pack_matrix,
            kernels,
            bias=None,
            dtype=sizing.weight_dtype(options),
            quantization=options.quantization,
        )
        try:
            module = read_encoder_module(arch, folder, kernels)
            runner = self._runner(ModuleEncoder(module, arch), kernels, "", capacity, "off")
            # One token too: what the module cannot take must show now, and not in a client's step.
            expected = _try(runner, lengths := (17, 3, 1))
            pack_linear_layers(module, kernels, pack, self.check_stop)
            is_rounded = options.quantization or sizing.weight_dtype(options)
            if not self._is_close(_try(runner, lengths), expected) and not is_rounded:
                raise LoadError("its result changes with our matmuls")
        except (StepOutOfMemory, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = LoadError(one_line(error)[:300])
            raise LoadError(cannot_run(arch.config.model_type, cause)) from error
        return runner

    def _is_close(self, vectors: Vectors, expected: Vectors) -> bool:
        allowed = 5 * selfcheck.TOLERANCE[self.backend.kernels.dtype]
        return bool(np.linalg.norm(vectors - expected) <= allowed * np.linalg.norm(expected))

    def _reader(self, arch: EncoderArchitecture, kernels: Kernels[Any, Any]) -> EncoderReader:
        options = self.options
        return EncoderReader(
            arch, self.source, kernels, sizing.weight_dtype(options), options.quantization
        )

    def _runner(
        self,
        network: EncoderNetwork,
        kernels: Kernels[Any, Any],
        root: str,
        capacity: Capacity,
        replay: Replay,
    ) -> EncoderRunner:
        arch, limits, rows = self.arch, capacity.limits, capacity.max_num_batched_tokens
        native = arch if isinstance(arch, EncoderArchitecture) else None
        stager = TextStager(
            pooling=self.pipeline.pooling,
            null_block=limits.num_blocks,
            table_positions=native.table_positions if native else 0,
            token_types=native.token_types
            if native
            else getattr(arch.config, "type_vocab_size", 0) or 1,
            padding_token=native.padding_token if native else None,
        )
        head = HeadReader(arch, self.source, self.folder, kernels, root).read(self.pipeline)
        output = VectorOutput(head, kernels, limits.max_logit_rows)
        step = Step(kernels, None, {}, rows, rows)
        return EncoderRunner(network, step, stager, output, capacity, replay)


def _try(runner: EncoderRunner, lengths: Sequence[int]) -> Vectors:
    """The vectors of made-up texts of these lengths, as far as one step may have them."""
    capacity, texts, left = runner.capacity, [], runner.capacity.max_num_batched_tokens
    for wanted in lengths[: capacity.limits.max_num_seqs]:
        if length := min(wanted, left, capacity.max_model_len):
            tokens = [(at + 1) * 7919 % capacity.vocab_size for at in range(length)]
            texts.append(TextStep(Job(tokens, 0)))
            left -= length
    runner.forward(Batch(logit_rows=(1,) * len(texts), texts=tuple(texts)))
    vectors = runner.sample(Draws([]))().vectors
    assert vectors is not None
    return vectors
