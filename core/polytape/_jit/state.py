"""The log of the Python state that one recording reads and writes.

An object is *external* if it existed before the call. Each slot of an external object that is read
becomes a guard, and each that is written becomes an effect of the replay. Objects that the call
creates need neither.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from polytape._base.errors import RecordingError
from polytape._jit.code_kinds import is_user_class
from polytape._jit.slots import (
    Attribute,
    Derived,
    Elements,
    Item,
    Override,
    Slot,
    is_python_function,
    is_rebuildable,
)
from polytape._jit.values import (
    BOUND_NATIVE,
    MAX_ITEM_GUARDS,
    MISSING,
    STRUCTURAL_TYPES,
    class_attribute,
    is_a,
    is_immutable,
    same,
)
from polytape._tensor.context import Stateful
from polytape._tensor.number import Number, Term, is_float, unboxed_numbers
from polytape._tensor.recorder import Floats

_SPECIAL_METHODS = frozenset(
    {name for kind in (int, list, dict, set) for name in dir(kind) if name.startswith("__")}
    | {f"__i{verb}__" for verb in ("truediv", "floordiv", "mod", "pow", "matmul")}
    | {"__getattr__", "__missing__"}
)


@dataclass(eq=False)
class FloatHistory:
    """The floats that earlier recordings read, by label. None marks one that has changed."""

    seen: dict[str, float | None] = field(default_factory=dict)
    constant: bool = False  # The function needs real floats, so none are traced.

    def varies(self, label: str, value: float) -> bool:
        if not same(self.seen.setdefault(label, value), value):
            self.seen[label] = None
        return self.seen[label] is None and not self.constant


@dataclass(eq=False)
class Read:
    """A slot and its value before the call. If `term` is set, the value is a traced float."""

    slot: Slot
    value: Any
    label: str
    term: Term | None = None


class PythonState:
    """The reads and writes of one recording.

    Attributes:
        why_uncacheable: Why a replay cannot replace the function, if that is so.
        why_stateful: Describes state that the function is known to advance, such as an iterator.
        caught_error: A RecordingError that the function may have caught.
        functions: The external functions, by their code.
        changed: The containers that native code has changed.
    """

    def __init__(self, floats: Floats, history: FloatHistory) -> None:
        self.floats, self._history = floats, history
        self.reads: dict[object, Read] = {}
        self.writes: dict[object, Read] = {}  # With the values before the call.
        self.why_uncacheable: str | None = None
        self.why_stateful: str | None = None
        self.caught_error: RecordingError | None = None
        self.functions: dict[types.CodeType, list[Any]] = collections.defaultdict(list)
        self.changed: list[Any] = []
        self.tests_sizes = False  # It may have told a dynamic size from an `int` by its type.
        self.size_test: str | None = None  # The line at which it probably has.
        self._external: dict[int, tuple[Any, str]] = {}  # With labels.
        self._created: dict[int, Any] = {}
        self._appended: dict[int, tuple[list[Any], int]] = {}  # With their first lengths.
        self._substituted: dict[object, tuple[Slot, Any, Any]] = {}  # With old and new values.
        self._reads_are_late = False

    def is_external(self, value: Any) -> bool:
        if id(value) in self._external:
            return True
        if is_a(value, (types.ModuleType, type, Stateful)) and id(value) not in self._created:
            name = Attribute.fetch(value, "__name__")
            self.mark_external(value, name if isinstance(name, str) else type(value).__name__)
            return True
        return False

    def is_marked_external(self, value: Any) -> bool:
        """Like `is_external`, but only for objects that have already been marked."""
        return id(value) in self._external

    def mark_external(self, value: Any, label: str) -> None:
        """Note that an object existed before the call."""
        if id(value) in self._external or is_immutable(value):
            return
        self._external[id(value)] = value, label
        if is_python_function(value):
            self.functions[value.__code__].append(value)
        elif type(value) is types.MethodType:
            self.read(Attribute(value, "__func__"), label)
            self.read(Attribute(value, "__self__"), label.rpartition(".")[0] or "self")
        elif is_a(value, BOUND_NATIVE) and not is_a(value.__self__, types.ModuleType):
            self.mark_external(value.__self__, label)
        elif _may_change_class(value):
            self.read(Derived(value, type), f"the class of {label}")
        if not is_a(value, type):
            self.read_special_methods(type(value))

    def read_special_methods(self, kind: type) -> None:
        """Guard against a class gaining a special method, whose absence no traced code reads."""
        for base in filter(is_user_class, kind.__mro__[:-1]):
            self.read(Derived(base, _count_special_methods), f"the class {base.__name__}")

    def mark_immutable_external(self, value: Any) -> None:
        """Mark an immutable value that can have attributes, such as an enum member."""
        if type(value).__dictoffset__ and not is_a(value, tuple) and is_immutable(value):
            self._external.setdefault(id(value), (value, f"a {type(value).__name__}"))

    def created(self, value: object) -> None:
        self._created[id(value)] = value

    def label(self, value: Any) -> str:
        return self._external[id(value)][1] if id(value) in self._external else "a value"

    def disable_replay(self, why: str, *, stateful: bool = False) -> None:
        self.why_uncacheable = self.why_uncacheable or why
        if stateful:
            self.why_stateful = self.why_stateful or why

    def read(self, slot: Slot, label: str | None = None) -> Any:
        """Return the slot's value, and log it for a guard if it dates from before the call.

        A float that has changed between calls is replaced in the slot by a traced float, until
        `restore_floats`.
        """
        value = slot.get()
        if not self.is_external(slot.owner):
            return value
        key = slot.identity
        if key in self.reads or key in self.writes:
            return value
        may_be_input = is_float(value) or is_a(value, (Number, tuple))
        if may_be_input and type(slot) is Attribute:
            definition = self._definition(slot)
            if definition:
                return self.read(definition)
        label = label or slot.label(self.label(slot.owner))
        read = self.reads[key] = Read(slot, value, label)
        if self._reads_are_late or is_a(slot, (Derived, Elements)) or is_a(slot.owner, tuple):
            self.mark_external(value, label)
            return value
        found = self._trace_floats(read)
        if found is value:
            self.mark_external(value, label)
            return value
        own_value = slot.own_value()
        try:
            slot.set(found)
        except (AttributeError, TypeError):  # It is read-only.
            self.floats.inspected = True
            return value
        self._substituted[key] = slot, own_value, found
        return found

    def _definition(self, slot: Attribute) -> Attribute | None:
        """Return the slot that defines an inherited value, where a traced float must replace it."""
        owner, name = slot.owner, slot.key
        if slot.own_value() is not MISSING:
            return None
        holders = owner.__mro__ if is_a(owner, type) else (owner, *type(owner).__mro__)
        for position, holder in enumerate(holders):
            if Override.fetch(holder, name) is slot.get():
                for subclass in holders[:position]:
                    self.read(Override(subclass, name))
                return Attribute(holder, name)
        return None

    @contextmanager
    def late_reads(self) -> Iterator[None]:
        """Log reads that Python has already made, whose floats are too late to be traced."""
        before, self._reads_are_late = self._reads_are_late, True
        try:
            yield
        finally:
            self._reads_are_late = before

    def read_method(self, owner: Any, name: str) -> Any:
        """Like `read`, for a possible method. One guard on the class then covers all instances."""
        slot = Attribute(owner, name)
        inherited = slot.own_value() is MISSING and is_python_function(
            class_attribute(type(owner), name)
        )
        if not (inherited and self.is_external(owner)):
            return self.read(slot)
        self.read(Attribute(type(owner), name))
        if Attribute.fetch(owner, "__dict__") is not MISSING:
            self.read(Override(owner, name))
        return slot.get()

    def _trace_floats(self, read: Read) -> Any:
        """Return the value with a traced float for each float that has changed between calls."""
        value, label = read.value, read.label
        if is_float(value) and self._history.varies(label, value):
            number = self.floats.source(value, argument=False)
            read.term = number.term
            return number
        if not (
            is_a(value, tuple)
            and is_immutable(value)
            and len(value) <= MAX_ITEM_GUARDS
            and is_rebuildable(value)
        ):
            return value
        floats = [(f"{label}[{i}]", x) for i, x in enumerate(value) if is_float(x)]
        if not [x for name, x in floats if self._history.varies(name, x)]:
            return value
        # Guard a copy, since the function may also reach the tuple itself by another path.
        read.value = copy = tuple.__new__(type(value), list(value))
        self._external[id(copy)] = copy, label
        items = []
        for i in range(self.read(Derived(copy, len))):
            item = self.read(slot := Item(copy, i))
            items.append(self._trace_floats(self.reads[slot.identity]) if is_float(item) else item)
        return tuple.__new__(type(value), items)

    def write(self, slot: Slot) -> None:
        """Log a write. Call this before the slot is written."""
        if self.is_external(slot.owner) and slot.identity not in self.writes:
            key = slot.identity
            before = self._substituted[key][1] if key in self._substituted else slot.own_value()
            self.writes[key] = Read(slot, before, slot.label(self.label(slot.owner)))

    def append_to(self, log: list[Any]) -> None:
        """Log an append. It reads nothing, so like `print` it happens only while recording."""
        if self.is_external(log):
            self._appended.setdefault(id(log), (log, len(log)))

    def find_untraced_changes(self) -> None:
        """Disable replay if a slot changed without a traced store, which a replay cannot repeat."""
        for key, read in list(self.reads.items()):
            owner = read.slot.owner
            if id(owner) in self._appended or not (key in self.writes or self._is_unchanged(key)):
                self.changed.append(owner)
                self.disable_replay(mutation_message(read.label), stateful=True)
            elif key in self.writes and read.slot.get() is read.value and read.term is None:
                del self.writes[key]  # The same object was stored back, as `tensor += 1` does.

    def changed_since(self, snapshot: dict[object, Any]) -> str | None:
        """Return the label of a slot that held something else then, or before it was logged."""
        for key, entry in (self.writes | self.reads).items():
            if id(entry.slot.owner) in self._appended:
                continue
            if key in snapshot:
                before, now = snapshot[key], entry.slot.get()
            elif key in self.reads:
                before = self._substituted[key][2] if key in self._substituted else entry.value
                now = entry.slot.get()
            else:
                before, now = entry.value, entry.slot.own_value()
            is_number = is_a(before, Number) or is_a(now, Number)
            is_same = before is now or (not is_number and same(now, before))
            if not is_same:
                return entry.label
        return None

    def _is_unchanged(self, key: object) -> bool:
        now = self.reads[key].slot.get()
        if key in self._substituted:
            return now is self._substituted[key][2]
        return same(now, self.reads[key].value)

    def restore_floats(self) -> None:
        """Put the real floats back, including in lists that the function has appended them to."""
        for log, start in self._appended.values():
            for position in range(start, len(log)):
                log[position] = unboxed_numbers(log[position])
        for slot, value, number in self._substituted.values():
            if slot.get() is number:
                slot.set(value)

    def roll_back(self) -> None:
        """Undo the stores of a call that did not complete."""
        for write in reversed(self.writes.values()):
            if write.slot.own_value() is not write.value:
                write.slot.set(write.value)


def _count_special_methods(kind: type) -> int:
    return len(_SPECIAL_METHODS.intersection(kind.__dict__))


def _may_change_class(value: Any) -> bool:
    """Return whether `__class__` needs its own guard. A structural guard already tests the type."""
    if is_a(value, Stateful):
        return True
    return is_user_class(type(value)) and not is_a(value, (type, *STRUCTURAL_TYPES))


def mutation_message(label: str) -> str:
    return (
        f"it changes {label}, which it also reads. Keep that in a tensor and write it by "
        "assign(), or change it outside and pass it in"
    )
