"""Runs a scheduler's batches on a transformer, one step deep."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from triolet.kernels.interface import BLOCK_SIZE, Layout, Samples
from triolet.model.sampler import plan_sampling
from triolet.model.step import MAX_LOGPROBS, Capacity, LogitRow, Sampled
from triolet.model.transformer import Transformer
from triolet.scheduler.batch import FAILED, Batch


class ModelRunner:
    def __init__(self, model: Transformer, caches: Sequence[Any], capacity: Capacity) -> None:
        self.capacity = capacity
        self._model = model
        self._caches = caches
        limits, rows = capacity.limits, capacity.max_num_batched_tokens
        table_size = limits.max_num_seqs * -(-capacity.max_model_len // BLOCK_SIZE)
        sizes = [rows, rows, rows, rows, limits.max_logit_rows, table_size]
        self._inputs = torch.zeros(sum(sizes), dtype=torch.int32).split(sizes)
        # Filled and read through NumPy: each torch call would hand the GIL to another thread.
        self._staged = [section.numpy() for section in self._inputs]
        shape = limits.max_logit_rows, 1 + MAX_LOGPROBS
        self._samples = Samples(torch.zeros(shape, dtype=torch.int32), torch.zeros(shape))
        self._tokens, self._logprobs = self._samples.tokens.numpy(), self._samples.logprobs.numpy()
        self._forward_of = cache(self._capture_forward)
        self._projection_of = cache(self._capture_projection)
        self._outputs_of = cache(self._outputs)

    def forward(self, batch: Batch) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        table_starts: list[int] = []
        logit_rows: list[int] = []
        tables: list[int] = []
        for span in batch.spans:
            places, blocks = range(span.start, span.end), span.blocks
            tokens += span.tokens
            positions += places
            slots += [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in places]
            table_starts += [len(tables)] * len(places)
            logit_rows += range(len(tokens) - span.logit_rows, len(tokens))
            tables += blocks
        columns = tokens, positions, slots, table_starts, logit_rows, tables
        for staged, values in zip(self._staged, columns, strict=True):
            staged[: len(values)] = values
        self._forward_of(len(tokens))()
        if logit_rows:
            self._projection_of(len(logit_rows))()

    def sample(self, rows: Sequence[LogitRow]) -> Callable[[], Sequence[Sampled]]:
        if not rows:
            return tuple
        plan = plan_sampling(rows)
        self._model.kernels.sample(*self._outputs_of(len(rows)), plan)
        results = []
        for index, wanted in enumerate(plan.logprobs.tolist()):
            token = int(self._tokens[index, 0])
            if wanted < 0 or token == FAILED:
                results.append(Sampled(token))
                continue
            end = 1 + min(wanted, self.capacity.vocab_size)
            logprob, *others = self._logprobs[index, :end].tolist()
            top = zip(self._tokens[index, 1:end].tolist(), others, strict=True)
            results.append(Sampled(token, logprob, tuple(top)))
        return lambda: results

    def _capture_forward(self, rows: int) -> Callable[[], None]:
        tokens, positions, slots, table_starts, _, tables = self._inputs
        layout = Layout(
            positions=positions[:rows],
            slots=slots[:rows],
            table_starts=table_starts[:rows],
            tables=tables,
            max_length=self.capacity.max_model_len,
        )
        step = partial(self._model.forward, tokens[:rows], layout, self._caches)
        return self._model.kernels.capture(step)

    def _capture_projection(self, rows: int) -> Callable[[], None]:
        return self._model.kernels.capture(partial(self._model.project, self._inputs[4][:rows]))

    def _outputs(self, rows: int) -> tuple[Samples, torch.Tensor]:
        samples = Samples(self._samples.tokens[:rows], self._samples.logprobs[:rows])
        return samples, self._model.logits[:rows]
