"""Which LoRA adapters are on the device, and whose requests must wait for room there."""

from collections import abc

from triolet.scheduler.sequence import Sequence

NO_SLOT = -1


class AdapterSlots:
    """A running sequence holds its adapter's slot. A slot that nobody holds keeps its adapter,
    and the one that has been free for longest is given away first."""

    def __init__(self, slots: int) -> None:
        self.contents: tuple[int | None, ...] = (None,) * slots  # replaced, never edited
        self.holders: list[dict[int, Sequence]] = [{} for _ in range(slots)]  # oldest first
        self._free = dict.fromkeys(range(slots))
        self._slot_of: dict[int | None, int] = {}

    @property
    def used(self) -> int:
        return len(self.contents) - len(self._free)

    def slot_of(self, sequence: Sequence) -> int:
        return self._slot_of.get(sequence.group.adapter, NO_SLOT)

    def has_room_for(self, sequence: Sequence) -> bool:
        adapter = sequence.group.adapter
        return adapter is None or adapter in self._slot_of or bool(self._free)

    def admit(self, sequence: Sequence) -> None:
        if (adapter := sequence.group.adapter) is None:
            return
        if (slot := self._slot_of.get(adapter)) is None:
            slot = self._slot_of[adapter] = next(iter(self._free))
            self._slot_of.pop(self.contents[slot], None)
            self.contents = (*self.contents[:slot], adapter, *self.contents[slot + 1 :])
        self._free.pop(slot, None)
        self.holders[slot][sequence.id] = sequence

    def release(self, sequence: Sequence) -> None:
        if (slot := self.slot_of(sequence)) != NO_SLOT:
            del self.holders[slot][sequence.id]
            if not self.holders[slot]:
                self._free[slot] = None

    def victims(self, newcomer: Sequence) -> abc.Collection[int]:
        """The fewest sequences, all of a worse priority, whose going would free a slot."""
        own = newcomer.group.priority
        weaker = (h for h in self.holders if all(s.group.priority > own for s in h.values()))
        return list(min(weaker, key=len, default=()))

    def passing(self, batch_number: int) -> set[int | None]:
        """While a request waits for a slot, those behind it may pass if they have one of these
        adapters, or none. One slot is left out: it takes no newcomers, and is sure to come free.

        A slot that was taken for this very batch is not left out yet. Requests for adapters that
        alternate in the queue would otherwise run one at a time.
        """
        newest = [next(reversed(holders.values())).admitted_at for holders in self.holders]
        draining = newest.index(min(newest))
        is_fresh = next(iter(self.holders[draining].values())).admitted_at == batch_number
        return {None, *self.contents} - (set() if is_fresh else {self.contents[draining]})
