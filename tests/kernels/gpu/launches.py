"""Runs the real back end on meta tensors, so the launches are exactly those that a model makes."""

import attrs
import torch

from tests.support.kernel_cases import TABLE_FORMS, plan_of
from triolet.kernels.block_forms import BLOCK_FORMS
from triolet.kernels.gpu.backend import TritonKernels
from triolet.kernels.gpu.card import Card
from triolet.kernels.interface import (
    Attention,
    BatchLayout,
    History,
    Norm,
    Quantized,
    Routing,
    RoutingRule,
    Samples,
    StateSlots,
)

META = torch.device("meta")
PROCESSORS = {80: 108, 89: 142, 90: 132}  # A100, L40S and H100
FP8 = torch.float8_e4m3fn
# Hidden size, inner size, heads, KV heads and head size.
SHAPES = {"8B": (4096, 12288, 32, 8, 128), "72B": (8192, 29568, 64, 8, 128)}
ODD_HEADS = [(8, 4, 256), (32, 32, 96), (14, 2, 64)]  # Gemma 3, Phi-3 and Qwen2.5-0.5B


def kernels_for(capability, dtype, fixed=False):
    return TritonKernels(META, dtype, fixed, Card(capability, PROCESSORS[capability]))


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def run_attention(kernels, heads, kv_heads, size, rows, decoding=False, sequences=256):
    norm = Norm(empty(size), 1e-6)
    attention = Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        scale=0.1,
        rotary=empty(8, size),
        query_norm=norm,
        key_norm=norm,
        window=1024 if size != 128 else None,
        soft_cap=50.0 if size == 256 else None,
    )
    run_layer(kernels, attention, layout_for(rows, decoding, sequences), rows)


def layout_for(rows, decoding=False, sequences=256):
    index = empty(min(rows, sequences) + 1, dtype=torch.int32)
    names = ("positions", "slots", "table_starts", "tables", "span_starts")
    states = StateSlots(sources=index, targets=index, snapshots=index, repeats=index)
    fields = dict.fromkeys(names, index)
    return BatchLayout(**fields, decoding=decoding, max_length=32768, states=states)


def run_layer(kernels, attention, layout, rows, kv_dtype=None):
    def activations(width):
        return empty(rows, width, dtype=kernels.dtype)

    cache = kernels.new_cache(8, attention, kv_dtype or kernels.dtype)
    heads = attention.heads + (0 if attention.queries_only else 2 * attention.kv_heads)
    qkv = activations(heads * attention.head_size)
    if attention.latent:
        kernels.store_latents(activations(attention.head_size), attention, layout, cache)
    kernels.rotate_and_store(qkv, attention, layout, cache)
    out = activations(attention.heads * attention.value_size)
    kernels.attend(out, qkv, attention, layout, cache)


def weight_of(kernels, outputs, inputs, codes=None, group=0, ordered=False):
    """FP8 is as its checkpoints have it: with rounded inputs, on the cards that can."""
    if codes is None:
        return empty(outputs, inputs, dtype=kernels.dtype)
    if form := BLOCK_FORMS.get(codes):
        scales = empty(outputs, inputs // form.block, dtype=torch.float16)
        subs = empty(outputs, inputs // form.group, dtype=torch.int8) if form.has_subs else None
        codes = empty(outputs, inputs, dtype=torch.uint8)
        mins = {"mins": scales, "sub_mins": subs} if form.has_mins else {}
        return Quantized(codes, scales, form.group, blocks=form, sub_scales=subs, **mins)
    if codes in TABLE_FORMS:
        table, group, scale_type = TABLE_FORMS[codes]
        scales = empty(outputs, -(-inputs // group), dtype=scale_type)
        codes = empty(outputs, inputs, dtype=torch.uint8)
        return Quantized(codes, scales, group, table=table, output_scales=empty(outputs))
    groups = outputs, -(-inputs // group)
    zeros = empty(*groups, dtype=torch.uint8) if codes == torch.uint8 else None
    order = empty(inputs, dtype=torch.int32) if ordered else None
    scales = empty(*groups, dtype=torch.float16)
    weight = Quantized(empty(outputs, inputs, dtype=codes), scales, group, zeros, order)
    rounds = codes == FP8 and group % 128 == 0 and kernels.card.has_fp8
    return attrs.evolve(weight, fp8_inputs=rounds)


def run_matmul(kernels, outputs, inputs, form, row_counts):
    matrix = kernels.pack(weight_of(kernels, outputs, inputs, *form))
    for rows in row_counts:
        out, x = (empty(rows, width, dtype=kernels.dtype) for width in (outputs, inputs))
        kernels.matmul(out, x, matrix)


def run_experts(kernels, count, chosen, form, row_counts, hidden=2048, inner=1536):
    experts = kernels.pack_experts([weight_of(kernels, inner, hidden, *form)] * count)
    for rows in row_counts:
        indices = empty(rows, chosen, dtype=torch.int32)
        routing = Routing(
            experts=indices, weights=empty(rows, chosen), pairs=indices, starts=indices
        )
        x, out = (
            empty(*size, dtype=kernels.dtype) for size in ((rows, hidden), (rows * chosen, inner))
        )
        kernels.route(routing, empty(rows, count), RoutingRule(renormalise=True))
        kernels.expert_matmul(out, x, experts, routing)
        kernels.combine(x, out, routing)


def run_rowwise(kernels, hidden, inner, rows=1):
    x, tokens = empty(rows, hidden, dtype=kernels.dtype), empty(rows, dtype=torch.int32)
    kernels.embed(x, kernels.pack(weight_of(kernels, 32000, hidden, torch.int8, 32)), tokens)
    kernels.gather(x, x, tokens)
    kernels.norm(x, x, Norm(empty(hidden), 1e-6), x)
    kernels.activate(*(empty(rows, n * inner, dtype=kernels.dtype) for n in (1, 2)), "silu")
    kernels.soft_cap(empty(rows, 32000), 30.0)


def run_sampling(kernels, vocab_size):
    indices, entries = empty(16, dtype=torch.int32), empty(4, 21, dtype=torch.int32)
    kernels.store_tokens(indices, indices, entries, indices)
    out, history = Samples(entries, empty(4, 21), indices), History(indices, indices)
    kernels.sample(out, empty(4, vocab_size), plan_of(4), history)


def run_usual(capability, dtype):
    """Every kernel, at the smallest and the largest tiles of an 8B model."""
    free, fixed = (kernels_for(capability, dtype, each) for each in (False, True))
    hidden, inner, *heads = SHAPES["8B"]
    run_rowwise(free, hidden, inner)
    run_sampling(free, 151936)
    for kernels in (free, fixed):
        run_attention(kernels, *heads, 2048)
    run_attention(free, *ODD_HEADS[0], 2048)
    run_matmul(fixed, hidden, inner, (), [1])
    for form in ((torch.int8, 32), (torch.uint8, 128), (FP8, 128)):
        run_matmul(free, hidden, inner, form, [1, 512, 2048])
    run_matmul(free, hidden, inner, ["nvfp4"], [1])
    run_matmul(free, hidden, inner, ["Q4_K"], [1])
    run_experts(free, 8, 2, ["mxfp4"], [1])
    for form in ((), (torch.uint8, 32, True)):
        run_experts(free, 8, 2, form, [1, 2048])


def run_wide(capability, dtype):
    """Those, and every tile of every form, at more shapes."""
    run_usual(capability, dtype)
    free, fixed = (kernels_for(capability, dtype, each) for each in (False, True))
    hidden, inner, *wide_heads = SHAPES["72B"]
    run_rowwise(free, hidden, inner)
    for vocab_size in (32000, 50257, 262144):
        run_sampling(free, vocab_size)
    for heads in (SHAPES["8B"][2:], wide_heads, *ODD_HEADS):
        run_attention(free, *heads, 2048)
        run_attention(fixed, *heads, 2048)
    run_attention(free, *wide_heads, 2048, sequences=1024)
    forms = [(torch.int8, 32), (torch.int8, inner), (torch.uint8, 128)]
    for form in (*forms, (FP8, 64), (FP8, 128), (FP8, inner)):
        run_matmul(free, hidden, inner, form, [1, 32, 64, 512, 2048])
    for form in (*TABLE_FORMS, *BLOCK_FORMS):
        run_matmul(free, hidden, inner, [form], [1, 32, 64, 512, 2048])
    for form in ((), (torch.uint8, 128), (FP8, 128), ["nvfp4"], ["mxfp4"]):
        run_experts(free, 128, 8, form, [1, 512, 1024, 8192])
