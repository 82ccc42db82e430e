"""Runs a scheduler's batches: inputs to the device, a step, and sampled tokens back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triolet.kernels.interface import BLOCK_SIZE, History, Samples
from triolet.model.runtime.executor import Executor
from triolet.model.runtime.interface import (
    MAX_LOGPROBS,
    Capacity,
    Draws,
    Sampled,
    Score,
    StepOutOfMemory,
)
from triolet.model.runtime.sampler import SamplePlanner
from triolet.model.runtime.staging import Replay, Stager, sections_of
from triolet.model.runtime.streams import Stream, stream_of
from triolet.model.runtime.tile_runner import TileRunner
from triolet.scheduler.batch import Batch

_WIDTH = 1 + MAX_LOGPROBS
_NO_ROWS = np.zeros(0, int)


class _HostBuffers:
    """What one step reads from the host and writes back. They are its own until it is `done`."""

    def __init__(self, inputs: Tensor, results: Tensor, stream: Stream) -> None:
        self.inputs, self.results = stream.host_twin(inputs), stream.host_twin(results)
        # Filled and read through NumPy: each torch call would hand the GIL to another thread.
        self.staged, samples = self.inputs.numpy(), _samples_in(self.results)
        self.tokens, self.logprobs = samples.tokens.numpy(), samples.logprobs.numpy()
        self.ranks = samples.ranks.numpy()
        self.done = stream.new_event()


class ModelRunner:
    """The `Runner` of a real model: stages a batch, has the executor run it, and samples."""

    def __init__(self, executor: Executor, replay: Replay) -> None:
        self.capacity = capacity = executor.capacity
        self.executor = executor
        # Set on rank 0 once loading has ended. Until then every rank runs the same steps unasked.
        self.announces = False
        self.tiles: TileRunner | None = None  # likewise, if the model reads images
        self.draft: ModelRunner | None = None  # likewise
        inputs, limits = executor.inputs, capacity.limits
        self._logit_rows: tuple[tuple[int, ...], NDArray[np.int_], NDArray[np.int_]]
        self._stager, self._planner = Stager(capacity, replay), SamplePlanner()
        self._stream = stream_of(inputs.device)
        # Tokens, logprobs and ranks share a tensor, so that one copy brings them all back.
        self._results = inputs.new_zeros(limits.max_logit_rows * (2 * _WIDTH + 1))
        self._latest = _samples_in(self._results).tokens
        self._turns = cycle([_HostBuffers(inputs, self._results, self._stream) for _ in range(2)])
        history = inputs.new_zeros((limits.num_blocks + 1) * BLOCK_SIZE)  # and the null block
        # Views are kept, since making one is a torch call too.
        self._inputs_of = cache(partial(_inputs, inputs, history, capacity))
        self._outputs_of = cache(partial(_outputs, self._results, executor.model.logits))

    def forward(self, batch: Batch) -> None:
        self._host = host = next(self._turns)
        host.done.synchronize()
        for piece in batch.tile_steps:
            assert self.tiles is not None
            with self._recoverable():
                self.tiles.run(piece)
        if not len(batch):
            self._logit_rows = (), _NO_ROWS, _NO_ROWS
            return
        shape, positions, tables = self._stager.stage(batch, host.staged)
        self._logit_rows = batch.logit_rows, positions, tables
        self._has_logits = not batch.only_pooled
        if batch.only_pooled:
            shape = shape._replace(logit_rows=0)
        tokens, slots, self._history = self._inputs_of(shape.rows)
        with self._recoverable():
            self._stream.copy(self.executor.inputs[: shape.words], host.inputs[: shape.words])
            host.done.record()
            kernels = self.executor.model.kernels
            kernels.store_tokens(tokens, slots, self._latest, self._history.tokens)
            if self.announces:
                self.executor.announce(shape)
            self.executor.run(shape)

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        host, wanted = self._host, []
        if rows := len(self._logit_rows[1]):
            plan = self._planner.plan(draws, *self._logit_rows)
            wanted = plan.rows["logprobs"].tolist()
            with self._recoverable():
                self.executor.model.kernels.sample(*self._outputs_of(rows), plan, self._history)
            self._stream.copy(host.results, self._results)
        host.done.record()
        return partial(self._read, host, wanted)

    def _read(self, host: _HostBuffers, wanted: list[int]) -> Sampled:
        host.done.synchronize()
        tokens, scores = host.tokens[: len(wanted), 0].tolist(), {}
        for row, count in enumerate(wanted if max(wanted, default=-1) >= 0 else ()):
            if count >= 0 and tokens[row] >= 0:
                end = 1 + min(count, self.capacity.vocab_size)
                logprob, *others = host.logprobs[row, :end].tolist()
                top = zip(host.tokens[row, 1:end].tolist(), others, strict=True)
                scores[row] = Score(tokens[row], logprob, tuple(top), int(host.ranks[row]))
        return Sampled(tokens, scores)

    def close(self) -> None:
        """Let go of the model and its KV, whoever still refers to this runner."""
        del self.executor, self.tiles, self.draft, self._inputs_of, self._outputs_of

    @contextmanager
    def _recoverable(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            if self.executor.model.group is not None:
                raise  # the other ranks are left inside a collective
            raise StepOutOfMemory from error


def _inputs(
    inputs: Tensor, history: Tensor, capacity: Capacity, rows: int
) -> tuple[Tensor, Tensor, History]:
    at = sections_of(capacity, rows)
    tokens, slots = inputs.narrow(0, at.tokens, rows), inputs.narrow(0, at.slots, rows)
    return tokens, slots, History(history, inputs[at.tables :])


def _samples_in(results: Tensor) -> Samples:
    rows = len(results) // (2 * _WIDTH + 1)
    tokens, logprobs = results[:-rows].view(2, rows, _WIDTH)
    return Samples(tokens, logprobs.view(torch.float32), results[-rows:])


def _outputs(results: Tensor, logits: Tensor, rows: int) -> tuple[Samples, Tensor]:
    whole = _samples_in(results)
    return Samples(whole.tokens[:rows], whole.logprobs[:rows], whole.ranks[:rows]), logits[:rows]
