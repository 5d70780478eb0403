"""How a replay makes the function's result, and repeats its stores to Python's state."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base.subclasses import take_subclass_apart
from polytape._base.tree import check_depth, flatten
from polytape._jit.call import is_container
from polytape._jit.slots import Item, Slot
from polytape._jit.state import PythonState
from polytape._jit.values import MISSING, SEQUENCES, class_attribute, has_plain_new, is_a, is_atom
from polytape._tensor import context
from polytape._tensor.context import Executor, Stateful
from polytape._tensor.number import Number
from polytape._tensor.tensor import Tensor, is_tensor

# A value in a replay: its place among the tape's outputs, the values that the guards have found,
# or those that the replay has built so far.
Place = tuple[int, int]
_OUTPUT, _FOUND, _BUILT = range(3)


class Effects:
    """`outputs` are the tensors that the tape must give, and `wanted` what the guards must find.

    What the call made is built anew in each replay, so that no two results share a list.
    """

    def __init__(self, state: PythonState, result: Any, wanted: list[Any]) -> None:
        self.outputs: list[Tensor] = []
        self.wanted = wanted
        self._builds: list[tuple[Callable[..., Any], list[Place]]] = []
        self._state, self._places = state, dict[int, tuple[Any, Place | None]]()
        self._result = self._place(result, 0, returned=True)
        slots = [write.slot for write in state.writes.values()]
        for container in {id(x): x for x in state.changed}.values():
            slots += _recorded_items(container)
        self._stores = [
            (
                slot.put,
                [self._found(slot.owner), self._found(slot.key), self._place(slot.held(), 0)],
            )
            for slot in slots
        ]
        self.stores = bool(slots)
        self.gives_one_tensor = self._result == (_OUTPUT, 0) and not slots
        del self._state, self._places

    def apply(self, outputs: list[Tensor], found: Sequence[Any], engine: Executor) -> Any:
        """Make the stores, and give the result."""
        built: list[Any] = [engine]
        pools = outputs, found, built
        for build, places in self._builds:
            built.append(build(*[pools[pool][i] for pool, i in places]))
        for put, places in self._stores:
            put(*[pools[pool][i] for pool, i in places])
        return pools[self._result[0]][self._result[1]]

    def _found(self, value: Any) -> Place:
        self.wanted.append(value)
        return _FOUND, len(self.wanted) - 1

    def _built(self, build: Callable[..., Any], places: list[Place]) -> Place:
        self._builds.append((build, places))
        return _BUILT, len(self._builds)

    def _place(self, value: Any, depth: int, *, returned: bool = False) -> Place:
        """A result is a copy of any tensor or container. A store keeps those that are external."""
        if type(value) is Number:
            return self._number(value, returned=returned)
        if is_atom(value):
            return self._found(value)
        if is_a(value, Tensor) and (returned or _is_recorded(value)):
            if returned or id(value) not in self._places:
                self._places[id(value)] = value, (_OUTPUT, len(self.outputs))
                self.outputs.append(value._live())
            return self._places[id(value)][1]  # type: ignore[return-value]
        container = is_container(value)
        external = is_a(value, Tensor) or self._state.is_external(value)
        if external and not (returned and container):
            return self._found(value)
        if id(value) in self._places and not (returned and container):
            return self._places[id(value)][1] or self._as_it_is(value)
        self._places[id(value)] = value, None
        if taken_apart := _taken_apart(value, exactly=not returned):
            build, parts = taken_apart
            depth = check_depth(depth)
            place = self._built(build, [self._place(x, depth, returned=returned) for x in parts])
        else:
            place = self._as_it_is(value)
        self._places[id(value)] = value, place
        return place

    def _as_it_is(self, value: Any) -> Place:
        self._state.refuse_replay(
            f"it returns or keeps a new {type(value).__name__}, which a replay cannot make. "
            "Make that outside"
        )
        return self._found(value)

    def _number(self, number: Number, *, returned: bool) -> Place:
        if number.term is None or number._data.executor is not context.recording.get():
            value, tensor = self._found(number.value), number.term is None
        else:
            value, tensor = self._found(number.term), number.term.argument
        return self._built(Number.constant, [value, (_BUILT, 0)]) if returned and tensor else value


def _taken_apart(value: Any, *, exactly: bool) -> tuple[Callable[..., Any], list[Any]] | None:
    """A function that makes an object like this one, and its arguments."""
    kind: Any = type(value)
    if taken_apart := take_subclass_apart(value):
        return taken_apart[0].build, taken_apart[1]
    if kind is tuple or (issubclass(kind, tuple) and not exactly):
        return lambda *items: items, list(value)
    if kind is list or (issubclass(kind, list) and not exactly):
        return lambda *items: list(items), list(value)
    if kind is dict or (issubclass(kind, dict) and not exactly):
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
    """Whether its `__dict__` is all that there is to it, as for a dataclass."""
    kind = type(value)
    hooks = (class_attribute(kind, name) for name in ("__slots__", "__del__"))
    plain = has_plain_new(kind) and all(x in (MISSING, ()) for x in hooks)
    return plain and hasattr(value, "__dict__") and not is_a(value, Stateful)


def _is_recorded(tensor: Tensor) -> bool:
    return tensor._data.executor is context.recording.get()


def _recorded_items(container: Any) -> list[Slot]:
    """The slots into which native code, such as `append`, has put a recorded tensor."""
    if not is_a(container, (dict, *SEQUENCES)) or is_a(container, tuple):
        return []
    slots = []
    for key in list(container) if is_a(container, dict) else range(len(container)):
        tensors: list[Tensor] = []
        flatten(Item.fetch(container, key), is_tensor, tensors)
        if any(map(_is_recorded, tensors)):
            slots.append(Item(container, key))
    return list(slots)
