"""Like launches.py, for what only some families and types of cache launch, at their real shapes."""

import attrs
import torch

from tests.kernels.gpu.launches import FP8, empty, kernels_for, layout_for, run_layer
from triolet.kernels.interface import (
    Attention,
    ClampedSwiglu,
    DeltaRule,
    Norm,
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
    "Qwen3-8B": _attention(32, 8, 128, 128, ["query", "key"]),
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
# Experts, and how many a row gets: DeepSeek-V3, Kimi K2, GLM-4.5, Qwen3-Next and Gemma 4.
ROUTERS = [
    (256, 8, {"scoring": "sigmoid", "bias": empty(256), "groups": 8, "chosen_groups": 4}),
    (384, 8, {"scoring": "sigmoid", "bias": empty(384), "scales": empty(384)}),
    (160, 8, {"scoring": "sigmoid", "bias": empty(160)}),
    (512, 10, {}),
    (128, 8, {"scales": empty(128)}),
]


def run_router(kernels, experts, chosen, rule):
    indices = empty(ROWS, chosen, dtype=torch.int32)
    routing = Routing(experts=indices, weights=empty(ROWS, chosen), pairs=indices, starts=indices)
    kernels.route(routing, empty(ROWS, experts), RoutingRule(renormalise=True, **rule))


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


def run_sample(capability, dtype):
    """Every such kernel, and each type of cache."""
    kernels, decoding = kernels_for(capability, dtype), layout_for(256, decoding=True)
    run_elementwise(kernels)
    run_router(kernels, *ROUTERS[0])
    run_delta_net(kernels, layout_for(ROWS))
    run_layer(kernels, ATTENTIONS["gpt-oss, full"], decoding, 256, FP8)
    run_layer(kernels, ATTENTIONS["Gemma 4 31B, full"], decoding, 256, torch.int8)
    run_layer(kernels, LATENT, decoding, 256)


def run_all(capability, dtype):
    run_sample(capability, dtype)
    layout = layout_for(ROWS)
    for kernels in (kernels_for(capability, dtype, fixed) for fixed in (False, True)):
        for router in ROUTERS:
            run_router(kernels, *router)
        for heads in (16, 32, 48, 64):
            run_delta_net(kernels, layout, heads=heads)
        for attention in ATTENTIONS.values():
            for kv_dtype in (dtype, torch.int8, FP8):
                run_layer(kernels, attention, layout, ROWS, kv_dtype)
