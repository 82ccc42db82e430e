"""From a checkpoint and options to a runner that is ready for its first step.

Every rank of a group runs all of this, trial steps included, so their collectives pair up.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import attrs
import torch

from triolet.kernels.interface import BLOCK_SIZE, Kernels
from triolet.model.checkpoint.adapter_files import AdapterFiles
from triolet.model.checkpoint.adapter_reader import AdapterReader, slot_size
from triolet.model.checkpoint.draft_files import draft_error, draft_options
from triolet.model.checkpoint.head_reader import HeadReader
from triolet.model.checkpoint.hub import plan_download
from triolet.model.checkpoint.locate import Checkpoint
from triolet.model.checkpoint.parameter_reader import ParameterReader
from triolet.model.checkpoint.tensors import DummyTensors, PackedSource, TensorSource
from triolet.model.checkpoint.tower_reader import why_unreadable
from triolet.model.errors import LoadError, one_line
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.encoders.choice import EncoderDescription
from triolet.model.networks.fallback.description import ModuleDescription
from triolet.model.networks.network import Network
from triolet.model.networks.shard import Shard
from triolet.model.networks.transformer import Transformer
from triolet.model.options import ModelOptions
from triolet.model.parallel.collectives import TensorParallelGroup
from triolet.model.parallel.membership import Membership
from triolet.model.runtime import machine, pools, selfcheck, sizing, warmup
from triolet.model.runtime.backends import Backend, open_backend
from triolet.model.runtime.encoder_loader import EncoderLoader
from triolet.model.runtime.encoder_runner import EncoderRunner
from triolet.model.runtime.executor import Executor
from triolet.model.runtime.interface import Capacity, Sharing, StepOutOfMemory
from triolet.model.runtime.module_loader import AttentionOnly, load_module
from triolet.model.runtime.pooling_runner import DecoderPooling, PoolingRunner, without_missing_head
from triolet.model.runtime.runner import ModelRunner
from triolet.model.runtime.staging import Replay
from triolet.model.runtime.tile_runner import TileRunner
from triolet.model.runtime.tower_loader import TowerLoader
from triolet.scheduler.batch import Limits

logger = logging.getLogger("triolet.model")

FEWEST_LOGIT_ROWS = 64  # so that scoring a prompt is not slowed by a small --max-num-seqs
MOST_DRAFT_MODEL_ROWS = 1024  # in a pass; each size of pass is another graph
NO_WAY_BACK = "this model's recurrent state cannot take back a wrong guess"
ALONE = Membership()
_SAVES_MEMORY = (
    "lower --max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization, "
    "or do without CUDA graphs: --enforce-eager"
)


def fetch_weights(
    checkpoint: Checkpoint, options: ModelOptions, member: Membership = ALONE
) -> None:
    """Downloads those that are missing, unless the model would be refused once they had come."""
    if checkpoint.hub_name is None or options.load_format == "dummy":
        return
    if (download := plan_download(checkpoint.hub_name, checkpoint.path)) is None:
        return
    # No stored type is smaller, so nothing is refused here that would have fitted.
    arch, source = checkpoint.architecture, DummyTensors(torch.bfloat16)
    with open_backend(options, member, arch, source.dtype) as backend:
        _loader(checkpoint, source, options, backend, lambda: None, member, download.size).plan()
    download.run()


@contextmanager
def open_runner(
    checkpoint: Checkpoint,
    options: ModelOptions,
    check_stop: Callable[[], None],
    member: Membership = ALONE,
    joined: Callable[[TensorParallelGroup], None] = lambda group: None,
    sharing: Sharing | None = None,
) -> Iterator[ModelRunner | EncoderRunner]:
    source = _open_source(checkpoint, options)
    stored = source.dtype
    if checkpoint.is_encoder and stored == torch.float32:
        stored = torch.float16  # on a GPU: bfloat16 would leave a vector only two good digits
    with ExitStack() as stack:
        backend = stack.enter_context(
            open_backend(options, member, checkpoint.architecture, stored)
        )
        if sharing is not None:
            backend = attrs.evolve(backend, memory=backend.memory.shared(sharing))
        device, group = backend.kernels.device, None
        if member.size > 1:
            in_order = backend.sums_ranks_in_order(options)
            group = stack.enter_context(
                closing(TensorParallelGroup(member, device, in_order, check_stop))
            )
            joined(group)
        stack.callback(backend.drop_captures)  # NCCL cannot close while a graph holds a collective
        size = None if options.load_format == "dummy" else checkpoint.weight_bytes()
        loader = _loader(checkpoint, source, options, backend, check_stop, member, size, group)
        try:
            runner = loader.load()
        except (torch.OutOfMemoryError, StepOutOfMemory) as error:
            cause = one_line(error.__cause__ or error)[:120]
            raise LoadError(f"too little GPU memory ({cause}); {_SAVES_MEMORY}") from error
        stack.callback(runner.close)
        machine.return_freed_memory()
        leader = runner if isinstance(runner, ModelRunner) and group and not member.rank else None
        if leader is not None:
            leader.announces = True
        yield runner
        if leader is not None:
            leader.executor.announce(None)


def _loader(
    checkpoint: Checkpoint,
    source: TensorSource,
    options: ModelOptions,
    backend: Backend,
    check_stop: Callable[[], None],
    member: Membership,
    size: int | None,
    group: TensorParallelGroup | None = None,
) -> "Loader | EncoderLoader":
    arch, pipeline, folder = checkpoint.architecture, checkpoint.pipeline, checkpoint.path
    if isinstance(arch, EncoderDescription):
        assert pipeline is not None
        return EncoderLoader(arch, pipeline, folder, source, options, backend, check_stop)
    loader = Loader(arch, source, options, backend, member, group, check_stop, size)
    loader = attrs.evolve(loader, adapters=checkpoint.adapters, draft=checkpoint.draft)
    if (tiler := checkpoint.tiler) is not None:
        assert isinstance(arch, Architecture)
        if (cause := why_unreadable(tiler.arch, source)) is None:
            vision = TowerLoader(tiler, arch, source, options, backend, check_stop)
            return attrs.evolve(loader, vision=vision)
        logger.warning("This model reads only text: %s.", cause)
    if pipeline is None:
        return loader
    assert isinstance(arch, Architecture)
    arch, generates = without_missing_head(arch, pipeline, source)
    pooling = DecoderPooling(pipeline, HeadReader(arch, source, folder, backend.kernels), generates)
    return attrs.evolve(loader, arch=arch, pooling=pooling)


def _open_source(checkpoint: Checkpoint, options: ModelOptions) -> TensorSource:
    if options.load_format == "dummy":
        named = checkpoint.architecture.config.dtype
        return DummyTensors(named if isinstance(named, torch.dtype) else torch.bfloat16)
    return checkpoint.tensors()


@attrs.frozen
class Loader:
    """Loads one rank: checks that the weights fit, reads them, sizes the KV pool and warms up."""

    arch: Architecture | ModuleDescription
    source: TensorSource
    options: ModelOptions
    backend: Backend
    member: Membership
    group: TensorParallelGroup | None
    check_stop: Callable[[], None]
    stored_bytes: int | None = None  # of the weights' files
    pooling: DecoderPooling | None = None
    vision: TowerLoader | None = None
    adapters: tuple[AdapterFiles, ...] = ()
    draft: Checkpoint | None = None

    @property
    def shard(self) -> Shard:
        assert isinstance(self.arch, Architecture)
        return Shard(self.arch, self.member.rank, self.member.size)

    def plan(self) -> tuple[Capacity, int, int]:
        """Makes every check that needs no weights. Gives a trial capacity, the memory that is
        free, and how much of that the weights need."""
        capacity, options = self._trial_capacity(), self.options
        if self.vision is not None:
            capacity = self.vision.with_limits(capacity)
        if options.kv_cache_tokens is not None:
            pools.check_context_fits(options, options.kv_cache_tokens // BLOCK_SIZE * BLOCK_SIZE)
        self.backend.memory.release_spare()
        free = self.backend.memory.free()
        return capacity, free, self._check_weights_fit(free)

    def load(self) -> ModelRunner:
        capacity, free_before, weights = self.plan()
        self._log_rounding()
        backend, memory = self.backend, self.backend.memory
        model, kv_bound = self._network(capacity)
        tiles = self._tiles(model, capacity)
        kv_dtype = self._kv_dtype(backend.kv_dtype(self.options, kv_bound))
        capacity = self._without_unsafe_drafts(pools.with_trial_pools(capacity, model))
        draft_block, draft_runner = self._read_draft(capacity)
        if backend.is_gpu:
            memory.release_spare()  # torch keeps all that it takes from here on: the peak
            warmup.run_largest_step(self._runner(model, capacity, kv_dtype, "off"))
        capacity = self._with_pools(model, capacity, kv_dtype, free_before, weights, draft_block)
        runner = self._warm_runner(model, capacity, kv_dtype)
        runner.tiles, runner.draft = tiles, draft_runner(capacity.limits.num_blocks)
        return runner

    def _warm_runner(self, model: Network, capacity: Capacity, dtype: torch.dtype) -> ModelRunner:
        replay: Replay = "exact"
        if isinstance(self.arch, ModuleDescription):
            replay = "off"
        elif self.backend.defaults.pads:
            replay = "off" if self.options.enforce_eager else "padded"
        runner = self._runner(model, capacity, dtype, replay, self.pooling)
        self._warm_up(runner, replay)
        return runner

    def _read_draft(self, served: Capacity) -> tuple[int, Callable[[int], ModelRunner | None]]:
        """The bytes that a draft model adds to a block, and its runner for so many blocks."""
        if self.draft is None:
            return 0, lambda _: None
        try:
            loader = self._draft_loader(self.draft, served)
            capacity, _, weights = loader.plan()
            model, kv_bound = loader._network(capacity)
            dtype = self.backend.kv_dtype(loader.options, kv_bound)
            each = pools.CacheBytes.of(model.cache_specs, dtype, context=0)  # so nothing slides
            if each.state:
                raise LoadError(NO_WAY_BACK)
        except LoadError as error:
            raise draft_error(self.options, str(error)) from error
        logger.info("The draft model's weights take %s.", sizing.in_gib(weights))

        def runner(blocks: int) -> ModelRunner:
            limits = attrs.evolve(capacity.limits, num_blocks=blocks)
            return loader._warm_runner(model, attrs.evolve(capacity, limits=limits), dtype)

        return each.block, runner

    def _draft_loader(self, draft: Checkpoint, served: Capacity) -> "Loader":
        arch, options = draft.architecture, draft_options(self.options)
        assert not isinstance(arch, EncoderDescription)
        source, kind = _open_source(draft, options), self.options.speculative_quantization
        as_is = arch.format or (isinstance(source, PackedSource) and source.is_quantized)
        as_is = as_is or not self.backend.keeps_packed
        options = attrs.evolve(
            options,
            quantization=None if as_is or kind == "none" else kind,
            max_model_len=min(served.max_model_len, arch.max_positions),
            max_num_seqs=min(served.limits.max_num_seqs, served.limits.max_draft_rows),
            max_num_batched_tokens=min(served.max_num_batched_tokens, MOST_DRAFT_MODEL_ROWS),
        )
        return Loader(arch, source, options, self.backend, ALONE, None, self.check_stop)

    def _tiles(self, model: Network, capacity: Capacity) -> TileRunner | None:
        if self.vision is None or self.member.rank:
            return None
        assert isinstance(model, Transformer)
        assert model.parameters.images is not None
        logger.info("It reads images too; --language-model-only leaves out the vision tower.")
        return self.vision.load(model.parameters.images, capacity)

    def _network(self, capacity: Capacity) -> tuple[Network, torch.Tensor]:
        """With its weights read, and a bound on its keys and values."""
        backend, logit_rows = self.backend, capacity.limits.max_logit_rows
        if isinstance(self.arch, ModuleDescription):
            dtype = sizing.weight_dtype(self.options)
            given = self.source, backend, self.options, dtype, logit_rows
            network = load_module(self.arch, *given, self.check_stop)
            if backend.is_triton:
                shadowed: Any = selfcheck.Shadowed(backend.kernels)
                self._run_trial(AttentionOnly(network, shadowed), capacity)
            return network, torch.tensor(torch.inf)
        logger.info("Triolet's own transformer runs this model.")
        if backend.is_triton:
            self.check_kernels(capacity)
        parameters = self._reader(backend.kernels, capacity).read_all(self.check_stop)
        if self.vision is not None:
            parameters = self.vision.attach(parameters, capacity)
        sizes = capacity.max_num_batched_tokens, logit_rows
        model = Transformer(self.shard, parameters, backend.kernels, *sizes, self.group)
        return model, parameters.kv_bound

    def _warm_up(self, runner: ModelRunner, replay: Replay) -> None:
        """Triton compiles for each choice of tiles. Elsewhere one step uses every kernel."""
        compiles = self.backend.is_gpu and self.backend.is_triton
        steps = warmup.every_bucket(runner.capacity) if compiles else [[1]]
        try:
            warmup.warm_up(runner, steps, self.check_stop)
        except RuntimeError as error:
            if replay != "padded":
                raise
            cause = f"a step could not be captured as a CUDA graph: {one_line(error)[:300]}"
            raise LoadError(f"{cause}; --enforce-eager does without graphs") from error
        if replay == "padded":
            selfcheck.check_replay(runner)

    def check_kernels(self, capacity: Capacity) -> None:
        """One layer of each kind, with its real weights, before the rest take the memory."""
        layers = self.shard.arch.one_layer_of_each_kind()
        kernels: Any = selfcheck.Shadowed(self.backend.kernels)
        unread = set(self.source.unread)
        parameters = self._reader(kernels, capacity).read(layers, self.check_stop)
        self.source.unread.update(unread)
        sizes = selfcheck.ROWS, len(selfcheck.LENGTHS)
        model = Transformer(self.shard, parameters, kernels, *sizes, self.group)
        self._run_trial(model, capacity)

    def _run_trial(self, model: Network, capacity: Capacity) -> None:
        """The model's kernels are `Shadowed`."""
        capacity = pools.with_trial_pools(capacity, model)
        runner = self._runner(model, capacity, self._kv_dtype(model.kernels.dtype), "off")
        try:
            for batch in selfcheck.trial_batches(capacity):
                runner.forward(batch)
            selfcheck.check_sampling(self.backend.kernels, capacity.vocab_size)
        except (LoadError, StepOutOfMemory):
            raise
        except Exception as error:  # Triton needs a C compiler, and a driver that is new enough
            cause = f"the Triton kernels cannot run here: {one_line(error)[:300]}"
            raise LoadError(f"{cause}; --kernels torch avoids them") from error

    def _trial_capacity(self) -> Capacity:
        """All but the size of the pool."""
        options, defaults = self.options, self.backend.defaults
        sequences = options.max_num_seqs or defaults.sequences
        rows = options.max_num_batched_tokens or max(defaults.batched_tokens, sequences)
        sequences = min(sequences, rows)  # each running sequence has a row in every step
        is_on = options.speculative_model or (options.speculative or defaults.speculative) != "off"
        drafts = defaults.draft_rows if is_on else 0
        logit_rows = max(sequences, FEWEST_LOGIT_ROWS)
        attention = self.arch.attention_cost
        limits = Limits(selfcheck.BLOCKS, BLOCK_SIZE, sequences, logit_rows, drafts, attention)
        limits = attrs.evolve(limits, max_drafts=options.num_speculative_tokens)
        costs = tuple(slot_size(each) / self.shard.arch.active_parameters for each in self.adapters)
        limits = attrs.evolve(limits, adapter_costs=costs, num_adapter_slots=options.adapter_slots)
        return Capacity(
            limits=limits,
            vocab_size=self.arch.vocab_size,
            max_model_len=sizing.wanted_context(self.arch, options),
            max_num_batched_tokens=rows,
            overlaps=defaults.overlaps,
            step_seconds=defaults.step_seconds,
        )

    def _log_rounding(self) -> None:
        if (format := self.arch.format) is None:
            return
        if format.fp8_inputs and self.backend.has_fp8:
            logger.info("The inputs of FP8 layers are rounded to FP8 by row.")
        elif format.quantizes_activations:
            logger.info("Of this checkpoint's quantization, only that of the weights is applied.")

    def _check_weights_fit(self, available: int) -> int:
        arch, quantization = self.arch, self.options.quantization
        if arch.format is not None and quantization is not None:
            raise LoadError(f"--quantization cannot apply: the weights are {arch.format.method}")
        has_blocks = isinstance(self.source, PackedSource) and self.source.is_quantized
        if has_blocks and quantization is not None:
            raise LoadError("--quantization cannot apply: the file is quantized already")
        stored = sizing.weight_dtype(self.options) or self.source.dtype
        needed = self.backend.weight_bytes(arch, stored, quantization)
        if (arch.format is not None or has_blocks) and self.backend.keeps_packed:
            # The estimate gives every layer the widest format, and the files tell better.
            needed = min(needed, self.stored_bytes or needed)
        if isinstance(arch, ModuleDescription):
            needed += arch.plain_parameters * self.backend.kernels.dtype.itemsize
        needed //= self.member.size
        if self.vision is not None and not self.member.rank:
            needed += self.vision.tiler.arch.layer_parameters * stored.itemsize
        if sizes := [slot_size(each) * self._adapter_dtype.itemsize for each in self.adapters]:
            needed += self.options.adapter_slots * max(sizes)
            needed += 0 if self.backend.is_gpu else sum(sizes)  # the host keeps them all
        sizing.check_weights_fit(needed, available)
        return needed

    def _reader(self, kernels: Kernels[Any, Any], capacity: Capacity) -> ParameterReader:
        conversion = (
            sizing.weight_dtype(self.options),
            self.options.quantization,
            self.backend.has_fp8,
        )
        slots, adapters = self.options.adapter_slots, None
        if self.adapters:
            adapters = AdapterReader(self.adapters, slots, self._adapter_dtype, kernels.device)
        return ParameterReader(
            self.shard, self.source, kernels, capacity.max_model_len, *conversion, adapters
        )

    @property
    def _adapter_dtype(self) -> torch.dtype:
        """A step reads every running adapter, so on a CPU their size decides their cost."""
        as_is = self.backend.is_gpu or self.backend.is_triton or self.options.dtype == "float32"
        return self.backend.kernels.dtype if as_is else torch.float16

    def _kv_dtype(self, unquantized: torch.dtype) -> torch.dtype:
        return pools.KV_DTYPES.get(self.options.kv_cache_dtype, unquantized)

    def _without_unsafe_drafts(self, capacity: Capacity) -> Capacity:
        if not (capacity.limits.num_states and capacity.limits.max_draft_rows):
            return capacity
        if self.options.speculative_model:
            raise LoadError(f"--speculative-model cannot apply: {NO_WAY_BACK}")
        level = logging.WARNING if self.options.speculative else logging.INFO
        logger.log(level, "Drafts are off: %s.", NO_WAY_BACK)
        return attrs.evolve(capacity, limits=attrs.evolve(capacity.limits, max_draft_rows=0))

    def _with_pools(
        self,
        model: Network,
        capacity: Capacity,
        kv_dtype: torch.dtype,
        free_before: int,
        weights: int,
        draft_block: int,
    ) -> Capacity:
        def budget(demand: sizing.Demand) -> tuple[int, int]:
            default, available = self.backend.memory.pool_bytes(demand, free_before)
            if self.group is None:
                return default, available
            return self.group.all_reduce_min(default), self.group.all_reduce_min(available)

        if self.group is not None and self.options.speculative_model:  # only rank 0 has it
            draft_block = -self.group.all_reduce_min(-draft_block)
        given = capacity, self.options, budget, draft_block
        capacity = pools.fit_pools(model.cache_specs, kv_dtype, *given)
        sizes = pools.describe(model.cache_specs, kv_dtype, capacity)
        logger.info("Weights take %s. %s", sizing.in_gib(weights), sizes)
        return capacity

    def _runner(
        self,
        model: Network,
        capacity: Capacity,
        kv_dtype: torch.dtype,
        replay: Replay,
        pooling: DecoderPooling | None = None,
    ) -> ModelRunner:
        caches = pools.new_caches(model, capacity, kv_dtype)
        executor = Executor(model, caches, capacity, evicts=replay == "exact")
        return (
            PoolingRunner(executor, replay, pooling) if pooling else ModelRunner(executor, replay)
        )
