"""Logs everything that untraced code might read from the objects that it is given."""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import gc
import operator
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from polytape._jit.code_kinds import is_pure, is_user_class
from polytape._jit.slots import (
    Attribute,
    Definition,
    Derived,
    Elements,
    Item,
    has_native_getattr,
    is_data_attribute,
    is_python_function,
)
from polytape._jit.snapshot import Snapshot
from polytape._jit.state import PythonState
from polytape._jit.values import (
    BOUND_NATIVE,
    MAX_ITEM_GUARDS,
    MISSING,
    SEQUENCES,
    SETS,
    UNKNOWN,
    class_attribute,
    is_a,
    is_immutable,
)
from polytape._tensor.tensor import Tensor

_BUFFER_TYPES = (np.ndarray, bytearray, array.array, memoryview)
_GETTERS = (operator.attrgetter, operator.methodcaller)
_DICT_VIEWS = (types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items())))
_LRU_CACHE = type(functools.cache(int))


class Untraced:
    """Guards objects conservatively once they reach code that the tracer cannot follow.

    It is also the `Observer` to which the core reports its own reads.
    """

    def __init__(self, state: PythonState) -> None:
        self._state = state
        self._used: set[int] = set()
        self._caches: list[tuple[Any, int]] = []
        # Instances that have passed through untraced code. Any UNKNOWN may be one of them.
        self._escaped: list[Any] = []
        self._classes: dict[int, type] = {}  # The classes of instances that the call creates.
        self._searched: dict[tuple[str, bool], int] = {}
        self._any_attribute = False

    def use(self, value: Any) -> None:
        """Log that untraced code receives the value, and may read its items but no attribute."""
        pending = [value]
        while pending:
            value = pending.pop()
            if value is UNKNOWN or is_a(value, Tensor) or id(value) in self._used:
                continue
            if is_a(value, (types.MethodType, *BOUND_NATIVE)):
                self._use_method(value)
            elif self._state.is_external(value):
                self._used.add(id(value))
                pending += self._contents(value)

    def use_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.use(value)

    def use_class(self, kind: type) -> None:
        """Guard the class of an instance that the call creates, since the class is external."""
        if is_user_class(kind) and id(kind) not in self._classes:
            self._classes[id(kind)] = kind
            self.use(kind)
            self._state.read_special_methods(kind)

    def _use_method(self, method: Any) -> None:
        receiver, function = method.__self__, getattr(method, "__func__", None)
        if receiver is None or is_a(receiver, types.ModuleType):
            self._any_attribute |= method in (getattr, hasattr, vars)
            return self._check_pure(method.__module__, method.__name__, method)
        if is_python_function(function):
            return self.use(receiver)
        name = method.__name__
        bases = receiver.__mro__ if is_a(receiver, type) else type(receiver).__mro__
        owners = [x for x in bases if name in vars(x) and not is_python_function(vars(x)[name])]
        module = owners[0].__module__ if owners else "builtins"
        if self._state.is_external(receiver) or not module.startswith("numpy.random"):
            self._check_pure(module, name, method)
        self.use(receiver)
        if owners == [object]:
            self.use_attributes(receiver)

    def _check_pure(self, module: str | None, name: str, function: Any) -> None:
        if not is_pure(module or "builtins", name):
            shown = (
                self._state.label(function)
                if self._state.is_marked_external(function)
                else f"{module}.{name}"
            )
            self._state.disable_replay(
                f"it uses {shown}, whose result may differ from call to call. Pass that in as a "
                "float or an array, or draw numbers with polytape.random",
                stateful="random" in f"{module}.{name}",
            )

    def call_native(self, function: Any) -> None:
        """Log a call of a function or a class that is not written in Python."""
        self.use(function)
        self._any_attribute |= any(function is x for x in _GETTERS)
        if not is_a(function, (types.MethodType, *BOUND_NATIVE)):
            if is_a(function, type):  # It may only inherit its native constructor.
                function = next(filter(_is_native, function.__mro__))
            definer = getattr(function, "__objclass__", function)
            wraps = is_a(function, (functools.partial, _LRU_CACHE, np.ufunc))
            module = (
                "builtins" if wraps else getattr(definer, "__module__", type(definer).__module__)
            )
            self._check_pure(module, getattr(function, "__name__", ""), function)

    def _contents(self, value: Any) -> Iterable[Any]:
        """Guard what native code can see of an external object, and return the objects in it."""
        kind = type(value)
        self._any_attribute |= kind in _GETTERS
        if issubclass(kind, (dict, *SEQUENCES, *SETS)):
            if kind.__dictoffset__:  # A subclass, which may have attributes.
                self._escaped.append(value)
            return self._items(value)
        if issubclass(kind, _BUFFER_TYPES) or class_attribute(kind, "__array__") is not MISSING:
            self._elements(value)
        elif issubclass(kind, _DICT_VIEWS):
            return [self._state.read(Derived(value, _mapping))]
        elif kind is contextvars.ContextVar:
            return [self._state.read(Derived(value, _current))]
        elif issubclass(kind, weakref.ref):
            return [self._state.read(Derived(value, weakref.ref.__call__))]
        elif issubclass(kind, functools.partial):
            return [
                self._state.read(Attribute(value, name)) for name in ("func", "args", "keywords")
            ]
        elif kind is _LRU_CACHE:
            return self._cached(value)
        else:
            self._check_native_state(value)
        if has_native_getattr(value):
            return ()
        self._escaped.append(value)
        if not callable(value):
            return ()
        # Untraced code may call the object, and the tracer must then recognize its function.
        self._state.mark_external(class_attribute(kind, "__call__"), self._state.label(value))
        wrapped = Attribute.fetch(value, "__wrapped__")
        self._state.mark_external(wrapped, self._state.label(value))
        return [wrapped]

    def _check_native_state(self, value: Any) -> None:
        """Disable replay for an object such as a generator or a file, which guards cannot see."""
        bases = [x for x in type(value).__mro__ if _is_native(x)]
        if any("__next__" in vars(x) for x in bases):
            self._state.disable_replay(
                f"it takes items from the iterator {self._state.label(value)}. Pass them in",
                stateful=True,
            )
        elif not (callable(value) or all(is_pure(x.__module__, "") for x in bases)):
            self._check_pure(bases[0].__module__, "", value)

    def _items(self, container: Any) -> list[Any]:
        view = _pairs if is_a(container, dict) else _members
        found = view(container)
        if is_a(container, SETS) or (len(found) > MAX_ITEM_GUARDS and is_immutable(found)):
            return [self._state.read(Derived(container, view))]
        if not is_a(container, dict):
            self._state.read(Derived(container, len if type(container) in SEQUENCES else _length))
            return [self._state.read(Item(container, i)) for i in range(len(found))]
        keys = self._state.read(Derived(container, tuple if type(container) is dict else _keys))
        self.use(keys)
        return [self._state.read(Item(container, key)) for key in _keys(container)]

    def _elements(self, value: Any) -> None:
        try:
            comparable = not self._state.read(Elements(value, ...))[1].hasobject
        except (TypeError, ValueError, RuntimeError):  # It is in another library's device memory.
            comparable = False
        if not comparable:
            self._state.disable_replay(
                f"it reads the array {self._state.label(value)}. Pass it in instead"
            )

    def _cached(self, cache: Any) -> list[Any]:
        """Mark a memoized function's cached results as external, and return them."""
        self._caches.append((cache, cache.cache_info().misses))
        tables = [x for x in gc.get_referents(cache) if type(x) is dict and x is not vars(cache)]
        results = [*(x for table in tables for x in table.values()), *gc.get_referents(cache)]
        shared = [x for x in results if not (is_a(x, type) or any(x is t for t in tables))]
        shared = [x for x in shared if x is not vars(cache)]
        for value in shared:
            self._state.mark_external(value, f"{self._state.label(cache)}()")
        return shared

    def use_attributes(self, owner: Any) -> None:
        """Log that untraced code may read any attribute of the object."""
        if owner is UNKNOWN:
            self._any_attribute = True
        elif self._state.is_external(owner) and not (
            is_a(owner, Tensor) or has_native_getattr(owner)
        ):
            if not is_a(owner, type) and Attribute.fetch(owner, "__dict__") is not MISSING:
                self.use(self._state.read(Attribute(owner, "__dict__"), self._state.label(owner)))
            for base in owner.__mro__ if is_a(owner, type) else type(owner).__mro__:
                for name, found in list(vars(base).items()):
                    stored = is_a(found, types.MemberDescriptorType)
                    plain = class_attribute(type(found), "__get__") is MISSING
                    if (stored or plain) and not name.startswith("__"):
                        self.use(self._state.read(Attribute(owner, name)))

    def read_unknown_attribute(self, name: str, *, missing: bool = False) -> None:
        """Guard this attribute on every escaped object. With `missing`, guard its absence too."""
        start = self._searched.get((name, missing), 0)
        self._searched[name, missing] = len(self._escaped)
        for owner in self._escaped[start:]:
            if is_a(owner, types.ModuleType) and name not in vars(owner):
                continue
            if is_data_attribute(owner, name) and (
                missing or Attribute.fetch(owner, name) is not MISSING
            ):
                self.use(self._state.read(Attribute(owner, name)))
            else:
                self.use_descriptor(owner, name)

    def use_descriptor(self, owner: Any, name: str) -> None:
        """If a descriptor written in Python provides the attribute, treat it as external."""
        kind = owner if is_a(owner, type) else type(owner)
        if is_python_function(class_attribute(type(class_attribute(kind, name)), "__get__")):
            self.use(self._state.read(Definition(kind, name)))

    def guard_attribute(self, owner: object, name: str) -> None:
        self.use(self._state.read_method(owner, name))

    def depend_on(self, value: object) -> None:
        self._state.mark_external(value, getattr(value, "__name__", type(value).__name__))
        self.use(value)

    def will_set(self, owner: object, name: str, value: object) -> None:
        """Log a store that has passed any `__setattr__`. A property's setter is traced itself."""
        self.use(value)
        defined = class_attribute(type(owner), name)
        if has_native_getattr(owner):
            self.use(owner)
        elif is_data_attribute(owner, name) or class_attribute(type(defined), "__set__") is MISSING:
            self._state.write(Attribute(owner, name))
        elif type(defined) is types.GetSetDescriptorType:
            self._state.read(Attribute(owner, name))
        else:
            self._state.mark_external(defined, f"{self._state.label(owner)}.{name}")

    def watch(self, function: Callable[..., Any]) -> Callable[[], str | None]:
        return Snapshot(self._state, function).changed

    def created(self, value: object) -> None:
        self._state.created(value)

    def finish(self) -> None:
        """Complete the log. Call this after the function has returned."""
        with self._state.late_reads():
            for owner in self._escaped if self._any_attribute else ():  # The list may grow.
                definition = is_a(owner, (types.ModuleType, type, types.FunctionType))
                if not definition or id(owner) in self._classes:
                    self.use_attributes(owner)
        for cache, misses in self._caches:
            if cache.cache_info().misses != misses:
                self._state.disable_replay(f"it fills the cache of {self._state.label(cache)}")
        self._state.find_untraced_changes()


def _is_native(kind: type) -> bool:
    own = (vars(kind).get(name) for name in ("__new__", "__init__", "__next__"))
    return any(is_a(x, (types.WrapperDescriptorType, types.BuiltinMethodType)) for x in own)


def _length(container: Any) -> int:
    return len(_members(container))


def _members(container: Any) -> tuple[Any, ...]:
    base = next(kind for kind in (*SEQUENCES, *SETS) if is_a(container, kind))
    return tuple(base.__iter__(container))


def _keys(mapping: Any) -> tuple[Any, ...]:
    base = collections.OrderedDict if is_a(mapping, collections.OrderedDict) else dict
    return tuple(base.__iter__(mapping))


def _pairs(mapping: Any) -> tuple[Any, ...]:
    return (*_keys(mapping), *dict.values(mapping))


def _mapping(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def _current(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING
