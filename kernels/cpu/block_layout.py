"""Where the parts of a `BlockForm` are in a panel of 32 outputs.

A block is 32 scales, 32 mins if it has any, and its slices of 32 inputs. A slice is its groups'
sub-scales, their sub-mins, and then the planes of its codes. It holds 16 vectors, each with four
inputs of 16 outputs: vector v has inputs from v // 2 * 4, for half v % 2 of the panel. Vectors
share a line of 64 bytes, the first in the lowest bits. A sub-min of four bits is in the high half
of its sub-scale's byte.
"""

import attrs
import numpy as np

from triolet.kernels.block_forms import BLOCK_FORMS, SLICE, BlockForm
from triolet.kernels.cpu.simd import LANES
from triolet.kernels.cpu.tiles import FIRST_BLOCK_FORM, PANEL
from triolet.kernels.cpu.transposing import Part, Places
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
    def _subs_bytes(self) -> int:
        return PANEL * SLICE // self.form.group * self.form.has_subs

    @property
    def sub_mins_at(self) -> int:
        return self._subs_bytes * (self.form.has_mins and not self.form.has_four_bit_subs)

    def plane_at(self, lowest_bit: int) -> int:
        return self.sub_mins_at + self._subs_bytes + lowest_bit * PANEL * SLICE // 8

    @property
    def slice_bytes(self) -> int:
        return self.plane_at(self.form.bits)

    @property
    def block_bytes(self) -> int:
        return self.slices_at + self.form.block // SLICE * self.slice_bytes


LAYOUTS = dict(enumerate(map(BlockLayout, BLOCK_FORMS.values()), FIRST_BLOCK_FORM))
FORM_OF_BLOCKS = {layout.form: number for number, layout in LAYOUTS.items()}


def block_parts(weight: Quantized) -> list[Part]:
    assert weight.blocks is not None
    form, layout = weight.blocks, BlockLayout(weight.blocks)
    blocks = np.arange(weight.codes.shape[1] // form.block) * layout.block_bytes
    slices = layout.slices_at + np.arange(form.block // SLICE) * layout.slice_bytes

    def in_each_slice(start: int, lines: int, line_bytes: int) -> Places:
        return (
            blocks[:, None, None] + slices[:, None] + start + np.arange(lines) * line_bytes
        ).ravel()

    parts = [Part(weight.scales, 2, blocks)]
    if weight.mins is not None:
        parts.append(Part(weight.mins, 2, blocks + MINS_AT))
    sub_scales, sub_mins = weight.sub_scales, weight.sub_mins
    if form.has_four_bit_subs and sub_scales is not None and sub_mins is not None:
        sub_scales, sub_mins = sub_scales | sub_mins << 4, None
    for subs, start in ((sub_scales, 0), (sub_mins, layout.sub_mins_at)):
        if subs is not None:
            parts.append(Part(subs, 1, in_each_slice(start, SLICE // form.group, PANEL)))
    for lowest_bit, width in form.planes:
        lines = in_each_slice(layout.plane_at(lowest_bit), width * PANEL * SLICE // 8 // LINE, LINE)
        parts.append(Part(weight.codes, 4, lines, width=width, lowest_bit=lowest_bit))
    return parts
