"""Times work on the device, and measures the two limits of its roofline."""

import time
from functools import cache, partial

import torch

from triolet.kernels.gpu.backend import TritonKernels

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32


@cache  # it keeps every graph, since destroying one can free the cuBLAS workspace of the others
def kernels():
    return TritonKernels(DEVICE, DTYPE, False)


def seconds(run, repeats=20 if HAS_GPU else 1):
    """As a graph, so that launching is not what is timed. The best of three, after one untimed."""
    replay = kernels().capture(lambda: [run() for _ in range(repeats)])
    finish, times = torch.cuda.synchronize if HAS_GPU else lambda: None, []
    for _ in range(4 if HAS_GPU else 1):
        finish()
        began = time.perf_counter()
        replay()
        finish()
        times.append(time.perf_counter() - began)
    return min(times[-3:]) / repeats


@cache
def read_bandwidth():
    block = torch.ones(2**30 if HAS_GPU else 2**20, device=DEVICE)
    return block.nbytes / seconds(block.sum)


@cache
def dense_flops():
    """What cuBLAS reaches on a large square product."""
    size = 8192 if HAS_GPU else 64
    out, x, y = torch.randn(3, size, size, dtype=DTYPE, device=DEVICE)
    return 2 * size**3 / seconds(partial(torch.mm, x, y.T, out=out))


def roofline(read_bytes, flops):
    return max(read_bytes / read_bandwidth(), flops / dense_flops())
