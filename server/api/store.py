"""Keeps values in memory for later requests, bounded in bytes and age, apart for each API key."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import attrs

ENTRY_BYTES = 2048  # beyond its stated size, so that empty values are bounded too
_EXPIRED_AT_ONCE = 64  # freeing a whole store would hold up the event loop

Key = tuple[bytes, type, str]


@attrs.define
class _Entry:
    value: Any
    size: int
    used: float


class Store:
    """The least recently used value goes first. Worker threads read it, hence the lock."""

    def __init__(
        self, max_bytes: int, max_age: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.max_bytes = max_bytes
        self.held = 0
        self._max_age = max_age
        self._clock = clock
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, key: Key, value: Any, size: int) -> None:
        with self._lock:
            self._remove(key)
            self._entries[key] = entry = _Entry(value, size + ENTRY_BYTES, self._clock())
            self.held += entry.size
            while self.held > self.max_bytes:
                self._remove(next(iter(self._entries)))

    def get(self, key: Key) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None or self._is_old(entry):
                return None
            entry.used = self._clock()
            self._entries.move_to_end(key)
            return entry.value

    def delete(self, key: Key) -> bool:
        with self._lock:
            return (entry := self._remove(key)) is not None and not self._is_old(entry)

    def expire(self) -> None:
        """Free some of the values that are too old to be read."""
        with self._lock:
            for _ in range(min(_EXPIRED_AT_ONCE, len(self._entries))):
                key, entry = next(iter(self._entries.items()))
                if not self._is_old(entry):
                    break
                self._remove(key)

    def _is_old(self, entry: _Entry) -> bool:
        return self._clock() - entry.used > self._max_age

    def _remove(self, key: Key) -> _Entry | None:
        if (entry := self._entries.pop(key, None)) is not None:
            self.held -= entry.size
        return entry
