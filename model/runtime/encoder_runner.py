"""Runs an encoder's batches: whole texts packed together, and pieces of long ones."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import cycle

import attrs
import torch
from torch import Tensor

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.interface import BLOCK_SIZE, BatchLayout
from triolet.model.networks.encoders.network import EncoderNetwork, TextRows
from triolet.model.networks.step import Step
from triolet.model.runtime.captures import Call, Captures
from triolet.model.runtime.interface import Capacity, Draws, Sampled, StepOutOfMemory
from triolet.model.runtime.staging import Replay, buckets_up_to
from triolet.model.runtime.streams import stream_of
from triolet.model.runtime.text_staging import TextStager
from triolet.model.runtime.vectors import VectorOutput
from triolet.scheduler.batch import Batch, Job, TextStep


def blocks_for(rows: int, texts: int, slots: int, max_length: int) -> int:
    """Each slot has room for a text, and the blocks after theirs serve a step's whole texts."""
    return slots * ceil_div(max_length, BLOCK_SIZE) + ceil_div(rows, BLOCK_SIZE) + texts


class EncoderRunner:
    """A `Runner`. Between steps it holds only what is in the slots that the scheduler hands out."""

    draft = None

    def __init__(
        self,
        network: EncoderNetwork,
        step: Step,
        stager: TextStager,
        output: VectorOutput,
        capacity: Capacity,
        replay: Replay,
    ) -> None:
        """`step` is one of the most rows."""
        self.capacity, limits = capacity, capacity.limits
        self._network, self._step, self._stager, self._output = network, step, stager, output
        self._replay, kernels = replay, step.kernels
        self._captures = Captures(kernels, evicts=replay == "exact")
        self._stream = stream = stream_of(device := kernels.device)
        self._inputs = torch.zeros(stager.sections(step.rows).end, dtype=torch.int32, device=device)
        self._turns = cycle(
            [(stream.host_twin(self._inputs), stream.new_event()) for _ in range(2)]
        )
        entries = torch.arange(limits.num_blocks + step.rows, dtype=torch.int32, device=device)
        self._tables = entries.clamp(max=limits.num_blocks)
        # A pass reads one layer's keys while it writes the next's, which only pieces keep apart.
        shape, count = network.attention, 2 if limits.num_text_slots else 1
        new_cache = partial(kernels.new_cache, limits.num_blocks + 1)
        self._caches = [new_cache(shape, kernels.dtype) for _ in range(count)] if shape else []
        new = partial(torch.empty, dtype=kernels.dtype, device=device)
        self.pooled = new(limits.max_logit_rows, network.width * len(stager.pooling))
        sizes = limits.num_text_slots, capacity.max_model_len
        self._kept = new(*sizes, network.width), new(*sizes, 3 * network.width)
        self._finished = 0

    def forward(self, batch: Batch) -> None:
        whole = [text.job for text in batch.texts if text.slot is None]
        self._finished = len(whole)
        try:
            if whole:
                self._run_whole(whole)
            for text, finishes in zip(batch.texts, batch.logit_rows, strict=True):
                if text.slot is not None:
                    self._run_piece(text, self._finished if finishes else None)
                    self._finished += finishes
        except torch.OutOfMemoryError as error:
            raise StepOutOfMemory from error

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        if not (count := self._finished):
            return Sampled
        vectors = self._output.launch(self.pooled[:count])
        return lambda: Sampled([0] * count, vectors=vectors())

    def close(self) -> None:
        """Let go of the model, whoever still refers to this runner."""
        del self._network, self._step, self._captures, self._caches, self._kept, self._output

    def _run_whole(self, jobs: list[Job]) -> None:
        rows = sum([len(job.prompt) for job in jobs])
        if self._replay == "padded":
            buckets = buckets_up_to(self._step.rows)
            rows = buckets[bisect_left(buckets, rows)]
        host, copied = next(self._turns)
        copied.synchronize()
        self._stager.stage(host.numpy(), jobs, rows, self._first_block(None))
        words = self._stager.sections(rows).end
        self._stream.copy(self._inputs[:words], host[:words])
        copied.record()
        self._captures.run(self._replay != "off", self._whole_texts, rows)

    def _whole_texts(self, count: int) -> Call:
        # It must not refer to the runner, whose memory would then wait for the collector.
        network, step = self._network, attrs.evolve(self._step, rows=count)
        kept = step.buffer("states", network.width), step.buffer("qkv", 3 * network.width)
        start, texts = self._stager.sections(count).span_starts, min(count, len(self.pooled))
        starts = self._inputs[start : start + texts + 1]
        rows = self._rows(self._inputs, count, slice(count), starts, *kept)
        rows = attrs.evolve(rows, caches=self._caches[:1])
        calls = [partial(network.run_pass, number, step, rows) for number in range(network.passes)]
        pooling = self._pooling(self._inputs, rows.states, starts, self.pooled[:texts])
        return partial(_in_turn, [*calls, *pooling])

    def _run_piece(self, text: TextStep, result_row: int | None) -> None:
        """Only a CPU has pieces, so the inputs need no copy."""
        length, places, calls = len(text.job.prompt), text.places, list[Call]()
        inputs = torch.empty(self._stager.sections(length).end, dtype=torch.int32)
        self._stager.stage(inputs.numpy(), [text.job], length, self._first_block(text.slot))
        states, qkv = (each[text.slot, :length] for each in self._kept)
        for number in range(places.start // length, ceil_div(places.stop, length)):
            first = number * length
            part = slice(max(0, places.start - first), min(length, places.stop - first))
            step = attrs.evolve(self._step, rows=part.stop - part.start)
            rows = self._rows(inputs, length, part, _one_span(step.rows), states, qkv)
            calls.append(partial(self._network.run_pass, number, step, rows))
        if result_row is not None:
            out = self.pooled[result_row : result_row + 1]
            calls += self._pooling(inputs, states, _one_span(length), out)
        self._step.kernels.capture(partial(_in_turn, calls))()

    def _first_block(self, slot: int | None) -> int:
        each = ceil_div(self.capacity.max_model_len, BLOCK_SIZE)
        return each * (self.capacity.limits.num_text_slots if slot is None else slot)

    def _rows(
        self, inputs: Tensor, count: int, part: slice, starts: Tensor, states: Tensor, qkv: Tensor
    ) -> TextRows:
        """A part of the `count` rows that are staged in `inputs`."""
        at = self._stager.sections(count)
        layout = BatchLayout(
            positions=inputs[at.positions :][part],
            slots=inputs[at.slots :][part],
            table_starts=inputs[at.table_starts :][part],
            tables=self._tables,
            span_starts=starts,
            max_length=self.capacity.max_model_len,
            ends=inputs[at.ends :][part],
        )
        return TextRows(
            tokens=inputs[at.tokens :][part],
            token_types=inputs[at.token_types :][part],
            table_rows=inputs[at.table_rows :][part],
            layout=layout,
            states=states[part],
            qkv=qkv[part],
            caches=self._caches,
        )

    def _pooling(self, inputs: Tensor, states: Tensor, starts: Tensor, out: Tensor) -> list[Call]:
        at, modes = self._stager.sections(count := len(states)), self._stager.pooling
        columns = inputs[at.weights : at.end].view(torch.float32).view(-1, round_up(count, 4))
        return [
            partial(self._step.kernels.pool, part, states, weights, starts, mode == "max")
            for mode, weights, part in zip(modes, columns, out.chunk(len(modes), 1), strict=True)
        ]


def _one_span(rows: int) -> Tensor:
    return torch.tensor([0, rows], dtype=torch.int32)


def _in_turn(calls: list[Call]) -> None:
    for call in calls:
        call()
