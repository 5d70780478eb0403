"""Validates and evaluates a port's `shape_expr`."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from polytape_pipeline._errors import PortError, is_integer, join_names, suggestion, unknown_name
from polytape_pipeline._json.schema import MAX_AXES, SHAPE_OPS, ShapeExpr
from polytape_pipeline._ports import Shape, ShapeRule
from polytape_pipeline._steps.step import reference


def literal(expression: ShapeExpr | None) -> Shape | None:
    """Return the expression's shape if it is a non-empty list of positive integers."""
    shape = expression and expression.shape
    is_literal = isinstance(shape, list) and all(is_integer(x) and x > 0 for x in shape)
    return tuple(shape) if shape and is_literal and len(shape) <= MAX_AXES else None


def problems(
    expression: ShapeExpr, visible: Collection[str], parameters: Mapping[str, Any]
) -> Iterator[PortError]:
    if expression.op not in SHAPE_OPS:
        message = unknown_name("shape op", expression.op, SHAPE_OPS)
        yield PortError(message, "SHAPE_OP_UNKNOWN")
    elif expression.op == "fixed":
        try:
            _fixed(expression, parameters)
        except PortError as error:
            yield error
    elif not _inputs(expression):
        yield PortError("concat_along needs a list of inputs", "SHAPE_RESULT_EMPTY")
    else:
        for name in _inputs(expression):
            if not isinstance(name, str) or name not in visible:
                yield _unknown(name, visible)
    axis = expression.axis
    if expression.op == "concat_along" and not (axis is None or (is_integer(axis) and axis >= 0)):
        yield PortError(
            f"the axis must be a non-negative integer, not {axis!r:.60}", "SHAPE_AXIS_OOB"
        )


def rule(expression: ShapeExpr) -> Shape | ShapeRule:
    """Return the fixed shape of a valid expression, or a rule that computes it."""
    shape = literal(expression) if expression.op == "fixed" else None
    if shape is not None:
        return shape
    sizes = expression.shape if expression.op == "fixed" else ()
    names = [ref[1] for ref in map(reference, sizes) if ref]
    return ShapeRule(lambda shapes, values: _shape(expression, shapes, values), lambda known: names)


def _inputs(expression: ShapeExpr) -> list[Any]:
    if expression.op == "concat_along":
        return expression.inputs if isinstance(expression.inputs, list) else []
    return [expression.a, expression.b] if expression.op == "broadcast_pair" else [expression.input]


def _unknown(name: Any, visible: Collection[str]) -> PortError:
    message = f"the shape refers to the unknown input {name!r:.60}; {suggestion(name, visible)}"
    return PortError(message, "SHAPE_INPUT_UNKNOWN")


def _fixed(expression: ShapeExpr, parameters: Mapping[str, Any]) -> Shape:
    if not isinstance(expression.shape, list):
        raise PortError(
            "a fixed shape needs a list of sizes under the key 'shape'", "SHAPE_EVAL_ERROR"
        )
    if len(expression.shape) > MAX_AXES:
        raise PortError(f"a shape may have at most {MAX_AXES} sizes", "SHAPE_EVAL_ERROR")
    sizes = []
    for size in expression.shape:
        found = reference(size)
        if found and found[0] == "param":
            size = parameters.get(found[1])
            if not is_integer(size):
                raise PortError(
                    f"the stage has no integer parameter {found[1]!r}", "SHAPE_PARAM_MISSING"
                )
        if not is_integer(size) or size < 1:
            raise PortError(
                f"a size must be a positive integer, not {size!r:.60}", "SHAPE_INVALID_DIM"
            )
        sizes.append(size)
    return tuple(sizes)


def _shape(
    expression: ShapeExpr, known: Mapping[str, Shape], parameters: Mapping[str, Any]
) -> Sequence[int]:
    if expression.op == "fixed":
        shape = _fixed(expression, parameters)
        return shape or next(iter(known.values()))
    if missing := [name for name in _inputs(expression) if name not in known]:
        raise _unknown(missing[0], known)
    shapes = [known[name] for name in _inputs(expression)]
    if expression.op in ("same_as", "reshape_flat"):
        return shapes[0] if expression.op == "same_as" else (math.prod(shapes[0]),)
    axis = expression.axis or 0
    incompatible = PortError(
        f"SHAPE_INCOMPATIBLE: cannot apply {expression.op} to the shapes {join_names(shapes)}",
        "SHAPE_INCOMPATIBLE",
    )
    if expression.op == "broadcast_pair":
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise incompatible from None
    if len({(len(x), x[:axis], x[axis + 1 :]) for x in shapes}) > 1:
        raise incompatible
    if axis >= len(shapes[0]):
        raise PortError(f"{shapes[0]} has no axis {axis}", "SHAPE_AXIS_OOB")
    return (*shapes[0][:axis], sum(x[axis] for x in shapes), *shapes[0][axis + 1 :])
