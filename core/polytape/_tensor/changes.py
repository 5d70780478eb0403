"""The version counter that lets a replay skip its per-tensor checks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any


class VersionCounter:
    """Counts the changes to one engine's guarded tensors.

    A replay that has checked its tensors marks them with `guard` and remembers the result. While
    `value` still equals that result, none of them has moved, gained an alias, or had its gradient
    or autograd history set. `value` never repeats, even if threads race.
    """

    __slots__ = ("_values", "value")

    def __init__(self) -> None:
        self._values = itertools.count()
        self.value = next(self._values)

    def bump(self) -> None:
        """Record a change. Call this after making it."""
        self.value = next(self._values)

    def guard(self, tensors: Iterable[Any]) -> int:
        """Count the future changes to these tensors, and return the current value."""
        value = self.value
        for tensor in tensors:
            tensor.impl.guarded = True
        return value
