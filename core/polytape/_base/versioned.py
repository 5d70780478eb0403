"""Objects that count their changes, so that one comparison shows that none has changed."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_versions = itertools.count()
version = next(_versions)  # Of all such objects. It never comes back to a value.


def note_change() -> None:
    """Call this after the change."""
    global version
    version = next(_versions)


class _HasDict:
    pass


own_dict: Callable[[Any], dict[str, Any]] = vars(_HasDict)["__dict__"].__get__


class Versioned(_HasDict):
    """Setting an attribute is a change, and so is taking `vars()`, which may be for writing."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        note_change()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        note_change()

    @property
    def __dict__(self) -> dict[str, Any]:
        _exposed[id(self)] = self
        note_change()
        return own_dict(self)

    @__dict__.setter
    def __dict__(self, attributes: dict[str, Any]) -> None:
        vars(_HasDict)["__dict__"].__set__(self, attributes)


_exposed: weakref.WeakValueDictionary[int, Versioned] = weakref.WeakValueDictionary()
_UNSHARED = sys.getrefcount(own_dict(_probe := _HasDict()))


def is_reliable() -> bool:
    """False while something holds the `vars()` of such an object, and so may change it unseen."""
    for key, owner in list(_exposed.items()):
        if sys.getrefcount(own_dict(owner)) > _UNSHARED:
            return False
        _exposed.pop(key, None)
    return True


class VersionedDict(dict[K, V]):
    __slots__ = ("__weakref__",)


class VersionedList(list[V]):
    __slots__ = ("__weakref__",)


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    def changing(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            note_change()

    return changing


_CHANGING = (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "append", "extend"),
    *("insert", "remove", "reverse", "sort", "pop", "popitem", "clear", "update", "setdefault"),
)
for _kind, _base in ((VersionedDict, dict), (VersionedList, list)):
    for _name in _CHANGING:
        if hasattr(_base, _name):
            setattr(_kind, _name, _noting(getattr(_base, _name)))

CONTAINERS = (VersionedDict, VersionedList)
