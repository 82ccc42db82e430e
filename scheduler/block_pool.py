"""A pool of KV blocks or of state slots, and the prefix cache over it."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """The ids of the blocks: which are held, which are blank, and which are cached.

    Counts each block's holders. A block that only the cache remembers is free.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        # A stack, so that memory which has been touched is reused before memory which has not.
        self._blank = list(reversed(range(total)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def used(self) -> int:
        return self.total - self.free

    @property
    def cached(self) -> int:
        """Free blocks that a matching prefix could still claim."""
        return len(self._evictable)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def share(self, digest: bytes) -> int:
        """Hold the block that `find` returns."""
        block = self._block_of[digest]
        self._evictable.pop(block, None)
        self._holders[block] += 1
        return block

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        # Tail first: a prefix is then evicted from its end, and what is left of it still matches.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._digest_of:
                self._evictable[block] = None
                self._evictable.move_to_end(block, last=not evict_first)
            else:
                self._blank.append(block)

    def remember(self, block: int, digest: bytes) -> None:
        """Offer a held, full, computed block to the cache. An earlier copy stays if it is held."""
        if self._block_of.get(digest) in self._evictable:
            self.discard(digest)
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def discard(self, digest: bytes) -> None:
        """Take a block out of the cache, if it is there. Its holders keep it."""
        if (block := self._block_of.pop(digest, None)) is not None:
            del self._digest_of[block]
            if block in self._evictable:
                del self._evictable[block]
                self._blank.append(block)
