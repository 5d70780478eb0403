"""Finds out whether the function of a loop or a branch has changed Python state.

The recording logs external state. What the call itself has made is found through the closure.
"""

from __future__ import annotations

import collections
import functools
import operator
import random
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from polytape._jit.state import PythonState
from polytape._jit.values import is_a, same
from polytape._tensor.context import Stateful
from polytape._tensor.number import Number
from polytape._tensor.tensor import Tensor

_OPAQUE = Tensor, Stateful, type, types.ModuleType
_CONTAINERS = list, tuple, set, frozenset, collections.deque


class Snapshot:
    """The Python state that a function can reach, as it is before the function is called."""

    def __init__(self, state: PythonState, function: Callable[..., Any]) -> None:
        self._state = state
        self._external = {key: x.slot.get() for key, x in (state.reads | state.writes).items()}
        self._local: dict[int, tuple[Any, str, list[Any]]] = {}
        pending: list[tuple[Any, str]] = [(function, "a value")]
        while pending:
            value, label = pending.pop()
            if id(value) in self._local or is_a(value, _OPAQUE) or state.is_marked_external(value):
                continue
            contents = _contents(value)
            self._local[id(value)] = value, label, contents
            if type(value) is types.FunctionType:
                pending += zip(value.__closure__ or (), value.__code__.co_freevars, strict=True)
            pending += ((x, label) for x in contents)

    def changed(self) -> str | None:
        """Return the name of something that has changed since, if there is any."""
        for value, label, before in self._local.values():
            now = _contents(value)
            if len(now) != len(before) or not all(map(_is_unchanged, before, now)):
                return label
        return self._state.changed_since(self._external)


def _is_unchanged(before: Any, now: Any) -> bool:
    if type(now) is Number:  # A float that varies between calls becomes one when it is read.
        return now is before or now.value is before
    return same(before, now)


def _contents(value: Any) -> list[Any]:
    """Return the objects in a value, or else data that changes whenever it does."""
    if type(value) is types.CellType:
        with suppress(ValueError):  # It is empty.
            return [value.cell_contents]
    if type(value) is types.FunctionType:
        return [value.__defaults__, value.__kwdefaults__]
    if type(value) is types.MethodType:
        return [value.__self__, value.__func__]
    if type(value) is functools.partial:
        return [value.func, value.args, value.keywords]
    if type(value) is types.GeneratorType:
        frame = value.gi_frame
        return [] if frame is None else [frame.f_lasti, *frame.f_locals.values()]
    if is_a(value, dict):
        return [*dict.keys(value), *dict.values(value)]
    if is_a(value, _CONTAINERS):
        return list(value)
    if is_a(value, (np.ndarray, bytearray)):
        return [np.asarray(value).tobytes()]
    if is_a(value, random.Random):
        return [repr(value.getstate())]
    if is_a(value, np.random.Generator):
        return [repr(value.bit_generator.state)]
    if type(value).__dictoffset__:
        return [vars(value)]
    return [operator.length_hint(value), repr(value)] if is_a(value, Iterator) else []
