"""Slots: the locations of Python state, such as attributes, items, globals and closure cells."""

from __future__ import annotations

import collections
import keyword
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from polytape._base import versioned
from polytape._jit.code_kinds import is_pure
from polytape._jit.values import MISSING, class_attribute, is_a, is_immutable

Namer = Callable[[Any], str]  # Returns the expression for a value in a guard's source.
_FIELD = type(collections.namedtuple("_FIELD", "x").x)  # type: ignore[attr-defined]


class Slot:
    """One location in an `owner`. Reading or writing it runs none of the user's code."""

    __slots__ = ("key", "owner")

    def __init__(self, owner: Any, key: Any) -> None:
        self.owner, self.key = owner, key

    @property
    def identity(self) -> object:
        """A key that is equal for slots that are the same location."""
        return type(self), id(self.owner), self.key

    @staticmethod
    def fetch(owner: Any, key: Any) -> Any:
        """Return the value, or MISSING."""
        raise NotImplementedError

    @staticmethod
    def put(owner: Any, key: Any, value: Any) -> None:
        """Store the value. MISSING empties the slot."""
        raise TypeError("this slot cannot be written")

    def get(self) -> Any:
        return self.fetch(self.owner, self.key)

    def set(self, value: Any) -> None:
        self.put(self.owner, self.key, value)

    def own_value(self) -> Any:
        """Return the value that `set` must be given to restore the current state."""
        return self.get()

    def source(self, name: Namer, *, present: bool) -> str:
        """Return a guard's expression for the value. If `present`, it may raise once it is gone."""
        return f"{name(self.fetch)}({name(self.owner)}, {name(self.key)})"

    def label(self, owner: str) -> str:
        """Return the slot's name for messages, given its owner's."""
        return owner


class Attribute(Slot):
    __slots__ = ()

    @staticmethod
    def fetch(owner: Any, key: str) -> Any:
        if key == "__dict__" and is_a(owner, versioned.Versioned):
            return versioned.own_dict(owner)
        lookup = class_attribute(type(owner), "__getattribute__")
        try:
            return (object.__getattribute__ if is_python_function(lookup) else lookup)(owner, key)
        except AttributeError:
            return MISSING

    @staticmethod
    def put(owner: Any, key: str, value: Any) -> None:
        method = "__delattr__" if value is MISSING else "__setattr__"
        methods = (vars(base).get(method) for base in type(owner).__mro__)
        native = next(found for found in methods if found and not is_python_function(found))
        if value is not MISSING:
            native(owner, key, value)
        elif Attribute(owner, key).own_value() is not MISSING:
            native(owner, key)
        if is_a(owner, versioned.Versioned):
            versioned.note_change()

    def own_value(self) -> Any:
        """Return MISSING for a value that the owner only inherits from a class."""
        defined = class_attribute(type(self.owner), self.key)
        own = self.fetch(self.owner, "__dict__")
        if own is MISSING or class_attribute(type(defined), "__set__") is not MISSING:
            return self.get()
        return own.get(self.key, MISSING)

    def source(self, name: Namer, *, present: bool) -> str:
        if self.key == "__dict__" and is_a(self.owner, versioned.Versioned):
            return f"{name(versioned.own_dict)}({name(self.owner)})"
        plain = self.key.isascii() and self.key.isidentifier() and not keyword.iskeyword(self.key)
        hooked = is_python_function(class_attribute(type(self.owner), "__getattribute__"))
        if present and plain and not hooked:
            return f"{name(self.owner)}.{self.key}"
        return super().source(name, present=present)

    def label(self, owner: str) -> str:
        return f"{owner}.{self.key}"


class Override(Slot):
    """An entry in an object's own `__dict__`, which would hide an inherited attribute."""

    __slots__ = ()

    @staticmethod
    def fetch(owner: Any, key: str) -> Any:
        return Attribute.fetch(owner, "__dict__").get(key, MISSING)

    def source(self, name: Namer, *, present: bool) -> str:
        own = Attribute(self.owner, "__dict__").source(name, present=True)
        return f"({name(self.key)} in {own} or {name(MISSING)})"

    def label(self, owner: str) -> str:
        return f"{owner}.{self.key}"


class Definition(Slot):
    """An attribute as a class or one of its bases defines it, without running descriptors."""

    __slots__ = ()

    @staticmethod
    def fetch(owner: Any, key: str) -> Any:
        return class_attribute(owner, key)

    def label(self, owner: str) -> str:
        return f"{owner}.{self.key}"


class Item(Slot):
    """An item of a dict, a list, a tuple or a deque."""

    __slots__ = ()

    @property
    def identity(self) -> object:
        key = self.key
        if not is_a(self.owner, dict) and key < 0:
            key += _native_base(self.owner).__len__(self.owner)
        return Item, id(self.owner), key if is_immutable(key) else (Item, id(key))

    @staticmethod
    def fetch(owner: Any, key: Any) -> Any:
        if is_a(owner, dict):
            return dict.get(owner, key, MISSING)
        try:
            return _native_base(owner).__getitem__(owner, key)
        except IndexError:
            return MISSING

    @staticmethod
    def put(owner: Any, key: Any, value: Any) -> None:
        if value is not MISSING:
            _native_base(owner).__setitem__(owner, key, value)
        elif Item.fetch(owner, key) is not MISSING:
            _native_base(owner).__delitem__(owner, key)
        if is_a(owner, versioned.CONTAINERS):
            versioned.note_change()

    def source(self, name: Namer, *, present: bool) -> str:
        if present and type(self.owner) in (dict, list, tuple, *versioned.CONTAINERS):
            return f"{name(self.owner)}[{name(self.key)}]"
        if type(self.owner) is dict:
            return f"{name(self.owner)}.get({name(self.key)}, {name(MISSING)})"
        return super().source(name, present=present)

    def label(self, owner: str) -> str:
        return f"{owner}[{self.key!r:.40}]" if is_immutable(self.key) else f"{owner}[...]"


class Global(Item):
    __slots__ = ()

    def label(self, owner: str) -> str:
        return self.key


class Cell(Slot):
    """A function's closure variable, by position."""

    __slots__ = ()

    @property
    def identity(self) -> object:
        return Cell, id(self.owner.__closure__[self.key])

    @staticmethod
    def fetch(owner: Any, key: int) -> Any:
        try:
            return owner.__closure__[key].cell_contents
        except ValueError:
            return MISSING

    @staticmethod
    def put(owner: Any, key: int, value: Any) -> None:
        if value is MISSING:
            del owner.__closure__[key].cell_contents
        else:
            owner.__closure__[key].cell_contents = value

    def source(self, name: Namer, *, present: bool) -> str:
        if present:
            return f"{name(self.owner)}.__closure__[{self.key}].cell_contents"
        return super().source(name, present=present)

    def label(self, owner: str) -> str:
        return self.owner.__code__.co_freevars[self.key]


class Derived(Slot):
    """The result of applying the function `key` to the owner, such as its length or its keys."""

    __slots__ = ()

    @staticmethod
    def fetch(owner: Any, key: Callable[[Any], Any]) -> Any:
        return key(owner)

    def source(self, name: Namer, *, present: bool) -> str:
        return f"{name(self.key)}({name(self.owner)})"


class Elements(Slot):
    """The shape, dtype and bytes of an array's elements at the index `key`."""

    __slots__ = ()

    @property
    def identity(self) -> object:
        return Elements, id(self.owner), repr(self.key)

    @staticmethod
    def fetch(owner: Any, key: Any) -> Any:
        try:
            part = np.asarray(np.asarray(owner)[key])
        except IndexError:
            return MISSING
        mask = np.asarray(getattr(owner, "_mask", False))
        return part.shape, part.dtype, part.tobytes(), mask.tobytes()


def is_python_function(function: Any) -> bool:
    return type(function) is types.FunctionType


def _native_base(container: Any) -> Any:
    """Return the first base class whose item access is not written in Python."""
    for base in type(container).__mro__:
        methods = [class_attribute(base, f"__{verb}item__") for verb in ("get", "set", "del")]
        if not any(map(is_python_function, methods)):
            return base
    raise AssertionError


def has_native_getattr(owner: Any) -> bool:
    """Return whether attribute lookup runs a library's native code, which is not safe to repeat."""
    home = getattr(class_attribute(type(owner), "__getattribute__"), "__objclass__", object)
    return not is_pure(home.__module__, "")


def is_data_attribute(owner: Any, name: str) -> bool:
    """Return whether the attribute is plain data rather than a method or a property."""
    found = class_attribute(owner if is_a(owner, type) else type(owner), name)
    if found is MISSING or is_a(found, (types.MemberDescriptorType, _FIELD)):
        return True
    if class_attribute(type(found), "__get__") is MISSING:
        return True
    if is_a(owner, type) or class_attribute(type(found), "__set__") is not MISSING:
        return False
    own = Attribute.fetch(owner, "__dict__")
    return own is not MISSING and name in own


def is_rebuildable(value: tuple[Any, ...]) -> bool:
    return type(value) is tuple or class_attribute(type(value), "_make") is not MISSING
