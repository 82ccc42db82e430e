"""Random cases that compare any back end with the plain one, in float32 on the CPU.

Outputs start as NaN, so an element that a kernel skips fails the comparison.
"""

import random

import attrs
import numpy as np
import torch

from triolet.kernels.block_forms import FP4_TABLE
from triolet.kernels.interface import (
    BAD_WORD_TOKENS,
    BLOCK_SIZE,
    ROW_PLAN,
    Attention,
    BatchLayout,
    History,
    Norm,
    Quantized,
    Routing,
    RoutingRule,
    SamplePlan,
    Samples,
)
from triolet.kernels.plain import PlainKernels, dequantize
from triolet.kernels.plain_attention import PlainCache
from triolet.model.quantization.quantize import quantize, quantize_for
from triolet.model.runtime.interface import bad_words

PLAIN = PlainKernels(torch.device("cpu"), torch.float32)

FLOAT_FORMS = ["float32", "float16", "bfloat16"]
ROUNDING_FORMS = ["int8", "int4"]
STORED_FORMS = ["stored-int8", "stored-fp8", "stored-int4", "stored-int4-ordered"]
FORMS = FLOAT_FORMS + ROUNDING_FORMS + STORED_FORMS


def poisoned(*shape):
    return torch.full(shape, torch.nan)


def indices(values):
    return torch.tensor(values, dtype=torch.int32)


UNEVEN_TABLE = (-128, -101, -80, -63, -47, -33, -20, -9, 2, 14, 27, 39, 55, 70, 91, 127)
TABLE_FORMS = {
    "nvfp4": (FP4_TABLE, 16, torch.float8_e4m3fn),
    "mxfp4": (FP4_TABLE, 32, torch.float8_e8m0fnu),
    "uneven": (UNEVEN_TABLE, 32, torch.float16),
}


def with_table(form, outputs, inputs, group=None):
    table, usual, dtype = TABLE_FORMS[form]
    group = group or usual
    scales = (2 ** (10 * torch.rand(outputs, -(-inputs // group)) - 9)).to(dtype)
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    output_scales = (0.5 + torch.rand(outputs)) / inputs**0.5 / max(table)
    return Quantized(codes, scales, group, table=table, output_scales=output_scales)


def random_weight(form, outputs, inputs, group=48):
    if form in TABLE_FORMS:
        return with_table(form, outputs, inputs)
    if form in FLOAT_FORMS:
        return (torch.randn(outputs, inputs) / inputs**0.5).to(getattr(torch, form))
    rounds = form in ROUNDING_FORMS
    group = 32 if rounds else group
    shape = outputs, -(-inputs // group)
    scales = ((torch.rand(shape) + 0.5) / inputs**0.5).half()
    if "int4" in form:
        codes, zeros = (torch.randint(16, s, dtype=torch.uint8) for s in ((outputs, inputs), shape))
        order = torch.randperm(inputs).int() if "ordered" in form else None
        return Quantized(codes, scales / 8, group, zeros, order, rounds)
    if "fp8" in form:
        codes = (torch.randn(outputs, inputs) ** 5).clamp(-448, 448).to(torch.float8_e4m3fn)
        return Quantized(codes, scales.float() / 30, group)
    codes = torch.randint(-127 if rounds else -128, 128, (outputs, inputs), dtype=torch.int8)
    return Quantized(codes, scales / 64, group, rounds_inputs=rounds)


def random_inputs(rows, inputs):
    """Rows that rounding to 8 bits leaves as they are, so that it hides no fault."""
    codes = torch.randint(-127, 128, (rows, inputs))
    codes[:, ::32] = 127
    return codes * torch.rand(rows, -(-inputs // 32)).repeat_interleave(32, 1)[:, :inputs] / 64


def agree(kernels, run, tolerance=1e-4):
    ours, expected = run(kernels), run(PLAIN)
    tolerance = max(tolerance, getattr(kernels, "tolerance", 0))
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)
    return ours


def check_quantize(kernels, form, kind):
    weight = random_weight(form, 70, 500)  # more than one task, and a last group that is short
    weight[0], weight[1], weight[2], weight[3] = 0, weight[1].abs(), -weight[2].abs(), 1e-7
    ours, theirs = quantize_for(kernels, weight, kind), quantize(weight, kind)
    # With four bits, the order of a sum can move a scale to the next float16.
    assert (ours.codes != theirs.codes).float().mean() <= (0 if kind == "int8" else 1e-3)
    assert kind == "int8" or torch.equal(ours.zeros, theirs.zeros)
    errors = [(dequantize(each) - weight).norm(dim=1) for each in (ours, theirs)]
    torch.testing.assert_close(*errors, rtol=1e-3, atol=0)


def check_matmul(kernels, form, rows, outputs, inputs, group=48):
    weight, x = random_weight(form, outputs, inputs, group), random_inputs(rows, inputs)
    bias = torch.randn(outputs) if rows % 2 else None

    def run(backend, x=x):
        out = poisoned(len(x) + 1, outputs)
        backend.matmul(out[:-1], x, backend.pack(weight, bias))
        assert out[-1].isnan().all(), "it wrote past its output"
        return out[:-1]

    return agree(kernels, run), run


def check_experts(kernels, form, rows, experts=6, chosen=2, hidden=40, inner=70):
    scores, x = torch.randn(rows, experts), random_inputs(rows, hidden)
    scores[0] = 0  # a tie
    middle = random_inputs(rows * chosen, inner)
    ups = [random_weight(form, inner, hidden) for _ in range(experts)]
    downs = [random_weight(form, hidden, inner) for _ in range(experts)]

    def run(backend):
        routing = Routing(
            experts=indices([[-1] * chosen] * rows),
            weights=poisoned(rows, chosen),
            pairs=indices([-1] * (rows * chosen)),
            starts=indices([-1] * (experts + 1)),
        )
        up, down = poisoned(rows * chosen, inner), poisoned(rows * chosen, hidden)
        out = poisoned(rows, hidden)
        backend.route(routing, scores, RoutingRule(renormalise=bool(rows % 2)))
        backend.expert_matmul(up, x, backend.pack_experts(ups), routing)
        backend.expert_matmul(down, middle, backend.pack_experts(downs), routing)
        backend.combine(out, down, routing)
        return [*attrs.astuple(routing), up, down, out]

    agree(kernels, run)


def random_attention(seed):
    generator = random.Random(seed)
    size, kv_heads = generator.choice([8, 24, 64, 80]), generator.choice([1, 2, 3])
    angles = torch.randn(256, generator.choice([size // 2, size // 4]))
    norms = [Norm(torch.rand(size) + 0.5, 1e-6) if seed % 3 == 0 else None for _ in range(2)]
    return Attention(
        heads=kv_heads * generator.choice([1, 3, 4, 7, 16]),
        kv_heads=kv_heads,
        head_size=size,
        scale=size**-0.5,
        rotary=torch.cat([angles.cos(), angles.sin()], dim=1) if seed % 5 else None,
        query_norm=norms[0],
        key_norm=norms[1],
        window=generator.choice([None, None, 1, 7, 40]),
        soft_cap=generator.choice([None, None, 2.0]),
    )


def layout_of(spans, tables):
    """`spans` are (sequence, start, end)."""
    rows = [(sequence, at) for sequence, start, end in spans for at in range(start, end)]
    starts = np.cumsum([0, *map(len, tables)]).tolist()
    return BatchLayout(
        positions=indices([at for _, at in rows]),
        slots=indices(
            [tables[s][at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for s, at in rows]
        ),
        table_starts=indices([starts[sequence] for sequence, _ in rows]),
        tables=indices([block for table in tables for block in table]),
        span_starts=indices(np.cumsum([0, *(end - start for _, start, end in spans), 0])),
        decoding=len(rows) == len(spans),
        max_length=256,
    )


def check_attention(kernels, seed, kv_dtype=torch.float32, tolerance=1e-4):
    """Ragged steps over scattered blocks that an earlier owner left full of NaN."""
    generator = random.Random(seed)
    attention = random_attention(seed)
    lengths = [generator.randrange(2, 100) for _ in range(4)]
    blocks = generator.sample(range(32), 28)
    tables = [blocks[7 * index : 7 * index + 7] for index in range(4)]
    cuts = [generator.choice([n - 1, generator.randrange(1, n)]) for n in lengths]
    steps = [
        [(index, 0, cut) for index, cut in enumerate(cuts)],
        [(index, cuts[index], lengths[index]) for index in (2, 0, 3, 1)],
    ]
    steps.append([(index, lengths[index], lengths[index] + 1) for index in range(4)])
    width = (attention.heads + 2 * attention.kv_heads) * attention.head_size
    inputs = [torch.randn(sum(end - start for _, start, end in step), width) for step in steps]

    def run(backend):
        cache = backend.new_cache(32, attention, kv_dtype)
        if isinstance(cache, PlainCache):
            cache.keys[:] = cache.values[:] = torch.nan
        else:
            whole = layout_of([(index, 0, 7 * BLOCK_SIZE) for index in range(4)], tables)
            backend.rotate_and_store(poisoned(28 * BLOCK_SIZE, width), attention, whole, cache)
        outputs = []
        for step, given in zip(steps, inputs, strict=True):
            qkv, layout = given.clone(), layout_of(step, tables)
            outputs.append(poisoned(len(qkv), attention.heads * attention.head_size))
            backend.rotate_and_store(qkv, attention, layout, cache)
            backend.attend(outputs[-1], qkv, attention, layout, cache)
        return outputs

    agree(kernels, run, tolerance)


def plan_of(count, masks=None, bias_starts=(0,), bias_tokens=(), bias_values=(), words=(), **given):
    """A greedy plan, but for the fields given."""
    rows = np.zeros(count, ROW_PLAN)
    absent = dict.fromkeys(["forced", "logprobs", "mask", "bias"], -1)
    for name, value in ({"top_p": 1, "repetition": 1} | absent | given).items():
        rows[name] = value
    return SamplePlan(
        rows=rows,
        masks=np.array(np.zeros((0, 0)) if masks is None else masks, np.int32),
        bias_starts=np.array(bias_starts, np.int32),
        bias_tokens=np.array(bias_tokens, np.int32),
        bias_values=np.array(bias_values, np.float32),
        bad_words=bad_words(words).tokens if words else np.zeros((0, BAD_WORD_TOKENS), np.int32),
    )


def history_of(tokens):
    """One sequence's, in blocks that are in reverse order."""
    blocks = len(tokens) // BLOCK_SIZE + 1
    padded = indices([*tokens, *[-1] * (blocks * BLOCK_SIZE - len(tokens))])
    return History(padded.view(blocks, -1).flip(0).flatten(), indices(range(blocks)[::-1]))


def run_sampling(kernels, logits, plan, history=None):
    out = Samples(
        indices([[-7] * 6] * len(logits)), poisoned(len(logits), 6), indices([-7] * len(logits))
    )
    before = logits.clone()
    kernels.sample(out, logits, plan, history or history_of([]))
    torch.testing.assert_close(logits, before, atol=0, rtol=0, equal_nan=True)
    return out


def check_sampling(kernels, seed, rows=48, size=333):
    generator = np.random.default_rng(seed)
    logits = 3 * torch.randn(rows, size)
    likely = logits.topk(4).indices.flatten().numpy()
    history = history_of(generator.choice(likely, 400).tolist())
    plan = plan_of(
        rows,
        temperature=generator.choice([0, 0.3, 1, 2], rows),
        top_k=generator.choice([0, 0, 2, 40], rows),
        top_p=generator.choice([1, 1, 0.9, 0.2], rows),
        min_p=generator.choice([0, 0, 0.1], rows),
        uniform=generator.random(rows),
        forced=generator.choice([-1, -1, -1, 5], rows),
        logprobs=5,
        mask=generator.choice([-1, -1, 0, 1], rows),
        masks=generator.integers(-(2**31), 2**31, (2, -(-size // 32))),
        repetition=generator.choice([1, 1.5], rows),
        presence=generator.choice([0, 1, -1], rows),
        frequency=generator.choice([0, 0.7], rows),
        seen_start=generator.choice([0, 70, 400], rows),
        seen_end=generator.integers(300, size=rows),
        prompt_length=70,
        table_start=generator.integers(5, size=rows),
        bias=generator.choice([-1, -1, 0, 1], rows),
        bias_starts=[0, 20, 20 + size],
        bias_tokens=[*generator.choice(size, 20, replace=False), *range(size)],
        bias_values=generator.choice([0, 2, -1, -np.inf], 20 + size),
    )
    agree(kernels, lambda backend: attrs.astuple(run_sampling(backend, logits, plan, history)))
