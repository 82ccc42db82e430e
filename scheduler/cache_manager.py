"""Hands out all that a sequence holds on the device, and takes it back."""

from bisect import bisect_left
from collections import abc

import attrs

from triolet.arithmetic import ceil_div
from triolet.scheduler.adapter_slots import AdapterSlots
from triolet.scheduler.batch import Batch, Limits
from triolet.scheduler.block_pool import BlockPool
from triolet.scheduler.cache_kind import CacheKind
from triolet.scheduler.image_slots import ImageSlots
from triolet.scheduler.sequence import Sequence
from triolet.scheduler.state_slots import StateSlots
from triolet.scheduler.window_blocks import WindowBlocks

# A chat's next turn may differ in the last few tokens of this prompt, which opened the reply.
REPLY_OPENING = 8
FIRST_DOUBLING = 4  # a prefix of fewer than 2**4 blocks is cheap to compute again


class CacheManager:
    """The KV blocks, which every model has, and the other kinds of cache that some have.

    It is also the prefix cache: a sequence starts from what another has computed for the same
    tokens, as far as every kind allows.
    """

    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.num_blocks)
        self.windows = WindowBlocks(limits) if limits.window else None
        self.states = StateSlots(limits) if limits.num_states else None
        self.images = ImageSlots(limits.tower, limits.block_size) if limits.tower else None
        self.adapters = AdapterSlots(limits.num_adapter_slots)
        self.kinds: list[CacheKind] = [kind for kind in (self.windows, self.states) if kind]
        self.hit_tokens = 0  # of prompts, since the start
        self._size = limits.block_size

    def has_room_for(self, sequence: Sequence, running: abc.Collection[Sequence]) -> bool:
        """Whether all the tokens that it has so far fit, beside all those of the running."""
        size = self._size
        short = [s for s in running if s.known > len(s.blocks) * size]
        owed = sum([ceil_div(s.known, size) - len(s.blocks) for s in short])
        found = self._cached_blocks(sequence)
        hits = found[: self._latest_hit(sequence, len(found))]
        in_use = sum(self.pool.holders(block) > 0 for block in hits)
        fits = ceil_div(sequence.known, size) - in_use + owed <= self.pool.free
        return fits and all(kind.has_room_for(sequence, running) for kind in self.kinds)

    def admit(self, sequence: Sequence) -> None:
        self.adapters.admit(sequence)
        if self.kinds:
            ends = sequence.prompt_length - 1, sequence.prompt_length - REPLY_OPENING
            doublings = range(FIRST_DOUBLING, (sequence.prompt_length // self._size).bit_length())
            sequence.resume_points |= {end // self._size for end in ends}
            sequence.resume_points |= {2**power for power in doublings}
        point = self._find_hit(sequence)
        for kind in self.kinds:
            kind.admit(sequence, point)
        self._skip_to(sequence, point)

    def release(self, sequence: Sequence) -> None:
        for kind in self.kinds:
            kind.release(sequence)
        if self.images:
            self.images.release(sequence)
        self.adapters.release(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks = ()

    def take_hits(self, sequence: Sequence) -> None:
        if sequence.at_block_boundary and (point := self._find_hit(sequence)) > len(
            sequence.blocks
        ):
            for kind in self.kinds:
                kind.take_hit(sequence, point)
            self._skip_to(sequence, point)

    def _find_hit(self, sequence: Sequence) -> int:
        matched = len(sequence.blocks) + len(self._cached_blocks(sequence))
        if (point := self._latest_hit(sequence, matched)) < matched:
            sequence.resume_points.add(matched)  # prompts branch here, so others will again
        return point

    def _skip_to(self, sequence: Sequence, point: int) -> None:
        had, size = len(sequence.blocks), self._size
        sequence.blocks += tuple([self.pool.share(sequence.digest(at)) for at in range(had, point)])
        sequence.resumed_at = point
        sequence.launched = sequence.computed = point * size
        if self.images:
            self.images.release_if_passed(sequence)
        if len(sequence.tokens) == sequence.prompt_length:
            # After a preemption, the same tokens must not count twice.
            gain = min((point - had) * size, max(0, sequence.computed - sequence.cached_tokens))
            sequence.cached_tokens += gain
            self.hit_tokens += gain

    def expect_follower(self, leader: Sequence, follower: Sequence) -> None:
        """Have the leader leave what the follower needs at the point where the two part."""
        if self.kinds:
            both = range(min(follower.first_logit, len(leader.tokens)) // self._size)
            parting = bisect_left(both, True, key=lambda i: leader.digest(i) != follower.digest(i))
            leader.resume_points.add(parting)
            leader.followed_to = max(leader.followed_to, parting)

    def rows_that_fit(self, sequence: Sequence, rows: int) -> int:
        """Of this many, in the kinds that a step's rows strain only until it ends."""
        return min([rows, *(kind.rows_that_fit(sequence) for kind in self.kinds)])

    def grow(self, sequence: Sequence) -> bool:
        """Give it one more block, if one is free."""
        if not self.pool.free or not all(kind.can_grow for kind in self.kinds):
            return False
        sequence.blocks += (self.pool.allocate(),)
        for kind in self.kinds:
            kind.grow(sequence)
        return True

    def complete(self, batch: Batch, running: abc.Mapping[int, Sequence]) -> Batch:
        """Add the other kinds' columns to a batch that is about to be launched."""
        for kind in self.kinds:
            sequences = [running[key] for key in batch.sequence_ids]
            batch = attrs.evolve(batch, **kind.columns(sequences, batch))
        if self.images:
            sequences = [running[key] for key in batch.sequence_ids]
            rows = tuple(map(self.images.rows_of, sequences, batch.starts))
            batch = attrs.evolve(batch, tile_rows=rows)
        if self.adapters.contents:
            slots = tuple([self.adapters.slot_of(running[key]) for key in batch.sequence_ids])
            batch = attrs.evolve(batch, adapter_slots=slots, adapters=self.adapters.contents)
        return batch

    def mark_computed(self, sequence: Sequence, computed: int) -> None:
        for kind in self.kinds:
            kind.mark_computed(sequence, computed)
        index = sequence.computed // self._size
        while (index + 1) * self._size <= computed:
            self.pool.remember(sequence.blocks[index], sequence.digest(index))
            index += 1
        sequence.computed = computed

    def drop_guesses(self, sequence: Sequence) -> None:
        """Mark all that it has launched as computed, and take back the blocks beyond that."""
        kept = ceil_div(sequence.launched, self._size)
        self.pool.release(sequence.blocks[kept:])
        sequence.blocks = sequence.blocks[:kept]
        self.mark_computed(sequence, sequence.launched)

    def discard(self, sequence: Sequence) -> None:
        """Take all that it has computed or used out of the prefix cache."""
        for digest in map(sequence.digest, range(sequence.computed // self._size)):
            for pool in (self.pool, *(kind.pool for kind in self.kinds)):
                pool.discard(digest)

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        """Those that follow the ones it has."""
        found = []
        for index in range(len(sequence.blocks), sequence.first_logit // self._size):
            if (block := self.pool.find(sequence.digest(index))) is None:
                break
            found.append(block)
        return found

    def _latest_hit(self, sequence: Sequence, point: int) -> int:
        while True:
            latest = min([point, *(kind.latest_hit(sequence, point) for kind in self.kinds)])
            if latest == point:
                return point
            point = latest
