"""The log of what one recording read of Python's state, and what it wrote there.

An object is *external* if it was there before the call. Each slot of one that is read becomes a
guard, and each that is written becomes an effect of the replay. Other objects are the call's own.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from polytape._base.errors import RecordingError
from polytape._jit.code_kinds import is_users_class
from polytape._jit.slots import (
    Attribute,
    Elements,
    Item,
    Override,
    Slot,
    View,
    is_python,
    is_rebuildable,
)
from polytape._jit.values import (
    BOUND_NATIVE,
    FEW,
    MISSING,
    STRUCTURES,
    class_attribute,
    is_a,
    is_atom,
    same,
)
from polytape._tensor.context import Stateful
from polytape._tensor.number import Floats, Number, Term, is_float, unboxed_numbers

_SPECIAL_METHODS = frozenset(
    {name for kind in (int, list, dict, set) for name in dir(kind) if name.startswith("__")}
    | {f"__i{verb}__" for verb in ("truediv", "floordiv", "mod", "pow", "matmul")}
    | {"__getattr__", "__missing__"}
)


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
        self.floats, self._history = floats, history
        self.reads: dict[object, Read] = {}
        self.writes: dict[object, Read] = {}  # With the values from before.
        self.unrepeatable: str | None = None
        self.advances: str | None = None
        self.swallowed: RecordingError | None = None  # One that the function may have caught.
        self.functions: dict[types.CodeType, list[Any]] = collections.defaultdict(list)
        self.changed: list[Any] = []  # Containers that native code has changed.
        self._external: dict[int, tuple[Any, str]] = {}  # With labels.
        self._own: dict[int, Any] = {}
        self._appended: dict[int, tuple[list[Any], int]] = {}  # With their first lengths.
        self._substituted: dict[object, tuple[Slot, Any, Any]] = {}  # With old and new values.
        self._retrospective = False

    def is_external(self, value: Any) -> bool:
        if id(value) in self._external:
            return True
        if is_a(value, (types.ModuleType, type, Stateful)) and id(value) not in self._own:
            name = Attribute.fetch(value, "__name__")
            self.adopt(value, name if isinstance(name, str) else type(value).__name__)
            return True
        return False

    def is_adopted(self, value: Any) -> bool:
        """As `is_external`, for what has been met already, such as a tuple of run-time inputs."""
        return id(value) in self._external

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
        elif is_a(value, BOUND_NATIVE) and not is_a(value.__self__, types.ModuleType):
            self.adopt(value.__self__, label)
        elif _may_change_class(value):
            self.read(View(value, type), f"the class of {label}")
        if not is_a(value, type):
            self.read_special_methods(type(value))

    def read_special_methods(self, kind: type) -> None:
        """One that a class gains takes the place of a default, which no traced code stands for."""
        for base in filter(is_users_class, kind.__mro__[:-1]):
            self.read(View(base, _count_special_methods), f"the class {base.__name__}")

    def adopt_atom(self, value: Any) -> None:
        """An enum's member, or an instance of a subclass of `str`, may have attributes too."""
        if type(value).__dictoffset__ and not is_a(value, tuple) and is_atom(value):
            self._external.setdefault(id(value), (value, f"a {type(value).__name__}"))

    def created(self, value: object) -> None:
        self._own[id(value)] = value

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
        may_be_input = is_float(value) or is_a(value, (Number, tuple))
        if may_be_input and type(slot) is Attribute and (definition := self._definition(slot)):
            return self.read(definition)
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
            self.floats.inspected = True
            return value
        self._substituted[key] = slot, held, found
        return found

    def _definition(self, slot: Attribute) -> Attribute | None:
        """Where an inherited value is kept, which is where a run-time input must replace it."""
        owner, name = slot.owner, slot.key
        if slot.held() is not MISSING:
            return None
        holders = owner.__mro__ if is_a(owner, type) else (owner, *type(owner).__mro__)
        for position, holder in enumerate(holders):
            if Override.fetch(holder, name) is slot.get():
                for heir in holders[:position]:
                    self.read(Override(heir, name))
                return Attribute(holder, name)
        return None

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
            number = self.floats.source(value, argument=False)
            read.term = number.term
            return number
        if not (
            is_a(value, tuple) and is_atom(value) and len(value) <= FEW and is_rebuildable(value)
        ):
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

    def find_changes(self) -> None:
        """Find the changes that no traced store has made, which a replay could not make."""
        for key, read in list(self.reads.items()):
            owner = read.slot.owner
            if id(owner) in self._appended or not (key in self.writes or self._holds(key)):
                self.changed.append(owner)
                self.refuse_replay(changes(read.label), advances=True)
            elif key in self.writes and read.slot.get() is read.value and read.term is None:
                del self.writes[key]  # As `self.count += 1` does for a tensor.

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


def _count_special_methods(kind: type) -> int:
    return len(_SPECIAL_METHODS.intersection(kind.__dict__))


def _may_change_class(value: Any) -> bool:
    """By an assignment to `__class__`. The guard of a structure tests its type anyway."""
    if is_a(value, Stateful):
        return True
    return is_users_class(type(value)) and not is_a(value, (type, *STRUCTURES))


def changes(label: str) -> str:
    return (
        f"it changes {label}, which it also reads. Keep that in a tensor and write it by "
        "assign(), or change it outside and pass it in"
    )
