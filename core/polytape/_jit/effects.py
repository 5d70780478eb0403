"""Rebuilds a function's result after a replay, and repeats its writes to Python state."""

from __future__ import annotations

import copy
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polytape._base.subclasses import take_subclass_apart
from polytape._base.symbolic.sizes import is_static, substitute
from polytape._base.tree import check_depth, flatten
from polytape._jit.call import is_container
from polytape._jit.slots import Item, Slot
from polytape._jit.state import PythonState
from polytape._jit.values import (
    MISSING,
    SEQUENCES,
    class_attribute,
    has_plain_new,
    is_a,
    is_immutable,
)
from polytape._tensor import context
from polytape._tensor.context import Executor, Stateful
from polytape._tensor.number import Number
from polytape._tensor.tensor import Tensor, is_tensor

# A reference to a value in a replay: a pool and an index into it. The pools are the tape's outputs,
# the values that the guards return, and the objects that the replay has built so far.
Ref = tuple[int, int]
_OUTPUT, _GUARD_VALUE, _BUILT = range(3)


class Effects:
    """A recipe for the Python side of a replay.

    Objects that the call created are built again in each replay, so that no two results share a
    list.

    Attributes:
        outputs: The tensors that the tape must output.
        needed: The values that the guards must return.
        stores: Whether the function writes to Python state.
    """

    def __init__(self, state: PythonState, result: Any, needed: list[Any]) -> None:
        self.outputs: list[Tensor] = []
        self.needed = needed
        self.with_sizes: list[Any] = []  # Immutable values that have dynamic sizes in them.
        self._constructors: list[tuple[Callable[..., Any], list[Ref]]] = []
        self._state = state
        self._refs: dict[int, tuple[Any, Ref | None]] = {}  # None while a value is being built.
        self._result = self._ref(result, 0, returned=True)
        slots = [write.slot for write in state.writes.values()]
        for container in {id(x): x for x in state.changed}.values():
            slots += _recorded_items(container)
        self._stores = [
            (
                slot.put,
                [
                    self._from_guards(slot.owner),
                    self._from_guards(slot.key),
                    self._ref(slot.own_value(), 0),
                ],
            )
            for slot in slots
        ]
        self.stores = bool(slots)
        self.returns_one_tensor = self._result == (_OUTPUT, 0) and not slots
        del self._state, self._refs

    def apply(
        self,
        outputs: list[Tensor],
        guard_values: Sequence[Any],
        executor: Executor,
        sizes: Mapping[str, int],
    ) -> Any:
        """Repeat the writes, and return the function's result."""
        built: list[Any] = [executor, substitute(self.with_sizes, sizes) if self.with_sizes else ()]
        pools = outputs, guard_values, built
        for build, refs in self._constructors:
            built.append(build(*[pools[pool][i] for pool, i in refs]))
        for put, refs in self._stores:
            put(*[pools[pool][i] for pool, i in refs])
        return pools[self._result[0]][self._result[1]]

    def _from_guards(self, value: Any) -> Ref:
        self.needed.append(value)
        return _GUARD_VALUE, len(self.needed) - 1

    def _built(self, build: Callable[..., Any], refs: list[Ref]) -> Ref:
        self._constructors.append((build, refs))
        return _BUILT, len(self._constructors) + 1

    def _ref(self, value: Any, depth: int, *, returned: bool = False) -> Ref:
        """Plan how a replay obtains a value.

        A returned tensor or container is always a new one. A stored one keeps its identity if it
        is external.
        """
        if type(value) is Number:
            return self._number(value, returned=returned)
        if is_immutable(value) and is_static(value):
            return self._from_guards(value)
        if is_immutable(value):
            self.with_sizes.append(value)
            return self._built(operator.itemgetter(len(self.with_sizes) - 1), [(_BUILT, 1)])
        if is_a(value, Tensor) and (returned or _is_recorded(value)):
            if returned or id(value) not in self._refs:
                self._refs[id(value)] = value, (_OUTPUT, len(self.outputs))
                self.outputs.append(value.traced())
            return self._refs[id(value)][1]  # type: ignore[return-value]
        container = is_container(value)
        external = is_a(value, Tensor) or self._state.is_external(value)
        if external and not (returned and container):
            return self._from_guards(value)
        if id(value) in self._refs and not (returned and container):
            return self._refs[id(value)][1] or self._unbuildable(value)
        self._refs[id(value)] = value, None
        if deconstructed := _deconstruct(value, keep_class=not returned):
            build, parts = deconstructed
            depth = check_depth(depth)
            ref = self._built(build, [self._ref(x, depth, returned=returned) for x in parts])
        else:
            ref = self._unbuildable(value)
        self._refs[id(value)] = value, ref
        return ref

    def _unbuildable(self, value: Any) -> Ref:
        self._state.disable_replay(
            f"it returns or keeps a new {type(value).__name__}, which a replay cannot make. "
            "Make that outside"
        )
        return self._from_guards(value)

    def _number(self, number: Number, *, returned: bool) -> Ref:
        if number.term is None or number.impl.executor is not context.recording.get():
            value, tensor = self._from_guards(number.value), number.term is None
        else:
            value, tensor = self._from_guards(number.term), number.term.argument
        return self._built(Number.constant, [value, (_BUILT, 0)]) if returned and tensor else value


def _deconstruct(value: Any, *, keep_class: bool) -> tuple[Callable[..., Any], list[Any]] | None:
    """Return a function that builds an object like this one, and its arguments."""
    kind: Any = type(value)
    if deconstructed := take_subclass_apart(value):
        return deconstructed[0].build, deconstructed[1]
    if kind is tuple or (issubclass(kind, tuple) and not keep_class):
        return lambda *items: items, list(value)
    if kind is list or (issubclass(kind, list) and not keep_class):
        return lambda *items: list(items), list(value)
    if kind is dict or (issubclass(kind, dict) and not keep_class):
        count = len(value)
        return lambda *x: dict(zip(x[:count], x[count:], strict=True)), [*value, *value.values()]
    if hasattr(kind, "tree_flatten"):
        items, fixed = value.tree_flatten()
        return lambda *items: kind.tree_unflatten(fixed, list(items)), list(items)
    if kind is np.ndarray and value.flags.owndata:
        return copy.copy(value).copy, []
    if kind is types.SimpleNamespace or _is_plain_instance(value):
        names = list(vars(value))

        def build(*values: Any) -> Any:
            instance = kind.__new__(kind)
            vars(instance).update(zip(names, values, strict=True))
            return instance

        return build, list(vars(value).values())
    return None


def _is_plain_instance(value: Any) -> bool:
    """Return whether the object's `__dict__` is its entire state, as for a dataclass."""
    kind = type(value)
    hooks = (class_attribute(kind, name) for name in ("__slots__", "__del__"))
    plain = has_plain_new(kind) and all(x in (MISSING, ()) for x in hooks)
    return plain and hasattr(value, "__dict__") and not is_a(value, Stateful)


def _is_recorded(tensor: Tensor) -> bool:
    return tensor.impl.executor is context.recording.get()


def _recorded_items(container: Any) -> list[Slot]:
    """Return the slots into which native code, such as `append`, has put a recorded tensor."""
    if not is_a(container, (dict, *SEQUENCES)) or is_a(container, tuple):
        return []
    slots = []
    for key in list(container) if is_a(container, dict) else range(len(container)):
        tensors: list[Tensor] = []
        flatten(Item.fetch(container, key), is_tensor, tensors)
        if any(map(_is_recorded, tensors)):
            slots.append(Item(container, key))
    return list(slots)
