"""Which sequence starts next, and which gives way. Requests take turns, whatever their size."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from sortedcontainers import SortedDict

from triolet.scheduler.batch import Limits
from triolet.scheduler.sequence import Sequence, SequenceGroup

Rank = tuple[bool, int, int]
"""A group's claim to a place; less is better. Whether it holds more than its share of the engine,
then its priority, then its number of running sequences."""


class Turns:
    """The waiting and the running sequences. A plain request is a group of one."""

    def __init__(self, limits: Limits) -> None:
        self.running: dict[int, Sequence] = {}  # oldest admission first
        self.waiting: dict[int, Sequence] = {}
        self._limits = limits
        self._tickets = itertools.count()
        # Groups that have sequences waiting: those with none running, and those with some.
        self._queue: SortedDict[tuple[int, int], SequenceGroup] = SortedDict()
        self._partly_running: dict[SequenceGroup, None] = {}
        # The queue again, so that passing over any number of requests takes no time.
        self._by_adapter: dict[int | None, SortedDict[tuple[int, int], SequenceGroup]]
        self._by_adapter = defaultdict(SortedDict)
        self._running_groups: Counter[int] = Counter()  # by priority

    def new_group(self, priority: int, adapter: int | None = None) -> SequenceGroup:
        return SequenceGroup(priority, next(self._tickets), adapter)

    def enqueue(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence
        heapq.heappush(sequence.group.queue, sequence.id)
        sequence.group.waiting += 1
        self._file(sequence.group)

    def start(self, sequence: Sequence) -> None:
        """`sequence` is the head of its group."""
        group = sequence.group
        heapq.heappop(group.queue)
        group.waiting -= 1
        self._running_groups[group.priority] += not group.running
        self.running[sequence.id] = group.running[sequence.id] = self.waiting.pop(sequence.id)
        self._file(group)
        if group.waiting:  # it has had its turn. A plain request keeps its place if preempted.
            group.ticket = next(self._tickets)

    def remove(self, sequence_id: int) -> Sequence | None:
        if (sequence := self.running.pop(sequence_id, None)) is not None:
            del sequence.group.running[sequence_id]
            if not sequence.group.running:
                self._running_groups -= Counter([sequence.group.priority])
        elif (sequence := self.waiting.pop(sequence_id, None)) is not None:
            sequence.group.waiting -= 1  # `head` drops its entry in the heap
        else:
            return None
        self._file(sequence.group)
        return sequence

    def next_in_line(self, among: Collection[int | None] | None = None) -> Sequence | None:
        """Of all requests, or of those for these adapters, where None is the base."""
        queues = [self._queue] if among is None else [self._by_adapter[each] for each in among]
        groups = [queue.peekitem(0)[1] for queue in queues if queue]
        groups += [each for each in self._partly_running if among is None or each.adapter in among]
        heads = map(self.head, groups)
        return min(heads, key=lambda s: (self._rank(s.group, s), s.group.ticket), default=None)

    def waiting_groups(self) -> list[SequenceGroup]:
        return [*self._queue.values(), *self._partly_running]

    def victim(self, newcomer: Sequence | None = None) -> Sequence | None:
        """The running sequence with the weakest claim: of equals, the newest.

        For a newcomer, only one whose claim is weaker than the newcomer's would then be. So two
        sequences never take a place from each other in turn.
        """
        # A full engine asks at every step, and among plain requests the priorities are the answer.
        worst = max(self._running_groups, default=None)
        all_plain = len(self.running) == self._running_groups.total()
        if worst is None or (
            newcomer and all_plain and self._rank(newcomer.group, newcomer) >= (False, worst, 1)
        ):
            return None
        weakest = max(self._newest_of_each_group(), key=lambda s: self._rank(s.group))
        if newcomer is None or self._rank(weakest.group) > self._rank(newcomer.group, newcomer):
            return weakest
        return None

    def _newest_of_each_group(self) -> Iterator[Sequence]:
        for sequence in reversed(self.running.values()):
            if sequence.id == next(reversed(sequence.group.running)):
                yield sequence

    def _rank(self, group: SequenceGroup, *joining: Sequence) -> Rank:
        count, limits = len(group.running) + len(joining), self._limits
        if count == 1:
            return False, group.priority, 1
        # A priority holds for half of the engine, so that no one request can shut the others out.
        tokens = sum([sequence.known for sequence in (*group.running.values(), *joining)])
        share = max(count / limits.max_num_seqs, tokens / (limits.num_blocks * limits.block_size))
        return share > 0.5, group.priority, count

    def head(self, group: SequenceGroup) -> Sequence:
        """The first of its sequences that wait."""
        while group.queue[0] not in self.waiting:
            heapq.heappop(group.queue)
        return self.waiting[group.queue[0]]

    def _file(self, group: SequenceGroup) -> None:
        place = group.priority, group.ticket
        for queue in (self._queue, self._by_adapter[group.adapter]):
            if group.waiting and not group.running:
                queue[place] = group
            else:
                queue.pop(place, None)
        if group.waiting and group.running:
            self._partly_running[group] = None
        else:
            self._partly_running.pop(group, None)
