"""The tiles, stages and splits of quantized and expert matmuls, beside cuBLAS and the roofline.

cuBLAS multiplies unquantized weights. The roofline has its rate, which FP8 products can pass.
"""

import json
from functools import partial

import attrs
import torch

from tests.gpu_check.sweeping import Trial, copies_for, sweep_all
from tests.gpu_check.timings import DEVICE, DTYPE, HAS_GPU, kernels
from triolet.kernels.gpu import cublas
from triolet.kernels.gpu.matmul import matmul
from triolet.kernels.gpu.matmul_tiles import default_tile
from triolet.kernels.interface import Quantized, Routing, RoutingRule

# Outputs, inputs, experts, and how many a row chooses.
GATE_UP, DOWN, ATTENTION_OUT = (24576, 4096, 1, 1), (4096, 12288, 1, 1), (4096, 4096, 1, 1)
QWEN3_30B_A3B = (1536, 2048, 128, 8)
FEW = {"splits": (1, 2, 4, 8, 16), "stages": (3, 4, 5), "outputs": (64, 128), "inputs": (64, 128)}
MANY = {
    "stages": (3, 4, 5),
    "inputs": (64, 128),
    "outputs": (64, 128, 256),
    "rows": (64, 128, 256),
    "warps": (4, 8),
    "splits": (1, 2, 4),
}
CASES = {
    "int4 attention out, 1 row": ("int4", ATTENTION_OUT, 1),
    "int4 gate and up, 1 row": ("int4", GATE_UP, 1),
    "int4 down, 64 rows": ("int4", DOWN, 64),
    "int4 gate and up, 512 rows": ("int4", GATE_UP, 512),  # where cuBLAS takes over
    "int8 down, 1 row": ("int8", DOWN, 1),
    "int8 down, 256 rows": ("int8", DOWN, 256),
    "fp8 down, 1 row": ("fp8", DOWN, 1),
    "fp8 gate and up, 4096 rows": ("fp8", GATE_UP, 4096),
    "experts, 1 row": ("float", QWEN3_30B_A3B, 1),
    "experts, 4096 rows": ("float", QWEN3_30B_A3B, 4096),
    "int4 experts, 64 rows": ("int4", QWEN3_30B_A3B, 64),
}
REHEARSAL = {"int4": ("int4", (16, 256, 1, 1), 1), "experts": ("fp8", (16, 128, 2, 1), 1)}

random = partial(torch.randn, dtype=DTYPE, device=DEVICE)


def weight_of(form, outputs, inputs):
    if form == "float":
        return random(outputs, inputs) / inputs**0.5
    group = 32 if form == "int8" else 128
    scales = (torch.rand(outputs, inputs // group, device=DEVICE) / 100).half()
    if form == "fp8":
        codes = random(outputs, inputs).to(torch.float8_e4m3fn)
        return Quantized(codes, scales, group, fp8_inputs=kernels().card.has_fp8)
    draw = partial(torch.randint, device=DEVICE)
    if form == "int8":
        return Quantized(draw(-127, 128, (outputs, inputs), dtype=torch.int8), scales, group)
    codes, zeros = (draw(16, size, dtype=torch.uint8) for size in ((outputs, inputs), scales.shape))
    return Quantized(codes, scales, group, zeros)


def routing_of(rows, experts, chosen):
    indices = partial(torch.empty, dtype=torch.int32, device=DEVICE)
    routing = Routing(
        experts=indices(rows, chosen),
        weights=random(rows, chosen).float(),
        pairs=indices(rows * chosen),
        starts=indices(experts + 1),
    )
    kernels().route(routing, random(rows, experts).float(), RoutingRule(renormalise=True))
    return routing


def trial_of(form, shape, rows, choices):
    (outputs, inputs, experts, chosen), backend = shape, kernels()
    routing = routing_of(rows, experts, chosen) if experts > 1 else None
    used = 1 if routing is None else len(routing.experts.unique())
    pack = partial(backend.pack_experts, [weight_of(form, outputs, inputs)] * experts)
    first = pack()
    stored = sum(
        part.nbytes for part in (first.data, first.scales, first.zeros) if part is not None
    )
    read_bytes = stored * used // experts
    copies = min(copies_for(read_bytes), max(1, 2**32 // stored))
    matrices = [first, *(pack() for _ in range(copies - 1))]
    x, out = random(rows, inputs), random(rows * chosen, outputs)

    def run(tile, index, **changes):
        matrix = attrs.evolve(matrices[index], **changes)
        tile = tile or default_tile(backend.card, matrix, len(out), DTYPE.itemsize, fixed=False)
        matmul(out, x, matrix, routing, tile, backend.workspace)

    # For experts, as if the rows were already gathered, and dealt evenly to those that are used.
    floats, dealt = random(copies, used, outputs, inputs), random(used, len(out) // used, inputs)
    peers = {"cublas": lambda index: torch.matmul(dealt, floats[index].mT)}
    if routing is None:
        peers["cublas"] = lambda index: cublas.linear(out, x, floats[index, 0], None)
        peers["dequantize, then cublas"] = lambda index: cublas.dequantized_linear(
            out, x, matrices[index], backend.workspace
        )
    if first.fp8_inputs:
        peers["unrounded inputs"] = partial(run, None, fp8_inputs=False)
    default = default_tile(backend.card, first, len(out), DTYPE.itemsize, fixed=False)
    return Trial(
        default=default,
        choices=choices or (FEW if default.rows < 128 else MANY),
        run=run,
        copies=copies,
        out=out,
        peers=peers,
        read_bytes=read_bytes,
        flops=2 * len(out) * outputs * inputs,
    )


def run(rehearsal: bool) -> dict:
    cases, choices = (REHEARSAL, {"splits": (2,)}) if rehearsal else (CASES, None)
    return sweep_all({name: partial(trial_of, *case, choices) for name, case in cases.items()})


if __name__ == "__main__":
    print(json.dumps(run(rehearsal=not HAS_GPU), indent=1))
