"""The small operations, each of which treats a row by itself."""

import math

import numpy as np
from torch import Tensor

from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.native import as_float, pointer, shifted
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.simd import LANES, load_before, store_before
from triolet.kernels.interface import Activation, ClampedSwiglu, Norm

GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
SILU, GELU_TANH, SIGMOID, GELU, RELU, TANH = range(6)
ACTIVATIONS: dict[Activation, int] = {
    "silu": SILU,
    "gelu_tanh": GELU_TANH,
    "sigmoid": SIGMOID,
    "gelu": GELU,
    "relu": RELU,
    "tanh": TANH,
}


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


def _strided(x: Tensor | None) -> tuple[Tensor | None, int]:
    return x, 0 if x is None else x.stride(0)


def activate(out: Tensor, x: Tensor, activation: Activation | ClampedSwiglu) -> Operation:
    rows, width = out.shape
    if isinstance(activation, ClampedSwiglu):
        arguments = (out, width, x, float(activation.alpha), float(activation.limit))
        return Operation(compiled(_clamped_swiglu), rows, arguments)
    return gate(out, x[:, width:] if x.shape[1] > width else None, x, activation)


def gate(out: Tensor, x: Tensor | None, gates: Tensor, activation: Activation) -> Operation:
    rows, width = out.shape
    tensors = (*_strided(out), *_strided(x), *_strided(gates))
    arguments = (*tensors, width, gates.shape[1] == 1, ACTIVATIONS[activation])
    return Operation(compiled(_activate), rows, arguments)


@inline
def _activated(value: simd.Vector, activation: int) -> simd.Vector:
    if activation == GELU:
        return value * simd.normal_cdf(value)
    if activation == RELU:
        return simd.larger(0.0, value)
    if activation == TANH:
        return simd.soft_capped(value, 1.0)
    # The rest are something * sigmoid(something), since 1 + tanh(u) = 2 sigmoid(2u).
    inner = value
    if activation == GELU_TANH:
        inner = simd.fma(value * value, 0.044715, 1.0) * value * GELU_SLOPE
    elif activation == SIGMOID:
        value = simd.splat(1.0)
    return value / (simd.exp(0.0 - inner) + 1.0)


def _activate() -> Task:
    OUT, OUT_STRIDE, X, X_STRIDE, GATES, GATES_STRIDE, WIDTH, IS_SHARED, ACTIVATION = range(9)

    def task(args: Pointer, row: int, _: int) -> None:
        width, has_x, is_shared, activation = (
            args[WIDTH],
            args[X],
            args[IS_SHARED],
            args[ACTIVATION],
        )
        out, x = row_of(args[OUT], row, args[OUT_STRIDE]), row_of(args[X], row, args[X_STRIDE])
        gates = row_of(args[GATES], row, args[GATES_STRIDE])
        shared = simd.splat(gates[0])
        for start in range(0, width, LANES):
            value = shared if is_shared else load_before(gates, start, width, 0.0)
            value = _activated(value, activation)
            if has_x:
                value *= load_before(x, start, width, 0.0)
            store_before(out, start, width, value)

    return task


def _clamped_swiglu() -> Task:
    OUT, WIDTH, X, ALPHA, LIMIT = range(5)

    def task(args: Pointer, row: int, _: int) -> None:
        width, alpha, limit = args[WIDTH], as_float(args[ALPHA]), as_float(args[LIMIT])
        out, x = row_of(args[OUT], row, width), row_of(args[X], row, 2 * width)
        for start in range(0, width, LANES):
            gates = simd.smaller(limit, load_before(x, start, width, 0.0))
            ups = simd.smaller(limit, load_before(shifted(x, width), start, width, 0.0))
            value = gates / (simd.exp(gates * -alpha) + 1.0) * (simd.larger(-limit, ups) + 1.0)
            store_before(out, start, width, value)

    return task


def add(out: Tensor, x: Tensor, y: Tensor | None, scale: float) -> Operation:
    rows, width = out.shape
    arguments = (*_strided(out), *_strided(x), *_strided(y), width, float(scale))
    return Operation(compiled(_add), rows, arguments)


def _add() -> Task:
    OUT, OUT_STRIDE, X, X_STRIDE, Y, Y_STRIDE, WIDTH, SCALE = range(8)

    def task(args: Pointer, row: int, _: int) -> None:
        width, has_y, scale = args[WIDTH], args[Y], as_float(args[SCALE])
        out = row_of(args[OUT], row, args[OUT_STRIDE])
        x, y = row_of(args[X], row, args[X_STRIDE]), row_of(args[Y], row, args[Y_STRIDE])
        for start in range(0, width, LANES):
            value = load_before(x, start, width, 0.0)
            if has_y:
                value += load_before(y, start, width, 0.0)
            store_before(out, start, width, value * scale)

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
