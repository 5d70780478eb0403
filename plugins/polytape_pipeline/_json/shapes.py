"""A port's `shape_expr`: what is wrong with it, and the shape that it gives."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from polytape_pipeline._errors import PortError, hint, is_integer, listed, unknown
from polytape_pipeline._json.schema import MOST_AXES, SHAPE_OPS, ShapeExpr
from polytape_pipeline._ports import Shape, ShapeRule
from polytape_pipeline._steps.step import reference


def literal(expression: ShapeExpr | None) -> Shape | None:
    """Its shape, if that is a list of positive integers that is not empty."""
    shape = expression and expression.shape
    is_literal = isinstance(shape, list) and all(is_integer(x) and x > 0 for x in shape)
    return tuple(shape) if shape and is_literal and len(shape) <= MOST_AXES else None


def problems(
    expression: ShapeExpr, visible: Collection[str], parameters: Mapping[str, Any]
) -> Iterator[PortError]:
    if expression.op not in SHAPE_OPS:
        message = unknown("shape op", expression.op, SHAPE_OPS)
        yield PortError(message, "SHAPE_OP_UNKNOWN")
    elif expression.op == "fixed":
        try:
            _fixed(expression, parameters)
        except PortError as error:
            yield error
    elif not (names := _inputs(expression)):
        yield PortError("concat_along needs a list of inputs", "SHAPE_RESULT_EMPTY")
    else:
        yield from (
            _unknown(x, visible) for x in names if not isinstance(x, str) or x not in visible
        )
    axis = expression.axis
    if expression.op == "concat_along" and not (axis is None or (is_integer(axis) and axis >= 0)):
        yield PortError(f"the axis is an integer from 0 on, not {axis!r:.60}", "SHAPE_AXIS_OOB")


def rule(expression: ShapeExpr) -> Shape | ShapeRule:
    """Of an expression that has no problems."""
    if expression.op == "fixed" and (shape := literal(expression)) is not None:
        return shape
    sizes = expression.shape if expression.op == "fixed" else ()
    names = [found[1] for size in sizes if (found := reference(size))]
    return ShapeRule(lambda shapes, values: _shape(expression, shapes, values), lambda known: names)


def _inputs(expression: ShapeExpr) -> list[Any]:
    if expression.op == "concat_along":
        return expression.inputs if isinstance(expression.inputs, list) else []
    return [expression.a, expression.b] if expression.op == "broadcast_pair" else [expression.input]


def _unknown(name: Any, visible: Collection[str]) -> PortError:
    message = f"the shape cannot come from {name!r:.60}; {hint(name, visible)}"
    return PortError(message, "SHAPE_INPUT_UNKNOWN")


def _fixed(expression: ShapeExpr, parameters: Mapping[str, Any]) -> Shape:
    if not isinstance(expression.shape, list):
        raise PortError("a fixed shape needs a list of sizes as its shape", "SHAPE_EVAL_ERROR")
    if len(expression.shape) > MOST_AXES:
        raise PortError(f"a shape has at most {MOST_AXES} sizes", "SHAPE_EVAL_ERROR")
    sizes = []
    for size in expression.shape:
        found = reference(size)
        if found and found[0] == "param" and not is_integer(size := parameters.get(found[1])):
            raise PortError(
                f"the stage has no integer parameter {found[1]!r}", "SHAPE_PARAM_MISSING"
            )
        if not is_integer(size) or size < 1:
            raise PortError(f"a size is a positive integer, not {size!r:.60}", "SHAPE_INVALID_DIM")
        sizes.append(size)
    return tuple(sizes)


def _shape(
    expression: ShapeExpr, known: Mapping[str, Shape], parameters: Mapping[str, Any]
) -> Sequence[int]:
    if expression.op == "fixed":
        shape = _fixed(expression, parameters)
        return shape or next(iter(known.values()))
    if absent := [name for name in _inputs(expression) if name not in known]:
        raise _unknown(absent[0], known)
    shapes = [known[name] for name in _inputs(expression)]
    if expression.op in ("same_as", "reshape_flat"):
        return shapes[0] if expression.op == "same_as" else (math.prod(shapes[0]),)
    axis = expression.axis or 0
    unfit = PortError(
        f"SHAPE_INCOMPATIBLE: no {expression.op} of {listed(shapes)}", "SHAPE_INCOMPATIBLE"
    )
    if expression.op == "broadcast_pair":
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise unfit from None
    if len({(len(x), x[:axis], x[axis + 1 :]) for x in shapes}) > 1:
        raise unfit
    if axis >= len(shapes[0]):
        raise PortError(f"{shapes[0]} has no axis {axis}", "SHAPE_AXIS_OOB")
    return (*shapes[0][:axis], sum(x[axis] for x in shapes), *shapes[0][axis + 1 :])
