"""Runs a scheduler's batches: inputs to the device, a step, and sampled tokens back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle

import torch
from torch import Tensor

from triolet.kernels.interface import Samples
from triolet.model.runtime.executor import Executor
from triolet.model.runtime.interface import MAX_LOGPROBS, LogitRow, Sampled, StepOutOfMemory
from triolet.model.runtime.sampler import plan_sampling
from triolet.model.runtime.staging import Stager
from triolet.scheduler.batch import FAILED, Batch

_unscored = cache(Sampled)  # one for each token of the vocabulary at most


class _HostBuffers:
    """What one step reads from the host and writes back. They are its own until `wait` returns."""

    def __init__(self, inputs: Tensor, results: Tensor, shared: bool) -> None:
        def twin(tensor: Tensor) -> Tensor:
            return torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)

        self.inputs, self.results = (inputs, results) if shared else (twin(inputs), twin(results))
        # Filled and read through NumPy: each torch call would hand the GIL to another thread.
        self.staged, self.tokens = self.inputs.numpy(), self.results[0].numpy()
        self.logprobs = self.results[1].view(torch.float32).numpy()
        self._done = torch.cuda.Event() if inputs.is_cuda else None

    def mark(self) -> None:
        if self._done is not None:
            self._done.record()

    def wait(self) -> None:
        """A fault of the device is raised from here."""
        if self._done is not None:
            self._done.synchronize()


class ModelRunner:
    """The `Runner` of a real model: stages a batch, has the executor run it, and samples."""

    def __init__(self, executor: Executor, buckets: Sequence[int] | None) -> None:
        self.capacity = capacity = executor.capacity
        self.executor = executor
        # Set on rank 0 once loading has ended. Until then every rank runs the same steps unasked.
        self.announces = False
        self._stager = Stager(capacity, buckets)
        # Tokens and logprobs share a tensor, so that one copy brings both back.
        size = 2, capacity.limits.max_logit_rows, 1 + MAX_LOGPROBS
        self._results = executor.inputs.new_zeros(size)
        self._copies = capacity.overlaps or executor.inputs.device.type != "cpu"
        pair = [_HostBuffers(executor.inputs, self._results, not self._copies) for _ in range(2)]
        self._turns = cycle(pair)
        self._outputs_of = cache(partial(_outputs, self._results, executor.model.logits))

    def forward(self, batch: Batch) -> None:
        self._host = host = next(self._turns)
        host.wait()
        shape = self._stager.stage(batch, host.staged)
        with self._recoverable():
            if self._copies:
                words = slice(shape.words)
                self.executor.inputs[words].copy_(host.inputs[words], non_blocking=True)
                host.mark()
            if self._stager.has_placeholders:
                tokens = self.executor.tokens(shape.rows)
                # A row that failed is dropped at its commit; until then any token will do.
                latest = self._results[0, :, 0][(-1 - tokens).clamp(min=0)].clamp(min=0)
                tokens.copy_(torch.where(tokens < 0, latest, tokens))
            if self.announces:
                self.executor.announce(shape)
            self.executor.run(shape)

    def sample(self, rows: Sequence[LogitRow]) -> Callable[[], Sequence[Sampled]]:
        host, wanted = self._host, []
        if rows:
            plan = plan_sampling(rows)
            wanted = plan.logprobs.tolist()
            with self._recoverable():
                self.executor.model.kernels.sample(*self._outputs_of(len(rows)), plan)
            if self._copies:
                host.results.copy_(self._results, non_blocking=True)
        host.mark()
        return partial(self._read, host, wanted)

    def _read(self, host: _HostBuffers, wanted: list[int]) -> list[Sampled]:
        host.wait()
        results = list(map(_unscored, host.tokens[: len(wanted), 0].tolist()))
        for index, count in enumerate(wanted if max(wanted, default=-1) >= 0 else ()):
            if count >= 0 and (token := results[index].token) != FAILED:
                end = 1 + min(count, self.capacity.vocab_size)
                logprob, *others = host.logprobs[index, :end].tolist()
                top = zip(host.tokens[index, 1:end].tolist(), others, strict=True)
                results[index] = Sampled(token, logprob, tuple(top))
        return results

    def close(self) -> None:
        """Let go of the model and its KV, whoever still refers to this runner."""
        del self.executor, self._outputs_of

    @contextmanager
    def _recoverable(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            if self.executor.model.group is not None:
                raise  # the other ranks are left inside a collective
            raise StepOutOfMemory from error


def _outputs(results: Tensor, logits: Tensor, rows: int) -> tuple[Samples, Tensor]:
    tokens, logprobs = results[:, :rows]
    return Samples(tokens, logprobs.view(torch.float32)), logits[:rows]
