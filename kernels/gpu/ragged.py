"""Loops and runs of rows whose lengths only the device knows."""

import triton
import triton.language as tl

ANY_ROWS = 2**30
FEWEST_LANES = 256  # so that one compiled kernel serves any usual number of sequences


def _interpreted_range(*bounds: tl.tensor | int, num_stages: int | None = None) -> range:
    """Triton 3.6's interpreter cannot loop between loaded bounds under NumPy 2.4 or later."""
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))


between = _interpreted_range if triton.knobs.runtime.interpret else tl.range


def lanes_for(spans: int) -> int:
    return max(FEWEST_LANES, int(triton.next_power_of_2(spans)))


def most_tiles(rows: int, runs: int, tile_rows: int) -> int:
    return min(rows, rows // tile_rows + runs)


@triton.jit  # type: ignore[untyped-decorator]
def locate(counts: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """With runs of these lengths laid end to end: which run holds `index`, and how far in."""
    is_before = tl.cumsum(counts, 0) <= index
    return tl.sum(is_before.to(tl.int32), 0), index - tl.sum(tl.where(is_before, counts, 0), 0)


@triton.jit  # type: ignore[untyped-decorator]
def find_tile(
    starts: tl.tensor,
    tile: tl.tensor,
    RUNS: tl.constexpr,
    LANES: tl.constexpr,  # a power of two, and at least RUNS
    TILE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The tile's run, its first row, and the run's end. A spare tile starts at or past that end."""
    lane = tl.arange(0, LANES)
    rows = tl.load(starts + lane + 1, lane < RUNS, 0) - tl.load(starts + lane, lane < RUNS, 0)
    run, within = locate((rows + TILE_ROWS - 1) // TILE_ROWS, tile)
    first = tl.load(starts + run, run < RUNS, 0) + within * TILE_ROWS
    return run, first, tl.load(starts + run + 1, run < RUNS, 0)
