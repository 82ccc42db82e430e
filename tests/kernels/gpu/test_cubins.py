import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT

OLDEST_TRITON = Path(os.environ.get("TRIOLET_OLDEST_TRITON", Path(sys.prefix, "oldest-triton")))
KERNELS = {
    *("_attend", "merge_splits", "_rotate_and_store", "_norm", "_activate", "_look_up"),
    *("_matmul", "_sum_splits", "_dequantize", "_choose", "_sort_pairs", "_combine"),
    *("_soft_cap", "_store_tokens", "_sample"),
}
FAMILY_KERNELS = {
    *("_pool_rows", "_down_to_rank", "_up_from_rank"),
    *("_gate", "_add", "_store_latents", "_attend", "_matmul", "_choose"),
    *("_convolve_row", "_convolve_rows", "delta_rows", "prepare_chunks", "scan_chunks"),
}


def lines_of(module, *arguments, **environment):
    command = [sys.executable, "-m", f"tests.kernels.gpu.{module}", *map(str, arguments)]
    environment = os.environ | {"TRITON_INTERPRET": "0"} | environment
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    faulty = [line for line in done.stdout.splitlines() if '"faults": []' not in line]
    assert done.returncode == 0, "\n".join([*faulty, done.stderr])
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("capability", "dtype"), [(80, "float16"), (89, "bfloat16"), (90, "bfloat16")]
)
def test_every_kernel_compiles_pipelined_within_shared_memory_and_with_no_spills(capability, dtype):
    usages = list(map(json.loads, lines_of("cubins", "usual", capability, dtype)))
    has_fp8 = capability >= 89
    assert {usage["kernel"] for usage in usages} == KERNELS | set(["_round_rows"] * has_fp8)
    products = {product for usage in usages for product in usage.get("products", ())}
    assert ({80: "mma f16", 89: "mma e4m3", 90: "wgmma e4m3"}[capability]) in products


def test_the_kernels_of_some_families_compile_likewise_for_a_card_with_no_fp8():
    usages = map(json.loads, lines_of("cubins", "families-sample", 80, "bfloat16"))
    assert {usage["kernel"] for usage in usages} >= FAMILY_KERNELS


@pytest.mark.skipif(not OLDEST_TRITON.exists(), reason="`make install` puts Triton 3.6 there")
def test_the_attention_loop_is_pipelined_under_the_oldest_triton():
    lines = lines_of("cubins", "attention", 90, "bfloat16", PYTHONPATH=str(OLDEST_TRITON))
    short, tall = map(json.loads, lines)
    for usage in (short, tall):
        assert usage["triton"].startswith("3.6.")
        # K and V are copied ahead, and the block table is read a turn before it is needed.
        assert (usage["async_copies"], usage["prefetches"], usage["awaited_loads"]) == (2, 1, 0)
        assert usage["buffers"] >= 3


def test_no_number_of_rows_compiles_a_kernel_after_warm_up():
    assert lines_of("late_compiles") == ["[]", "[]"]
