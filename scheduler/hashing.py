"""Names KV blocks for the prefix cache: a block's digest covers every token up to its end."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence


def root_digest(cache_salt: str) -> bytes:
    # The label keeps a salt from spelling some other chain's link.
    return hashlib.blake2s(cache_salt.encode(), person=b"salt").digest()


def block_digests(parent: bytes, tokens: Sequence[int], block_size: int) -> Iterator[bytes]:
    """One for each full block of `tokens`, which follow the block or root named `parent`."""
    for start in range(0, len(tokens) - block_size + 1, block_size):
        content = array("q", tokens[start : start + block_size]).tobytes()
        yield (parent := hashlib.sha256(parent + content).digest())
