"""Sorting and binary search. NaN sorts after every number."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, bool_, float32, int32, kind, widened
from polytape._base.errors import ShapeError
from polytape._base.symbolic.bounds import ceiling
from polytape._base.symbolic.ranges import Range
from polytape._device_spec import DeviceSpec
from polytape._ops.arguments import as_axis, as_integer, check_axes, check_choice, check_type
from polytape._ops.creation import zeros_like
from polytape._ops.elementwise.comparison import isnan, where
from polytape._ops.indexing.gather import gather, take, take_along_axis
from polytape._ops.shape.slicing import slice_ranges
from polytape._tape.graph import Graph
from polytape._templates.sort.select import sort_candidates
from polytape._tensor.dispatch import as_tensor, as_tensors, promoted
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Candidate


def _check_length(length: int) -> None:
    if length >= 2**31:
        raise ShapeError(f"an axis of {length} is too long for int32 indices")


def _infer_sort(x: Spec, *, axis: int, descending: bool) -> Spec:
    check_axes((axis,), x.shape)
    check_type(descending, bool)
    _check_length(x.shape[axis])
    return Spec(x.shape, op.check_kinds("buif", x))


def _argsort_reference(x: np.ndarray, *, axis: int, descending: bool) -> np.ndarray:
    x = x.astype(widened(x.dtype))
    if not descending:
        return np.argsort(x, axis, stable=True)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)


def _sort_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    cases: dict[str, tuple[Shape, int, bool]] = {
        "middle": ((2, 9, 3), 1, True),
        "rows": ((3, 301), 1, False),
        "single": ((4, 1), 1, False),
        "empty": ((2, 0), 1, False),
    }
    for name, (shape, axis, descending) in cases.items():
        x, attrs = op.random_array(rng, shape, dtype), {"axis": axis, "descending": descending}
        yield op.Sample(name, (x,), attrs, smooth=name == "middle", exact=True)
    tied = rng.choice(op.special_values(dtype), 70)
    yield op.Sample("special", (tied,), {"axis": 0, "descending": True}, exact=True)
    if dtype == float32:  # Several tiles in each line, with ties between them.
        x = op.random_array(rng, (5, 8800), dtype).round(2)
        x[:, ::9] = rng.choice(op.special_values(dtype), x[:, ::9].shape)
        yield op.Sample("tiles", (x,), {"axis": 1, "descending": False}, exact=True)


@op.template(
    rule=lambda x, **attrs: Spec(_infer_sort(x, **attrs).shape, int32),
    reference=_argsort_reference,
    samples=_sort_samples,
    kinds="buif",
    reads=(32,),
)
def _argsort(body: Graph, limits: DeviceSpec) -> list[Candidate]:
    return sort_candidates(body, limits, indices=True)


@_argsort.function
def argsort(
    x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return the int32 indices that would sort `x` along an axis.

    The arguments are those of `sort`.

    Example:
        >>> pt.argsort([30, 10, 20]).tolist()
        [1, 2, 0]
    """
    x = as_tensor(x)
    return _argsort.apply(x, axis=as_axis(axis, x.shape, "argsort"), descending=bool(descending))


@op.template(
    rule=_infer_sort,
    reference=lambda x, **attrs: np.take_along_axis(
        x, _argsort_reference(x, **attrs), attrs["axis"]
    ),
    samples=_sort_samples,
    kinds="buif",
    reads=(32,),
)
def _sort(body: Graph, limits: DeviceSpec) -> list[Candidate]:
    return sort_candidates(body, limits, indices=False)


@_sort.gradient
def _sort_vjp(grad: Tensor, x: Tensor, *, axis: int, descending: bool) -> Tensor:
    ranks = argsort(argsort(x, axis=axis, descending=descending), axis=axis)
    return take_along_axis(grad, ranks, axis=axis, mode="fill")


@_sort.function
def sort(
    x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Sort `x` along an axis. NaN counts as larger than every number.

    Args:
        x: The tensor to sort.
        axis: The axis to sort along.
        descending: Put the largest element first.
        stable: Accepted for the array API. The sort is always stable.
    """
    x = as_tensor(x)
    return _sort.apply(x, axis=as_axis(axis, x.shape, "sort"), descending=bool(descending))


class TopK(NamedTuple):
    """The result of `topk`: the selected elements and their indices."""

    values: Tensor
    indices: Tensor


def topk(x: ArrayLike, k: int, /, *, axis: int = -1, largest: bool = True) -> TopK:
    """Return the `k` largest elements along an axis, in order, with their indices.

    It sorts the whole axis.

    Args:
        x: The tensor to select from.
        k: How many elements to select.
        axis: The axis to select along.
        largest: With False, select the smallest elements instead.

    Example:
        >>> values, indices = pt.topk([1, 9, 4], 2)
        >>> values.tolist(), indices.tolist()
        ([9, 4], [1, 2])
    """
    x, k = as_tensor(x), as_integer(k, "topk: k", 0)
    axis = as_axis(axis, x.shape, "topk")
    if k > x.shape[axis]:
        raise ShapeError(f"topk: the axis {axis} of {x.shape} does not have {k} elements")
    first = [Range.whole(k if a == axis else size) for a, size in enumerate(x.shape)]
    indices = slice_ranges(argsort(x, axis=axis, descending=largest), first)
    return TopK(take_along_axis(x, indices, axis=axis, mode="fill"), indices)


def _infer_search(x1: Spec, x2: Spec, *, right: bool) -> Spec:
    check_type(right, bool)
    op.check_kinds("uif", x1, x2)
    if len(x1.shape) != 1:
        raise ShapeError(f"the sorted operand must be a vector, not {x1.shape}")
    _check_length(x1.size)
    return Spec(x2.shape, int32)


def _search_reference(x1: np.ndarray, x2: np.ndarray, *, right: bool) -> Any:
    wide = widened(x1.dtype)
    return np.searchsorted(x1.astype(wide), x2.astype(wide), "right" if right else "left")


def _search_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    special = op.special_values(dtype)
    for size, right in ((21, False), (16, True), (0, False)):
        ordered = np.sort(rng.choice(special, size).astype(widened(dtype))).astype(dtype)
        yield op.Sample(
            f"{size}-{'right' if right else 'left'}", (ordered, special), {"right": right}
        )


@op.composite(rule=_infer_search, reference=_search_reference, samples=_search_samples, kinds="uif")
def _searchsorted(x1: Tensor, x2: Tensor, *, right: bool) -> Tensor:
    """A branchless binary search, unrolled to a fixed number of steps."""

    def precedes(position: Tensor) -> Tensor:
        found = gather.apply(x1, position, axis=0)
        if kind(x1.dtype) != "f":
            return found <= x2 if right else found < x2
        return (found <= x2) | isnan(x2) if right else ~((found >= x2) | isnan(found))

    base, steps = zeros_like(x2, dtype=int32), max(ceiling(x1.size) - 1, 0).bit_length()
    for step in range(steps):
        remaining = -(-x1.size // 2**step)
        middle = base + remaining // 2
        base = where(precedes(middle), middle, base)
    return base + precedes(base) if x1.size else base


@_searchsorted.function
def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, *, side: str = "left", sorter: ArrayLike | None = None
) -> Tensor:
    """Return the int32 indices at which the elements of `x2` would be inserted into `x1`.

    Args:
        x1: A vector in ascending order.
        x2: The values to search for.
        side: `"left"` inserts before equal elements, and `"right"` after them.
        sorter: The indices that sort `x1`, if it is not sorted already.

    Example:
        >>> pt.searchsorted([10, 20, 30], [20, 25]).tolist()
        [1, 2]
    """
    check_choice(side, ("left", "right"), "searchsorted: the side")
    x1, x2 = as_tensors(*promoted(x1, x2, at_least=0))
    return _searchsorted.apply(
        x1 if sorter is None else take(x1, sorter), x2, right=side == "right"
    )


def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Tensor:
    """Return whether each element of `x1` occurs in `x2` or, with `invert`, whether it does not."""
    x1, x2 = (x.detach() for x in as_tensors(*promoted(x1, x2)))
    x2 = x2.reshape(x2.size)
    if not x2.size:
        found = zeros_like(x1, dtype=bool_)
    elif kind(x1.dtype) in "bc":  # The binary search does not support these dtypes.
        found = (x1[..., None] == x2).any(-1)
    else:
        x2 = sort(x2)
        found = gather.apply(x2, searchsorted(x2, x1), axis=0) == x1
    return ~found if invert else found
