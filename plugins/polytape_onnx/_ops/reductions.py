"""Reductions, cumulative ops and TopK."""

from __future__ import annotations

import math
from collections.abc import Callable

import polytape as pt
from polytape import Tensor
from polytape_onnx._ops.common import (
    index_axis,
    is_integer,
    normalize_axis,
    rescaled,
    truncated_quotient,
    upcast,
)
from polytape_onnx._registry import Ints, converts

_Reduce = Callable[[Tensor, Ints], Tensor]  # The reduced axes are kept.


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
    return pt.full(shape, ends[0] if largest else ends[1], dtype=x.dtype)


def _real(x: Tensor) -> Tensor:
    return x.astype(pt.float64) if is_integer(x) else x


def _l2_norm(x: Tensor, axes: Ints) -> Tensor:
    x, unit = rescaled(_real(x), axes)
    return pt.sqrt(_sum(x * x, axes)) * unit


def shifted_log_sum_exp(x: Tensor, maximum: Tensor, axes: Ints) -> Tensor:
    """Return `log(sum(exp(x - maximum)))`, with log1p so that small terms are not lost."""
    ties = _sum((x == maximum).astype(x.dtype), axes)
    return pt.log1p(_sum(pt.where(x == maximum, 0, pt.exp(x - maximum)), axes) + (ties - 1))


def _log_sum_exp(x: Tensor, axes: Ints) -> Tensor:
    x = _real(x)
    maximum = _extreme(x, axes, largest=True)
    return maximum + shifted_log_sum_exp(x, maximum, axes)


_REDUCTIONS: dict[str, _Reduce] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceMax": lambda x, axes: _extreme(x, axes, largest=True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, largest=False),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": _l2_norm,
    "ReduceLogSum": lambda x, axes: pt.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduction(reduce: _Reduce) -> Callable[..., Tensor]:
    def convert(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        default_axes = () if noop_with_empty_axes else range(x.ndim)
        chosen = tuple(sorted({normalize_axis(axis, x.ndim) for axis in axes or default_axes}))
        result = reduce(upcast(x), chosen).astype(x.dtype)
        return result if keepdims else result.squeeze(chosen)

    return convert


def _arg_reduction(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        found = find(
            pt.flip(x, axis=axis) if select_last_index else x, axis, keepdims=bool(keepdims)
        )
        return (x.shape[axis] - 1 - found if select_last_index else found).astype(pt.int64)

    return convert


def _cumulative(accumulate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = normalize_axis(axis, x.ndim)
        order = slice(None, None, -1 if reverse else 1)
        totals = accumulate(index_axis(x, axis, order), axis=axis, include_initial=bool(exclusive))
        return index_axis(index_axis(totals, axis, slice(x.shape[axis])), axis, order).astype(
            x.dtype
        )

    return convert


for _name, _reduce in _REDUCTIONS.items():
    converts(_name)(_reduction(_reduce))
converts("ArgMax")(_arg_reduction(pt.argmax))
converts("ArgMin")(_arg_reduction(pt.argmin))
converts("CumSum")(_cumulative(pt.cumulative_sum))
converts("CumProd")(_cumulative(pt.cumulative_prod))


@converts("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """`sorted=0` allows any order, so the result is always sorted."""
    values, indices = pt.topk(x, k, axis=axis, largest=bool(largest))
    return values, indices.astype(pt.int64)
