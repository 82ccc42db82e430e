"""Quantizes a matrix as model/quantization/quantize.py does, in one pass over its weights."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor
from torch.nn.functional import pad

from triolet.arithmetic import ceil_div
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.integer_tiles import GROUP
from triolet.kernels.cpu.native import F32, I16, I32, at, half_to_float, pointer, primitive
from triolet.kernels.cpu.packing import FORM_OF
from triolet.kernels.cpu.pool import Operation, Pool, Program
from triolet.kernels.cpu.simd import (
    LANES,
    Vector,
    absolute,
    floats,
    larger,
    largest,
    rounded,
    smaller,
    store,
    total,
)
from triolet.kernels.cpu.tiles import BFLOAT16, FLOAT32, constant
from triolet.kernels.interface import Quantized

TASK_GROUPS = 1024

WEIGHTS, GROUPS, CODES, SCALES, ZEROS = range(5)


def quantize(weight: Tensor, bits: int, shares: tuple[float, ...], pool: Pool) -> Quantized:
    outputs, inputs = weight.shape
    padded = (pad(weight, (0, -inputs % GROUP)) if inputs % GROUP else weight).contiguous()
    codes = torch.empty(padded.shape, dtype=torch.int8 if bits == 8 else torch.uint8)
    scales = torch.empty(outputs, ceil_div(inputs, GROUP), dtype=torch.float16)
    zeros = None if bits == 8 else torch.empty(scales.shape, dtype=torch.uint8)
    kernel, groups = compiled(_quantize, FORM_OF[weight.dtype], bits, *shares), scales.numel()
    arguments = padded, groups, codes, scales, zeros
    pool.run(Program([Operation(kernel, ceil_div(groups, TASK_GROUPS), arguments)]))
    return Quantized(codes[:, :inputs], scales, GROUP, zeros, rounds_inputs=True)


@primitive
def _load(literal_form: Any, *_: Any) -> Any:
    """The vector at an index of an array of any float type."""
    form, wide = literal_form.literal_value, ir.VectorType(F32, LANES)

    def emit(b: Any, _: Any, address: Any, index: Any) -> Any:
        element = F32 if form == FLOAT32 else I16 if form == BFLOAT16 else ir.HalfType()
        stored = b.load(b.gep(at(b, address, ir.VectorType(element, LANES)), [index]), align=1)
        if form != BFLOAT16:
            return b.fpext(stored, wide)
        bits = b.zext(stored, ir.VectorType(I32, LANES))
        return b.bitcast(b.shl(bits, constant(bits, 16)), wide)

    return floats, emit


@primitive
def _half_bits(_: Any) -> Any:
    return types.uint16, lambda b, value: b.bitcast(b.fptrunc(value, ir.HalfType()), I16)


@inline
def _step(scale: Any) -> Any:
    """Codes are rounded against a scale as it is stored, not as it was computed."""
    return max(half_to_float(_half_bits(scale)), np.float32(1e-30))


@inline
def _levels(x: Vector, scale: Any, least: Any, most: Any) -> Vector:
    return smaller(larger(rounded(x / _step(scale)), least), most)


@inline
def _fit_four_bits(low: Vector, high: Vector, shares: tuple[float, ...]) -> tuple[Any, Any]:
    """A group's scale and zero point."""
    below = largest(larger(0.0 - smaller(low, high), 0.0))
    full = (largest(larger(larger(low, high), 0.0)) + below) / np.float32(15)
    zero = min(np.rint(below / _step(full)), np.float32(15))
    best, most = full, np.float32(0)
    for share in shares:
        first = _levels(low, full * np.float32(share), -zero, np.float32(15) - zero)
        second = _levels(high, full * np.float32(share), -zero, np.float32(15) - zero)
        # The least-squares scale for these levels, and how much of the squared error it removes.
        overlap = total(first * low + second * high)
        fitted = overlap / max(total(first * first + second * second), np.float32(1))
        best = fitted if fitted * overlap > most else best
        most = max(most, fitted * overlap)
    return best, zero


def _quantize(form: int, bits: int, *shares: float) -> Task:
    least, most = (-127, 127) if bits == 8 else (0, 15)

    def task(args: Pointer, index: int, _: int) -> None:
        weights, codes = args[WEIGHTS], pointer(args[CODES], np.int8)
        for group in range(index * TASK_GROUPS, min((index + 1) * TASK_GROUPS, args[GROUPS])):
            low, high = _load(form, weights, 2 * group), _load(form, weights, 2 * group + 1)
            if bits == 8:
                scale = largest(larger(absolute(low), absolute(high))) / np.float32(most)
                zero = np.float32(0)
            else:
                scale, zero = _fit_four_bits(low, high, shares)
                pointer(args[ZEROS], np.uint8)[group] = zero if zero > 0 else 0
            bounds = np.float32(least) - zero, np.float32(most) - zero
            store(codes, group * GROUP, _levels(low, scale, *bounds) + zero)
            store(codes, group * GROUP + LANES, _levels(high, scale, *bounds) + zero)
            # Codes cannot hold a NaN, so it goes on through the scale.
            nan_or_zero = total(low * 0.0 + high * 0.0)
            pointer(args[SCALES], np.uint16)[group] = _half_bits(scale + nan_or_zero)

    return task
