"""Writes what a step's rows need to know of images."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triolet.kernels.interface import BLOCK_SIZE
from triolet.scheduler.batch import Batch, TowerLimits


class ImageColumns(NamedTuple):
    """Views of the inputs. Those that the model has no use for are empty."""

    image_rows: NDArray[np.int32]
    ends: NDArray[np.int32]
    coordinates: NDArray[np.int32]  # [rows, 3]


def write_images(
    out: ImageColumns, batch: Batch, positions: NDArray[np.int32], limits: TowerLimits
) -> bool:
    """`positions` has the rows of padding too. Returns whether any row is an image's."""
    out.image_rows[:] = limits.blocks * BLOCK_SIZE
    out.ends[:] = positions[: len(out.ends)] + 1
    out.coordinates[:] = positions[: len(out.coordinates), None]
    has_images, end = False, 0
    for own, start, run in zip(batch.tile_rows, batch.starts, batch.tokens, strict=False):
        first, end = end, end + len(run)
        if own is None:
            continue
        out.coordinates[first:end] -= (tile := own.tile).shift
        if not own.blocks:
            continue
        tokens = np.arange(start, min(start + len(run), tile.end)) - tile.start
        rows, blocks = slice(first, first + len(tokens)), np.array(own.blocks)
        out.image_rows[rows] = blocks[tokens // BLOCK_SIZE] * BLOCK_SIZE + tokens % BLOCK_SIZE
        out.ends[rows], has_images = tile.end, True
        if limits.has_axes:
            down, across = (size // round(limits.group**0.5) for size in tile.grid)
            origin = tile.end - tile.shift - max(down, across)
            out.coordinates[rows] = origin + np.stack([0 * tokens, *divmod(tokens, across)], axis=1)
    return has_images
