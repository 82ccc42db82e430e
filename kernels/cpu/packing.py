"""Lays a matrix out in panels of 32 outputs, in the order in which the tiles read it."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.cpu import tiles
from triolet.kernels.cpu.block_layout import FORM_OF_BLOCKS, LAYOUTS, block_parts
from triolet.kernels.cpu.float_tiles import FP8_GAIN, HEADER_BYTES, LINE_BYTES
from triolet.kernels.cpu.int16_packing import write_strips
from triolet.kernels.cpu.integer_tiles import CODE_BYTES, GROUP, INT8_OFFSET, SCALE_BYTES, run_of
from triolet.kernels.cpu.memory import Arena
from triolet.kernels.cpu.planes import PLANES, SKEW
from triolet.kernels.cpu.pool import Operation, Pool, Program
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.table_codes import PREFACE_BYTES, TABLE_AT
from triolet.kernels.cpu.tiles import PANEL
from triolet.kernels.cpu.transposing import Part, transpose
from triolet.kernels.interface import Quantized

FORM_OF = {
    torch.float32: tiles.FLOAT32,
    torch.float16: tiles.FLOAT16,
    torch.bfloat16: tiles.BFLOAT16,
    torch.int8: tiles.SCALED_INT8,
    torch.float8_e4m3fn: tiles.SCALED_FP8,
    torch.uint8: tiles.SCALED_INT4,
}
_TABLE_FORM_OF = {torch.float8_e4m3fn: tiles.TABLE_E4M3, torch.float8_e8m0fnu: tiles.TABLE_E8M0}


@attrs.frozen
class Panels:
    form: int
    outputs: int
    inputs: int
    groups: int
    group: int  # inputs in each, padding included
    data: Tensor  # bytes, [experts or 1, panels, bytes of a panel]
    bias: Tensor  # float32 [experts or 1, outputs], padded to whole panels
    order: Tensor | None  # int32 [experts or 1, inputs]
    # For a form in planes, of which `data` is the first:
    plane: int  # bytes from one to the next
    scales: Tensor | None  # bytes, [experts or 1, panels, bytes of a panel's]


def pack(
    weights: Sequence[Tensor | Quantized],
    bias: Tensor | None,
    arena: Arena,
    pool: Pool,
    in_int16: bool,
) -> Panels:
    """With `in_int16`, floats of 16 bits become integers."""
    first = weights[0]
    stored = first.codes if isinstance(first, Quantized) else first
    form, (outputs, inputs) = FORM_OF[stored.dtype], stored.shape
    group = round_up(inputs, LANES)
    if in_int16 and form in (tiles.FLOAT16, tiles.BFLOAT16):
        form = tiles.INT16
    elif isinstance(first, Quantized) and first.blocks is not None:
        form, group = FORM_OF_BLOCKS[first.blocks], first.blocks.block
    elif isinstance(first, Quantized) and first.rounds_inputs:
        form, group = tiles.INT8 if form == tiles.SCALED_INT8 else tiles.INT4, GROUP
    elif isinstance(first, Quantized) and first.group < inputs:
        group = first.group
    groups, preface = ceil_div(inputs, group), 0
    if isinstance(first, Quantized) and first.table is not None:
        form, preface = _TABLE_FORM_OF.get(first.scales.dtype, tiles.TABLE_FLOAT32), PREFACE_BYTES
    shape = len(weights), ceil_div(outputs, PANEL)
    scales: Tensor | None
    if form in (tiles.INT8, tiles.INT4, tiles.INT16):
        data, plane, scales = _take_planes(arena, shape, form, groups * group)
    else:
        data = _take(arena, *shape, preface + groups * _group_bytes(form, group))
        plane, scales = 0, None
    orders = []
    for index, (weight, panels) in enumerate(zip(weights, data, strict=True)):
        orders.append(weight.order if isinstance(weight, Quantized) else None)
        if isinstance(weight, Quantized) and preface:
            _write_prefaces(panels, weight, form)
        if scales is None:
            parts = _parts(weight, form, groups, group)
            operations = [transpose(panels[:, preface:], part) for part in parts]
        else:
            operations = _write_planes(panels, plane, scales[index], weight, form)
        pool.run(Program(operations))
    biases = torch.zeros(len(weights), round_up(outputs, PANEL))
    biases[:, :outputs] = 0 if bias is None else bias
    order = _orders(orders, inputs)
    return Panels(form, outputs, inputs, groups, group, data, biases, order, plane, scales)


def _take(arena: Arena, *shape: int) -> Tensor:
    return arena.take(torch.Size(shape).numel()).view(shape)


def _take_planes(
    arena: Arena, shape: tuple[int, int], form: int, depth: int
) -> tuple[Tensor, int, Tensor]:
    """The first plane, the bytes from it to the next, and the scales."""
    if form == tiles.INT16:
        code_bytes, scale_bytes = 2 * depth * PANEL, 4 * PANEL
    else:
        code_bytes, scale_bytes = (depth // GROUP * of[form] for of in (CODE_BYTES, SCALE_BYTES))
    size = shape[0] * shape[1] * code_bytes // PLANES
    first = arena.take(PLANES * (size + SKEW))[:size].view(*shape, -1)
    return first, size + SKEW, _take(arena, *shape, scale_bytes)


def _write_planes(
    panels: Tensor, plane: int, scales: Tensor, weight: Tensor | Quantized, form: int
) -> list[Operation]:
    if not isinstance(weight, Quantized):
        return [write_strips(panels, plane, scales, weight, FORM_OF[weight.dtype])]
    groups, run = weight.scales.shape[1], run_of(form)
    lines, headers = np.arange(groups * GROUP // run), np.arange(groups) * SCALE_BYTES[form]
    places = lines % PLANES * plane + lines // PLANES * (CODE_BYTES[form] * run // GROUP)
    operations = [transpose(scales, Part(weight.scales, 2, headers))]
    if weight.zeros is None:
        return [*operations, transpose(panels, Part(weight.codes, run, places, flip=INT8_OFFSET))]
    operations.append(transpose(scales, Part(weight.zeros, 1, headers + 2 * PANEL)))
    return [*operations, transpose(panels, Part(weight.codes, run, places, width=4))]


def _group_bytes(form: int, group: int) -> int:
    if form in LAYOUTS:
        return LAYOUTS[form].block_bytes
    return HEADER_BYTES[form] + group * LINE_BYTES[form]


def _write_prefaces(panels: Tensor, weight: Quantized, form: int) -> None:
    assert weight.output_scales is not None
    scales = weight.output_scales * (FP8_GAIN if form == tiles.TABLE_E4M3 else 1)
    panels[:, :TABLE_AT] = pad(scales, (0, -len(scales) % PANEL)).view(-1, PANEL).view(torch.uint8)
    panels[:, TABLE_AT : TABLE_AT + 16] = torch.tensor(weight.table).char().view(torch.uint8)


def _orders(orders: list[Tensor | None], inputs: int) -> Tensor | None:
    if all(order is None for order in orders):
        return None
    return torch.stack([torch.arange(inputs) if order is None else order for order in orders]).int()


def _parts(weight: Tensor | Quantized, form: int, groups: int, group: int) -> list[Part]:
    if isinstance(weight, Quantized) and weight.blocks is not None:
        return block_parts(weight)
    starts, filled = np.arange(groups) * _group_bytes(form, group), 0

    def part(matrix: Tensor, columns: int = 1, run: int = 1, **how: Any) -> Part:
        """What comes next in each group: so many columns, a run of them to a word."""
        nonlocal filled
        word = run * matrix.itemsize
        line_bytes = word * (LANES if how.get("width") else PANEL)
        lines = filled + np.arange(columns // run) * line_bytes
        filled += len(lines) * line_bytes
        return Part(matrix, word, np.add.outer(starts, lines).ravel(), **how)

    if not isinstance(weight, Quantized):
        return [part(weight, group, alternates=form == tiles.BFLOAT16)]
    codes, scales, zeros, run = weight.codes, weight.scales, weight.zeros, run_of(form)
    if form in (tiles.SCALED_INT8, tiles.SCALED_FP8):
        gain = FP8_GAIN if form == tiles.SCALED_FP8 else 1
        return [part(scales.float() * gain), part(codes, group)]
    if zeros is None:
        scales = scales.float() if form == tiles.TABLE_FLOAT32 else scales
        return [part(scales), part(codes, group, run, width=4)]
    return [part(scales.float()), part(zeros.half()), part(codes, group, run, width=4)]
