"""The log of what one recording read of Python's state, and what it wrote there.

An object is *external* if it was there before the call. Each slot of one that is read becomes a
guard, and each that is written becomes an effect of the replay. Other objects are the call's own.
"""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import gc
import operator
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polytape._base.errors import RecordingError
from polytape._jit.code_kinds import is_pure
from polytape._jit.slots import Attribute, Elements, Item, Override, Slot, View, is_python
from polytape._jit.values import (
    MISSING,
    SEQUENCES,
    SETS,
    UNKNOWN,
    class_attribute,
    is_a,
    is_atom,
    same,
)
from polytape._tensor.context import Stateful
from polytape._tensor.number import Floats, Term, is_float, unboxed_numbers
from polytape._tensor.tensor import Tensor

_FEW = 32  # A longer container of atoms gets one guard, and its floats stay constants.
_BUFFERS = (np.ndarray, bytearray, array.array, memoryview)
_BOUND_NATIVE = (types.BuiltinMethodType, types.MethodWrapperType)
_GETTERS = (operator.attrgetter, operator.methodcaller)
_VIEWS = (types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items())))
_CACHE = type(functools.cache(int))


@dataclass(eq=False)
class FloatHistory:
    """The floats that earlier recordings read, by label. None for one that has changed."""

    seen: dict[str, float | None] = field(default_factory=dict)
    constant: bool = False  # The function has turned out to need real floats.

    def varies(self, label: str, value: float) -> bool:
        if not same(self.seen.setdefault(label, value), value):
            self.seen[label] = None
        return self.seen[label] is None and not self.constant


@dataclass(eq=False)
class Read:
    """A slot and its value before the call. With a `term`, that float is a run-time input."""

    slot: Slot
    value: Any
    label: str
    term: Term | None = None


class PythonState:
    """`unrepeatable` says why no replay can stand in for the function, if that is so.

    `advances` names state that it is known to move on, such as a generator's.
    """

    def __init__(self, floats: Floats, history: FloatHistory) -> None:
        self.reads: dict[object, Read] = {}
        self.writes: dict[object, Read] = {}  # With the values from before.
        self.unrepeatable: str | None = None
        self.advances: str | None = None
        self.functions: dict[types.CodeType, list[Any]] = collections.defaultdict(list)
        self.changed: list[Any] = []  # Containers that native code has changed.
        self._floats, self._history = floats, history
        self._external: dict[int, tuple[Any, str]] = {}  # With labels.
        self._own: dict[int, Any] = {}
        self._used: set[int] = set()
        self._appended: dict[int, tuple[list[Any], int]] = {}  # With their first lengths.
        self._caches: list[tuple[Any, int]] = []
        self._substituted: dict[object, tuple[Slot, Any, Any]] = {}  # With old and new values.
        # Instances that have been through code that is not traced, and so may be any UNKNOWN.
        self._aliased: list[Any] = []
        self._searched: dict[tuple[str, bool], int] = {}
        self._any_attribute = self._retrospective = False
        self.swallowed: RecordingError | None = None  # One that the function may have caught.

    def is_external(self, value: Any) -> bool:
        if id(value) in self._external:
            return True
        if is_a(value, (types.ModuleType, type, Stateful)) and id(value) not in self._own:
            name = Attribute.fetch(value, "__name__")
            self.adopt(value, name if isinstance(name, str) else type(value).__name__)
            return True
        return False

    def adopt(self, value: Any, label: str) -> None:
        """Note that an object is external."""
        if id(value) in self._external or is_atom(value):
            return
        self._external[id(value)] = value, label
        if is_python(value):
            self.functions[value.__code__].append(value)
        elif type(value) is types.MethodType:
            self.read(Attribute(value, "__func__"), label)
            self.read(Attribute(value, "__self__"), label.rpartition(".")[0] or "self")
        elif is_a(value, _BOUND_NATIVE) and not is_a(value.__self__, types.ModuleType):
            self.adopt(value.__self__, label)

    def label(self, value: Any) -> str:
        return self._external[id(value)][1] if id(value) in self._external else "a value"

    def refuse_replay(self, why: str, *, advances: bool = False) -> None:
        self.unrepeatable = self.unrepeatable or why
        if advances:
            self.advances = self.advances or why

    def read(self, slot: Slot, label: str | None = None) -> Any:
        """The slot's value, which is guarded if the call has found it there."""
        value = slot.get()
        if not self.is_external(slot.owner):
            return value
        if (key := slot.identity) in self.reads or key in self.writes:
            return value
        label = label or slot.label(self.label(slot.owner))
        read = self.reads[key] = Read(slot, value, label)
        if self._retrospective or is_a(slot, (View, Elements)) or is_a(slot.owner, tuple):
            self.adopt(value, label)
            return value
        found = self._with_inputs(read)
        if found is value:
            self.adopt(value, label)
            return value
        held = slot.held()
        try:
            slot.set(found)
        except (AttributeError, TypeError):  # It is read-only.
            self._floats.inspected = True
            return value
        self._substituted[key] = slot, held, found
        return found

    @contextmanager
    def in_retrospect(self) -> Iterator[None]:
        """For reads that Python has already made, whose floats can no longer become inputs."""
        before, self._retrospective = self._retrospective, True
        try:
            yield
        finally:
            self._retrospective = before

    def read_method(self, owner: Any, name: str) -> Any:
        """As `read`, for what may be a method. One guard of its class serves every instance."""
        slot = Attribute(owner, name)
        inherited = slot.held() is MISSING and is_python(class_attribute(type(owner), name))
        if not (inherited and self.is_external(owner)):
            return self.read(slot)
        self.read(Attribute(type(owner), name))
        if Attribute.fetch(owner, "__dict__") is not MISSING:
            self.read(Override(owner, name))
        return slot.get()

    def _with_inputs(self, read: Read) -> Any:
        """The value, with a run-time input for each float that has changed between calls."""
        value, label = read.value, read.label
        if is_float(value) and self._history.varies(label, value):
            number = self._floats.source(value, argument=False)
            read.term = number.term
            return number
        if not (is_a(value, tuple) and len(value) <= _FEW and is_rebuildable(value)):
            return value
        floats = [(f"{label}[{i}]", x) for i, x in enumerate(value) if is_float(x)]
        if not [x for name, x in floats if self._history.varies(name, x)]:
            return value
        # The guards are those of a copy, since the tuple itself may be met by another way too.
        read.value = copy = tuple.__new__(type(value), list(value))
        self._external[id(copy)] = copy, label
        items = []
        for i in range(self.read(View(copy, len))):
            item = self.read(slot := Item(copy, i))
            items.append(self._with_inputs(self.reads[slot.identity]) if is_float(item) else item)
        self.use_all(items)
        return tuple.__new__(type(value), items)

    def write(self, slot: Slot) -> None:
        """Call this before the slot is written."""
        if self.is_external(slot.owner) and (key := slot.identity) not in self.writes:
            before = self._substituted[key][1] if key in self._substituted else slot.held()
            self.writes[key] = Read(slot, before, slot.label(self.label(slot.owner)))

    def append_to(self, log: list[Any]) -> None:
        """Appending to a list reads nothing. As with `print`, only a recording does it."""
        if self.is_external(log):
            self._appended.setdefault(id(log), (log, len(log)))

    def use(self, value: Any) -> None:
        """Code that is not traced gets the value, and may read all items, but no attributes."""
        pending = [value]
        while pending:
            value = pending.pop()
            if value is UNKNOWN or is_a(value, Tensor) or id(value) in self._used:
                continue
            if is_a(value, (types.MethodType, *_BOUND_NATIVE)):
                self._use_method(value)
            elif self.is_external(value):
                self._used.add(id(value))
                pending += self._contents(value)

    def use_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.use(value)

    def _use_method(self, method: Any) -> None:
        receiver, function = method.__self__, getattr(method, "__func__", None)
        if receiver is None or is_a(receiver, types.ModuleType):
            self._any_attribute |= method in (getattr, hasattr, vars)
            return self._check_pure(method.__module__, method.__name__, method)
        if is_python(function):
            return self.use(receiver)
        name = method.__name__
        bases = receiver.__mro__ if is_a(receiver, type) else type(receiver).__mro__
        owners = [x for x in bases if name in vars(x) and not is_python(vars(x)[name])]
        module = owners[0].__module__ if owners else "builtins"
        if self.is_external(receiver) or not module.startswith("numpy.random"):
            self._check_pure(module, name, method)
        self.use(receiver)
        if owners == [object]:
            self.use_attributes(receiver)

    def _check_pure(self, module: str | None, name: str, function: Any) -> None:
        if not is_pure(module or "builtins", name):
            shown = self.label(function) if id(function) in self._external else f"{module}.{name}"
            self.refuse_replay(
                f"it uses {shown}, whose result may differ from call to call. Pass that in as a "
                "float or an array, or draw numbers with polytape.random",
                advances="random" in f"{module}.{name}",
            )

    def call_native(self, function: Any) -> None:
        """For a function or a class that is not written in Python."""
        self.use(function)
        self._any_attribute |= any(function is x for x in _GETTERS)
        if not is_a(function, (types.MethodType, *_BOUND_NATIVE)):
            home = getattr(function, "__objclass__", function)
            wraps = is_a(function, (functools.partial, _CACHE, np.ufunc))
            module = "builtins" if wraps else getattr(home, "__module__", type(home).__module__)
            self._check_pure(module, getattr(function, "__name__", ""), function)

    def _contents(self, value: Any) -> Iterable[Any]:
        """Guard what native code can see of an external object, and give the objects in it."""
        kind = type(value)
        self._any_attribute |= kind in _GETTERS
        if issubclass(kind, (dict, *SEQUENCES, *SETS)):
            if kind.__dictoffset__:  # A subclass, which may have attributes.
                self._aliased.append(value)
            return self._items(value)
        if issubclass(kind, _BUFFERS) or class_attribute(kind, "__array__") is not MISSING:
            self._elements(value)
        elif issubclass(kind, _VIEWS):
            return [self.read(View(value, _mapping))]
        elif kind is contextvars.ContextVar:
            return [self.read(View(value, _current))]
        elif issubclass(kind, weakref.ref):
            return [self.read(View(value, weakref.ref.__call__))]
        elif issubclass(kind, functools.partial):
            return [self.read(Attribute(value, name)) for name in ("func", "args", "keywords")]
        elif kind is _CACHE:
            return self._cached(value)
        else:
            self._check_native_state(value)
        if has_foreign_attributes(value):
            return ()
        self._aliased.append(value)
        if not callable(value):
            return ()
        # Code that is not traced may call it, and the tracer must know the function then.
        self.adopt(class_attribute(kind, "__call__"), self.label(value))
        wrapped = Attribute.fetch(value, "__wrapped__")
        self.adopt(wrapped, self.label(value))
        return [wrapped]

    def _check_native_state(self, value: Any) -> None:
        """No guard can see into a generator or a file, and any use of one may change it."""
        bases = [x for x in type(value).__mro__ if _is_native(x)]
        if any("__next__" in vars(x) for x in bases):
            self.refuse_replay(
                f"it takes items from the iterator {self.label(value)}. Pass them in instead",
                advances=True,
            )
        elif not (callable(value) or all(is_pure(x.__module__, "") for x in bases)):
            self._check_pure(bases[0].__module__, "", value)

    def _items(self, container: Any) -> list[Any]:
        view = _pairs if is_a(container, dict) else _members
        found = view(container)
        if is_a(container, SETS) or (len(found) > _FEW and is_atom(found)):
            return [self.read(View(container, view))]
        if not is_a(container, dict):
            self.read(View(container, len if type(container) in SEQUENCES else _length))
            return [self.read(Item(container, i)) for i in range(len(found))]
        keys = self.read(View(container, tuple if type(container) is dict else _keys))
        self.use(keys)
        return [self.read(Item(container, key)) for key in _keys(container)]

    def _elements(self, value: Any) -> None:
        try:
            comparable = not self.read(Elements(value, ...))[1].hasobject
        except (TypeError, ValueError, RuntimeError):  # It is in another library's device memory.
            comparable = False
        if not comparable:
            self.refuse_replay(f"it reads the array {self.label(value)}. Pass it in instead")

    def _cached(self, cache: Any) -> list[Any]:
        """A memoized function may give an object that is shared, once it has been filled."""
        self._caches.append((cache, cache.cache_info().misses))
        tables = [x for x in gc.get_referents(cache) if type(x) is dict and x is not vars(cache)]
        results = [*(x for table in tables for x in table.values()), *gc.get_referents(cache)]
        shared = [x for x in results if not (is_a(x, type) or any(x is t for t in tables))]
        shared = [x for x in shared if x is not vars(cache)]
        for value in shared:
            self.adopt(value, f"{self.label(cache)}()")
        return shared

    def use_attributes(self, owner: Any) -> None:
        """Code that is not traced may read any attribute of the object."""
        if owner is UNKNOWN:
            self._any_attribute = True
        elif self.is_external(owner) and not (is_a(owner, Tensor) or has_foreign_attributes(owner)):
            if not is_a(owner, type) and Attribute.fetch(owner, "__dict__") is not MISSING:
                self.use(self.read(Attribute(owner, "__dict__"), self.label(owner)))
            for base in owner.__mro__ if is_a(owner, type) else type(owner).__mro__:
                for name, found in list(vars(base).items()):
                    stored = is_a(found, types.MemberDescriptorType)
                    plain = class_attribute(type(found), "__get__") is MISSING
                    if (stored or plain) and not name.startswith("__"):
                        self.use(self.read(Attribute(owner, name)))

    def read_anywhere(self, name: str, *, missing: bool = False) -> None:
        """An attribute of an UNKNOWN is read. With `missing`, its absence matters too."""
        start = self._searched.get((name, missing), 0)
        self._searched[name, missing] = len(self._aliased)
        for owner in self._aliased[start:]:
            if is_a(owner, types.ModuleType) and name not in vars(owner):
                continue
            if is_stored(owner, name) and (missing or Attribute.fetch(owner, name) is not MISSING):
                self.use(self.read(Attribute(owner, name)))

    def find_changes(self) -> None:
        """Find the changes that no traced store has made, which a replay could not make."""
        with self.in_retrospect():
            for owner in self._aliased if self._any_attribute else ():  # It grows meanwhile.
                if not is_a(owner, (types.ModuleType, type, types.FunctionType)):
                    self.use_attributes(owner)
        for key, read in list(self.reads.items()):
            owner = read.slot.owner
            if id(owner) in self._appended or not (key in self.writes or self._holds(key)):
                self.changed.append(owner)
                self.refuse_replay(changes(read.label), advances=True)
            elif key in self.writes and read.slot.get() is read.value and read.term is None:
                del self.writes[key]  # As `self.count += 1` does for a tensor.
        for cache, misses in self._caches:
            if cache.cache_info().misses != misses:
                self.refuse_replay(f"it fills the cache of {self.label(cache)}")

    def _holds(self, key: object) -> bool:
        now = self.reads[key].slot.get()
        if key in self._substituted:
            return now is self._substituted[key][2]
        return same(now, self.reads[key].value)

    def restore_floats(self) -> None:
        """Put the real floats back, also where the function has logged them."""
        for log, start in self._appended.values():
            for position in range(start, len(log)):
                log[position] = unboxed_numbers(log[position])
        for slot, value, number in self._substituted.values():
            if slot.get() is number:
                slot.set(value)

    def roll_back(self) -> None:
        """Undo the stores, for a call that has not taken place."""
        for write in reversed(self.writes.values()):
            if write.slot.held() is not write.value:
                write.slot.set(write.value)

    # What the core declares, through `context`.

    def watch(self, owner: object, name: str) -> None:
        self.use(self.read_method(owner, name))

    def depend_on(self, value: object) -> None:
        self.adopt(value, getattr(value, "__name__", type(value).__name__))
        self.use(value)

    def will_set(self, owner: object, name: str, value: object) -> None:
        """For a store that has got past any `__setattr__`. A property's setter is traced itself."""
        self.use(value)
        defined = class_attribute(type(owner), name)
        if has_foreign_attributes(owner):
            self.use(owner)
        elif is_stored(owner, name) or class_attribute(type(defined), "__set__") is MISSING:
            self.write(Attribute(owner, name))
        elif type(defined) is types.GetSetDescriptorType:
            self.read(Attribute(owner, name))
        else:
            self.adopt(defined, f"{self.label(owner)}.{name}")

    def created(self, value: object) -> None:
        self._own[id(value)] = value

    def has_items_guarded(self, value: Any) -> bool:
        """Whether its guards look inside it, as they do for an atom that holds a run-time input."""
        return id(value) in self._external


def changes(label: str) -> str:
    return (
        f"it changes {label}, which it also reads. Keep that in a tensor and write it by "
        "assign(), or change it outside and pass it in"
    )


def has_foreign_attributes(owner: Any) -> bool:
    """Whether native code of another library looks them up, which is not safe to run at will."""
    home = getattr(class_attribute(type(owner), "__getattribute__"), "__objclass__", object)
    return not is_pure(home.__module__, "")


def is_stored(owner: Any, name: str) -> bool:
    """Whether the attribute is plain data, as against a method or a property."""
    found = class_attribute(owner if is_a(owner, type) else type(owner), name)
    if found is MISSING or is_a(found, (types.MemberDescriptorType, _FIELD)):
        return True
    if class_attribute(type(found), "__get__") is MISSING:
        return True
    if is_a(owner, type) or class_attribute(type(found), "__set__") is not MISSING:
        return False
    own = Attribute.fetch(owner, "__dict__")
    return own is not MISSING and name in own


def _is_native(kind: type) -> bool:
    own = (vars(kind).get(name) for name in ("__new__", "__init__", "__next__"))
    return any(is_a(x, (types.WrapperDescriptorType, types.BuiltinMethodType)) for x in own)


def is_rebuildable(value: tuple[Any, ...]) -> bool:
    return type(value) is tuple or class_attribute(type(value), "_make") is not MISSING


_FIELD = type(collections.namedtuple("_FIELD", "x").x)  # type: ignore[attr-defined]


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
