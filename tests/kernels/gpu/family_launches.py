"""Like launches.py, for what only some families and types of cache launch, at their real shapes."""

import attrs
import torch

from tests.kernels.gpu.launches import FP8, empty, kernels_for, layout_for, run_layer
from triolet.kernels.block_forms import FP4_TABLE
from triolet.kernels.interface import (
    AdapterRows,
    Attention,
    ClampedSwiglu,
    DeltaRule,
    LowRank,
    Norm,
    Quantized,
    Routing,
    RoutingRule,
)

ROWS = 2048


def _attention(heads, kv_heads, size, rotated, norms=(), **rest):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": size}
    fields = {f"{name}_norm": Norm(empty(rest.get("latent", size)), 1e-6) for name in norms}
    return Attention(**sizes, scale=0.1, rotary=empty(8, rotated), **fields, **rest)


LATENT = _attention(128, 1, 576, 64, ["key"], queries_only=True, latent=512)
ATTENTIONS = {
    "Ministral 3": _attention(32, 8, 128, 128, query_scales=empty(8)),
    "Qwen3.5-35B": _attention(16, 2, 256, 64, ["query", "key"]),
    "gpt-oss": _attention(64, 8, 64, 64, sinks=empty(64), window=128),
    "gpt-oss, full": _attention(64, 8, 64, 64, sinks=empty(64)),
    "Gemma 4 31B": _attention(32, 16, 256, 256, ["query", "key", "value"], window=1024),
    "Gemma 4 31B, full": _attention(32, 4, 512, 512, ["query", "key", "value"]),
    "Gemma 4 E2B, shared": _attention(8, 1, 512, 512, ["query"], queries_only=True),
    "DeepSeek-V3": LATENT,
    "DeepSeek-V3, one of 8 ranks": attrs.evolve(LATENT, heads=16),
}
ENCODERS = {
    "MiniLM": Attention(heads=12, kv_heads=12, head_size=32, scale=0.1),
    "BERT": Attention(heads=12, kv_heads=12, head_size=64, scale=0.1),
    "ModernBERT": _attention(12, 12, 64, 64, window=65),
}
# Experts, and how many a row gets: DeepSeek-V3, Kimi K2, GLM-4.5, Qwen3-Next and Gemma 4.
ROUTERS = [
    (256, 8, {"scoring": "sigmoid", "bias": empty(256), "groups": 8, "chosen_groups": 4}),
    (384, 8, {"scoring": "sigmoid", "bias": empty(384), "scales": empty(384)}),
    (160, 8, {"scoring": "sigmoid", "bias": empty(160)}),
    (512, 10, {}),
    (128, 8, {"scales": empty(128)}),
]
# Each form of four-bit codes with a table: the table, the group and the type of its scales.
TABLES = {
    "mxfp4": (FP4_TABLE, 32, torch.float8_e8m0fnu),
    "nvfp4": (FP4_TABLE, 16, FP8),
    "any table": (tuple(range(-120, 120, 15)), 32, torch.float16),
}


def run_tables(kernels, form, row_counts, experts=0, outputs=5760, inputs=2880):
    """At gpt-oss's sizes, whose inputs are no whole number of tiles."""
    (table, group, dtype), chosen = TABLES[form], 4
    codes, scales = empty(outputs, inputs, dtype=torch.uint8), empty(outputs, inputs // group)
    weight = Quantized(codes, scales.to(dtype), group, table=table, output_scales=empty(outputs))
    matrix = kernels.pack_experts([weight] * (experts or 1), empty(experts or 1, outputs))
    for rows in row_counts:
        x, out = empty(rows, inputs, dtype=kernels.dtype), empty(rows * chosen, outputs)
        if experts:
            kernels.expert_matmul(out.to(x.dtype), x, matrix, _routing(rows, chosen))
        else:
            kernels.matmul(out[:rows].to(x.dtype), x, matrix)


def _routing(rows, chosen):
    indices = empty(rows, chosen, dtype=torch.int32)
    return Routing(experts=indices, weights=empty(rows, chosen), pairs=indices, starts=indices)


def run_router(kernels, experts, chosen, rule):
    rule = RoutingRule(renormalise=True, **rule)
    kernels.route(_routing(ROWS, chosen), empty(ROWS, experts), rule)


def run_elementwise(kernels, rows=ROWS, width=2880):
    x, wide = (empty(rows, n * width, dtype=kernels.dtype) for n in (1, 2))
    kernels.activate(x, wide, ClampedSwiglu(1.702, 7.0))
    kernels.gate(x, x, wide[:, width:], "sigmoid")
    kernels.gate(x, x, wide[:, :1], "sigmoid")
    kernels.add(x, x, wide[:, width:], 0.5)


def run_delta_net(kernels, layout, rows=ROWS, key_heads=16, heads=32, size=128):
    sizes = {"key_heads": key_heads, "value_heads": heads, "key_size": size, "value_size": size}
    rule = DeltaRule(**sizes, rates=empty(heads), biases=empty(heads))
    channels = (2 * key_heads + heads) * size
    widths = channels + heads * (size + 2), channels, heads * size
    projected, qkv, out = (empty(rows, width, dtype=kernels.dtype) for width in widths)
    states = empty(8, 4, channels), empty(8, heads, size, size)
    kernels.convolve(qkv, projected[:, :channels], empty(4, channels), layout, states[0])
    kernels.delta_rule(out, qkv, projected[:, -2 * heads :], rule, layout, states[1])


def run_encoder(kernels, attention, rows=ROWS):
    layout = layout_for(rows)
    run_layer(kernels, attention, attrs.evolve(layout, ends=layout.positions), rows)
    x = empty(rows, attention.heads * attention.head_size, dtype=kernels.dtype)
    kernels.activate(x, x, "gelu")
    for largest in (False, True):
        kernels.pool(x[:256], x, empty(rows), layout.span_starts, largest)


def run_low_rank(kernels, rows, inputs=4096, widths=(4096, 1024, 1024), rank=32):
    x, out = (empty(rows, width, dtype=kernels.dtype) for width in (inputs, sum(widths)))
    places, indices = empty(8, 224, 2, dtype=torch.int32), empty(rows, dtype=torch.int32)
    weights = empty(8, 2**20, dtype=kernels.dtype)
    adapters = AdapterRows(weights=weights, places=places, starts=indices, rows=indices)
    terms = LowRank(first=7, bounds=indices[: len(widths) + 1], rank=rank, widest=max(widths))
    kernels.low_rank(out, x, terms, adapters)


def run_sample(capability, dtype):
    """Every such kernel once: the deepest attention, over codes."""
    kernels = kernels_for(capability, dtype)
    run_elementwise(kernels)
    run_router(kernels, *ROUTERS[0])
    run_low_rank(kernels, 16)
    run_delta_net(kernels, layout_for(ROWS))
    run_tables(kernels, "mxfp4", [1], experts=32)
    run_encoder(kernels, ENCODERS["ModernBERT"])
    run_layer(kernels, LATENT, layout_for(256, decoding=True), 256, FP8)


def run_all(capability, dtype):
    run_sample(capability, dtype)
    free, fixed = (kernels_for(capability, dtype, each) for each in (False, True))
    layout = layout_for(ROWS)
    for attention in reversed(ATTENTIONS.values()):
        for kv_dtype in (dtype, torch.int8, FP8):
            run_layer(free, attention, layout, ROWS, kv_dtype)
        run_layer(fixed, attention, layout, ROWS)
    for attention in ENCODERS.values():
        run_encoder(free, attention)
        run_encoder(fixed, attention)
    for form in TABLES:
        run_tables(free, form, [1, 64, 512, 2048])
        run_tables(free, form, [1, 2048], experts=32)
    for router in ROUTERS:
        run_router(free, *router)
    for heads in (16, 48):
        run_delta_net(free, layout, heads=heads)
    run_delta_net(fixed, layout)
    run_low_rank(free, ROWS, 14336, (4096,), 256)
