"""The plain torch back end: the oracle for the others, and the way to run where they cannot."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from triolet.arithmetic import round_up
from triolet.kernels import plain_attention, plain_recurrence
from triolet.kernels.block_forms import BlockForm
from triolet.kernels.interface import (
    LOW_RANK_PANEL,
    Activation,
    AdapterRows,
    Attention,
    ClampedSwiglu,
    History,
    LowRank,
    Norm,
    Quantized,
    Routing,
    RoutingRule,
    SamplePlan,
    Samples,
)
from triolet.kernels.plain_attention import PlainCache, normalise
from triolet.kernels.plain_sampling import sample


@attrs.frozen
class PlainMatrix:
    weight: Tensor
    bias: Tensor | None
    fp8_inputs: bool = False


def dequantize(weight: Quantized) -> Tensor:
    values = _of_groups(weight) if weight.blocks is None else _of_blocks(weight, weight.blocks)
    if weight.order is None:
        return values
    unordered = values.new_zeros(len(values), int(weight.order.max()) + 1)
    return unordered.index_add_(1, weight.order, values)


def _of_blocks(weight: Quantized, form: BlockForm) -> Tensor:
    def for_each_group(scales: Tensor, subs: Tensor | None) -> Tensor:
        own = scales.float().repeat_interleave(form.block // form.group, dim=1)
        return (own if subs is None else own * subs)[:, :, None]

    codes: Tensor = weight.codes.float() - form.zero
    if form.table is not None:
        codes = torch.tensor(form.table, device=codes.device).float()[weight.codes.int()]
    values = codes.view(len(codes), -1, form.group) * for_each_group(
        weight.scales, weight.sub_scales
    )
    if weight.mins is not None:
        values -= for_each_group(weight.mins, weight.sub_mins)
    return values.flatten(1)


def _of_groups(weight: Quantized) -> Tensor:
    groups = torch.arange(weight.codes.shape[1], device=weight.codes.device) // weight.group
    if weight.table is None:
        codes = weight.codes.float() - (0 if weight.zeros is None else weight.zeros[:, groups])
    else:
        codes = torch.tensor(weight.table, device=groups.device).float()[weight.codes.int()]
    values = codes * weight.scales.float()[:, groups]
    if weight.output_scales is not None:
        values *= weight.output_scales[:, None]
    return values


def round_to_fp8(x: Tensor) -> Tensor:
    """Each row in E4M3, scaled by the power of two that brings its largest between 128 and 256."""
    largest = x.float().abs().amax(dim=1, keepdim=True).clamp(min=2.0**-100)
    scale = largest / largest.frexp().mantissa / 256
    return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "relu": torch.relu,
    "tanh": torch.tanh,
}


def _from_panels(stored: Tensor, depth: int, width: int) -> Tensor:
    panels = stored[: depth * round_up(width, LOW_RANK_PANEL)].view(-1, depth, LOW_RANK_PANEL)
    return panels.transpose(0, 1).flatten(1)[:, :width].float()


def _choose(scores: Tensor, chosen: int, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    shares, merits = scores.softmax(dim=1), scores
    if rule.scoring == "sigmoid":
        shares = scores.sigmoid()
        merits = shares if rule.bias is None else shares + rule.bias
    if rule.chosen_groups < rule.groups:
        runs = merits.unflatten(1, (rule.groups, -1))
        order = runs.topk(2).values.sum(dim=2).argsort(dim=1, descending=True, stable=True)
        is_out = order.argsort(dim=1) >= rule.chosen_groups
        merits = runs.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    best = merits.argsort(dim=1, descending=True, stable=True)[:, :chosen]
    weights = shares.gather(1, best)
    if rule.renormalise:  # sigmoids can all round to zero
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return best, weights if rule.scales is None else weights * rule.scales[best]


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

    def pack_experts(
        self, weights: Sequence[Tensor | Quantized], biases: Tensor | None = None
    ) -> PlainMatrix:
        parts = [self.pack(weights[0], biases), *map(self.pack, weights[1:])]
        return attrs.evolve(parts[0], weight=torch.stack([part.weight for part in parts]))

    def new_cache(self, blocks: int, attention: Attention, dtype: torch.dtype) -> PlainCache:
        return plain_attention.new_cache(blocks, attention, dtype, self.device)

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

    def low_rank(self, out: Tensor, x: Tensor, terms: LowRank, adapters: AdapterRows) -> None:
        for slot, (start, end) in enumerate(pairwise(adapters.starts.tolist())):
            rows, places = adapters.rows[start:end], adapters.places[slot, terms.first :].tolist()
            for (begin, stop), (rank, at) in zip(
                pairwise(terms.bounds.tolist()), places, strict=False
            ):
                if rank and len(rows):
                    down = _from_panels(adapters.weights[slot, at:], x.shape[1], rank)
                    up = _from_panels(
                        adapters.weights[slot, at + down.numel() :], rank, stop - begin
                    )
                    out[rows, begin:stop] += (x[rows].float() @ down @ up).to(out.dtype)

    def activate(self, out: Tensor, x: Tensor, activation: Activation | ClampedSwiglu) -> None:
        gate, up = x[:, : out.shape[1]].float(), x[:, out.shape[1] :].float()
        if isinstance(activation, ClampedSwiglu):
            gate, limit = gate.clamp(max=activation.limit), activation.limit
            out.copy_(gate * (activation.alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1))
        else:
            gate = _ACTIVATIONS[activation](gate)
            out.copy_(gate * up if up.shape[1] else gate)

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, activation: Activation) -> None:
        out.copy_(x * _ACTIVATIONS[activation](gates.float()))

    def add(self, out: Tensor, x: Tensor, y: Tensor | None, scale: float = 1.0) -> None:
        out.copy_((x.float() if y is None else x.float() + y) * scale)

    def route(self, out: Routing, scores: Tensor, rule: RoutingRule) -> None:
        best, weights = _choose(scores, out.experts.shape[1], rule)
        out.experts.copy_(best)
        out.weights.copy_(weights)
        ranked, pairs = best.flatten().sort(stable=True)
        out.pairs.copy_(pairs)
        out.starts.copy_(
            torch.searchsorted(ranked, torch.arange(len(out.starts), device=self.device))
        )

    def expert_matmul(self, out: Tensor, x: Tensor, experts: PlainMatrix, routing: Routing) -> None:
        x = round_to_fp8(x) if experts.fp8_inputs else x
        shares = routing.pairs.split(routing.starts.diff().tolist())
        for index, (weight, pairs) in enumerate(zip(experts.weight, shares, strict=True)):
            bias = None if experts.bias is None else experts.bias[index]
            out[pairs] = functional.linear(x[pairs // (len(out) // len(x))], weight, bias)

    def combine(self, out: Tensor, x: Tensor, routing: Routing) -> None:
        out.copy_((x.unflatten(0, routing.weights.shape) * routing.weights[..., None]).sum(dim=1))

    rotate_and_store = staticmethod(plain_attention.rotate_and_store)
    store_latents = staticmethod(plain_attention.store_latents)
    attend = staticmethod(plain_attention.attend)
    convolve = staticmethod(plain_recurrence.convolve)
    delta_rule = staticmethod(plain_recurrence.delta_rule)

    def pool(self, out: Tensor, x: Tensor, weights: Tensor, starts: Tensor, largest: bool) -> None:
        for pooled, (start, end) in zip(out, pairwise(starts.tolist()), strict=True):
            kept = weights[start:end].nonzero()[:, 0] + start
            rows = x[kept].float()
            pooled.copy_(rows.amax(dim=0) if largest and len(kept) else weights[kept] @ rows)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def store_tokens(self, tokens: Tensor, slots: Tensor, latest: Tensor, history: Tensor) -> None:
        sampled = latest[(-1 - tokens).clamp(min=0), 0].clamp(min=0)
        history[slots] = tokens.copy_(torch.where(tokens < 0, sampled, tokens))

    def sample(self, out: Samples, logits: Tensor, plan: SamplePlan, history: History) -> None:
        sample(out, logits, plan, history)
