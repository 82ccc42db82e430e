"""A vision tower's forward pass over a run of one tile's patches."""

from collections.abc import Callable, Mapping
from functools import partial

import attrs
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from triolet.kernels.interface import Norm
from triolet.model.networks.encoders.network import Encoder, EncoderRows
from triolet.model.networks.pooling_head import PoolingHead
from triolet.model.networks.step import Projection, Step
from triolet.model.networks.vision.architecture import TowerArchitecture


@attrs.frozen(kw_only=True)
class PatchRows(EncoderRows):
    """Whole squares of patches, from patch `first` of a tile on."""

    pixels: Tensor  # the whole tile's, on the host
    grid: tuple[int, int]
    first: int
    keep: Callable[[int, Tensor], None]  # is given a level, and its rows for these squares


@attrs.frozen(kw_only=True)
class Tower:
    """Like an `EncoderNetwork`, it runs in passes, and holds nothing per image.

    Level 0 of its output takes the place of the embeddings. Level n is added after the language
    model's layer n - 1.
    """

    arch: TowerArchitecture
    gains: Tensor  # for each byte of a patch: with `offsets`, they normalise it
    offsets: Tensor
    patches: Projection
    positions: Tensor  # float32 [side * side, width]
    encoder: Encoder
    final_norm: Norm
    head: PoolingHead
    averages: bool  # a square's patches are averaged for the head, and not put side by side
    taps: Mapping[int, PoolingHead]  # by layer

    @property
    def passes(self) -> int:
        return self.encoder.passes

    def run_pass(self, number: int, step: Step, rows: PatchRows) -> None:
        kernels, states = step.kernels, rows.states
        if not number:
            pixels, placed = (
                step.buffer("pixels", len(self.gains)),
                step.buffer("mixed", len(states.T)),
            )
            kernels.call(partial(self._read, rows, pixels, placed))
            step.linear(states, pixels, self.patches)
            kernels.add(states, states, placed)
        if (angles := self.encoder.attention.rotary) is not None:
            kernels.call(partial(self._write_angles, rows, angles[: step.rows]))
        self.encoder.run_pass(number, step, rows)
        if (tap := self.taps.get(number - 1)) is not None:
            copy = step.buffer("mixed", self.arch.width)
            kernels.add(copy, states, None)
            self._emit(step, rows, 1 + self.arch.taps.index(number - 1), tap, copy)
        if number == self.passes - 1:
            kernels.norm(states, states, self.final_norm)
            self._emit(step, rows, 0, self.head, states)

    def _emit(self, step: Step, rows: PatchRows, level: int, head: PoolingHead, x: Tensor) -> None:
        group = self.arch.group
        squares = attrs.evolve(step, rows=step.rows // group, max_rows=step.max_rows // group)
        if self.averages:
            merged = squares.buffer("averaged", self.arch.width)
            starts = torch.arange(0, len(x) + 1, group, dtype=torch.int32, device=x.device)
            step.kernels.pool(
                merged, x, torch.full((len(x),), 1 / group, device=x.device), starts, False
            )
        else:
            merged = x.view(squares.rows, -1)
        step.kernels.call(partial(rows.keep, level, head.forward(squares, merged)))

    def _coordinates(self, rows: PatchRows) -> Tensor:
        """[2, rows]: each patch's row and column."""
        merge, across = self.arch.merge, rows.grid[1] // self.arch.merge
        index = torch.arange(rows.first, rows.first + len(rows.states), device=rows.states.device)
        square, within = index // merge**2, index % merge**2
        corners = torch.stack([square // across, square % across]) * merge
        return corners + torch.stack([within // merge, within % merge])

    def _read(self, rows: PatchRows, pixels: Tensor, placed: Tensor) -> None:
        given = rows.pixels[rows.first : rows.first + len(pixels)].to(pixels.device)
        pixels.copy_(given * self.gains + self.offsets)
        (y, x), side = self._coordinates(rows), self.arch.side
        if self.arch.rotary_theta is None:
            placed.copy_(self.positions[y * side + x])
            return
        (ys, y_shares), (xs, x_shares) = map(partial(_between, side), (y, x), rows.grid)
        corners = (ys[:, :, None] * side + xs[:, None]).flatten(1)
        shares = (y_shares[:, :, None] * x_shares[:, None]).flatten(1)
        placed.copy_(embedding_bag(corners, self.positions, per_sample_weights=shares, mode="sum"))

    def _write_angles(self, rows: PatchRows, out: Tensor) -> None:
        """Half of a head's pairs turn by the row, and half by the column."""
        table = _axis_angles(self.arch, max(rows.grid)).to(out.device)  # [coordinate, 2, pairs]
        out.copy_(table[self._coordinates(rows)].permute(1, 2, 0, 3).flatten(1))


def _between(side: int, index: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The two entries of a table on either side of each place, and their shares."""
    place = index.float() * (side - 1) / max(size - 1, 1)
    low = place.floor()
    entries = torch.stack([low, low + 1], dim=1).long().clamp(max=side - 1)
    return entries, torch.stack([1 - (place - low), place - low], dim=1)


def _axis_angles(arch: TowerArchitecture, count: int) -> Tensor:
    """From a whole table, so that how a tile is cut into pieces cannot change a rounding."""
    half = arch.width // arch.heads // 2
    frequencies = 1.0 / (arch.rotary_theta or 1) ** (torch.arange(0, half, 2).float() / half)
    angles = torch.outer(torch.arange(count).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
