"""Deals tiles out to runs of rows whose lengths only the device knows."""

import triton
import triton.language as tl


def _interpreted_range(low: tl.tensor, high: tl.tensor) -> range:
    """Triton 3.6's interpreter cannot loop between loaded bounds under NumPy 2.4 or later."""
    return range(low.handle.data.item(), high.handle.data.item())


between = _interpreted_range if triton.knobs.runtime.interpret else tl.range


def most_tiles(rows: int, runs: int, tile_rows: int) -> int:
    return rows // tile_rows + runs


@triton.jit  # type: ignore[untyped-decorator]
def find_tile(
    starts: tl.tensor, runs: tl.tensor, tile: tl.tensor, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The tile's run, its first row, and the run's end. A spare tile starts at or past that end.

    Run r owns the tiles from `starts[r] // TILE_ROWS + r` on, which is always enough for it.
    """
    low = tile * 0
    high = low + runs
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) // TILE_ROWS + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    start = tl.load(starts + low)
    first = start + (tile - start // TILE_ROWS - low) * TILE_ROWS
    return low, first, tl.load(starts + low + 1)
