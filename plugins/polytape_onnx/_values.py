"""The values that a model's names have during recording, and lazy constant folding."""

from __future__ import annotations

import contextvars
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

import polytape as pt
from polytape.op import Spec, is_static
from polytape_onnx._errors import ModelError
from polytape_onnx._limits import MAX_HOST_ELEMENTS, check_limit

T = TypeVar("T")

MAX_FOLDED_ELEMENTS = 1024  # Operations on larger constants are recorded on the tape.
_MAX_READ = 64
_creation_order = itertools.count()


class ConstantFold:
    """A node on constants, which is evaluated on the host when its result is first needed.

    `elements` is the total size of its results, and `dependencies` are the folds that it reads.
    Evaluating it fixes the dynamic `sizes` that it takes.
    """

    def __init__(
        self,
        work: Callable[[], list[Any]],
        dependencies: Sequence[ConstantFold],
        elements: int,
        sizes: Sequence[int],
    ) -> None:
        self._work, self._dependencies, self._elements = work, dependencies, elements
        self._order, self._sizes = next(_creation_order), sizes
        self.is_dynamic: bool = bool(sizes) or any(x.is_dynamic for x in dependencies)
        self._results: list[Any] | None = None

    def array_at(self, output: int, position: int | None = None) -> np.ndarray:
        """Return an output, or the array at `position` in an output that is a sequence."""
        if self._results is None:
            # Evaluate in creation order. Recursion would overflow the stack on a chain of a hundred
            # nodes.
            steps = sorted(self._unevaluated(), key=lambda step: step._order)
            for size in (size for step in steps for size in step._sizes):
                operator.index(size)  # The recording then holds only for this value.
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


class Sizes(NamedTuple):
    """The elements of a small tensor of whole numbers, some of which are dynamic sizes."""

    elements: Sequence[int]
    spec: Spec


@dataclass(frozen=True, eq=False)
class Value:
    """A small constant has an `array`, a dynamic shape has `sizes`, and any other value a `tensor`.

    A tensor that depends only on constants and sizes also has `evaluate`, which computes it on the
    host in case a shape depends on it. Unless the tensor is a weight, `evaluate` reads its `fold`.
    """

    tensor: pt.Tensor | None = None
    array: np.ndarray | None = None
    evaluate: Callable[[], np.ndarray] | None = None
    fold: ConstantFold | None = None
    sizes: Sizes | None = None

    @property
    def spec(self) -> Spec:
        if self.sizes:
            return self.sizes.spec
        x = self.operand()
        return Spec(x.shape, x.dtype)

    @property
    def constant(self) -> bool:
        return self.tensor is None or self.evaluate is not None

    def operand(self) -> pt.Tensor | np.ndarray:
        if self.sizes:
            elements, (shape, dtype) = self.sizes
            return pt.asarray(list(elements) if shape else elements[0], dtype=dtype).reshape(shape)
        found = self.tensor if self.array is None else self.array
        assert found is not None
        return found

    def recorded(self) -> pt.Tensor:
        x = self.operand()
        return x if isinstance(x, pt.Tensor) else pt.asarray(x)

    def known(self) -> np.ndarray:
        """Return the elements. The recording then holds for only one value of any size in them."""
        if self.array is not None:
            return self.array
        if self.sizes:
            elements, (shape, dtype) = self.sizes
            return np.array(list(map(int, elements)), dtype).reshape(shape)
        if self.evaluate is not None:
            return self.evaluate()
        return np.array(list(map(int, self._read())), self.spec.dtype).reshape(self.spec.shape)

    def numbers(self) -> list[Any]:
        """Return the elements in a flat list. Integers may be dynamic sizes."""
        if self.sizes:
            return list(self.sizes.elements)
        is_dynamic = not self.constant or (self.fold is not None and self.fold.is_dynamic)
        if is_dynamic and self.spec.dtype.kind in "bui" and self.spec.size <= _MAX_READ:
            return self._read()
        return self.known().ravel().tolist()

    def _read(self) -> list[int]:
        """Have each run read the elements on the host."""
        x = self.recorded()
        if x.dtype.kind not in "bui" or x.size > _MAX_READ:
            raise pt.UnsupportedError(
                f"{self.spec} is not supported as an option that depends on run-time data, which "
                f"must be up to {_MAX_READ} integers"
            )
        flat = x.reshape(x.size).astype(pt.int32 if x.dtype == pt.bool else x.dtype)
        return [flat[i].item() for i in range(x.size)]


Item: TypeAlias = Value | list[Value]  # A list is an ONNX sequence.


def single(item: Item | None) -> Value:
    if not isinstance(item, Value):
        raise ModelError("it needs a tensor, but got a sequence or nothing")
    return item


def of_sizes(elements: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> Value:
    if is_static(elements):
        return Value(array=np.array(elements, dtype).reshape(shape))
    return Value(sizes=Sizes(elements, Spec(shape, np.dtype(dtype))))


def objects(elements: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of the elements themselves. NumPy would ask a dynamic size for its value."""
    return np.fromiter(elements, object, len(elements)).reshape(shape)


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
