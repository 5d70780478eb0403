"""Warns once when a function is recorded repeatedly, and explains why."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.lru import Lru
from polytape._base.tree import flatten, unflatten
from polytape._jit.call import Call, arguments_by_name, is_container, is_input, is_weak_key
from polytape._runtime.recompiles import WARNING_THRESHOLD
from polytape._tensor.context import Stateful
from polytape._tensor.tensor import Tensor

log = logging.getLogger("polytape")


class RecordingHistory(Stateful):
    """A function's recording count and its last recorded call. Its bound methods share this."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name = getattr(function, "__qualname__", type(function).__name__)
        self.name, self.count = name.rpartition("<locals>.")[2], 0
        self.function, self._warned = function, False
        self._last_call: dict[str, str] = {}
        self._objects: dict[str, weakref.ref[Any]] = {}

    def count_recording(
        self, call: Call, why: str | None, *, bound: bool, cache: Lru[Any, Any]
    ) -> None:
        """Count one recording, and warn if there have been too many.

        A method is recorded once for each instance, which is not counted while they all fit in
        the cache.
        """
        if self._warned:
            return
        given = arguments_by_name(self.function, *unflatten(call.tree, iter(call.leaves)))
        before = self._last_call
        self._last_call = {name: ", ".join(_describe(x)) for name, x in given.items()}
        for name, description in before.items():  # A new object may reuse a dead one's address.
            if name in self._objects and self._objects[name]() is None:
                before[name] = f"{description} (now gone)"
        self._objects = {
            n: weakref.ref(x) for n, x in given.items() if is_weak_key(x) and not is_input(x)
        }
        owner = next(iter(given)) if bound else ""
        new_instance = before.get(owner) != self._last_call.get(owner)
        if before and new_instance and why is None and len(cache) < cache.capacity:
            return
        self.count += 1
        if self.count < max(WARNING_THRESHOLD, cache.capacity // 4):
            return
        self._warned = True
        if new_instance and why is None:
            why = f"{owner!r} was {before.get(owner)}, and more instances call it than cache_size"
        why = why or _difference(before, self._last_call)
        why = why or (
            "an object that it reads keeps being replaced, its cache was cleared, or its engine "
            "or a mode such as no_grad has changed"
        )
        log.warning("%s has been recorded %d times, which is slow: %s", self.name, self.count, why)


def _describe(argument: Any) -> Iterator[str]:
    """Describe the aspects of an argument that select a recording."""
    parts: list[Any] = []
    flatten(argument, lambda x: is_input(x) or not is_container(x), parts)
    for x in parts:
        if isinstance(x, float) and not isinstance(x, np.generic):
            yield "a float"
        elif isinstance(x, Tensor):
            yield str(x.spec) if x.grad_edge() is None else f"{x.spec} with a gradient"
        elif isinstance(x, np.ndarray | np.generic):
            yield str(Spec(x.shape, x.dtype))
        elif is_input(x):
            yield f"a {type(x).__name__} of the shape {getattr(x, 'shape', None)}"
        elif isinstance(x, bool | int | str | bytes | None):
            yield repr(x)
        else:
            yield f"the {type(x).__name__} at {id(x):#x}"


def _difference(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Explain how two calls differ, and what to do about it."""
    for name in (*now, *before):
        old, new = before.get(name, "left out"), now.get(name, "left out")
        if old != new:
            return (
                f"its argument {name!r} was {old:.80}, and is now {new:.80}. Pad arrays to a few "
                "shapes, and pass a number or a list that varies as an array"
            )
    return None
