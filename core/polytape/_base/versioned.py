"""Objects that share a version counter, so that one comparison shows that none has changed."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_versions = itertools.count()
version = next(_versions)  # Shared by all versioned objects. It never repeats a value.


def note_change() -> None:
    """Advance the version. Call this after making the change."""
    global version
    version = next(_versions)


class _HasDict:
    pass


# Returns an object's `__dict__` without counting that as a change.
own_dict: Callable[[Any], dict[str, Any]] = vars(_HasDict)["__dict__"].__get__


class Versioned(_HasDict):
    """Counts setting an attribute as a change, and `vars()` too, since that allows writes."""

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
_UNSHARED_REFCOUNT = sys.getrefcount(own_dict(_probe := _HasDict()))


def is_reliable() -> bool:
    """Return False while anything holds a versioned object's `vars()` and could write to it."""
    for key, owner in list(_exposed.items()):
        if sys.getrefcount(own_dict(owner)) > _UNSHARED_REFCOUNT:
            return False
        _exposed.pop(key, None)
    return True


class VersionedDict(dict[K, V]):
    __slots__ = ("__weakref__",)


class VersionedList(list[V]):
    __slots__ = ("__weakref__",)


def _with_version_bump(method: Callable[..., Any]) -> Callable[..., Any]:
    def mutator(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            note_change()

    return mutator


_MUTATORS = (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "append", "extend"),
    *("insert", "remove", "reverse", "sort", "pop", "popitem", "clear", "update", "setdefault"),
)
for _kind, _base in ((VersionedDict, dict), (VersionedList, list)):
    for _name in _MUTATORS:
        if hasattr(_base, _name):
            setattr(_kind, _name, _with_version_bump(getattr(_base, _name)))

CONTAINERS = (VersionedDict, VersionedList)
