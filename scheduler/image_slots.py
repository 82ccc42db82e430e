"""Hands out the vision tower's slots, and the blocks that hold what it has encoded."""

import math
from bisect import bisect_right
from collections.abc import Callable

import attrs

from triolet.arithmetic import ceil_div, round_up
from triolet.scheduler.batch import Batch, Tile, TileRows, TileStep, TowerLimits
from triolet.scheduler.block_pool import BlockPool
from triolet.scheduler.budget import SMALLEST_CHUNK
from triolet.scheduler.sequence import Sequence


@attrs.define
class _Claim:
    sequence: Sequence
    tile: Tile
    blocks: tuple[int, ...]  # of its encoded rows, from block `first` on
    first: int = 0
    slot: int | None = None  # until the step that finishes the tile has ended
    launched: int = 0  # places
    finished_in: int = 0  # the batch that has its last piece

    @property
    def is_encoding(self) -> bool:
        return self.slot is not None and not self.finished_in


class ImageSlots:
    """A sequence claims one tile at a time, when its next row is that tile's.

    Tiles are encoded first come, first served, so a request of many takes turns with others.
    Encoded rows stay cached, since a hit on the KV usually ends just short of an image's end.
    """

    def __init__(self, limits: TowerLimits, block_size: int) -> None:
        self.slots, self.pool = BlockPool(limits.slots), BlockPool(limits.blocks)
        self.encoded = 0  # tiles, since the start
        self._limits, self._size = limits, block_size
        self._claims: dict[int, _Claim] = {}
        self._line: dict[int, Sequence] = {}  # those that wait for a claim, the longest first

    def release(self, sequence: Sequence) -> None:
        self._line.pop(sequence.id, None)
        if (claim := self._claims.pop(sequence.id, None)) is not None:
            self.pool.release(claim.blocks[::-1])  # so that a tile's end is evicted last
            self.slots.release(() if claim.slot is None else [claim.slot])

    def is_encoding(self, sequence: Sequence) -> bool:
        return sequence.id in self._claims and self._claims[sequence.id].is_encoding

    def serve(self, line: list[Sequence], follows: Callable[[Sequence], bool]) -> list[Sequence]:
        """Give out claims. Returns the line without those that must wait for one."""
        for sequence in filter(self.is_encoding, line):
            follows(sequence)  # so that others wait for its KV, and not it for theirs
        wanted = {}
        for sequence in line:
            if (tile := _tile_at(sequence)) is None:
                continue
            claim = self._claims.get(sequence.id)
            if claim is not None and claim.slot is None and follows(sequence):
                self.release(sequence)  # its leader may need the room
            elif not follows(sequence):
                wanted[sequence.id] = sequence, tile
        needy = {key: each for key, (each, _) in wanted.items() if key not in self._claims}
        self._line = {key: each for key, each in self._line.items() if key in needy} | needy
        self._claim_in_turn({key: wanted[key][1] for key in self._line})
        return [s for s in line if s.id not in wanted or self._can_run(s, wanted[s.id][1])]

    def _can_run(self, sequence: Sequence, tile: Tile) -> bool:
        if (claim := self._claims.get(sequence.id)) is None or claim.tile is not tile:
            return False
        # Rows that go together have room in a window's pool only if none are in flight.
        together = self._limits.whole_rows and not claim.is_encoding
        return not together or sequence.launched == sequence.computed

    def _claim_in_turn(self, tiles: dict[int, Tile]) -> None:
        in_work = {each.tile.digest for each in self._claims.values() if each.slot is not None}
        for key, tile in tiles.items():
            sequence, count = self._line[key], ceil_div(tile.length, self._size)
            first = (sequence.launched - tile.start) // self._size
            names = [_name(tile, index) for index in range(first, count)]
            if all(self.pool.find(name) is not None for name in names):
                claim = _Claim(sequence, tile, tuple(map(self.pool.share, names)), first)
            elif tile.digest in in_work or not self.slots.free:
                continue
            elif count > self.pool.free:
                return  # or smaller tiles could pass it for ever
            else:
                blocks = tuple(self.pool.allocate() for _ in range(count))
                claim = _Claim(sequence, tile, blocks, slot=self.slots.allocate())
                in_work.add(tile.digest)
            self._claims[key] = claim
            del self._line[key]

    def cost_left(self, sequence: Sequence) -> float:
        """Of the tile that it is encoding."""
        if not self.is_encoding(sequence):
            return 0.0
        claim = self._claims[sequence.id]
        return (self._places(claim) - claim.launched) * self._cost_of_place(claim)

    def launch(self, sequence: Sequence, cost: float, number: int) -> tuple[TileStep, float]:
        """The next piece of its tile, of about this cost, and what that really costs."""
        claim, each = self._claims[sequence.id], self._cost_of_place(self._claims[sequence.id])
        assert claim.slot is not None
        start, end = claim.launched, self._places(claim)
        count = max(SMALLEST_CHUNK, math.ceil(min(cost / each, end)))
        claim.launched = min(end, start + round_up(count, self._limits.group))
        claim.finished_in = number if claim.launched == end else 0
        step = TileStep(
            sequence.id, claim.tile, claim.slot, range(start, claim.launched), claim.blocks
        )
        return step, len(step.places) * each

    def rows_for(self, sequence: Sequence, rows: int) -> int:
        """A span stops before the next tile, and may have to take all of the one that it is in."""
        tiles, start = sequence.job.tiles, sequence.launched
        if (index := _tiles_begun(sequence, start)) < len(tiles):
            rows = min(rows, tiles[index].start - start)
        return (
            max(rows, tiles[index - 1].end - start) if index and self._limits.whole_rows else rows
        )

    def rows_of(self, sequence: Sequence, start: int) -> TileRows | None:
        if not sequence.job.tiles or not (index := _tiles_begun(sequence, start)):
            return None
        if start >= (tile := sequence.job.tiles[index - 1]).end:
            return TileRows(tile, ())
        claim = self._claims[sequence.id]
        return TileRows(tile, (0,) * claim.first + claim.blocks)

    def commit(self, batch: Batch) -> None:
        """After the batch's spans have been committed."""
        for claim in list(self._claims.values()):
            if claim.slot is not None and claim.finished_in == batch.number:
                self.slots.release([claim.slot])
                claim.slot, self.encoded = None, self.encoded + 1
                for index, block in enumerate(claim.blocks):
                    self.pool.remember(block, _name(claim.tile, index))
            self.release_if_passed(claim.sequence)

    def release_if_passed(self, sequence: Sequence) -> None:
        claim = self._claims.get(sequence.id)
        if claim is not None and sequence.computed >= claim.tile.end:
            self.release(sequence)

    def _places(self, claim: _Claim) -> int:
        return self._limits.passes * claim.tile.patches

    def _cost_of_place(self, claim: _Claim) -> float:
        return self._limits.cost + self._limits.attention_cost * claim.tile.patches


def _tiles_begun(sequence: Sequence, position: int) -> int:
    return bisect_right(sequence.job.tiles, position, key=lambda tile: tile.start)


def _tile_at(sequence: Sequence) -> Tile | None:
    """The one that its next row belongs to."""
    if not sequence.job.tiles or not (index := _tiles_begun(sequence, sequence.launched)):
        return None
    tile = sequence.job.tiles[index - 1]
    return tile if sequence.launched < tile.end else None


def _name(tile: Tile, block: int) -> bytes:
    return tile.digest + block.to_bytes(4)
