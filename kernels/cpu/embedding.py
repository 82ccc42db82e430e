"""Looks tokens up in a packed matrix, so that tied embeddings are held once."""

import numpy as np
from torch import Tensor

from triolet.kernels.cpu.compiling import Pointer, Task, compiled
from triolet.kernels.cpu.integer_tiles import CODE_BYTES, GROUP, GROUP_BYTES, INT8_OFFSET, run_of
from triolet.kernels.cpu.native import as_float, half_to_float, pointer
from triolet.kernels.cpu.packing import Panels
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import row_of
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.tiles import BFLOAT16, FLOAT16, FLOAT32, INT8, PANEL


def embed(out: Tensor, table: Panels, tokens: Tensor, scale: float) -> Operation:
    assert table.form in (FLOAT32, FLOAT16, BFLOAT16, INT8)
    arguments = (out, table.inputs, table.data, table.data.shape[2], tokens, float(scale))
    return Operation(compiled(_embed, table.form), out.shape[0], arguments)


def _embed(form: int) -> Task:
    OUT, INPUTS, TABLE, PANEL_BYTES, TOKENS, SCALE = range(6)
    group_bytes, code_bytes, run = GROUP_BYTES[INT8], CODE_BYTES[INT8], run_of(INT8)

    def task(args: Pointer, row: int, _: int) -> None:
        inputs, token = args[INPUTS], pointer(args[TOKENS], np.int32)[row]
        panel, column = args[TABLE] + token // PANEL * args[PANEL_BYTES], token % PANEL
        out, halves = row_of(args[OUT], row, inputs), pointer(panel, np.uint16)
        for depth in range(inputs):
            if form == INT8:
                group = panel + depth // GROUP * group_bytes
                place = (depth % GROUP // run * PANEL + column) * run + depth % run
                code = np.int8(pointer(group, np.uint8)[place] ^ INT8_OFFSET)
                scale = half_to_float(pointer(group + code_bytes, np.uint16)[column])
                value = np.float32(code) * scale
            elif form == BFLOAT16:
                value = as_float(halves[depth * PANEL + column % LANES * 2 + column // LANES] << 16)
            elif form == FLOAT16:
                value = half_to_float(halves[depth * PANEL + column])
            else:
                value = pointer(panel, np.float32)[depth * PANEL + column]
            out[depth] = value * as_float(args[SCALE])

    return task
