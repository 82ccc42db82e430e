"""Turns a matrix of 16-bit floats into the strips that int16_tiles.py describes.

An output's scale is a power of two, so only weights far smaller than its others lose any bits.
"""

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.float_tiles import load_weights
from triolet.kernels.cpu.int16_tiles import (
    LARGEST_CODE,
    LEAST_SQUARES,
    LINE,
    LONG_GROUP,
    STRIP,
    WEIGHT_LENGTH,
    store_codes,
)
from triolet.kernels.cpu.native import as_float, pointer, shifted
from triolet.kernels.cpu.planes import PLANES, line_at
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.tiles import PANEL

MANTISSA = (1 << 23) - 1

STRIPS, PLANE, SCALES, MATRIX, OUTPUTS, DEPTH = range(6)


def write_strips(
    panels: Tensor, plane: int, scales: Tensor, weight: Tensor, form: int
) -> Operation:
    """`form` is that of `weight`."""
    outputs, inputs = weight.shape
    padded = (pad(weight, (0, -inputs % LANES)) if inputs % LANES else weight).contiguous()
    depth = padded.shape[1]
    arguments = panels, plane, scales, padded, outputs, depth
    strips = len(panels) * PANEL // STRIP
    return Operation(compiled(_write_strips, form), strips, arguments, 2 * STRIP * (depth + 2))


@inline
def _power_of_two_above(value: float) -> float:
    bits = np.float32(value).view(np.int32)
    return as_float((bits + MANTISSA) & ~MANTISSA)  # type: ignore[no-any-return]


def _write_strips(form: int) -> Task:
    def task(args: Pointer, index: int, scratch: int) -> None:
        depth, lines = args[DEPTH], args[DEPTH] // 2
        strip = args[STRIPS] + index * lines // PLANES * LINE
        scales = pointer(args[SCALES] + index * LINE, np.float32)
        for lane in range(STRIP):
            # Outputs past the last repeat it. Nothing reads their results.
            row = args[MATRIX] + 2 * depth * min(index * STRIP + lane, args[OUTPUTS] - 1)
            peaks, longest, faults = simd.splat(0.0), np.float32(0), np.float32(0)
            for first in range(0, depth, LONG_GROUP):
                squares = simd.splat(0.0)
                for start in range(first, min(first + LONG_GROUP, depth), LANES):
                    vector = load_weights(form, row, start // LANES)
                    squares = simd.fma(vector, vector, squares)
                    peaks = simd.larger(simd.absolute(vector), peaks)
                total = simd.total(squares)
                longest, faults = max(longest, total), faults + total * np.float32(0)
            least = np.sqrt(longest + LEAST_SQUARES) / WEIGHT_LENGTH
            scale = _power_of_two_above(max(least, simd.largest(peaks) / LARGEST_CODE))
            scales[lane], inverse = scale + faults, np.float32(1) / scale
            codes = shifted(pointer(scratch, np.int16), lane * (depth + 2))
            for start in range(0, depth, LANES):
                store_codes(codes, start, load_weights(form, row, start // LANES) * inverse)
        for line in range(lines):
            pairs = pointer(strip + line_at(line, LINE, args[PLANE]), np.int32)
            for lane in range(STRIP):
                pairs[lane] = pointer(scratch, np.int32)[lane * (lines + 1) + line]

    return task
