"""The least-recently-used mapping behind every in-memory cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Lru(Generic[K, V]):
    """Keeps the `capacity` most recently used entries. It can be shared between threads."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[K, V] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        value = self._entries.get(key)
        if value is not None:
            try:  # noqa: SIM105  (`suppress` would dominate the time of a hit)
                self._entries.move_to_end(key)
            except KeyError:  # Another thread has just evicted it.
                pass
        return value

    def put(self, key: K, value: V) -> V:
        self._entries[key] = value
        with suppress(KeyError):
            while len(self._entries) > self.capacity:
                self._entries.popitem(last=False)
        return value

    def discard(self, key: K) -> None:
        self._entries.pop(key, None)

    def clear(self) -> None:
        self._entries.clear()

    def discard_if(self, is_unwanted: Callable[[V], bool]) -> None:
        for key, value in list(self._entries.items()):
            if is_unwanted(value):
                self.discard(key)
