"""How encoded images enter the language model: as embeddings, and in the rotary angles."""

from functools import partial

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import BatchLayout
from triolet.model.networks.step import Step


@attrs.frozen
class ImageRows:
    """The pool of encoded rows. One more row after it, of zeros, stands for text."""

    levels: Tensor  # [levels, rows + 1, hidden]
    is_text: Tensor  # [rows + 1, 1]

    def replace(self, step: Step, embedded: Tensor, layout: BatchLayout) -> None:
        assert layout.image_rows is not None
        is_text = step.buffer("is text", 1)
        step.kernels.gather(is_text, self.is_text, layout.image_rows)
        step.kernels.gate(embedded, embedded, is_text, "relu")
        self.add(step, embedded, layout, 0)

    def add(self, step: Step, hidden: Tensor, layout: BatchLayout, level: int) -> None:
        if level < len(self.levels) and layout.image_rows is not None:
            rows = step.buffer("image rows", hidden.shape[1])
            step.kernels.gather(rows, self.levels[level], layout.image_rows)
            step.kernels.add(hidden, hidden, rows)


@attrs.frozen
class AxialAngles:
    """M-RoPE: each pair of a head turns by one of a token's three coordinates.

    Each step writes its rows' angles into `angles`, which the layers have for their table.
    """

    table: Tensor  # [positions, width]
    axes: Tensor  # [width]: the coordinate that each column follows
    angles: Tensor  # [most rows, width]
    rows: Tensor  # counts from 0

    @classmethod
    def of(cls, table: Tensor, sections: tuple[int, ...], max_rows: int) -> "AxialAngles":
        """Time, height and width take turns, and time also gets the pairs that are left over."""
        pairs = range(table.shape[1] // 2)
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs]
        rows = torch.arange(max_rows, dtype=torch.int32, device=table.device)
        columns = torch.tensor(axes * 2, device=table.device)
        return cls(table, columns, table.new_zeros(max_rows, len(columns)), rows)

    def apply(self, step: Step, layout: BatchLayout) -> BatchLayout:
        assert layout.coordinates is not None
        step.kernels.call(partial(self._write, layout.coordinates))
        return attrs.evolve(layout, rotary_rows=self.rows[: step.rows])

    def _write(self, coordinates: Tensor) -> None:
        index = coordinates.index_select(1, self.axes).long()
        torch.gather(self.table, 0, index, out=self.angles[: len(index)])
