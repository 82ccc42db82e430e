"""Where the parts of a `BlockForm` are in a panel of 32 outputs.

A block is 32 scales, 32 mins if it has any, and its slices of 32 inputs. A slice is its groups'
sub-scales, their sub-mins, and then the planes of its codes. It holds 16 vectors, each with four
inputs of 16 outputs: vector v has inputs from v // 2 * 4, for half v % 2 of the panel. Vectors
share a line of 64 bytes, the first in the lowest bits.
"""

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.kernels.block_forms import BLOCK_FORMS, SLICE, BlockForm
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.tiles import FIRST_BLOCK_FORM, PANEL
from triolet.kernels.interface import Quantized

LINE = 4 * LANES
MINS_AT = 2 * PANEL


@attrs.frozen
class BlockLayout:
    form: BlockForm

    @property
    def slices_at(self) -> int:
        return MINS_AT * (1 + self.form.has_mins)

    @property
    def sub_mins_at(self) -> int:
        return PANEL * SLICE // self.form.group * self.form.has_subs

    def plane_at(self, lowest_bit: int) -> int:
        return self.sub_mins_at * (1 + self.form.has_mins) + lowest_bit * PANEL * SLICE // 8

    @property
    def slice_bytes(self) -> int:
        return self.plane_at(self.form.bits)

    @property
    def block_bytes(self) -> int:
        return self.slices_at + self.form.block // SLICE * self.slice_bytes


LAYOUTS = dict(enumerate(map(BlockLayout, BLOCK_FORMS.values()), FIRST_BLOCK_FORM))
FORM_OF_BLOCKS = {layout.form: number for number, layout in LAYOUTS.items()}


def block_parts(weight: Quantized, rows: slice) -> list[Tensor]:
    """What each block holds, in order; each part is [panels, blocks, ...]."""
    form = weight.blocks
    assert form is not None

    def in_panels(matrix: Tensor) -> Tensor:
        own = matrix[rows]
        own = pad(own, (0, 0, 0, -len(own) % PANEL)) if len(own) % PANEL else own
        return own.reshape(-1, PANEL, own.shape[1])

    words = in_panels(weight.codes).contiguous().view(torch.int32)
    subs = [in_panels(each).mT for each in (weight.sub_scales, weight.sub_mins) if each is not None]
    parts = [*subs, *(_plane(words, *plane) for plane in form.planes)]
    inputs, panels = weight.codes.shape[1], len(words)
    slices = [
        each.contiguous().view(torch.uint8).view(panels, inputs // SLICE, -1) for each in parts
    ]
    scales = [in_panels(each).mT for each in (weight.scales, weight.mins) if each is not None]
    return [*scales, torch.cat(slices, dim=2).view(panels, inputs // form.block, -1)]


def _plane(words: Tensor, lowest_bit: int, width: int) -> Tensor:
    """From [panels, 32 outputs, words of four codes] to [panels, lines, 16 words]."""
    steps = 4 // width  # in a line
    fields = (words >> lowest_bit).bitwise_and_((2**width - 1) * 0x01010101)
    fields = fields.view(len(words), 2, LANES, -1, steps)
    lines = fields[:, 0, :, :, 0].clone()
    for vector in range(1, 2 * steps):
        lines |= fields[:, vector % 2, :, :, vector // 2] << vector * width
    return lines.mT
