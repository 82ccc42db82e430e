"""Compiles every Triton kernel for one card and type, with no GPU, and prints what each needs.

python -m tests.kernels.gpu.cubins 90 bfloat16

The real back end runs on meta tensors, so the launches are exactly those that a model makes.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from triolet.kernels.gpu.backend import TritonKernels
from triolet.kernels.interface import Attention, BatchLayout, Norm, Quantized, Routing

META = torch.device("meta")
TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "u8",
}
# Hidden size, inner size, heads, KV heads and head size.
SHAPES = {"8B": (4096, 12288, 32, 8, 128), "72B": (8192, 29568, 64, 8, 128)}
ODD_HEADS = [(8, 4, 256), (32, 32, 96)]  # Gemma 3 and Phi-3


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def run_attention(kernels, heads, kv_heads, size):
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
    cache = kernels.new_cache(8, attention, kernels.dtype)
    for rows, decoding in ((1, True), (2048, False)):
        qkv = empty(rows, (heads + 2 * kv_heads) * size, dtype=kernels.dtype)
        names = ("positions", "slots", "table_starts", "tables", "span_starts")
        indices = dict.fromkeys(names, empty(rows + 1, dtype=torch.int32))
        layout = BatchLayout(**indices, decoding=decoding, max_length=32768)
        kernels.rotate_and_store(qkv, attention, layout, cache)
        kernels.attend(
            empty(rows, heads * size, dtype=kernels.dtype), qkv, attention, layout, cache
        )


def quantized(dtype, outputs, inputs, group, ordered=False):
    groups = outputs, -(-inputs // group)
    zeros = empty(*groups, dtype=torch.uint8) if dtype == torch.uint8 else None
    order = empty(inputs, dtype=torch.int32) if ordered else None
    codes, scales = empty(outputs, inputs, dtype=dtype), empty(*groups, dtype=torch.float16)
    return Quantized(codes, scales, group, zeros, order)


def run_everything(dtype, is_hopper):
    free, fixed = (TritonKernels(META, dtype, each, is_hopper) for each in (False, True))

    def rows_of(*shape):
        return empty(*shape, dtype=dtype)

    for name, (hidden, inner, *heads) in SHAPES.items():
        run_attention(free, *heads)
        run_attention(fixed, *heads)
        x = rows_of(1, hidden)
        free.norm(x, x, Norm(empty(hidden), 1e-6), x)
        free.activate(rows_of(1, inner), rows_of(1, 2 * inner), "silu")
        fixed.matmul(x, rows_of(1, inner), fixed.pack(rows_of(hidden, inner)))
        forms = {
            "8B": [(torch.int8, 32), (torch.float8_e4m3fn, 128)],
            "72B": [(torch.uint8, 128)],
        }
        for codes, group in forms[name]:
            matrix = free.pack(quantized(codes, hidden, inner, group))
            for rows in (1, 2048) if name == "8B" else (1, 64, 2048):
                free.matmul(rows_of(rows, hidden), rows_of(rows, inner), matrix)
    for heads in ODD_HEADS if dtype == torch.bfloat16 else ():
        run_attention(free, *heads)
    for weight in (rows_of(1536, 2048), quantized(torch.uint8, 1536, 2048, 32, ordered=True)):
        for rows in (1, 2048):
            indices = empty(rows * 2, dtype=torch.int32)
            routing = Routing(experts=indices, weights=indices, pairs=indices, starts=indices)
            experts = free.pack_experts([weight] * 8)
            free.expert_matmul(rows_of(rows * 2, 1536), rows_of(rows, 2048), experts, routing)


def source_of(kernel, arguments, constants):
    """As Triton would specialise the launch: tensors are aligned, and None is a constant."""
    signature, hints = {}, {}
    for index, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if isinstance(value, torch.Tensor):
            signature[name], hints[index,] = (
                f"*{TYPE_NAMES[value.dtype]}",
                [["tt.divisibility", 16]],
            )
        elif value is None:
            constants[name] = None
        else:
            signature[name] = "i32" if isinstance(value, int) else "fp32"
    signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    return ASTSource(kernel, signature, constants, hints)


def usage_of(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    return {"registers": registers, "spilled": stack, "shared": compiled.metadata.shared}


def main(capability, dtype):
    target, seen = GPUTarget("cuda", int(capability), 32), set()

    def compile_instead(kernel, *arguments, grid, warmup, **constants):
        options = {name: constants.pop(name) for name in list(constants) if name.islower()}
        source = source_of(kernel, arguments, constants)
        if source.hash() not in seen:
            seen.add(source.hash())
            usage = usage_of(triton.compile(source, target, options))
            print(json.dumps({"kernel": kernel.__name__, **usage, "constants": constants}))

    JITFunction.run = compile_instead
    run_everything(getattr(torch, dtype), capability == "90")


if __name__ == "__main__":
    main(*sys.argv[1:])
