"""Gives a language model its vision tower: the limits, the pool of encoded rows, and a runner."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.interface import BLOCK_SIZE, Kernels
from triolet.model.checkpoint.tensors import TensorSource
from triolet.model.checkpoint.tower_reader import TowerReader
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.layers.images import AxialAngles, ImageRows
from triolet.model.networks.parameters import Parameters
from triolet.model.networks.step import Step
from triolet.model.networks.vision.tiling import Tiler
from triolet.model.options import ModelOptions
from triolet.model.runtime import selfcheck, sizing
from triolet.model.runtime.backends import Backend
from triolet.model.runtime.interface import Capacity
from triolet.model.runtime.tile_runner import TileRunner
from triolet.scheduler.batch import Tile, TileStep, TowerLimits

FEWEST_ROWS = 4096  # in the pool of encoded rows, which holds at least two of the largest tiles
SLOTS, SLOT_PATCHES = range(2, 9), 2**15  # as many slots as hold that many patches together
RUN_ROWS = {"cpu": 512, "cuda": 4096}  # the most patches that go through a layer at once


@attrs.frozen
class TowerLoader:
    tiler: Tiler
    arch: Architecture
    source: TensorSource
    options: ModelOptions
    backend: Backend
    check_stop: Callable[[], None]

    def with_limits(self, capacity: Capacity) -> Capacity:
        tower, patches = self.tiler.arch, self._most_patches(capacity)
        tokens, passes = patches // tower.group, tower.layers + 1
        unit = passes * self.arch.active_parameters
        limits = TowerLimits(
            passes=passes,
            group=tower.group,
            slots=min(SLOTS[-1], max(SLOTS[0], SLOT_PATCHES // patches)),
            blocks=max(FEWEST_ROWS // BLOCK_SIZE, 2 * ceil_div(tokens, BLOCK_SIZE)),
            cost=tower.layer_parameters / unit,
            attention_cost=2 * tower.width * tower.layers / unit,
            whole_rows=tokens if tower.is_bidirectional else 0,
            has_axes=bool(tower.rotary_sections),
        )
        return attrs.evolve(
            capacity,
            limits=attrs.evolve(capacity.limits, tower=limits),
            max_num_batched_tokens=capacity.max_num_batched_tokens + limits.whole_rows,
        )

    def attach(self, parameters: Parameters, capacity: Capacity) -> Parameters:
        """On every rank."""
        kernels, tower = self.backend.kernels, self.tiler.arch
        parameters = attrs.evolve(parameters, images=self._pool(kernels, capacity))
        layers: list[Any] = list(parameters.layers)
        turning = [at for at, each in enumerate(layers) if hasattr(each.mixer, "attention")]
        if not tower.rotary_sections or not turning:
            return parameters
        table = layers[turning[0]].mixer.attention.rotary
        axial = AxialAngles.of(table, tower.rotary_sections, capacity.max_num_batched_tokens)
        for at in turning:
            attention = attrs.evolve(layers[at].mixer.attention, rotary=axial.angles)
            mixer = attrs.evolve(layers[at].mixer, attention=attention)
            layers[at] = attrs.evolve(layers[at], mixer=mixer)
        return attrs.evolve(parameters, layers=tuple(layers), axial_angles=axial)

    def load(self, out: ImageRows, capacity: Capacity) -> TileRunner:
        """On rank 0. It is warmed up, so that a GPU's memory can then be measured."""
        backend, tower = self.backend, self.tiler.arch
        if backend.is_triton:
            shadowed: Any = selfcheck.Shadowed(backend.kernels)
            self._try(self._runner(shadowed, out, capacity, layers=1), passes=2, squares=2)
        runner = self._runner(backend.kernels, out, capacity, tower.layers)
        most = min(self._most_patches(capacity), self._run_rows) // tower.group
        for squares in (most, 1) if backend.is_gpu else (1,):
            self._try(runner, tower.layers + 1, squares)
        return runner

    @property
    def _run_rows(self) -> int:
        return round_up(RUN_ROWS[self.backend.kernels.device.type], self.tiler.arch.group)

    def _most_patches(self, capacity: Capacity) -> int:
        fitting = max(capacity.max_model_len * self.tiler.arch.group, self.tiler.arch.side**2)
        return min(self.tiler.most_patches, fitting)

    def _pool(self, kernels: Kernels[Any, Any], capacity: Capacity) -> ImageRows:
        assert capacity.limits.tower is not None
        rows, levels = capacity.limits.tower.blocks * BLOCK_SIZE + 1, 1 + len(self.tiler.arch.taps)
        like = torch.empty(0, dtype=kernels.dtype, device=kernels.device)
        # Only the last row is touched now, so the rest take no memory until an image comes.
        pool = ImageRows(
            like.new_empty(levels, rows, self.arch.hidden_size), like.new_zeros(rows, 1)
        )
        pool.levels[:, -1], pool.is_text[-1] = 0, 1
        return pool

    def _runner(
        self, kernels: Kernels[Any, Any], out: ImageRows, capacity: Capacity, layers: int
    ) -> TileRunner:
        assert capacity.limits.tower is not None
        conversion = sizing.weight_dtype(self.options), self.options.quantization
        reader, rows = TowerReader(self.tiler, self.source, kernels, *conversion), self._run_rows
        tower = reader.read(layers, self.arch.hidden_size, rows, self.check_stop)
        sizes = capacity.limits.tower.slots, self._most_patches(capacity)
        return TileRunner(tower, Step(kernels, None, {}, rows, rows), out, *sizes)

    def _try(self, runner: TileRunner, passes: int, squares: int) -> None:
        """A made-up tile of about that many squares of patches."""
        arch = self.tiler.arch
        side = arch.merge * max(1, min(int(squares**0.5), arch.side // arch.merge))
        shape = side * side, 3 * arch.patch_size**2
        pixels = (np.arange(np.prod(shape)) * 7919 % 251).astype(np.uint8).reshape(shape)
        tile = Tile(0, side * side // arch.group, (side, side), b"", 0, pixels)
        blocks = tuple(range(ceil_div(tile.length, BLOCK_SIZE)))
        runner.run(TileStep(0, tile, 0, range(passes * tile.patches), blocks))
