"""The kernel interface on the CPU. A call runs at once, or joins the program being captured."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from triolet.kernels.cpu import kv_cache, matmul, rowwise, sampling
from triolet.kernels.cpu.arranging import arranged_row_bytes
from triolet.kernels.cpu.attention import attend
from triolet.kernels.cpu.delta_rule import delta_rule
from triolet.kernels.cpu.embedding import embed
from triolet.kernels.cpu.latent_attention import attend_latents
from triolet.kernels.cpu.low_rank import low_rank
from triolet.kernels.cpu.memory import Arena, allocate
from triolet.kernels.cpu.packing import Panels, pack
from triolet.kernels.cpu.pool import Operation, Pool, Program
from triolet.kernels.cpu.pooling import pool_rows
from triolet.kernels.cpu.quantizing import quantize
from triolet.kernels.cpu.recurrence import convolve
from triolet.kernels.cpu.routing import combine, route
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.interface import (
    Activation,
    AdapterRows,
    Attention,
    BatchLayout,
    ClampedSwiglu,
    DeltaRule,
    History,
    LowRank,
    Norm,
    Quantized,
    Routing,
    RoutingRule,
    SamplePlan,
    Samples,
)


class CpuKernels:
    """`Kernels` compiled with Numba, and run on a pool of threads."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, pool: Pool, in_int16: bool) -> None:
        self._pool = pool
        self._in_int16 = in_int16
        self.linger = pool.linger
        self._arena = Arena()
        self._arranged = allocate(1)
        self._captured: list[Operation | Callable[[], None]] | None = None

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> Panels:
        return pack([weight], bias, self._arena, self._pool, self._in_int16)

    def pack_experts(
        self, weights: Sequence[Tensor | Quantized], biases: Tensor | None = None
    ) -> Panels:
        return pack(weights, biases, self._arena, self._pool, self._in_int16)

    def quantize(self, weight: Tensor, bits: int, shares: tuple[float, ...]) -> Quantized:
        return quantize(weight, bits, shares, self._pool)

    def new_cache(self, blocks: int, attention: Attention, dtype: torch.dtype) -> kv_cache.Cache:
        return kv_cache.new_cache(blocks, attention, dtype)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        self._captured = []
        try:
            step()
            captured = self._captured
        finally:
            self._captured = None
        calls: list[Any] = []
        for is_kernel, run in groupby(captured, lambda entry: isinstance(entry, Operation)):
            entries: list[Any] = list(run)
            calls += [partial(self._pool.run, Program(entries))] if is_kernel else entries

        def replay() -> None:
            for call in calls:
                call()

        return replay

    def call(self, function: Callable[[], None]) -> None:
        if self._captured is None:
            function()
        else:
            self._captured.append(function)

    def embed(self, out: Tensor, table: Panels, tokens: Tensor, scale: float = 1.0) -> None:
        self._launch(embed(out, table, tokens, scale))

    def gather(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        self._launch(rowwise.gather(out, x, rows))

    def norm(self, out: Tensor, x: Tensor, norm: Norm, residual: Tensor | None = None) -> None:
        self._launch(rowwise.norm(out, x, norm, residual))

    def matmul(self, out: Tensor, x: Tensor, matrix: Panels) -> None:
        self._multiply(out, x, matrix, None)

    def low_rank(self, out: Tensor, x: Tensor, terms: LowRank, adapters: AdapterRows) -> None:
        self._launch(low_rank(out, x, terms, adapters))

    def route(self, out: Routing, scores: Tensor, rule: RoutingRule) -> None:
        self._launch(*route(out, scores, rule))

    def expert_matmul(self, out: Tensor, x: Tensor, experts: Panels, routing: Routing) -> None:
        self._multiply(out, x, experts, routing)

    def combine(self, out: Tensor, x: Tensor, routing: Routing) -> None:
        self._launch(combine(out, x, routing))

    def activate(self, out: Tensor, x: Tensor, activation: Activation | ClampedSwiglu) -> None:
        self._launch(rowwise.activate(out, x, activation))

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, activation: Activation) -> None:
        self._launch(rowwise.gate(out, x, gates, activation))

    def add(self, out: Tensor, x: Tensor, y: Tensor | None, scale: float = 1.0) -> None:
        self._launch(rowwise.add(out, x, y, scale))

    def rotate_and_store(
        self, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: kv_cache.Cache
    ) -> None:
        self._launch(kv_cache.rotate_and_store(qkv, attention, layout, cache))

    def store_latents(
        self, x: Tensor, attention: Attention, layout: BatchLayout, cache: kv_cache.Cache
    ) -> None:
        self._launch(kv_cache.store_latents(x, attention, layout, cache))

    def attend(
        self,
        out: Tensor,
        qkv: Tensor,
        attention: Attention,
        layout: BatchLayout,
        cache: kv_cache.Cache,
    ) -> None:
        if attention.latent:
            self._launch(attend_latents(out, qkv, attention, layout, cache, self._pool.threads))
        else:
            self._launch(attend(out, qkv, attention, layout, cache))

    def convolve(
        self, out: Tensor, x: Tensor, taps: Tensor, layout: BatchLayout, states: Tensor
    ) -> None:
        self._launch(convolve(out, x, taps, layout, states))

    def delta_rule(
        self,
        out: Tensor,
        qkv: Tensor,
        gates: Tensor,
        rule: DeltaRule,
        layout: BatchLayout,
        states: Tensor,
    ) -> None:
        self._launch(delta_rule(out, qkv, gates, rule, layout, states))

    def pool(self, out: Tensor, x: Tensor, weights: Tensor, starts: Tensor, largest: bool) -> None:
        self._launch(pool_rows(out, x, weights, starts, largest))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._launch(rowwise.soft_cap(logits, cap))

    def store_tokens(self, tokens: Tensor, slots: Tensor, latest: Tensor, history: Tensor) -> None:
        self._launch(sampling.store_tokens(tokens, slots, latest, history))

    def sample(self, out: Samples, logits: Tensor, plan: SamplePlan, history: History) -> None:
        self._launch(sampling.sample(out, logits, plan, history))

    def _multiply(self, out: Tensor, x: Tensor, matrix: Panels, routing: Routing | None) -> None:
        needed = out.shape[0] * arranged_row_bytes(matrix)
        if needed > self._arranged.shape[0]:
            self._arranged = allocate(2 * needed)  # earlier programs keep the old one alive
        self._launch(*matmul.matmul(out, x, matrix, routing, self._arranged))

    def _launch(self, *operations: Operation) -> None:
        if self._captured is None:
            self._pool.run(Program(operations))
        else:
            self._captured += operations


@contextmanager
def open_cpu_kernels(threads: int, rounds: bool = False) -> Iterator[CpuKernels]:
    """If it `rounds`, 16-bit weights are multiplied as integers where that is faster."""
    with closing(Pool(threads)) as pool:
        yield CpuKernels(pool, rounds and TARGET.prefers_int16)
