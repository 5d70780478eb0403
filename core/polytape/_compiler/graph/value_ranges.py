"""Value range analysis: an interval that holds every element of an integer value.

%1 = positions(size=8)     # an iota: 0 to 7
%2 = remainder(%0, 4)      # 0 to 3, whatever %0 holds
%3 = add(%1, %2)           # 0 to 10
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from polytape._base.dtypes import Spec
from polytape._base.op import Attrs, IndexMap
from polytape._base.symbolic.bounds import always_less, maximum, minimum
from polytape._base.symbolic.sizes import hint, is_static, terms_of
from polytape._tape.graph import Command, Graph
from polytape._tensor.checks import Bounds, bounds_of

_MAX_TERMS = 4  # Of a dynamic bound. A longer one is unlikely to prove anything.
_HEADROOM = 1 << 10
Interval = tuple[int, int]
_TransferFunction = Callable[[Sequence[Interval], Sequence[Spec], Attrs], Bounds]


def _hull(numbers: Iterable[int]) -> Interval:
    given = tuple(numbers)
    return minimum(*given), maximum(*given)


def _at_corners(function: Callable[..., int]) -> _TransferFunction:
    """Return the transfer function of an op that is monotonic in each of its operands."""
    return lambda ranges, *_: _hull(itertools.starmap(function, itertools.product(*ranges)))


def _sum(ranges: Sequence[Interval], specs: Sequence[Spec], attrs: Attrs) -> Interval:
    terms = math.prod(specs[0].shape[axis] for axis in attrs["axes"])
    return ranges[0][0] * terms, ranges[0][1] * terms


def _matmul(ranges: Sequence[Interval], specs: Sequence[Spec], attrs: Attrs) -> Interval:
    return _hull(a * b * specs[0].shape[-1] for a, b in itertools.product(*ranges))


def _quotient(ranges: Sequence[Interval], specs: Sequence[Spec], attrs: Attrs) -> Bounds:
    is_positive = always_less(0, ranges[1][0]) and always_less(0, ranges[1][1])
    return _at_corners(operator.floordiv)(ranges, specs, attrs) if is_positive else None


def _remainder(ranges: Sequence[Interval], specs: Sequence[Spec], attrs: Attrs) -> Bounds:
    return (0, ranges[1][1] - 1) if always_less(0, ranges[1][0]) else None


_TRANSFER_FUNCTIONS: dict[str, _TransferFunction] = {
    **dict.fromkeys(
        ("astype", "copy", "gather", "max", "min", "sort"), lambda ranges, *_: ranges[0]
    ),
    "add": _at_corners(operator.add),
    "subtract": _at_corners(operator.sub),
    "multiply": _at_corners(operator.mul),
    "maximum": _at_corners(maximum),
    "minimum": _at_corners(minimum),
    "clip": _at_corners(lambda x, low, high: minimum(maximum(x, low), high)),
    "floor_divide": _quotient,
    "remainder": _remainder,
    "where": lambda ranges, *_: _hull([*ranges[1], *ranges[2]]),
    "concat": lambda ranges, *_: _hull(itertools.chain(*ranges)),
    "take": lambda ranges, *_: _hull([*ranges[0], 0]),
    "size_value": lambda ranges, specs, attrs: (attrs["value"],) * 2,
    "sum": _sum,
    "matmul": _matmul,
}
# For the ops whose results are indices: the number of possible values.
_INDEX_COUNTS: dict[str, Callable[[Sequence[Spec], Attrs], int]] = {
    "positions": lambda _, attrs: attrs["size"],
    "argmax": lambda specs, attrs: specs[0].shape[attrs["axes"][0]],
    "argmin": lambda specs, attrs: specs[0].shape[attrs["axes"][0]],
    "argsort": lambda specs, attrs: specs[0].shape[attrs["axis"]],
    "searchsorted": lambda specs, _: specs[0].size + 1,
}


def value_bounds(graph: Graph) -> list[Bounds]:
    """Return the interval of each value. A value that may overflow gets its dtype's range."""
    bounds = [bounds_of(spec.dtype) for spec in graph.values]
    for value, array in graph.constants.items():
        if bounds[value] and array.size:
            bounds[value] = int(array.min()), int(array.max())
    for command in graph.commands:
        dtype_range = bounds[command.result] if len(command.results) == 1 else None
        if dtype_range is None:
            continue
        name, specs = command.op.name, [graph.values[value] for value in command.operands]
        ranges = [x for x in map(bounds.__getitem__, command.operands) if x is not None]
        found: Bounds
        if name in _INDEX_COUNTS:
            found = 0, maximum(_INDEX_COUNTS[name](specs, command.attrs) - 1, 0)
        elif len(ranges) < len(specs):
            continue
        elif (piece := _sliced_piece(graph, command)) is not None:
            found = bounds[piece]
        elif isinstance(command.op.lowering, IndexMap):
            found = ranges[0]
        elif name in _TRANSFER_FUNCTIONS:
            found = _TRANSFER_FUNCTIONS[name](ranges, specs, command.attrs)
        else:
            continue
        if found and all(_is_usable(bound, dtype_range) for bound in found):
            bounds[command.result] = found
    return bounds


def _sliced_piece(graph: Graph, command: Command) -> int | None:
    """Return the operand of a concatenation that a slice of it lies in, if there is one."""
    concat = graph.producers.get(command.operands[0]) if command.op.name == "slice" else None
    if concat is None or concat.op.name != "concat":
        return None
    axis, start = concat.attrs["axis"], 0
    first, step, count = (command.attrs[name][axis] for name in ("starts", "steps", "shape"))
    ends = first, first + (count - 1) * step
    for piece in concat.operands:
        end = start + graph.values[piece].shape[axis]
        if all(always_less(start - 1, x) and always_less(x, end) for x in ends):
            return piece
        start = end
    return None


def _is_usable(bound: int, dtype_range: Interval) -> bool:
    """Return whether a bound is simple and in range. For a dynamic one, that becomes a guard."""
    terms = terms_of(bound)
    if len(terms) > _MAX_TERMS or sum(x.order[0] for m, _ in terms for x in m) > 2 * _MAX_TERMS:
        return False
    if is_static(bound):
        return dtype_range[0] <= bound <= dtype_range[1]
    is_roomy = dtype_range[0] <= hint(bound) * _HEADROOM <= dtype_range[1]
    return is_roomy and dtype_range[0] <= bound <= dtype_range[1]
