"""Lays a matrix out in panels of 32 outputs, in the order in which the tiles read it."""

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.kernels.cpu.integer_tiles import GROUP, GROUP_BYTES, OFFSET
from triolet.kernels.cpu.memory import Arena
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.tiles import BFLOAT16, ELEMENT_BYTES, FLOAT16, FLOAT32, INT8, PANEL
from triolet.kernels.interface import Quantized

FORM_OF = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
SLAB = 64 * PANEL  # outputs rearranged at a time, which bounds the temporary copies


@attrs.frozen
class Panels:
    form: int
    outputs: int
    inputs: int
    data: Tensor  # bytes, [panels, bytes of a panel]
    bias: Tensor  # float32, padded to whole panels


def pack(weight: Tensor | Quantized, bias: Tensor | None, arena: Arena) -> Panels:
    if isinstance(weight, Quantized):
        assert weight.group == GROUP
        form, (outputs, inputs) = INT8, weight.codes.shape
        panel_bytes = -(-inputs // GROUP) * GROUP_BYTES
    else:
        form, (outputs, inputs) = FORM_OF[weight.dtype], weight.shape
        panel_bytes = -(-inputs // LANES) * LANES * PANEL * ELEMENT_BYTES[form]
    data = arena.take(-(-outputs // PANEL) * panel_bytes).view(-1, panel_bytes)
    for start in range(0, outputs, SLAB):
        rows = slice(start, start + SLAB)
        data[start // PANEL : (start + SLAB) // PANEL] = (
            _integer_panels(weight.codes[rows], weight.scales[rows])
            if isinstance(weight, Quantized)
            else _float_panels(weight[rows])
        )
    bias = torch.zeros(outputs) if bias is None else bias.float()
    return Panels(form, outputs, inputs, data, pad(bias, (0, -outputs % PANEL)))


def _in_panels(matrix: Tensor, multiple: int) -> Tensor:
    """Zero-padded, as [panels, 32, inputs]."""
    outputs, inputs = matrix.shape
    padded = pad(matrix, (0, -inputs % multiple, 0, -outputs % PANEL))
    return padded.reshape(-1, PANEL, padded.shape[1])


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)


def _float_panels(weight: Tensor) -> Tensor:
    panels = _in_panels(weight, LANES).transpose(1, 2)
    if weight.dtype == torch.bfloat16:
        panels = panels.unflatten(2, (2, LANES)).transpose(2, 3)
    return _as_bytes(panels).flatten(1)


def _integer_panels(codes: Tensor, scales: Tensor) -> Tensor:
    steps = _in_panels(codes, GROUP).unflatten(2, (-1, GROUP // 4, 4)).permute(0, 2, 3, 1, 4)
    by_group = _in_panels(scales, 1).transpose(1, 2)
    return torch.cat([_as_bytes(steps).flatten(2) + OFFSET, _as_bytes(by_group)], dim=2).flatten(1)
