"""Runs pieces of tiles through the vision tower, into the pool of encoded rows. Only on rank 0."""

from collections.abc import Iterator
from functools import partial

import attrs
import torch
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.interface import BLOCK_SIZE, BatchLayout
from triolet.model.networks.layers.images import ImageRows
from triolet.model.networks.step import Step
from triolet.model.networks.vision.tower import PatchRows, Tower
from triolet.scheduler.batch import TileStep


class TileRunner:
    """Between steps it holds only what is in the slots that the scheduler hands out."""

    def __init__(self, tower: Tower, step: Step, out: ImageRows, slots: int, patches: int) -> None:
        """`step` is one of the most rows, and a slot has room for so many `patches`."""
        self._tower, self._step, self._out, kernels = tower, step, out, step.kernels
        self._blocks, width = ceil_div(patches, BLOCK_SIZE), tower.arch.width
        # A pass reads one layer's keys while it writes the next's.
        new_cache = partial(kernels.new_cache, slots * self._blocks, tower.encoder.attention)
        self._caches = [new_cache(kernels.dtype) for _ in range(2)]
        new = partial(torch.empty, dtype=kernels.dtype, device=kernels.device)
        self._kept = new(slots, patches, width), new(slots, patches, 3 * width)
        count = slots * self._blocks * BLOCK_SIZE
        self._numbers = torch.arange(count, dtype=torch.int32, device=kernels.device)

    def run(self, piece: TileStep) -> None:
        def launch() -> None:
            for number, part in self._runs(piece):
                step = attrs.evolve(self._step, rows=len(part))
                self._tower.run_pass(number, step, self._rows(piece, part))

        kernels = self._step.kernels
        # No piece comes twice, so a GPU has no use for a graph of it.
        kernels.capture(launch)() if kernels.device.type == "cpu" else launch()

    def _runs(self, piece: TileStep) -> Iterator[tuple[int, range]]:
        """Each pass's number, with as many of its patches as the buffers hold."""
        start, patches = piece.places.start, piece.tile.patches
        while start < piece.places.stop:
            number, first = divmod(start, patches)
            count = min(patches - first, piece.places.stop - start, self._step.max_rows)
            yield number, range(first, first + count)
            start += count

    def _rows(self, piece: TileStep, part: range) -> PatchRows:
        tile, own, block = piece.tile, slice(part.start, part.stop), piece.slot * self._blocks
        positions = self._numbers[own].clone()  # Triton compiles again for another alignment
        layout = BatchLayout(
            positions=positions,
            slots=positions + block * BLOCK_SIZE,
            table_starts=torch.full_like(positions, block),
            tables=self._numbers,
            span_starts=self._numbers[:2] * len(part),
            max_length=self._blocks * BLOCK_SIZE,
            ends=torch.full_like(positions, tile.patches),
            rotary_rows=self._numbers[: len(part)],
        )
        states, qkv = (each[piece.slot, own] for each in self._kept)
        return PatchRows(
            layout=layout,
            states=states,
            qkv=qkv,
            caches=self._caches,
            pixels=torch.from_numpy(tile.pixels),
            grid=tile.grid,
            first=part.start,
            keep=partial(self._keep, piece.blocks, part.start // self._tower.arch.group),
        )

    def _keep(self, blocks: tuple[int, ...], first: int, level: int, rows: Tensor) -> None:
        tokens = torch.arange(first, first + len(rows))
        places = torch.tensor(blocks)[tokens // BLOCK_SIZE] * BLOCK_SIZE + tokens % BLOCK_SIZE
        self._out.levels[level].index_copy_(0, places.to(rows.device), rows)
