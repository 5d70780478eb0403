"""Sums, products and extremes over any axes."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import (
    DType,
    Shape,
    Spec,
    bool_,
    complex128,
    float64,
    int32,
    kind,
    uint32,
)
from polytape._base.errors import ShapeError
from polytape._base.op import Reduction
from polytape._ops.arguments import Integers, as_axes, check_axes
from polytape._ops.arithmetic import extremes
from polytape._ops.casts import widened
from polytape._ops.logic import where
from polytape._ops.overflow import check_prod, check_reduction, check_sum
from polytape._ops.shapes import broadcast_to
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.checks import Check
from polytape._tensor.context import grad_enabled
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Axes, Tensor

_CASES: dict[str, tuple[Shape, Integers]] = {
    "rows": ((5, 67), (1,)),
    "wide-rows": ((3, 1000), (1,)),
    "columns": ((130, 12), (0,)),
    "middle": ((3, 20, 5), (1,)),
    "outer": ((6, 5, 8), (0, 2)),
    "whole": ((90, 401), (0, 1)),
    "single": ((4, 1), (1,)),
    "no-rows": ((0, 3), (1,)),
}


def reduction_samples(*, sums: bool, one_axis: bool = False, **attrs: Any) -> op.Samples:
    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
        def sample(name: str, x: np.ndarray, axes: Integers, smooth: bool = False) -> op.Sample:
            terms = math.prod(x.shape[axis] for axis in axes) * sums
            return op.Sample(name, (x,), {"axes": axes, **attrs}, terms, smooth, exact=not sums)

        for name, (shape, axes) in _CASES.items():
            if len(axes) == 1 or not one_axis:
                yield sample(name, op.random_array(rng, shape, dtype), axes, name != "whole")
        yield sample("tied", rng.integers(3, size=(6, 300)).astype(dtype), (1,))
        if one_axis:
            yield sample("long", rng.integers(3000, size=(2, 9001, 2)).astype(dtype), (1,))
        if sums:
            yield sample("nothing", np.zeros((3, 0), dtype), (1,))
        if kind(dtype) == "f":
            rows = [
                [1, np.nan, 2],
                [np.inf, 1, np.inf],
                [-np.inf] * 3,
                [np.inf, 0, -np.inf],
                [3] * 3,
            ]
            yield sample("special", np.array(rows, dtype), (1,))

    return samples


def reduction_rule(kinds: str, *, needs_elements: bool = False) -> Callable[..., Spec]:
    def rule(x: Spec, *, axes: Integers) -> Spec:
        check_axes(axes, x.shape)
        if needs_elements and not builtins.all(x.shape[axis] for axis in axes):
            raise ShapeError(f"the shape {x.shape} has no elements along the axes {axes}")
        kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return Spec(kept, op.check_kinds(kinds, x))

    return rule


def _restore(reduced: Tensor, shape: Shape, axes: Integers) -> Tensor:
    """Put the reduced axes back, with one element each."""
    return reduced.reshape([1 if axis in axes else size for axis, size in enumerate(shape)])


def reduced(record: op.Op, x: Tensor, axis: Axes, keepdims: bool, **attrs: Any) -> Tensor:
    axes = tuple(sorted(as_axes(axis, x.shape, record.name)))
    found = record.apply(x, axes=axes, **attrs)
    return _restore(found, x.shape, axes) if keepdims else found


def accumulable(x: ArrayLike, dtype: Any) -> Tensor:
    """`x` in the dtype that was asked for or, if it is bools or narrow integers, in 32 bits."""
    x = as_tensor(x)
    if dtype is None and kind(x.dtype) in "bui" and x.dtype.itemsize < 4:
        dtype = uint32 if kind(x.dtype) == "u" else int32
    return x if dtype is None else x.astype(dtype)


def _accumulated(
    record: op.Op, check: Check, x: ArrayLike, axis: Axes, dtype: Any, keepdims: bool
) -> Tensor:
    """Integers wrap only in a `dtype` that was asked for."""
    x = as_tensor(x)
    axes = tuple(sorted(as_axes(axis, x.shape, record.name)))
    total = record.apply(accumulable(x, dtype), axes=axes)
    if dtype is None:
        check_reduction(check, record.name, x, total, axes)
    return _restore(total, x.shape, axes) if keepdims else total


def host_accumulator(dtype: DType) -> DType:
    """What the references add up in."""
    return {"f": float64, "c": complex128}.get(kind(dtype), dtype)


def total_of(x: np.ndarray, *, axes: Integers) -> Any:
    return np.sum(x, axes, host_accumulator(x.dtype))


_sum = op.Op(
    "sum",
    reduction_rule("uifc"),
    total_of,
    Reduction(operator.add, lambda _: 0),
    reduction_samples(sums=True),
    "uifc",
)


@_sum.function
@casts_to_float32
def sum(x: ArrayLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum. Bools and narrow integers are counted in 32 bits.

    An integer sum that overflows is an error, unless `dtype` is given.
    """
    return _accumulated(_sum, check_sum, x, axis, dtype, keepdims)


@_sum.gradient
def _(grad: Tensor, x: Tensor, *, axes: Integers) -> Tensor:
    return broadcast_to(_restore(grad, x.shape, axes), x.shape)


def _extreme(name: str, reference: Callable[..., Any], combine: Callable, sign: int) -> op.Op:
    return op.Op(
        name,
        reduction_rule("uif", needs_elements=True),
        lambda x, *, axes: reference(x, axes),
        Reduction(combine, lambda dtype: extremes(dtype)[sign < 0]),
        reduction_samples(sums=False),
        "uif",
    )


_max = _extreme("max", np.max, k.maximum, 1)
_min = _extreme("min", np.min, k.minimum, -1)


@_max.function
def max(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return reduced(_max, as_tensor(x), axis, keepdims)


@_min.function
def min(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return reduced(_min, as_tensor(x), axis, keepdims)


@_max.gradient
@_min.gradient
def _(grad: Tensor, x: Tensor, *, axes: Integers, result: Tensor) -> Tensor:
    hit = x == _restore(result, x.shape, axes)
    return where(hit, _restore(widened(grad) / sum(hit, axes), x.shape, axes), 0)


def _prod_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in reduction_samples(sums=True)(rng, dtype):
        yield replace(sample, operands=(factors(sample.operands[0]),), terms=2 * sample.terms)
    zeros = np.array([[2, 0, 3], [0, 5, 0], [1, 2, 3]], dtype)
    yield op.Sample("zeros", (zeros,), {"axes": (1,)}, smooth=True)


def factors(x: np.ndarray) -> np.ndarray:
    """Sample data of which a long product neither vanishes nor overflows."""
    if kind(x.dtype) in "ui":
        return x | 1
    return np.where(np.isfinite(x), np.sign(x) * (1 + (abs(x) - 0.8) / 256), x).astype(x.dtype)


_prod = op.Op(
    "prod",
    reduction_rule("uifc"),
    lambda x, *, axes: np.prod(x, axes, host_accumulator(x.dtype)),
    Reduction(operator.mul, lambda _: 1),
    _prod_samples,
    "uifc",
)


@_prod.function
@casts_to_float32
def prod(
    x: ArrayLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    """The product. Bools and narrow integers are multiplied in 32 bits.

    An integer product that overflows is an error, unless `dtype` is given.
    """
    return _accumulated(_prod, check_prod, x, axis, dtype, keepdims)


def _product_of_others(x: Tensor, axes: Integers) -> Tensor:
    """By prefix and suffix products, which have the right derivative at a zero too."""
    xp, last = x.__array_namespace__(), range(-len(axes), 0)
    moved = xp.moveaxis(x, axes, last)
    lines = moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[a] for a in axes))
    before, after = (
        xp.cumulative_prod(y, axis=-1, include_initial=True)[..., :-1]
        for y in (lines, lines[..., ::-1])
    )
    return xp.moveaxis((before * after[..., ::-1]).reshape(moved.shape), last, axes)


@_prod.gradient
def _(grad: Tensor, x: Tensor, *, axes: Integers) -> Tensor:
    """The product of the others, which a zero must not be divided out of."""
    if grad_enabled.get():
        return _restore(grad, x.shape, axes) * _product_of_others(widened(x), axes)
    zero = x == 0
    rest = where(zero, 1, widened(x))
    others = prod(rest, axes, keepdims=True) / rest
    return where(sum(zero, axes, keepdims=True) == zero, _restore(grad, x.shape, axes) * others, 0)


def _truth_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in reduction_samples(sums=True)(rng, dtype):
        rare = rng.random(sample.operands[0].shape) * sample.terms < 0.7
        yield op.Sample(f"{sample.name}-few", (rare,), sample.attrs)
        yield op.Sample(f"{sample.name}-most", (~rare,), sample.attrs)


def _truth(name: str, combine: Callable, identity: bool) -> op.Op:
    def reference(x: np.ndarray, *, axes: Integers) -> Any:
        return getattr(np, name)(x, axes)

    lowering = Reduction(combine, lambda _: identity)
    return op.Op(name, reduction_rule("b"), reference, lowering, _truth_samples, "b")


_any, _all = _truth("any", operator.or_, False), _truth("all", operator.and_, True)


@_any.function
def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return reduced(_any, as_tensor(x).astype(bool_), axis, keepdims)


@_all.function
def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return reduced(_all, as_tensor(x).astype(bool_), axis, keepdims)


def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero, as int32."""
    return sum(as_tensor(x).astype(bool_), axis, keepdims=keepdims)
