"""Warns once when the same work is compiled repeatedly."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Hashable

from polytape._base.lru import Lru
from polytape._tape.graph import Graph

log = logging.getLogger("polytape")

WARNING_THRESHOLD = 10
_MAX_KEYS = 256


class RecompileCounter:
    """Counts one engine's recent compilations by key."""

    def __init__(self) -> None:
        self._counts: Lru[Hashable, int] = Lru(_MAX_KEYS)
        self._owners: weakref.WeakValueDictionary[Hashable, object] = weakref.WeakValueDictionary()

    def replaces_owner(self, key: Hashable, owner: object) -> bool:
        """Record the key's new owner, and return False if the previous one is still alive.

        Two live owners, such as two copies of a model, each need their own compilation.
        """
        previous = self._owners.get(key)
        self._owners[key] = owner
        return previous is None

    def count(self, key: Hashable, what: str, why: str, threshold: int = WARNING_THRESHOLD) -> None:
        """Count one compilation, and log a warning when the count reaches the threshold."""
        count = self._counts.put(key, (self._counts.get(key) or 0) + 1)
        if count == threshold:
            log.warning("%s has been compiled %d times, which is slow: %s", what, count, why)


def fingerprint(graph: Graph) -> int:
    """Return a hash that is equal for graphs that differ only in their constants."""
    return hash((graph.values, *((c.op, c.operands, repr(c.attrs)) for c in graph.commands)))
