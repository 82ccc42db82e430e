"""Turns each text's rows into one."""

import numpy as np
from torch import Tensor

from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled
from triolet.kernels.cpu.native import pointer
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES, load_before, store_before


def pool_rows(out: Tensor, x: Tensor, weights: Tensor, starts: Tensor, largest: bool) -> Operation:
    arguments = (out, out.stride(0), x, x.shape[1], weights, starts, largest)
    return Operation(compiled(_pool_rows), len(out), arguments)


def _pool_rows() -> Task:
    OUT, OUT_STRIDE, X, WIDTH, WEIGHTS, STARTS, LARGEST = range(7)

    def task(args: Pointer, text: int, _: int) -> None:
        width, out = args[WIDTH], row_of(args[OUT], text, args[OUT_STRIDE])
        starts, weights = pointer(args[STARTS], np.int32), pointer(args[WEIGHTS], np.float32)
        for start in range(0, width, LANES):
            store_before(out, start, width, simd.splat(0.0))
        is_first = True
        for row in range(starts[text], starts[text + 1]):
            if weights[row] == 0:
                continue
            x = row_of(args[X], row, width)
            for start in range(0, width, LANES):
                value, pooled = (
                    load_before(x, start, width, 0.0),
                    load_before(out, start, width, 0.0),
                )
                if not args[LARGEST]:
                    value = simd.fma(value, weights[row], pooled)
                elif not is_first:  # the product keeps a NaN, which `larger` may drop
                    value = simd.fma(value, 0.0, simd.larger(value, pooled))
                store_before(out, start, width, value)
            is_first = False

    return task
