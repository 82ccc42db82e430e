"""Lets a sequence start from the blocks that another has computed for the same tokens."""

from triolet.scheduler.block_pool import BlockPool
from triolet.scheduler.sequence import Sequence


class PrefixCache:
    """Finds hits in the pool by their digests, and offers it newly computed blocks."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool = pool
        self.hit_tokens = 0  # of prompts, since the start
        self._block_size = block_size

    def hits(self, sequence: Sequence) -> tuple[int, ...]:
        """The cached blocks that follow those it has."""
        found = []
        for index in range(len(sequence.blocks), sequence.first_logit // self._block_size):
            if (block := self.pool.find(sequence.digest(index))) is None:
                break
            found.append(block)
        return tuple(found)

    def take_hits(self, sequence: Sequence) -> None:
        if not sequence.at_block_boundary or not (hits := self.hits(sequence)):
            return
        size = self._block_size
        for block in hits:
            self.pool.share(block)
        sequence.blocks += hits
        sequence.launched = sequence.computed = len(sequence.blocks) * size
        if len(sequence.tokens) == sequence.prompt_length:
            # After a preemption, the same tokens must not count twice.
            gain = min(len(hits) * size, max(0, sequence.computed - sequence.cached_tokens))
            sequence.cached_tokens += gain
            self.hit_tokens += gain

    def mark_computed(self, sequence: Sequence, computed: int) -> None:
        index = sequence.computed // self._block_size
        while (index + 1) * self._block_size <= computed:
            self.pool.remember(sequence.blocks[index], sequence.digest(index))
            index += 1
        sequence.computed = computed
