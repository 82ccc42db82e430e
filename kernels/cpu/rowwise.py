"""The small operations, each of which treats a row by itself."""

import math

import numpy as np
from torch import Tensor

from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.native import as_float, pointer, shifted
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.simd import LANES, load_before, store_before
from triolet.kernels.interface import Activation, Norm

GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@inline
def row_of(address: int, row: int, width: int) -> Pointer:
    return pointer(address + 4 * row * width, np.float32)


@inline
def normalise(out: Pointer, x: Pointer, width: int, weight: int, bias: int, eps: float) -> None:
    """`weight` and `bias` are addresses. With a bias it is LayerNorm."""
    mean = np.float32(0)
    if bias:
        sums = simd.splat(0.0)
        for start in range(0, width, LANES):
            sums += load_before(x, start, width, 0.0)
        mean = simd.total(sums) / np.float32(width)
    squares = simd.splat(0.0)
    for start in range(0, width, LANES):
        centred = load_before(x, start, width, mean) - mean
        squares = simd.fma(centred, centred, squares)
    inverse = np.float32(1) / np.sqrt(simd.total(squares) / np.float32(width) + eps)
    for start in range(0, width, LANES):
        value = (load_before(x, start, width, 0.0) - mean) * inverse
        value *= load_before(pointer(weight, np.float32), start, width, 0.0)
        if bias:
            value += load_before(pointer(bias, np.float32), start, width, 0.0)
        store_before(out, start, width, value)


def norm(out: Tensor, x: Tensor, norm: Norm, residual: Tensor | None) -> Operation:
    rows, width = x.shape
    arguments = (out, x, width, residual, norm.weight, norm.bias, float(norm.eps))
    return Operation(compiled(_norm), rows, arguments)


def _norm() -> Task:
    OUT, X, WIDTH, RESIDUAL, WEIGHT, BIAS, EPS = range(7)

    def task(args: Pointer, row: int, _: int) -> None:
        width = args[WIDTH]
        x = row_of(args[X], row, width)
        if args[RESIDUAL]:
            residual = row_of(args[RESIDUAL], row, width)
            for start in range(0, width, LANES):
                both = load_before(residual, start, width, 0.0) + load_before(x, start, width, 0.0)
                store_before(residual, start, width, both)
            x = residual
        normalise(
            row_of(args[OUT], row, width), x, width, args[WEIGHT], args[BIAS], as_float(args[EPS])
        )

    return task


def activate(out: Tensor, x: Tensor, activation: Activation) -> Operation:
    rows, width = out.shape
    return Operation(compiled(_activate), rows, (out, width, x, x.shape[1], activation == "silu"))


def _activate() -> Task:
    OUT, WIDTH, X, X_WIDTH, IS_SILU = range(5)

    def task(args: Pointer, row: int, _: int) -> None:
        width, is_gated, is_silu = args[WIDTH], args[X_WIDTH] != args[WIDTH], args[IS_SILU]
        out, x = row_of(args[OUT], row, width), row_of(args[X], row, args[X_WIDTH])
        for start in range(0, width, LANES):
            value = load_before(x, start, width, 0.0)
            # Both are x * sigmoid(something), since 1 + tanh(u) = 2 sigmoid(2u).
            inner = (
                value if is_silu else simd.fma(value * value, 0.044715, 1.0) * value * GELU_SLOPE
            )
            value /= simd.exp(0.0 - inner) + 1.0
            if is_gated:
                value *= load_before(shifted(x, width), start, width, 0.0)
            store_before(out, start, width, value)

    return task


def gather(out: Tensor, x: Tensor, rows: Tensor) -> Operation:
    return Operation(compiled(_gather), out.shape[0], (out, x, out.shape[1], rows))


def _gather() -> Task:
    OUT, X, WIDTH, ROWS = range(4)

    def task(args: Pointer, row: int, _: int) -> None:
        width = args[WIDTH]
        out, x = (
            row_of(args[OUT], row, width),
            row_of(args[X], pointer(args[ROWS], np.int32)[row], width),
        )
        for start in range(0, width, LANES):
            store_before(out, start, width, load_before(x, start, width, 0.0))

    return task


def soft_cap(logits: Tensor, cap: float) -> Operation:
    return Operation(compiled(_soft_cap), logits.shape[0], (logits, logits.shape[1], float(cap)))


def _soft_cap() -> Task:
    LOGITS, WIDTH, CAP = range(3)

    def task(args: Pointer, row: int, _: int) -> None:
        width = args[WIDTH]
        logits = row_of(args[LOGITS], row, width)
        for start in range(0, width, LANES):
            capped = simd.soft_capped(load_before(logits, start, width, 0.0), as_float(args[CAP]))
            store_before(logits, start, width, capped)

    return task
