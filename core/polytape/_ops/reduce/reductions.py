"""The primitive reductions: sum, product, maximum, minimum, any and all."""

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
from polytape._ops.elementwise.arithmetic import value_range
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.comparison import where
from polytape._ops.overflow import check_prod, check_reduction, check_sum
from polytape._ops.shape.views import broadcast_to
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
    """Return a sample generator for a reduction. `sums` means that its result is rounded."""

    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
        def sample(name: str, x: np.ndarray, axes: Integers, smooth: bool = False) -> op.Sample:
            terms = math.prod(x.shape[axis] for axis in axes) if sums else 0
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


def reduction_inference(kinds: str, *, needs_elements: bool = False) -> Callable[..., Spec]:
    """Return the shape inference of a reduction over these kinds of dtype."""

    def rule(x: Spec, *, axes: Integers) -> Spec:
        check_axes(axes, x.shape)
        if needs_elements and not builtins.all(x.shape[axis] for axis in axes):
            raise ShapeError(f"the shape {x.shape} has no elements along the axes {axes}")
        kept = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return Spec(kept, op.check_kinds(kinds, x))

    return rule


def keep_dims(apply_reduction: Tensor, shape: Shape, axes: Integers) -> Tensor:
    """Reinsert the reduced axes with size 1."""
    return apply_reduction.reshape([1 if axis in axes else size for axis, size in enumerate(shape)])


def apply_reduction(record: op.Op, x: Tensor, axis: Axes, keepdims: bool, **attrs: Any) -> Tensor:
    """Apply a reduction op with the `axis` and `keepdims` arguments of the public functions."""
    axes = tuple(sorted(as_axes(axis, x.shape, record.name)))
    result = record.apply(x, axes=axes, **attrs)
    return keep_dims(result, x.shape, axes) if keepdims else result


def to_accumulator(x: ArrayLike, dtype: Any) -> Tensor:
    """Convert `x` to `dtype`. By default, widen only bools and narrow integers, to 32 bits."""
    x = as_tensor(x)
    if dtype is None and kind(x.dtype) in "bui" and x.dtype.itemsize < 4:
        dtype = uint32 if kind(x.dtype) == "u" else int32
    return x if dtype is None else x.astype(dtype)


def _accumulate(
    record: op.Op, check: Check, x: ArrayLike, axis: Axes, dtype: Any, keepdims: bool
) -> Tensor:
    """Apply `sum` or `prod`. Integer overflow is checked unless the caller chose a `dtype`."""
    x = as_tensor(x)
    axes = tuple(sorted(as_axes(axis, x.shape, record.name)))
    total = record.apply(to_accumulator(x, dtype), axes=axes)
    if dtype is None:
        check_reduction(check, record.name, x, total, axes)
    return keep_dims(total, x.shape, axes) if keepdims else total


def reference_accumulator(dtype: DType) -> DType:
    """Return the dtype in which the NumPy references accumulate."""
    return {"f": float64, "c": complex128}.get(kind(dtype), dtype)


def sum_reference(x: np.ndarray, *, axes: Integers) -> Any:
    return np.sum(x, axes, reference_accumulator(x.dtype))


_sum = op.Op(
    "sum",
    reduction_inference("uifc"),
    sum_reference,
    Reduction(operator.add, lambda _: 0),
    reduction_samples(sums=True),
    "uifc",
)


@_sum.function
@casts_to_float32
def sum(x: ArrayLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Return the sum of the elements over the given axes.

    Args:
        x: The tensor to reduce.
        axis: An axis or several, by default all of them.
        dtype: The dtype to convert to before summing. By default, bools and integers narrower than
            32 bits are summed in 32 bits. If it is given, integer overflow wraps.
        keepdims: Keep the reduced axes, with size 1.

    Raises:
        DTypeError: An integer sum overflows and no `dtype` was given. The engine's next read raises
            it. The check needs no 64-bit dtype.

    Example:
        >>> pt.sum([[1, 2], [3, 4]], axis=0).tolist()
        [4, 6]
    """
    return _accumulate(_sum, check_sum, x, axis, dtype, keepdims)


@_sum.gradient
def _sum_vjp(grad: Tensor, x: Tensor, *, axes: Integers) -> Tensor:
    return broadcast_to(keep_dims(grad, x.shape, axes), x.shape)


def _extreme(name: str, reference: Callable[..., Any], combine: Callable, bound: int) -> op.Op:
    """Define `max` or `min`. Its identity is the end of `value_range` that `bound` selects."""
    return op.Op(
        name,
        reduction_inference("uif", needs_elements=True),
        lambda x, *, axes: reference(x, axes),
        Reduction(combine, lambda dtype: value_range(dtype)[bound]),
        reduction_samples(sums=False),
        "uif",
    )


_max = _extreme("max", np.max, k.maximum, 0)
_min = _extreme("min", np.min, k.minimum, 1)


@_max.function
def max(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the largest element over the given axes, or NaN if any element is NaN.

    `axis` and `keepdims` are as for `sum`. Tied elements share the gradient equally.
    """
    return apply_reduction(_max, as_tensor(x), axis, keepdims)


@_min.function
def min(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the smallest element over the given axes, or NaN if any element is NaN.

    `axis` and `keepdims` are as for `sum`. Tied elements share the gradient equally.
    """
    return apply_reduction(_min, as_tensor(x), axis, keepdims)


@_max.gradient
@_min.gradient
def _max_and_min_vjp(grad: Tensor, x: Tensor, *, axes: Integers, result: Tensor) -> Tensor:
    is_extreme = x == keep_dims(result, x.shape, axes)
    return where(is_extreme, keep_dims(upcast_half(grad) / sum(is_extreme, axes), x.shape, axes), 0)


def _prod_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in reduction_samples(sums=True)(rng, dtype):
        yield replace(
            sample, operands=(stable_factors(sample.operands[0]),), terms=2 * sample.terms
        )
    zeros = np.array([[2, 0, 3], [0, 5, 0], [1, 2, 3]], dtype)
    yield op.Sample("zeros", (zeros,), {"axes": (1,)}, smooth=True)


def stable_factors(x: np.ndarray) -> np.ndarray:
    """Adjust sample data so that a long product of it neither underflows nor overflows."""
    if kind(x.dtype) in "ui":
        return x | 1
    return np.where(np.isfinite(x), np.sign(x) * (1 + (abs(x) - 0.8) / 256), x).astype(x.dtype)


_prod = op.Op(
    "prod",
    reduction_inference("uifc"),
    lambda x, *, axes: np.prod(x, axes, reference_accumulator(x.dtype)),
    Reduction(operator.mul, lambda _: 1),
    _prod_samples,
    "uifc",
)


@_prod.function
@casts_to_float32
def prod(
    x: ArrayLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    """Return the product of the elements over the given axes.

    The arguments are those of `sum`, and integer overflow is likewise an error unless `dtype` is
    given.
    """
    return _accumulate(_prod, check_prod, x, axis, dtype, keepdims)


def _product_of_others(x: Tensor, axes: Integers) -> Tensor:
    """Multiply prefix and suffix products, which unlike a division is differentiable at zero."""
    xp, last = x.__array_namespace__(), range(-len(axes), 0)
    moved = xp.moveaxis(x, axes, last)
    rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[a] for a in axes))
    before, after = (
        xp.cumulative_prod(y, axis=-1, include_initial=True)[..., :-1]
        for y in (rows, rows[..., ::-1])
    )
    return xp.moveaxis((before * after[..., ::-1]).reshape(moved.shape), last, axes)


@_prod.gradient
def _prod_vjp(grad: Tensor, x: Tensor, *, axes: Integers) -> Tensor:
    """Multiply by the product of the other elements, taking care not to divide by a zero."""
    if grad_enabled.get():
        return keep_dims(grad, x.shape, axes) * _product_of_others(upcast_half(x), axes)
    zero = x == 0
    rest = where(zero, 1, upcast_half(x))
    others = prod(rest, axes, keepdims=True) / rest
    return where(sum(zero, axes, keepdims=True) == zero, keep_dims(grad, x.shape, axes) * others, 0)


def _logical_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in reduction_samples(sums=True)(rng, dtype):
        rare = rng.random(sample.operands[0].shape) * sample.terms < 0.7
        yield op.Sample(f"{sample.name}-few", (rare,), sample.attrs)
        yield op.Sample(f"{sample.name}-most", (~rare,), sample.attrs)


def _logical(name: str, combine: Callable, identity: bool) -> op.Op:
    def reference(x: np.ndarray, *, axes: Integers) -> Any:
        return getattr(np, name)(x, axes)

    lowering = Reduction(combine, lambda _: identity)
    return op.Op(name, reduction_inference("b"), reference, lowering, _logical_samples, "b")


_any, _all = _logical("any", operator.or_, False), _logical("all", operator.and_, True)


@_any.function
def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether any element over the given axes is nonzero."""
    return apply_reduction(_any, as_tensor(x).astype(bool_), axis, keepdims)


@_all.function
def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether every element over the given axes is nonzero."""
    return apply_reduction(_all, as_tensor(x).astype(bool_), axis, keepdims)


def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the number of nonzero elements over the given axes, as int32."""
    return sum(as_tensor(x).astype(bool_), axis, keepdims=keepdims)
