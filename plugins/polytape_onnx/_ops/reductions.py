"""Reductions, running sums and ranking."""

from __future__ import annotations

import math
from collections.abc import Callable

import polytape as pt
from polytape import Tensor
from polytape_onnx._ops.conventions import axis_of, is_integer, part, truncated_quotient, widened
from polytape_onnx._table import Ints, converts

_Reduce = Callable[[Tensor, Ints], Tensor]  # It keeps the axes.


def _sum(x: Tensor, axes: Ints) -> Tensor:
    return x.sum(axes, keepdims=True)


def _mean(x: Tensor, axes: Ints) -> Tensor:
    if is_integer(x):
        return truncated_quotient(_sum(x, axes), math.prod(x.shape[axis] for axis in axes))
    return x.mean(axes, keepdims=True)


def _extreme(x: Tensor, axes: Ints, *, largest: bool) -> Tensor:
    if x.dtype == pt.bool:
        return (pt.any if largest else pt.all)(x, axes, keepdims=True)
    if all(x.shape[axis] for axis in axes):
        return (pt.max if largest else pt.min)(x, axes, keepdims=True)
    ends = (pt.iinfo(x.dtype).min, pt.iinfo(x.dtype).max) if is_integer(x) else (-pt.inf, pt.inf)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return pt.full(shape, ends[not largest], dtype=x.dtype)


def _real(x: Tensor) -> Tensor:
    return x.astype(pt.float64) if is_integer(x) else x


def log_sum_below(x: Tensor, top: Tensor, axes: Ints) -> Tensor:
    """`log(sum(exp(x - top)))` for the maximum `top`, whose own 1 would swallow small terms."""
    ties = _sum((x == top).astype(x.dtype), axes)
    return pt.log1p(_sum(pt.where(x == top, 0, pt.exp(x - top)), axes) + (ties - 1))


def _log_sum_exp(x: Tensor, axes: Ints) -> Tensor:
    x = _real(x)
    top = _extreme(x, axes, largest=True)
    return top + log_sum_below(x, top, axes)


_REDUCTIONS: dict[str, _Reduce] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceMax": lambda x, axes: _extreme(x, axes, largest=True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, largest=False),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: pt.sqrt(_sum(pt.square(_real(x)), axes)),
    "ReduceLogSum": lambda x, axes: pt.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduction(reduce: _Reduce) -> Callable[..., Tensor]:
    def convert(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        every = () if noop_with_empty_axes else range(x.ndim)
        chosen = tuple(sorted({axis_of(axis, x.ndim) for axis in axes or every}))
        result = reduce(widened(x), chosen).astype(x.dtype)
        return result if keepdims else result.squeeze(chosen)

    return convert


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        found = find(
            pt.flip(x, axis=axis) if select_last_index else x, axis, keepdims=bool(keepdims)
        )
        return (x.shape[axis] - 1 - found if select_last_index else found).astype(pt.int64)

    return convert


def _running(accumulate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = axis_of(axis, x.ndim)
        order = slice(None, None, -1 if reverse else 1)
        totals = accumulate(part(x, axis, order), axis=axis, include_initial=bool(exclusive))
        return part(part(totals, axis, slice(x.shape[axis])), axis, order).astype(x.dtype)

    return convert


for _name, _reduce in _REDUCTIONS.items():
    converts(_name)(_reduction(_reduce))
converts("ArgMax")(_position(pt.argmax))
converts("ArgMin")(_position(pt.argmin))
converts("CumSum")(_running(pt.cumulative_sum))
converts("CumProd")(_running(pt.cumulative_prod))


@converts("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """Without `sorted`, any order will do, and so does the sorted one."""
    values, indices = pt.topk(x, k, axis=axis, largest=bool(largest))
    return values, indices.astype(pt.int64)
