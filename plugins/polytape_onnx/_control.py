"""If, Loop and Scan, as `cond`, `while_loop` and `scan`.

Those need shapes that stay the same. A node that changes one, or that passes sequences on, is
unrolled instead. Each condition that it reads from data is then a guard of the recording.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

import polytape as pt
from polytape.op import max_size
from polytape_onnx._errors import ModelError
from polytape_onnx._graph import Branch, Graph, Loop, Scan
from polytape_onnx._limits import check_unroll
from polytape_onnx._ops.common import normalize_axis
from polytape_onnx._values import Item, Value, single

Items = list[Item | None]
Run = Callable[[Graph, Sequence[Item | None]], Items]  # Records a subgraph, given its inputs.

_TRUE = Value(array=np.array(True))


def record_if(work: Branch, given: Items, run: Run) -> Items:
    condition = _scalar(given[0], "condition")
    if not condition.constant:
        with suppress(pt.PolytapeError):
            branches = (lambda x=x: _tensors(run(x, ())) for x in (work.then, work.otherwise))
            return _values(pt.cond(condition.recorded().reshape(()), *branches))
    return run(work.then if _is_true(condition) else work.otherwise, ())


def record_loop(work: Loop, given: Items, run: Run) -> Items:
    count = len(work.body.inputs) - 2
    padded: Items = [*given, *(None for _ in range(count + 2 - len(given)))]
    limit, condition, *carried = padded
    if limit is None and condition is None:
        raise ModelError("it has neither a trip count nor a condition, so it never ends")
    loop = _Loop(work.body, run, limit and _scalar(limit, "trip count"), condition)
    with suppress(pt.PolytapeError):
        return loop.rolled(carried)
    return loop.unrolled(carried)


class _MayStop(Exception):
    """A loop may end before its trip count."""


class _Loop:
    def __init__(self, body: Graph, run: Run, limit: Any, condition: Item | None) -> None:
        self._body, self._run, self._limit = body, run, limit
        self._condition = _TRUE if condition is None else _scalar(condition, "condition")
        self._has_condition = condition is not None  # Without one, that of the body is ignored.

    def _step(self, number: Value, carried: Sequence[Item | None]) -> tuple[Value, Items, Items]:
        """Record one iteration. Return whether to go on, the carried values and the others."""
        proceed, *results = self._run(self._body, [number, self._truth(), *carried])
        proceed = _scalar(proceed, "body's condition") if self._has_condition else _TRUE
        return proceed, results[: len(carried)], results[len(carried) :]

    def _truth(self) -> Value:
        return Value(array=np.ones(self._condition.spec.shape, bool))

    def rolled(self, carried: Items) -> Items:
        start, zero = _tensors(carried), pt.asarray(np.zeros((), np.int64))

        def is_running(state: Any) -> pt.Tensor:
            number, proceed, _ = state
            return (
                proceed & (number < self._limit.recorded().reshape(())) if self._limit else proceed
            )

        def advance(state: Any) -> Any:
            proceed, following, _ = self._step(Value(state[0]), _values(state[2]))
            return state[0] + 1, proceed.recorded().reshape(()), _tensors(following)

        def stacked(length: int, *, may_stop: bool) -> Items:
            def step(state: Any, _: None) -> Any:
                proceed, following, others = self._step(Value(state[0]), _values(state[1]))
                if not may_stop and (proceed.array is None or not proceed.array.item()):
                    raise _MayStop
                return (state[0] + 1, _tensors(following)), _tensors(others)

            (_, final), stacks = pt.scan(step, (zero, start), length=length)
            return _values([*final, *stacks])

        if self._limit and self._condition.array is not None and _is_true(self._condition):
            with suppress(_MayStop):
                return stacked(max_size(self._limit.numbers()[0], 0), may_stop=False)
        first = zero, self._condition.recorded().reshape(()), start
        steps, _, final = pt.while_loop(is_running, advance, first)
        if len(self._body.outputs) == 1 + len(carried):
            return _values(final)
        # The stacked outputs need their length first, so the loop runs twice.
        return stacked(max_size(steps.item(), 0), may_stop=True)

    def unrolled(self, carried: Items) -> Items:
        numbers = range(self._limit.numbers()[0]) if self._limit else itertools.count()
        condition, steps = self._condition, list[Items]()
        for number in numbers:
            if not _is_true(condition):
                break
            check_unroll(number, "iterations of a loop whose shapes change")
            condition, carried, others = self._step(
                Value(array=np.array(number, np.int64)), carried
            )
            steps.append(others)
        if steps or len(self._body.outputs) == 1 + len(carried):
            return [*carried, *_values([pt.stack(_tensors(x)) for x in zip(*steps, strict=True)])]
        others = self._step(Value(array=np.zeros((), np.int64)), carried)[2]
        specs = (single(x).spec for x in others)
        return [*carried, *_values([pt.zeros((0, *x.shape), dtype=x.dtype) for x in specs])]


def record_scan(work: Scan, given: Items, run: Run) -> Items:
    tensors, count = _tensors(given), len(given) - len(work.inputs)

    def step(state: list[pt.Tensor], slices: list[pt.Tensor]) -> Any:
        results = _tensors(run(work.body, _values([*state, *slices])))
        return results[:count], results[count:]

    xs = [
        _ordered(pt.moveaxis(x, normalize_axis(axis, x.ndim), 0), is_reversed)
        for x, (axis, is_reversed) in zip(tensors[count:], work.inputs, strict=True)
    ]
    final, stacks = pt.scan(step, tensors[:count], xs)
    ys = (
        pt.moveaxis(_ordered(y, is_reversed), 0, normalize_axis(axis, y.ndim))
        for y, (axis, is_reversed) in zip(stacks, work.outputs, strict=True)
    )
    return _values([*final, *ys])


def _ordered(x: pt.Tensor, is_reversed: bool) -> pt.Tensor:
    return pt.flip(x, axis=0) if is_reversed else x


def _scalar(item: Item | None, what: str) -> Value:
    value = single(item)
    if value.spec.size != 1:
        raise ModelError(f"its {what} has the shape {value.spec.shape}")
    return value


def _is_true(condition: Value) -> bool:
    return bool(condition.numbers()[0])


def _tensors(items: Sequence[Item | None]) -> list[pt.Tensor]:
    return [single(item).recorded() for item in items]


def _values(tensors: Sequence[pt.Tensor]) -> Items:
    return [Value(x) for x in tensors]
