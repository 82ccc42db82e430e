"""How a matmul is cut into tiles on each card."""

import attrs
import triton

from triolet.arithmetic import ceil_div
from triolet.kernels.gpu.card import Card
from triolet.kernels.gpu.packing import DeviceMatrix

# Above this, writing the weights out as floats once costs less than cuBLAS gains.
MOST_FUSED_ROWS = 512
MOST_SPLITS = 8
FEWEST_INPUTS = 512  # that are worth a split


@attrs.frozen(kw_only=True)
class MatmulTile:
    rows: int
    outputs: int
    inputs: int  # in one turn of the loop; it divides `packing.WIDEST_TILE`
    warps: int
    stages: int
    splits: int = 1  # of the inputs, each to a program of its own


def default_tile(
    card: Card, matrix: DeviceMatrix, rows: int, itemsize: int, fixed: bool
) -> MatmulTile:
    """With `fixed`, the tile does not depend on the number of rows, and so neither do the bits.

    Otherwise it changes only after a power of two, so warming up on those compiles every kernel.
    """
    experts, outputs, _ = matrix.data.shape
    rows = triton.next_power_of_2(rows)
    # Experts with an order gather their inputs one by one, which takes registers.
    tallest = 64 if experts > 1 and matrix.order is not None else 128
    height = 64 if fixed else max(16, min(tallest, triton.next_power_of_2(ceil_div(rows, experts))))
    is_large = height == 128
    tile = MatmulTile(
        rows=height,
        outputs=128 if is_large else 64,
        inputs=128 if matrix.fp8_inputs else (256 if height <= 32 else 128) // itemsize,
        warps=8 if is_large else 4,
        stages=4 if card.is_hopper and itemsize == 2 else 3,
    )
    if fixed:
        return tile
    programs = max(min(rows, experts), rows // height) * ceil_div(outputs, tile.outputs)
    wanted = (1 if is_large else 4) * card.processors // programs
    return attrs.evolve(
        tile, splits=max(1, min(wanted, MOST_SPLITS, matrix.inputs // FEWEST_INPUTS))
    )
