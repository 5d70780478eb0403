"""Decomposes and rebuilds instances of subclasses of tuple, list and dict.

None of the subclass's methods run, because a constructor or `__setitem__` that converts its values
must not convert them twice.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

_PLAIN = dict, list, tuple
_BASES = OrderedDict, defaultdict, *_PLAIN


class Subclass(NamedTuple):
    """Describes an instance, apart from the values of its items and attributes.

    A dict with attribute access is either its own `__dict__` (`is_own_dict`), or stores some items
    as attributes too (`repeated`).
    """

    kind: Any
    base: Any
    default_factory: Any
    is_own_dict: bool
    repeated: tuple[str, ...]

    def build(self, items: Any, attributes: dict[str, Any], slots: dict[str, Any]) -> Any:
        if self.base is tuple:
            instance = tuple.__new__(self.kind, items)
        elif self.base is list:
            instance = list.__new__(self.kind)
            list.extend(instance, items)
        else:
            instance = self.base.__new__(self.kind)
            for key, item in items.items():
                self.base.__setitem__(instance, key, item)
        if self.base is defaultdict:
            object.__setattr__(instance, "default_factory", self.default_factory)
        if self.is_own_dict:
            object.__setattr__(instance, "__dict__", instance)
        elif attributes or self.repeated:
            vars(instance).update({name: items[name] for name in self.repeated} | attributes)
        for name, value in slots.items():
            object.__setattr__(instance, name, value)
        return instance


def take_subclass_apart(x: Any) -> tuple[Subclass, list[Any]] | None:
    """Return a `Subclass` and the arguments of its `build`, or None if `x` is not supported."""
    kind = type(x)
    if kind in _PLAIN or not issubclass(kind, _PLAIN):
        return None
    base: Any = next(base for base in _BASES if issubclass(kind, base))
    try:
        base.__new__(kind)
    except TypeError:  # A native subclass can be created only by its own constructor.
        return None
    is_dict = issubclass(base, dict)
    items = dict(base.items(x)) if is_dict else base(base.__iter__(x))
    state: Any = object.__getstate__(x)
    attributes, slots = state if type(state) is tuple else (state, {})
    is_own_dict = bool(kind.__dictoffset__) and vars(x) is x
    attributes = {} if is_own_dict else dict(attributes or {})
    repeated = [name for name in attributes if is_dict and items.get(name, x) is attributes[name]]
    for name in repeated:
        del attributes[name]
    factory = x.default_factory if base is defaultdict else None
    return Subclass(kind, base, factory, is_own_dict, tuple(repeated)), [items, attributes, slots]
