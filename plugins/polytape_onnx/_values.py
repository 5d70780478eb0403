"""What a name in a model stands for while it is recorded."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

import polytape as pt
from polytape.op import Spec
from polytape_onnx._limits import MOST_HOST_ELEMENTS, at_most

T = TypeVar("T")

FOLDED_ELEMENTS = 1024  # Work on larger constants goes on the tape.
_numbers = itertools.count()


class Folding:
    """A node's work on constants, done on the host when it is first asked for.

    Its results have so many `elements`, and it reads those of the foldings that it `needs`.
    """

    def __init__(
        self, work: Callable[[], list[Any]], needs: Sequence[Folding], elements: int
    ) -> None:
        self._work, self._needs, self._elements = work, needs, elements
        self._number = next(_numbers)
        self._results: list[Any] | None = None

    def array_at(self, output: int, position: int | None = None) -> np.ndarray:
        """An output, or the array at a position in one that is a sequence."""
        if self._results is None:
            # Oldest first, since recursion would end at a chain of a hundred nodes.
            steps = sorted(self._undone(), key=lambda step: step._number)
            elements = sum(step._elements for step in steps)
            at_most(elements, MOST_HOST_ELEMENTS, "elements of constants to compute for a shape")
            for step in steps:
                step._results = on_host(step._work)
        assert self._results is not None
        return self._results[output] if position is None else self._results[output][position]

    def _undone(self) -> set[Folding]:
        found, waiting = set(), [self]
        while waiting:
            if (step := waiting.pop()) not in found and step._results is None:
                found.add(step)
                waiting += step._needs
        return found


@dataclass(frozen=True, eq=False)
class Value:
    """A small constant has its `array`, and anything else its `tensor`.

    A tensor that comes from constants alone also has a `recipe`, for when a shape depends on it.
    Unless it is a weight, that reads a `folding`.
    """

    tensor: pt.Tensor | None = None
    array: np.ndarray | None = None
    recipe: Callable[[], np.ndarray] | None = None
    folding: Folding | None = None

    @property
    def spec(self) -> Spec:
        x = self.operand()
        return Spec(x.shape, x.dtype)

    @property
    def constant(self) -> bool:
        return self.array is not None or self.recipe is not None

    def operand(self) -> pt.Tensor | np.ndarray:
        found = self.tensor if self.array is None else self.array
        assert found is not None
        return found

    def recorded(self) -> pt.Tensor:
        x = self.operand()
        return x if isinstance(x, pt.Tensor) else pt.asarray(x)

    def known(self) -> np.ndarray:
        if self.array is not None:
            return self.array
        if self.recipe is None:
            raise pt.UnsupportedError("a shape, an axis or a condition depends on run-time data")
        return self.recipe()


Item: TypeAlias = Value | list[Value]  # The list is one of ONNX's sequences.


def stored(name: str, array: np.ndarray, engine: pt.Engine) -> Value:
    """An initializer or a Constant. Single numbers and short lists of integers are no weights."""
    if array.size <= (FOLDED_ELEMENTS if array.dtype.kind in "bui" else 1):
        return Value(array=array)
    weight = on_host(lambda: pt.asarray(array, device=engine))
    weight.name = name
    return Value(weight, recipe=lambda: on_host(weight.numpy))


def on_host(work: Callable[[], T]) -> T:
    """Do tensor work at once and on the reference, in a context that no recording is part of."""

    def run() -> T:
        with _reference().activate():
            return work()

    return contextvars.Context().run(run)


@functools.cache
def _reference() -> pt.Engine:
    return pt.Engine("reference")
