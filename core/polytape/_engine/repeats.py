"""Notices work that is compiled again and again, and says once why."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from polytape._base.dtypes import Spec
from polytape._base.lru import Lru
from polytape._base.tree import flatten
from polytape._tape.graph import Graph
from polytape._tensor.tensor import Tensor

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


def outline(arguments: Mapping[str, Any], is_input: Callable[[Any], bool]) -> dict[str, str]:
    """Each argument in words, as far as it selects a recording."""
    return {name: ", ".join(_words(x, is_input)) for name, x in arguments.items()}


def _words(argument: Any, is_input: Callable[[Any], bool]) -> Iterator[str]:
    parts: list[Any] = []
    flatten(argument, lambda x: is_input(x) or not _is_container(x), parts)
    for x in parts:
        if isinstance(x, Tensor):
            yield f"{x.spec}{' with a gradient' * (x._edge() is not None)}"
        elif is_input(x):
            yield str(Spec(x.shape, x.dtype))
        elif isinstance(x, bool | int | str | bytes | None):
            yield repr(x)
        else:
            yield f"the {type(x).__name__} at {id(x):#x}"


def _is_container(x: object) -> bool:
    return isinstance(x, tuple | list | dict) or hasattr(type(x), "tree_flatten")


def difference(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """How two calls' outlines differ, and what to do about it."""
    for name in (*now, *before):
        old, new = before.get(name, "left out"), now.get(name, "left out")
        if old != new:
            return (
                f"its argument {name!r} was {old:.80}, and is now {new:.80}. Pad arrays to a few "
                "shapes, and pass a number or a list that varies as an array"
            )
    return None
