"""Names KV blocks for the prefix cache: a block's digest covers every token up to its end."""

import hashlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from triolet.scheduler.batch import Adapter, Tile


def root_digest(cache_salt: str, adapter: Adapter | None = None) -> bytes:
    # The label keeps a salt from spelling some other chain's link.
    key = adapter.digest if adapter else b""
    return hashlib.blake2s(cache_salt.encode(), key=key, person=b"salt").digest()


def block_digests(
    parent: bytes,
    tokens: Sequence[int],
    block_size: int,
    tiles: Sequence[Tile] = (),
    offset: int = 0,
) -> Iterator[bytes]:
    """One for each full block of `tokens`, which follow the block or root named `parent`, and
    begin at position `offset`. Every image has the same tokens, so a block names its tiles too."""
    for start in range(0, len(tokens) - block_size + 1, block_size):
        content = array("q", tokens[start : start + block_size]).tobytes()
        if tiles:
            first = bisect_right(tiles, offset + start, key=lambda tile: tile.end)
            last = bisect_left(tiles, offset + start + block_size, key=lambda tile: tile.start)
            content += b"".join(t.digest + t.start.to_bytes(8) for t in tiles[first:last])
        yield (parent := hashlib.sha256(parent + content).digest())
