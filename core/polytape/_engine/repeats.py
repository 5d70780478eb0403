"""Notices work that is compiled again and again, and says once why."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Hashable

from polytape._base.lru import Lru
from polytape._tape.graph import Graph

log = logging.getLogger("polytape")

OFTEN = 10
_KINDS = 256


class Repeats:
    """Counts the recent kinds of compilation on one engine."""

    def __init__(self) -> None:
        self._counts: Lru[Hashable, int] = Lru(_KINDS)
        self._in_use: weakref.WeakValueDictionary[Hashable, object] = weakref.WeakValueDictionary()

    def is_replaced(self, kind: Hashable, holder: object) -> bool:
        """False if what holds the last of this kind is still alive, as a twin beside this one."""
        before, self._in_use[kind] = self._in_use.get(kind), holder
        return before is None

    def note(self, kind: Hashable, what: str, why: str, often: int = OFTEN) -> None:
        if self._counts.put(kind, (self._counts.get(kind) or 0) + 1) == often:
            log.warning("%s has been compiled %d times, which is slow: %s", what, often, why)


def fingerprint(graph: Graph) -> int:
    """The same for graphs that differ in nothing but their constants."""
    return hash((graph.values, *((c.op, c.operands, repr(c.attrs)) for c in graph.commands)))
