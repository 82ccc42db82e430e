"""Lays a matrix out in panels of 32 outputs, in the order in which the tiles read it."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.cpu import tiles
from triolet.kernels.cpu.block_layout import FORM_OF_BLOCKS, LAYOUTS, block_parts
from triolet.kernels.cpu.float_tiles import FP8_GAIN, HEADER_BYTES, LINE_BYTES
from triolet.kernels.cpu.integer_tiles import GROUP, GROUP_BYTES, INT8_OFFSET, run_of
from triolet.kernels.cpu.memory import Arena
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.table_codes import PREFACE_BYTES, TABLE_AT
from triolet.kernels.cpu.tiles import PANEL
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
SLAB = 32 * PANEL  # outputs rearranged at a time, which bounds the temporary copies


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


def pack(weights: Sequence[Tensor | Quantized], bias: Tensor | None, arena: Arena) -> Panels:
    first = weights[0]
    stored = first.codes if isinstance(first, Quantized) else first
    form, (outputs, inputs) = FORM_OF[stored.dtype], stored.shape
    group = round_up(inputs, LANES)
    if isinstance(first, Quantized) and first.blocks is not None:
        form, group = FORM_OF_BLOCKS[first.blocks], first.blocks.block
    elif isinstance(first, Quantized) and first.rounds_inputs:
        form, group = tiles.INT8 if form == tiles.SCALED_INT8 else tiles.INT4, GROUP
    elif isinstance(first, Quantized) and first.group < inputs:
        group = first.group
    groups, preface = ceil_div(inputs, group), 0
    if isinstance(first, Quantized) and first.table is not None:
        form, preface = _TABLE_FORM_OF.get(first.scales.dtype, tiles.TABLE_FLOAT32), PREFACE_BYTES
    shape = len(weights), ceil_div(outputs, PANEL), preface + groups * _group_bytes(form, group)
    data = arena.take(torch.Size(shape).numel()).view(shape)
    orders = []
    for weight, panels in zip(weights, data, strict=True):
        orders.append(weight.order if isinstance(weight, Quantized) else None)
        if isinstance(weight, Quantized) and preface:
            _write_prefaces(panels, weight, form)
        for start in range(0, outputs, SLAB):
            parts = _group_parts(weight, slice(start, start + SLAB), form, group)
            as_bytes = [part.flatten(2).contiguous().view(torch.uint8) for part in parts]
            own = slice(start // PANEL, (start + SLAB) // PANEL)
            panels[own, preface:] = torch.cat(as_bytes, dim=2).flatten(1)
    biases = torch.zeros(len(weights), round_up(outputs, PANEL))
    biases[:, :outputs] = 0 if bias is None else bias
    return Panels(form, outputs, inputs, groups, group, data, biases, _orders(orders, inputs))


def _group_bytes(form: int, group: int) -> int:
    if form in LAYOUTS:
        return LAYOUTS[form].block_bytes
    return GROUP_BYTES.get(form) or HEADER_BYTES[form] + group * LINE_BYTES[form]


def _write_prefaces(panels: Tensor, weight: Quantized, form: int) -> None:
    assert weight.output_scales is not None
    scales = weight.output_scales * (FP8_GAIN if form == tiles.TABLE_E4M3 else 1)
    panels[:, :TABLE_AT] = pad(scales, (0, -len(scales) % PANEL)).view(-1, PANEL).view(torch.uint8)
    panels[:, TABLE_AT : TABLE_AT + 16] = torch.tensor(weight.table).char().view(torch.uint8)


def _orders(orders: list[Tensor | None], inputs: int) -> Tensor | None:
    if all(order is None for order in orders):
        return None
    return torch.stack([torch.arange(inputs) if order is None else order for order in orders]).int()


def _in_groups(matrix: Tensor, group: int) -> Tensor:
    """Zero-padded, as [panels, groups, inputs of a group, 32 outputs]."""
    outputs, inputs = matrix.shape
    padded = pad(matrix, (0, -inputs % group, 0, -outputs % PANEL))
    return padded.reshape(-1, PANEL, padded.shape[1] // group, group).permute(0, 2, 3, 1)


def _group_parts(weight: Tensor | Quantized, rows: slice, form: int, group: int) -> list[Tensor]:
    """What each group holds, in order; each part is [panels, groups, ...]."""
    if not isinstance(weight, Quantized):
        lines = _in_groups(weight[rows], group)
        if form == tiles.BFLOAT16:
            lines = torch.stack([lines[..., :LANES], lines[..., LANES:]], dim=-1)
        return [lines]
    if weight.blocks is not None:
        return block_parts(weight, rows)
    codes = _in_groups(weight.codes[rows].view(torch.uint8), group)
    scales = weight.scales[rows]
    scales = _in_groups(scales.view(torch.uint8) if scales.itemsize == 1 else scales, 1)
    if form in (tiles.SCALED_INT8, tiles.SCALED_FP8):
        return [scales.float() * (FP8_GAIN if form == tiles.SCALED_FP8 else 1), codes]
    runs = codes.unflatten(2, (-1, run_of(form))).transpose(3, 4)
    if form == tiles.INT8:
        return [runs + INT8_OFFSET, scales]
    nibbles = runs[..., :LANES, :] | runs[..., LANES:, :] << 4
    if weight.zeros is None:
        return [scales.float() if form == tiles.TABLE_FLOAT32 else scales, nibbles]
    zeros = _in_groups(weight.zeros[rows], 1)
    return (
        [nibbles, scales, zeros] if form == tiles.INT4 else [scales.float(), zeros.half(), nibbles]
    )
