"""Which LoRA adapters are on the device, and whose requests must wait for room there."""

from collections import abc

from triolet.scheduler.sequence import Sequence

NO_SLOT = -1


class AdapterSlots:
    """A running sequence holds its adapter's slot. A slot that nobody holds keeps its adapter,
    and the one that has been free for longest is given away first."""

    def __init__(self, slots: int, adapters: int) -> None:
        self.contents: tuple[int | None, ...] = (None,) * slots  # replaced, never edited
        self.holders: list[dict[int, Sequence]] = [{} for _ in range(slots)]  # oldest first
        self._adapters = frozenset(range(adapters))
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

    def barred(self) -> frozenset[int]:
        """While a request waits for a slot, those behind it may pass, unless they have one of
        these adapters. One slot so takes no newcomers, and is sure to come free."""
        newest = [next(reversed(holders.values())).admitted_at for holders in self.holders]
        draining = self.contents[newest.index(min(newest))]
        return self._adapters - (set(self.contents) - {draining})
