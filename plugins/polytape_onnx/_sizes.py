"""Folds the arithmetic on shapes that have dynamic sizes, so that it gives dynamic sizes again.

Shape -> [batch, length, 768];  Gather 1 -> length;  Mul 2 -> 2 * length
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape.op import is_static, max_size, min_size
from polytape_onnx._values import MAX_FOLDED_ELEMENTS, Value, objects, of_sizes

# The ops that only move the elements of these inputs. None stands for all of them.
_MOVES: dict[str, Sequence[int] | None] = {
    **dict.fromkeys(("Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape"), (0,)),
    **dict.fromkeys(("Flatten", "Transpose", "Expand", "Tile"), (0,)),
    "Concat": None,
    "Where": (1, 2),
    "ScatterND": (0, 2),
}
_EXACT_FLOAT32 = 2**24


class _NotExact(Exception):
    """Python's integers would not give what the op does."""


def _divided(function: Callable[[int, int], int]) -> Callable[[int, int], int]:
    def divide(a: int, b: int) -> int:
        if a < 0 or b <= 0:
            raise _NotExact
        return function(a, b)

    return divide


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Min": min_size,
    "Max": max_size,
    "Abs": abs,
    "Div": _divided(operator.floordiv),
    "Mod": _divided(operator.mod),
    **dict.fromkeys(("Floor", "Ceil", "Round", "Cast"), operator.pos),
}
_COMPARISONS: dict[str, Callable[..., bool]] = {
    **{"Equal": operator.eq, "Less": operator.lt, "Greater": operator.gt},
    **{"LessOrEqual": operator.le, "GreaterOrEqual": operator.ge},
}
_REDUCTIONS: dict[str, Callable[[list[int]], int]] = {
    **{"ReduceProd": math.prod, "ReduceSum": sum},
    **{"ReduceMin": lambda x: min_size(*x), "ReduceMax": lambda x: max_size(*x)},
}


def fold_sizes(
    op: str,
    given: Sequence[Any],
    attributes: Mapping[str, Any],
    evaluate: Callable[[list[Any]], list[np.ndarray] | None],
) -> list[Value] | None:
    """Return a node's results, or None if it is no arithmetic on dynamic sizes.

    `evaluate` computes the node on the host, for other inputs that are small constants.
    """
    values = [x for x in given if x is not None]
    if not all(isinstance(x, Value) and (x.array is not None or x.sizes) for x in values):
        return None
    if not any(x.sizes for x in values):
        return None
    if op in _MOVES and attributes.get("reduction", "none") == "none":
        return _moved(given, _MOVES[op] or range(len(given)), evaluate)
    try:
        return _computed(op, values, attributes)
    except _NotExact:
        return None


def _moved(
    given: Sequence[Any],
    positions: Sequence[int],
    evaluate: Callable[[list[Any]], list[np.ndarray] | None],
) -> list[Value] | None:
    """Find out where the elements go by running the node on their numbers."""
    if any(x and x.sizes for i, x in enumerate(given) if i not in positions):
        return None
    numbered, elements = list(given), list[Any]()
    for i in positions:
        own = given[i].numbers()
        numbers = np.arange(len(elements), len(elements) + len(own), dtype=np.int32)
        numbered[i] = Value(array=numbers.reshape(given[i].spec.shape))
        elements += own
    results, dtype = evaluate(numbered), given[positions[0]].spec.dtype
    if results is None:
        return None
    return [of_sizes([elements[i] for i in x.flat], x.shape, dtype) for x in results]


def _computed(op: str, values: list[Value], attributes: Mapping[str, Any]) -> list[Value] | None:
    shape, dtype = values[0].spec
    if op in _REDUCTIONS and len(values) == len(shape) == 1 and set(attributes) <= {"keepdims"}:
        total = _REDUCTIONS[op](values[0].numbers())
        return [_exact([total], (1,) if attributes.get("keepdims", 1) else (), dtype)]
    if op not in (*_ELEMENTWISE, *_COMPARISONS) or (op == "Div" and dtype.kind not in "ui"):
        return None
    shape = pt.broadcast_shapes(*(x.spec.shape for x in values))
    if math.prod(shape) > MAX_FOLDED_ELEMENTS:
        return None
    columns = [np.broadcast_to(objects(_integers(x), x.spec.shape), shape).flat for x in values]
    if op in _COMPARISONS:
        return [Value(array=np.array(list(map(_COMPARISONS[op], *columns)), bool).reshape(shape))]
    return [_exact(list(map(_ELEMENTWISE[op], *columns)), shape, attributes.get("to", dtype))]


def _integers(value: Value) -> list[int]:
    numbers = value.numbers()
    if any(is_static(x) and not (math.isfinite(x) and x == int(x)) for x in numbers):
        raise _NotExact
    return [int(x) if is_static(x) else x for x in numbers]


def _exact(numbers: list[int], shape: tuple[int, ...], dtype: np.dtype) -> Value:
    if dtype.kind in "ui":
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    elif dtype in (pt.float32, pt.float64):
        low, high = -_EXACT_FLOAT32, _EXACT_FLOAT32
    else:
        raise _NotExact
    if not all(low <= x <= high for x in numbers):
        raise _NotExact
    return of_sizes(numbers, shape, dtype)
