"""Looks tokens up in a packed matrix, so that tied embeddings are held once."""

import numpy as np
from torch import Tensor

from triolet.kernels.block_forms import SLICE
from triolet.kernels.cpu.block_layout import LAYOUTS, LINE, MINS_AT
from triolet.kernels.cpu.compiling import Pointer, Task, compiled
from triolet.kernels.cpu.int16_tiles import STRIP
from triolet.kernels.cpu.integer_tiles import GROUP, INT8_OFFSET, run_of
from triolet.kernels.cpu.native import as_float, half_to_float, pointer
from triolet.kernels.cpu.packing import Panels
from triolet.kernels.cpu.planes import line_at
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.tiles import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, PANEL

OUT, INPUTS, TABLE, PANEL_BYTES, TOKENS, SCALE, PLANE, SCALES = range(8)


def embed(out: Tensor, table: Panels, tokens: Tensor, scale: float) -> Operation:
    assert table.form in (FLOAT32, FLOAT16, BFLOAT16, INT8, INT16, *LAYOUTS)
    arguments = (out, table.inputs, table.data, table.data.shape[2], tokens, float(scale))
    planes = table.plane, table.scales
    kernel = _embed_blocks if table.form in LAYOUTS else _embed
    return Operation(compiled(kernel, table.form), out.shape[0], (*arguments, *planes))


def _embed(form: int) -> Task:
    run = run_of(INT8)

    def task(args: Pointer, row: int, _: int) -> None:
        inputs, token = args[INPUTS], pointer(args[TOKENS], np.int32)[row]
        panel, column = args[TABLE] + token // PANEL * args[PANEL_BYTES], token % PANEL
        out, halves = row_of(args[OUT], row, inputs), pointer(panel, np.uint16)
        for depth in range(inputs):
            if form == INT8:
                line = panel + line_at(depth // run, run * PANEL, args[PLANE])
                code = np.int8(pointer(line, np.uint8)[column * run + depth % run] ^ INT8_OFFSET)
                group = token // PANEL * ((inputs + GROUP - 1) // GROUP) + depth // GROUP
                scale = half_to_float(pointer(args[SCALES], np.uint16)[group * PANEL + column])
                value = np.float32(code) * scale
            elif form == INT16:
                strip = panel + column // STRIP * args[PANEL_BYTES] * STRIP // PANEL
                line = strip + line_at(depth // 2, 4 * STRIP, args[PLANE])
                word = pointer(line, np.int16)[column % STRIP * 2 + depth % 2]
                value = np.float32(word) * pointer(args[SCALES], np.float32)[token]
            elif form == BFLOAT16:
                value = as_float(halves[depth * PANEL + column % LANES * 2 + column // LANES] << 16)
            elif form == FLOAT16:
                value = half_to_float(halves[depth * PANEL + column])
            else:
                value = pointer(panel, np.float32)[depth * PANEL + column]
            out[depth] = value * as_float(args[SCALE])

    return task


def _embed_blocks(number: int) -> Task:
    layout, form = LAYOUTS[number], LAYOUTS[number].form
    block_bytes, slices_at, slice_bytes = layout.block_bytes, layout.slices_at, layout.slice_bytes
    block, group, sub_mins_at = form.block, form.group, layout.sub_mins_at
    has_subs, has_mins, has_bfloat16 = form.has_subs, form.has_mins, form.has_bfloat16
    has_four_bit_subs = form.has_four_bit_subs
    planes = tuple((lowest, width, layout.plane_at(lowest)) for lowest, width in form.planes)
    values = tuple(form.table or range(-form.zero, 2**form.bits - form.zero))

    def task(args: Pointer, row: int, _: int) -> None:
        inputs, token = args[INPUTS], pointer(args[TOKENS], np.int32)[row]
        panel, column = args[TABLE] + token // PANEL * args[PANEL_BYTES], token % PANEL
        for depth in range(inputs):
            start = panel + depth // block * block_bytes
            own = pointer(start + slices_at + depth % block // SLICE * slice_bytes, np.int8)
            vector, code = depth % SLICE // 4 * 2 + column // LANES, 0
            for lowest, width, plane in planes:
                byte = own[plane + vector * width // 8 * LINE + column % LANES * 4 + depth % 4]
                code |= (byte >> vector * width % 8 & (1 << width) - 1) << lowest
            bits = pointer(start, np.uint16)[column]
            scale = as_float(bits << 16) if has_bfloat16 else half_to_float(bits)
            least, sub = np.float32(0), depth % SLICE // group * PANEL + column
            if has_mins:
                least = half_to_float(pointer(start + MINS_AT, np.uint16)[column])
            if has_four_bit_subs:
                scale *= np.float32(own[sub] & 15)
                least *= np.float32(own[sub] >> 4 & 15)
            elif has_subs:
                scale *= np.float32(own[sub])
                least *= np.float32(own[sub_mins_at + sub])
            value = scale * np.float32(values[code]) - least
            row_of(args[OUT], row, inputs)[depth] = value * as_float(args[SCALE])

    return task
