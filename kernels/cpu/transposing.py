"""Turns the rows of a matrix into the lines of panels. Every form is packed by this one kernel."""

from typing import Any

import attrs
import numpy as np
from torch import Tensor

from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.native import pointer, shifted
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.tiles import PANEL

# Bytes of each row that are staged at a time. Rows that lie a power of two apart would crowd one
# set of the cache if they were read in place.
CHUNK = 512
EACH_BYTE = 0x01010101

PANELS, PANEL_BYTES, MATRIX, OUTPUTS, ROW_BYTES, STRIDE, PLACES, LINES, LOWEST_BIT, FLIP = range(10)

Places = np.ndarray[Any, np.dtype[np.int64]]


@attrs.frozen
class Part:
    """A matrix with a row for each output, read as words and padded with zeros.

    A line is one word of each of a panel's 32 outputs. With a `width`, words have four bytes, and
    only that many bits of each byte are kept. A line is then 16 words, into which the two halves
    of the panel are folded in turn, from the lowest bits up, until the bytes are full.
    """

    matrix: Tensor
    word: int  # bytes
    places: Places  # of each line, in bytes from the panel's start
    alternates: bool = False  # output j + 16 follows output j
    flip: int = 0  # bits to invert in each byte
    width: int = 0
    lowest_bit: int = 0


def transpose(panels: Tensor, part: Part) -> Operation:
    matrix = part.matrix if part.matrix.stride(1) == 1 else part.matrix.contiguous()
    outputs, columns = matrix.shape
    source = matrix, outputs, columns * matrix.itemsize, matrix.stride(0) * matrix.itemsize
    lines = part.places, len(part.places), part.lowest_bit, part.flip * EACH_BYTE
    kernel = compiled(_transpose, part.word, part.width, part.alternates)
    return Operation(
        kernel, len(panels), (panels, panels.stride(0), *source, *lines), PANEL * CHUNK
    )


@inline
def _stage(args: Pointer, panel: int, start: int, scratch: int) -> None:
    for row in range(PANEL):
        output = panel * PANEL + row
        source = pointer(args[MATRIX] + output * args[STRIDE] + start, np.uint8)
        staged = pointer(scratch + row * CHUNK, np.uint8)
        count = max(0, min(CHUNK, args[ROW_BYTES] - start)) if output < args[OUTPUTS] else 0
        for byte in range(count):
            staged[byte] = source[byte]
        for byte in range(count, CHUNK):
            staged[byte] = 0


def _transpose(word: int, width: int, alternates: bool) -> Task:
    kind = {1: np.uint8, 2: np.uint16, 4: np.uint32}[word]
    steps = 4 // width if width else 1  # words of a row in each line
    row_words, chunk_lines, mask = CHUNK // word, CHUNK // word // steps, (2**width - 1) * EACH_BYTE

    def task(args: Pointer, panel: int, scratch: int) -> None:
        base, places = args[PANELS] + panel * args[PANEL_BYTES], pointer(args[PLACES], np.int64)
        lowest_bit, flip = args[LOWEST_BIT], args[FLIP]
        for first in range(0, args[LINES], chunk_lines):
            _stage(args, panel, first * steps * word, scratch)
            for line in range(min(chunk_lines, args[LINES] - first)):
                source = shifted(pointer(scratch, kind), line * steps)
                target = pointer(base + places[first + line], kind)
                if width:
                    for lane in range(LANES):
                        folded = 0
                        for field in range(2 * steps):
                            own = source[(lane + field % 2 * LANES) * row_words + field // 2]
                            folded |= (own >> lowest_bit & mask) << field * width
                        target[lane] = folded
                else:
                    for lane in range(PANEL):
                        row = lane // 2 + lane % 2 * LANES if alternates else lane
                        target[lane] = source[row * row_words] ^ flip

    return task
