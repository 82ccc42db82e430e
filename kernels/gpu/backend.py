"""The kernel interface on a GPU. No operation reads the device back, so any can be in a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from triolet.kernels.gpu import rowwise, sampling
from triolet.kernels.gpu.attention import attend
from triolet.kernels.gpu.matmul import matmul
from triolet.kernels.gpu.packing import DeviceMatrix, pack
from triolet.kernels.interface import Activation, Attention, BatchLayout, Norm, Quantized, Routing
from triolet.kernels.plain import PlainCache, PlainKernels

INTERPRETED: bool = triton.knobs.runtime.interpret


class TritonKernels:
    """`Kernels` in Triton and cuBLAS. A captured step is a CUDA graph."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, deterministic: bool, is_hopper: bool = False
    ) -> None:
        self.device, self.dtype = device, dtype
        self._deterministic = deterministic
        self._is_hopper = is_hopper
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._sharing: tuple[Any, torch.cuda.Stream] | None = None
        # What torch already does in a launch or a few.
        plain = PlainKernels(device, dtype)
        self.new_cache, self.call, self.gather = plain.new_cache, plain.call, plain.gather
        self.route, self.combine = plain.route, plain.combine
        self.soft_cap = plain.soft_cap
        self.store_tokens, self.sample = sampling.store_tokens, sampling.Sampler()

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> DeviceMatrix:
        return pack([weight], bias, self.device, self.dtype)

    def pack_experts(self, weights: Sequence[Tensor | Quantized]) -> DeviceMatrix:
        return pack(weights, None, self.device, self.dtype)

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
        rows = table.data[0].index_select(0, tokens)
        if table.scales is not None:
            scales = table.scales[0].index_select(1, tokens).T.float()
            rows = (
                rows[:, : table.inputs]
                * scales.repeat_interleave(table.group, 1)[:, : table.inputs]
            )
        out.copy_(rows if scale == 1 else rows * scale)

    def norm(self, out: Tensor, x: Tensor, norm: Norm, residual: Tensor | None = None) -> None:
        rowwise.norm(out, x, norm, residual)

    def matmul(self, out: Tensor, x: Tensor, matrix: DeviceMatrix) -> None:
        if matrix.form != "float" or self._deterministic:
            matmul(out, x, matrix, None, self._deterministic)
        elif out.dtype != x.dtype or not out.is_contiguous():
            out.copy_(torch.nn.functional.linear(x, matrix.data[0], matrix.bias))
        elif matrix.bias is None:
            torch.mm(x, matrix.data[0].T, out=out)
        else:
            torch.addmm(matrix.bias, x, matrix.data[0].T, out=out)

    def activate(self, out: Tensor, x: Tensor, activation: Activation) -> None:
        rowwise.activate(out, x, activation)

    def expert_matmul(
        self, out: Tensor, x: Tensor, experts: DeviceMatrix, routing: Routing
    ) -> None:
        matmul(out, x, experts, routing, self._deterministic)

    def rotate_and_store(
        self, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
    ) -> None:
        rowwise.rotate_and_store(qkv, attention, layout, cache)

    def attend(
        self, out: Tensor, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
    ) -> None:
        attend(out, qkv, attention, layout, cache, self._deterministic, self._is_hopper)
