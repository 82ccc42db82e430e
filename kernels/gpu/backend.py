"""The kernel interface on a GPU. No operation reads the device back, so any can be in a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from triolet.kernels.gpu import cublas, delta_rule, elementwise, kv_store, rowwise, sampling
from triolet.kernels.gpu.attention import PagedAttention
from triolet.kernels.gpu.attention_tiles import default_tiles
from triolet.kernels.gpu.blocks import look_up_blocks
from triolet.kernels.gpu.card import Card, card_of
from triolet.kernels.gpu.convolution import convolve
from triolet.kernels.gpu.low_rank import low_rank
from triolet.kernels.gpu.matmul import matmul
from triolet.kernels.gpu.matmul_tiles import MOST_FUSED_ROWS, default_tile
from triolet.kernels.gpu.packing import WIDEST_TILE, DeviceMatrix, pack
from triolet.kernels.gpu.pooling import pool_rows
from triolet.kernels.gpu.routing import combine, route
from triolet.kernels.gpu.workspace import Workspace
from triolet.kernels.interface import (
    Activation,
    AdapterRows,
    Attention,
    BatchLayout,
    ClampedSwiglu,
    DeltaRule,
    LowRank,
    Norm,
    Quantized,
    Routing,
    RoutingRule,
)
from triolet.kernels.plain import PlainKernels
from triolet.kernels.plain_attention import PlainCache

INTERPRETED: bool = triton.knobs.runtime.interpret


class TritonKernels:
    """`Kernels` in Triton and cuBLAS. A captured step is a CUDA graph."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        deterministic: bool,
        card: Card | None = None,
    ) -> None:
        self.device, self.dtype = device, dtype
        self._deterministic = deterministic
        self.card, self.workspace = card or card_of(device), Workspace(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._sharing: tuple[Any, torch.cuda.Stream] | None = None
        # What torch already does in a launch or a few.
        plain = PlainKernels(device, dtype)
        self.new_cache, self.call = plain.new_cache, plain.call
        self.store_tokens, self.sample = sampling.store_tokens, sampling.Sampler()

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> DeviceMatrix:
        return pack([weight], bias, self.device, self.dtype)

    def pack_experts(
        self, weights: Sequence[Tensor | Quantized], biases: Tensor | None = None
    ) -> DeviceMatrix:
        return pack(weights, biases, self.device, self.dtype)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        if self.device.type != "cuda":
            return step
        step()  # compiling, and the first use of cuBLAS or NCCL, cannot happen inside a capture
        # Graphs can share memory: they run one at a time, and leave their results outside it.
        # They do so only if they are captured on one stream.
        if self._sharing is None:
            self._sharing = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        pool, stream = self._sharing
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            step()
        return graph.replay

    def drop_graphs(self) -> None:
        while self._graphs:
            self._graphs.pop().reset()

    def embed(self, out: Tensor, table: DeviceMatrix, tokens: Tensor, scale: float = 1.0) -> None:
        if table.form == "blocks":
            assert table.table is not None
            look_up_blocks(out, table.data[0], table.table, tokens, scale, WIDEST_TILE)
            return
        scales = None if table.scales is None else table.scales[0]
        rowwise.look_up(out, table.data[0], tokens, scale, scales, table.group)

    def gather(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        rowwise.look_up(out, x, rows)

    def norm(self, out: Tensor, x: Tensor, norm: Norm, residual: Tensor | None = None) -> None:
        rowwise.norm(out, x, norm, residual)

    def matmul(self, out: Tensor, x: Tensor, matrix: DeviceMatrix) -> None:
        if matrix.form == "float" and not self._deterministic:
            cublas.linear(out, x, matrix.data[0], matrix.bias)
        elif len(x) > MOST_FUSED_ROWS and not (self._deterministic or matrix.fp8_inputs):
            cublas.dequantized_linear(out, x, matrix, self.workspace)
        else:
            self._tiled_matmul(out, x, matrix, None)

    def _tiled_matmul(
        self, out: Tensor, x: Tensor, matrix: DeviceMatrix, routing: Routing | None
    ) -> None:
        tile = default_tile(self.card, matrix, len(out), x.itemsize, self._deterministic)
        matmul(out, x, matrix, routing, tile, self.workspace)

    def low_rank(self, out: Tensor, x: Tensor, terms: LowRank, adapters: AdapterRows) -> None:
        low_rank(out, x, terms, adapters, self.workspace, self._deterministic)

    def activate(self, out: Tensor, x: Tensor, activation: Activation | ClampedSwiglu) -> None:
        elementwise.activate(out, x, activation)

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, activation: Activation) -> None:
        elementwise.gate(out, x, gates, activation)

    def add(self, out: Tensor, x: Tensor, y: Tensor | None, scale: float = 1.0) -> None:
        elementwise.add(out, x, y, scale)

    def route(self, out: Routing, scores: Tensor, rule: RoutingRule) -> None:
        route(out, scores, rule)

    def expert_matmul(
        self, out: Tensor, x: Tensor, experts: DeviceMatrix, routing: Routing
    ) -> None:
        self._tiled_matmul(out, x, experts, routing)

    def combine(self, out: Tensor, x: Tensor, routing: Routing) -> None:
        combine(out, x, routing)

    def rotate_and_store(
        self, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
    ) -> None:
        kv_store.rotate_and_store(qkv, attention, layout, cache)

    def store_latents(
        self, x: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
    ) -> None:
        kv_store.store_latents(x, attention, layout, cache)

    def attend(
        self, out: Tensor, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
    ) -> None:
        itemsize, quantized = max(qkv.itemsize, cache.keys.itemsize), cache.key_scales is not None
        tiles = default_tiles(self.card, attention, itemsize, self._deterministic, quantized)
        attend = PagedAttention(self.card, self.workspace, tiles, self._deterministic)
        attend(out, qkv, attention, layout, cache)

    def convolve(
        self, out: Tensor, x: Tensor, taps: Tensor, layout: BatchLayout, states: Tensor
    ) -> None:
        convolve(out, x, taps, layout, states)

    def delta_rule(
        self,
        out: Tensor,
        qkv: Tensor,
        gates: Tensor,
        rule: DeltaRule,
        layout: BatchLayout,
        states: Tensor,
    ) -> None:
        tile = delta_rule.default_tile(self.card, qkv.itemsize, self._deterministic)
        delta_rule.delta_rule(out, qkv, gates, rule, layout, states, tile, self.workspace)

    def pool(self, out: Tensor, x: Tensor, weights: Tensor, starts: Tensor, largest: bool) -> None:
        pool_rows(out, x, weights, starts, largest)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        rowwise.soft_cap(logits, cap)
