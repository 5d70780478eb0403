"""The ops `scan`, `cond` and `while_loop`: their shape inference, references and samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Spec, bool_, int32
from polytape._base.errors import DTypeError, ShapeError
from polytape._base.op import ControlFlow, IndexMap
from polytape._base.symbolic.bounds import identical
from polytape._ops.arguments import check_type
from polytape._tape.graph import Region
from polytape._tape.interpreter import interpret
from polytape._tensor.regions import RegionRecorder
from polytape._tensor.tensor import Tensor, call

PREDICATE = Spec((), bool_)
_MAX_STEPS = 2**31 - 1


def _identity_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    yield op.Sample("matrix", (op.random_array(rng, (3, 5), dtype),), exact=True)


# The identity, where a region's function has detached a value.
stop_gradient = op.Op(
    "stop_gradient", lambda x, /: x, lambda x: x, IndexMap(None), _identity_samples, "f"
)
stop_gradient.gradient(lambda grad, x: [None])


def _check_same(found: Sequence[Spec], expected: Sequence[Spec], what: str) -> None:
    if len(found) != len(expected):
        raise ShapeError(f"{what} are {len(found)} tensors, and must be {len(expected)}")
    for x, y in zip(found, expected, strict=True):
        if x.dtype != y.dtype:
            raise DTypeError(f"{what} have {x} in place of {y}")
        if not identical(x.shape, y.shape) and x.shape != y.shape:
            raise ShapeError(f"{what} have {x} in place of {y}")


def _results(region: Region, operands: Sequence[Spec]) -> list[Spec]:
    """Check that a region takes these operands, and return the types of its outputs."""
    check_type(region, Region)
    graph = region.graph
    if graph.updates or any(command.op.effects for command in graph.commands):
        raise DTypeError("a region can have no updates and no effects")
    _check_same(operands, [graph.values[value] for value in graph.inputs], "the operands")
    return [graph.values[value] for value in graph.outputs]


def _check_count(count: int, most: int, what: str) -> None:
    if type(count) is not int or not 0 <= count <= most:
        raise ShapeError(f"{what} must be a number from 0 to {most}, not {count!r:.80}")


def _as_results(arrays: Sequence[np.ndarray]) -> Any:
    return arrays[0] if len(arrays) == 1 else arrays


def _sample_region(function: Callable[..., Sequence[Tensor]], *arrays: np.ndarray) -> Region:
    recorder = RegionRecorder("a sample")
    recorder.run(lambda xs: function(*xs), [Spec(x.shape, x.dtype) for x in arrays])
    return recorder.region(recorder.arguments, recorder.outputs)


def _infer_scan(
    *operands: Spec, body: Region, carries: int, scanned: int, length: int, reverse: bool
) -> list[Spec]:
    _check_count(carries, len(operands), "carries")
    _check_count(scanned, len(operands) - carries, "scanned")
    check_type(length, int)
    check_type(reverse, bool)
    if not 0 <= length <= _MAX_STEPS:
        raise ShapeError(f"takes from 0 to {_MAX_STEPS} steps, not {length}")
    given = list(operands)
    for i, (shape, dtype) in enumerate(operands[carries : carries + scanned], carries):
        if not shape or shape[0] != length:
            raise ShapeError(f"{length} steps need a first axis of that size, not {shape}")
        given[i] = Spec(shape[1:], dtype)
    results = _results(body, given)
    _check_same(results[:carries], operands[:carries], "the body's carries")
    return [*operands[:carries], *(Spec((length, *y.shape), y.dtype) for y in results[carries:])]


def _scan_reference(
    *operands: np.ndarray, body: Region, carries: int, scanned: int, length: int, reverse: bool
) -> Any:
    graph, end = body.graph, carries + scanned
    state, specs = list(operands[:carries]), [graph.values[v] for v in graph.outputs[carries:]]
    stacks = [np.empty((length, *shape), dtype) for shape, dtype in specs]
    for step in range(length)[:: -1 if reverse else 1]:
        slices = [xs[step, ...] for xs in operands[carries:end]]
        results = interpret(graph, [*state, *slices, *operands[end:]])
        state = results[:carries]
        for stack, y in zip(stacks, results[carries:], strict=True):
            stack[step] = y
    return _as_results([*state, *stacks])


def _scan_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    def step(a: Tensor, b: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
        return [call("maximum", b, x), a, call("minimum", a, weight), x]

    for length, reverse in ((5, False), (4, True), (1, False), (0, False), (601, True)):
        shapes = (3, 7), (3, 7), (length, 3, 7), (7,)
        a, b, xs, weight = (op.random_array(rng, shape, dtype) for shape in shapes)
        attrs = {"carries": 2, "scanned": 1, "length": length, "reverse": reverse}
        attrs["body"] = _sample_region(step, a, b, a, weight)  # type: ignore[assignment]
        yield op.Sample(f"{length}-steps", (a, b, xs, weight), attrs, smooth=length < 9, exact=True)


# The operands are the carries, the `scanned` tensors, and those that all steps share. The body
# takes the same, with one slice of each scanned tensor. It returns the next carries and any other
# values, which the op stacks. With `reverse`, it goes through the slices from the last one.
scan_op = op.Op("scan", _infer_scan, _scan_reference, ControlFlow(), _scan_samples, "uif")


def _infer_cond(
    predicate: Spec, /, *operands: Spec, if_true: Region, if_false: Region
) -> list[Spec]:
    _check_same([predicate], [PREDICATE], "the predicates")
    results = _results(if_true, operands)
    _check_same(_results(if_false, operands), results, "the results of if_false")
    return results


def _cond_reference(
    predicate: np.ndarray, *operands: np.ndarray, if_true: Region, if_false: Region
) -> Any:
    return _as_results(interpret((if_true if predicate else if_false).graph, operands))


def _cond_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    x, y = (op.random_array(rng, (5, 9), dtype) for _ in range(2))
    attrs = {
        "if_true": _sample_region(lambda x, y: [call("maximum", x, y), x.T], x, y),
        "if_false": _sample_region(lambda x, y: [y, call("minimum", x, y).T], x, y),
    }
    for truth in (True, False):
        yield op.Sample(str(truth).lower(), (np.array(truth), x, y), attrs, smooth=True, exact=True)


cond_op = op.Op("cond", _infer_cond, _cond_reference, ControlFlow(), _cond_samples, "uif")


def _infer_while(*operands: Spec, body: Region, carries: int) -> list[Spec]:
    _check_count(carries, len(operands), "carries")
    _check_same(operands[: min(carries, 1)], [PREDICATE], "the predicates")
    _check_same(_results(body, operands), operands[:carries], "the body's carries")
    return list(operands[:carries])


def _while_reference(*operands: np.ndarray, body: Region, carries: int) -> Any:
    state = list(operands[:carries])
    while state[0]:
        state = interpret(body.graph, [*state, *operands[carries:]])
    return _as_results(state)


def _while_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    def step(_: Tensor, left: Tensor, x: Tensor, floor: Tensor) -> list[Tensor]:
        return [left > 1, left - 1, call("maximum", x.T, floor)]

    x, floor = op.random_array(rng, (6, 6), dtype), op.random_array(rng, (6,), dtype)
    for steps in range(4):
        operands = np.array(steps > 0), np.array(steps, int32), x, floor
        attrs = {"body": _sample_region(step, *operands), "carries": 3}
        yield op.Sample(f"{steps}-steps", operands, attrs, exact=True)


# The operands are the carries, and those that all steps share. The body returns the next carries,
# and runs for as long as the first one is true.
while_op = op.Op("while_loop", _infer_while, _while_reference, ControlFlow(), _while_samples, "uif")
