"""The plain torch back end: the oracle for the others, and the way to run where they cannot."""

from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from triolet.kernels.interface import (
    BLOCK_SIZE,
    Activation,
    Attention,
    BatchLayout,
    History,
    Norm,
    Quantized,
    Routing,
    SamplePlan,
    Samples,
)
from triolet.kernels.plain_sampling import sample

QUERY_CHUNK = 256  # bounds the scores held at once


@attrs.frozen
class PlainMatrix:
    weight: Tensor
    bias: Tensor | None
    fp8_inputs: bool = False


@attrs.frozen
class PlainCache:
    keys: Tensor  # [slots, kv heads, head size]
    values: Tensor


def dequantize(weight: Quantized) -> Tensor:
    groups = torch.arange(weight.codes.shape[1], device=weight.codes.device) // weight.group
    codes = weight.codes.float() - (0 if weight.zeros is None else weight.zeros[:, groups])
    values = codes * weight.scales[:, groups].float()
    if weight.order is None:
        return values
    unordered = values.new_zeros(len(values), int(weight.order.max()) + 1)
    return unordered.index_add_(1, weight.order, values)


def round_to_fp8(x: Tensor) -> Tensor:
    """Each row in E4M3, scaled by the power of two that brings its largest between 128 and 256."""
    largest = x.float().abs().amax(dim=1, keepdim=True).clamp(min=2.0**-100)
    scale = largest / largest.frexp().mantissa / 256
    return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)
    return functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps)


@attrs.frozen
class PlainKernels:
    """`Kernels` in plain torch: slow, but it runs anywhere. The others are tested against it."""

    device: torch.device
    dtype: torch.dtype

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> PlainMatrix:
        fp8_inputs = isinstance(weight, Quantized) and weight.fp8_inputs
        if isinstance(weight, Quantized):
            weight = dequantize(weight)
        return PlainMatrix(
            weight.to(self.device, self.dtype, copy=True),
            None if bias is None else bias.to(self.device, self.dtype, copy=True),
            fp8_inputs,
        )

    def pack_experts(self, weights: Sequence[Tensor | Quantized]) -> PlainMatrix:
        parts = [self.pack(weight) for weight in weights]
        return attrs.evolve(parts[0], weight=torch.stack([part.weight for part in parts]))

    def new_cache(self, blocks: int, attention: Attention, dtype: torch.dtype) -> PlainCache:
        shape = (2, blocks * BLOCK_SIZE, attention.kv_heads, attention.head_size)
        return PlainCache(*torch.empty(shape, dtype=dtype, device=self.device))

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def call(self, function: Callable[[], None]) -> None:
        function()

    def embed(self, out: Tensor, table: PlainMatrix, tokens: Tensor, scale: float = 1.0) -> None:
        torch.mul(table.weight[tokens], scale, out=out)

    def gather(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def norm(self, out: Tensor, x: Tensor, norm: Norm, residual: Tensor | None = None) -> None:
        out.copy_(normalise(x if residual is None else residual.add_(x), norm))

    def matmul(self, out: Tensor, x: Tensor, matrix: PlainMatrix) -> None:
        x = round_to_fp8(x) if matrix.fp8_inputs else x
        out.copy_(functional.linear(x, matrix.weight, matrix.bias))

    def activate(self, out: Tensor, x: Tensor, activation: Activation) -> None:
        width = out.shape[1]
        gate = x[:, :width].float()
        gate = (
            functional.silu(gate)
            if activation == "silu"
            else functional.gelu(gate, approximate="tanh")
        )
        out.copy_(gate if x.shape[1] == width else gate * x[:, width:])

    def route(self, out: Routing, scores: Tensor, renormalise: bool) -> None:
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : out.experts.shape[1]]
        weights = scores.softmax(dim=1).gather(1, best)
        out.experts.copy_(best)
        out.weights.copy_(weights / weights.sum(dim=1, keepdim=True) if renormalise else weights)
        ranked, pairs = best.flatten().sort(stable=True)
        out.pairs.copy_(pairs)
        out.starts.copy_(
            torch.searchsorted(ranked, torch.arange(len(out.starts), device=self.device))
        )

    def expert_matmul(self, out: Tensor, x: Tensor, experts: PlainMatrix, routing: Routing) -> None:
        x = round_to_fp8(x) if experts.fp8_inputs else x
        shares = routing.pairs.split(routing.starts.diff().tolist())
        for weight, pairs in zip(experts.weight, shares, strict=True):
            out[pairs] = functional.linear(x[pairs // (len(out) // len(x))], weight)

    def combine(self, out: Tensor, x: Tensor, routing: Routing) -> None:
        out.copy_((x.unflatten(0, routing.weights.shape) * routing.weights[..., None]).sum(dim=1))

    def rotate_and_store(
        self, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
    ) -> None:
        queries, keys, values = _split_heads(qkv, attention)
        queries.copy_(_rotate(queries, attention.query_norm, attention, layout))
        keys = _rotate(keys, attention.key_norm, attention, layout)
        cache.keys[layout.slots] = keys.to(cache.keys.dtype)
        cache.values[layout.slots] = values.to(cache.values.dtype)

    def attend(
        self, out: Tensor, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: PlainCache
    ) -> None:
        queries = _split_heads(qkv, attention)[0].unflatten(1, (attention.kv_heads, -1))
        tables, counts = layout.table_starts.unique_consecutive(return_counts=True)
        first = 0
        for table, count in zip(tables.tolist(), counts.tolist(), strict=True):
            seen = torch.arange(int(layout.positions[first + count - 1]) + 1, device=self.device)
            slots = layout.tables[table + seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE
            keys, values = cache.keys[slots].float(), cache.values[slots].float()
            for start in range(first, first + count, QUERY_CHUNK):
                rows = slice(start, min(start + QUERY_CHUNK, first + count))
                scores = torch.einsum("qhgd,khd->hgqk", queries[rows].float(), keys)
                scores *= attention.scale
                if attention.soft_cap is not None:
                    self.soft_cap(scores, attention.soft_cap)
                age = layout.positions[rows, None] - seen
                hidden = (age < 0) | (age >= (attention.window or len(seen)))
                shares = scores.masked_fill(hidden, -torch.inf).softmax(-1)
                out[rows] = torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1)
            first += count

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def store_tokens(self, tokens: Tensor, slots: Tensor, latest: Tensor, history: Tensor) -> None:
        sampled = latest[(-1 - tokens).clamp(min=0), 0].clamp(min=0)
        history[slots] = tokens.copy_(torch.where(tokens < 0, sampled, tokens))

    def sample(self, out: Samples, logits: Tensor, plan: SamplePlan, history: History) -> None:
        sample(out, logits, plan, history)


def _split_heads(qkv: Tensor, attention: Attention) -> tuple[Tensor, ...]:
    counts = [attention.heads, attention.kv_heads, attention.kv_heads]
    return tuple(qkv.unflatten(1, (-1, attention.head_size)).split(counts, dim=1))


def _rotate(heads: Tensor, norm: Norm | None, attention: Attention, layout: BatchLayout) -> Tensor:
    heads = heads.float() if norm is None else normalise(heads, norm)
    if attention.rotary is None:
        return heads
    cos, sin = attention.rotary[layout.positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
