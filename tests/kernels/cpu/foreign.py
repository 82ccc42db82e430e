"""Checks the kernels as they are written for another processor.

python -m tests.kernels.cpu.foreign avx512 [all]

They run here, with the one instruction that this processor may lack spelled out in plain IR. Every
module is also compiled to the other processor's assembly, whose mnemonics are printed. With `all`,
so are the kernels of newer models and of quantized caches, which takes minutes.
"""

import contextlib
import re
import sys

import pytest
import torch
from llvmlite import binding, ir
from numba.core import codegen

from triolet.kernels.cpu import target

TARGETS = {
    "avx2": ("x86_64-linux-gnu", "haswell", "sse2 avx2 fma f16c"),
    "avx512": ("x86_64-linux-gnu", "cascadelake", "sse2 avx2 fma f16c avx512f avx512vnni"),
    "neon": ("aarch64-linux-gnu", "neoverse-n1", "neon dotprod"),
}
ALL = ["tests/kernels/cpu/test_operations.py", "tests/kernels/test_matmul_forms.py"]
ALL += ["tests/kernels/test_block_forms.py", "tests/kernels/cpu/test_loading_kernels.py"]
DOTS = ("vpdpbusd", "vpdpwssd", "sdot")


class Assembled(Exception):
    pass


def spelled_out(builder, name, sums, *factors):
    lanes, run = sums.type.count, 2 if "vpdpwssd" in name else 4
    wide, narrow = (ir.VectorType(ir.IntType(bits), run * lanes) for bits in (32, 32 // run))
    first, second = (builder.bitcast(factor, narrow) for factor in factors)
    widen = builder.zext if "vpdpbusd" in name else builder.sext
    products = builder.mul(widen(first, wide), builder.sext(second, wide))
    for part in range(run):
        mask = sums.type(list(range(part, run * lanes, run)))
        sums = builder.add(sums, builder.shuffle_vector(products, products, mask))
    return sums


def main(name, scope="some"):
    triple, processor, features = TARGETS[name]
    target.TARGET = target.Target(frozenset(features.split()))
    from tests.kernels.cpu.test_int16 import check_rows
    from tests.support import kernel_cases as cases
    from triolet.kernels.cpu import compiling, integer_tiles, matmul, native, tiles
    from triolet.kernels.cpu.backend import open_cpu_kernels

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(processor)
    finalize, mnemonics = codegen.CPUCodeLibrary._finalize_final_module, set()

    def assemble_too(library):
        if "cfunc" in (text := str(library._final_module)):
            module = binding.parse_assembly(text)
            module.triple, module.data_layout = triple, str(machine.target_data)
            mnemonics.update(re.findall(r"(?<=\n\t)\w+|zmm", machine.emit_assembly(module)))
            if any(dot in text for dot in DOTS):
                raise Assembled
        finalize(library)

    def call(builder, name, result, *arguments):
        if any(dot in name for dot in DOTS):
            return spelled_out(builder, name, *arguments)
        return native.call(builder, name, result, *arguments)

    codegen.CPUCodeLibrary._finalize_final_module = assemble_too
    compiling._cache_folder, integer_tiles.call = lambda: None, call
    with open_cpu_kernels(threads=2) as kernels:
        for form in ("bfloat16", "int8", "int4"):
            for rows in range(1, 14):
                cases.check_matmul(kernels, form, rows, outputs=70, inputs=100)
        if name != "avx512":  # its permutation runs only where it is the processor's own
            cases.check_matmul(kernels, "nvfp4", 3, outputs=70, inputs=100)
        cases.check_quantize(kernels, "bfloat16", "int4")
        cases.check_attention(kernels, 3, torch.float16, 2e-3)
    if target.TARGET.prefers_int16:
        with open_cpu_kernels(threads=2, rounds=True) as kernels:
            check_rows(kernels, "bfloat16", inputs=300)
    if scope == "all" and pytest.main(["-q", "-k", "numba and not denormals", *ALL]):
        sys.exit(1)
    integer_tiles.call = native.call
    with contextlib.suppress(Assembled):
        compiling.compiled.__wrapped__(matmul._multiply, tiles.INT8)
    if target.TARGET.prefers_int16:
        with contextlib.suppress(Assembled):
            compiling.compiled.__wrapped__(matmul._multiply_int16)
    print(*sorted(mnemonics))


if __name__ == "__main__":
    main(*sys.argv[1:])
