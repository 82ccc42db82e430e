"""Compiles Triton's launches for a card that is not there, and reads what the compiler made."""

import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature


def intercept_launches(capability, on_new):
    """Calls `on_new(name, arguments, compile)` in place of each launch that Triton would compile.

    Triton's own binder specialises the arguments, so alignments and ones count as on a card.
    """
    target, binders, seen = GPUTarget("cuda", capability, 32), {}, set()
    backend = make_backend(target)

    def run(kernel, *arguments, grid, warmup, **named):
        assert "enable_fp_fusion" in named, f"{kernel.__name__}: Triton 3.10 changes that default"
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(
                kernel.signature, kernel.params, backend
            )
        bound, specialization, options = binders[kernel](*arguments, **named)
        if (key := (kernel.__name__, str(specialization), str(options))) in seen:
            return
        seen.add(key)

        def compile():
            parsed, *source = kernel._pack_args(backend, named, bound, specialization, options)
            return triton.compile(ASTSource(kernel, *source), target, parsed.__dict__)

        on_new(kernel.__name__, bound, compile)

    JITFunction.run = run


def usage_of(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    return {"registers": registers, "spilled": stack, "shared": compiled.metadata.shared}


def loop_of(compiled):
    """What the loop around the matrix products does about memory, from Triton's GPU IR."""
    ir = compiled.asm["ttgir"]
    loops = re.findall(r"^( +)\S[^\n]* scf\.for [^\n]*\n(.*?)^\1\}", ir, re.M | re.S)
    bodies = [body for _, body in loops if re.search(r"tt\.dot|warp_group_dot ", body)]
    if not bodies:
        return {}
    (body,) = bodies
    lines = [line.split(" loc(")[0] for line in body.splitlines()]

    def is_used_in_its_turn(name):
        users = [line for line in lines if re.search(rf"{name}\b(?! =)", line)]
        return any("scf.yield" not in line for line in users)

    loads = re.findall(r"(%\w+) = tt\.load ", body)
    buffers = re.findall(r"ttg\.local_alloc +: \(\) -> !ttg\.memdesc<(\d+)x\d+x\d+x", ir)
    products = re.findall(r"\b(wgmma|mma)\.\S*?\.f32\.(\w+)", compiled.asm["ptx"])
    return {
        "async_copies": body.count("ttg.async_copy_global_to_local"),
        "buffers": min(map(int, buffers), default=0),
        "prefetches": sum(not is_used_in_its_turn(name) for name in loads),
        "awaited_loads": sum(map(is_used_in_its_turn, loads)),
        "products": sorted(set(map(" ".join, products))),
    }
