"""The values that a model's names have during recording, and lazy constant folding."""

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
from polytape_onnx._limits import MAX_HOST_ELEMENTS, check_limit

T = TypeVar("T")

MAX_FOLDED_ELEMENTS = 1024  # Operations on larger constants are recorded on the tape.
_creation_order = itertools.count()


class ConstantFold:
    """A node on constants, which is evaluated on the host when its result is first needed.

    `elements` is the total size of its results, and `dependencies` are the folds that it reads.
    """

    def __init__(
        self, work: Callable[[], list[Any]], dependencies: Sequence[ConstantFold], elements: int
    ) -> None:
        self._work, self._dependencies, self._elements = work, dependencies, elements
        self._order = next(_creation_order)
        self._results: list[Any] | None = None

    def array_at(self, output: int, position: int | None = None) -> np.ndarray:
        """Return an output, or the array at `position` in an output that is a sequence."""
        if self._results is None:
            # Evaluate in creation order. Recursion would overflow the stack on a chain of a hundred
            # nodes.
            steps = sorted(self._unevaluated(), key=lambda step: step._order)
            elements = sum(step._elements for step in steps)
            check_limit(elements, MAX_HOST_ELEMENTS, "elements of constants to compute for a shape")
            for step in steps:
                step._results = on_host(step._work)
        assert self._results is not None
        return self._results[output] if position is None else self._results[output][position]

    def _unevaluated(self) -> set[ConstantFold]:
        found, pending = set(), [self]
        while pending:
            step = pending.pop()
            if step not in found and step._results is None:
                found.add(step)
                pending += step._dependencies
        return found


@dataclass(frozen=True, eq=False)
class Value:
    """A small constant has an `array`, and any other value has a `tensor`.

    A tensor that depends only on constants also has `evaluate`, which computes it on the host in
    case a shape depends on it. Unless the tensor is a weight, `evaluate` reads its `fold`.
    """

    tensor: pt.Tensor | None = None
    array: np.ndarray | None = None
    evaluate: Callable[[], np.ndarray] | None = None
    fold: ConstantFold | None = None

    @property
    def spec(self) -> Spec:
        x = self.operand()
        return Spec(x.shape, x.dtype)

    @property
    def constant(self) -> bool:
        return self.array is not None or self.evaluate is not None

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
        if self.evaluate is None:
            raise pt.UnsupportedError("a shape, an axis or a condition depends on run-time data")
        return self.evaluate()


Item: TypeAlias = Value | list[Value]  # A list is an ONNX sequence.


def stored(name: str, array: np.ndarray, engine: pt.Engine) -> Value:
    """Wrap an initializer or a Constant. Scalars and short integer lists stay on the host."""
    if array.size <= (MAX_FOLDED_ELEMENTS if array.dtype.kind in "bui" else 1):
        return Value(array=array)
    weight = on_host(lambda: pt.asarray(array, device=engine))
    weight.name = name
    return Value(weight, evaluate=lambda: on_host(weight.numpy))


def on_host(work: Callable[[], T]) -> T:
    """Run `work` eagerly on the reference backend, outside any recording."""

    def run() -> T:
        with _reference().activate():
            return work()

    return contextvars.Context().run(run)


@functools.cache
def _reference() -> pt.Engine:
    return pt.Engine("reference")
