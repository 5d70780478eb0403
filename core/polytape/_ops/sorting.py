"""Sorting, and searching what is sorted. NaN comes after every number."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, bool_, int32, kind, widened
from polytape._base.errors import ShapeError
from polytape._device import Limits
from polytape._ops.arguments import as_axis, as_integer, check_axes, check_choice, check_type
from polytape._ops.creation import zeros_like
from polytape._ops.gather import gather, take, take_along_axis
from polytape._ops.logic import isnan, where
from polytape._ops.slices import narrowed
from polytape._tape.graph import Graph
from polytape._templates.sort import sort_candidates
from polytape._tensor.dispatch import as_tensor, promoted, together
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Candidate


def _check_length(length: int) -> None:
    if length >= 2**31:
        raise ShapeError(f"positions are int32, and cannot count an axis of {length}")


def _sort_rule(x: Spec, *, axis: int, descending: bool) -> Spec:
    check_axes((axis,), x.shape)
    check_type(descending, bool)
    _check_length(x.shape[axis])
    return Spec(x.shape, op.check_kinds("buif", x))


def _order(x: np.ndarray, *, axis: int, descending: bool) -> np.ndarray:
    x = x.astype(widened(x.dtype))
    if not descending:
        return np.argsort(x, axis, stable=True)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)


def _order_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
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


@op.template(
    rule=lambda x, **attrs: Spec(_sort_rule(x, **attrs).shape, int32),
    reference=_order,
    samples=_order_samples,
    kinds="buif",
    reads=(32,),
)
def _argsort(body: Graph, limits: Limits) -> list[Candidate]:
    return sort_candidates(body, limits)


@_argsort.function
def argsort(
    x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that would sort `x`, as int32. Equal elements always keep their order."""
    x = as_tensor(x)
    return _argsort.apply(x, axis=as_axis(axis, x.shape, "argsort"), descending=bool(descending))


@op.composite(
    rule=_sort_rule,
    reference=lambda x, **attrs: np.take_along_axis(x, _order(x, **attrs), attrs["axis"]),
    samples=_order_samples,
)
def _sort(x: Tensor, *, axis: int, descending: bool) -> Tensor:
    return take_along_axis(x, argsort(x, axis=axis, descending=descending), axis=axis, mode="fill")


@_sort.function
def sort(
    x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """`x` in order along an axis."""
    x = as_tensor(x)
    return _sort.apply(x, axis=as_axis(axis, x.shape, "sort"), descending=bool(descending))


class TopK(NamedTuple):
    """The elements that `topk` chose, and their positions."""

    values: Tensor
    indices: Tensor


def topk(x: ArrayLike, k: int, /, *, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` largest or smallest elements along an axis, in order, and their positions."""
    x, k = as_tensor(x), as_integer(k, "topk: k", 0)
    axis = as_axis(axis, x.shape, "topk")
    if k > x.shape[axis]:
        raise ShapeError(f"topk: the axis {axis} of {x.shape} does not have {k} elements")
    indices = narrowed(argsort(x, axis=axis, descending=largest), axis, slice(k))
    return TopK(take_along_axis(x, indices, axis=axis, mode="fill"), indices)


def _search_rule(x1: Spec, x2: Spec, *, right: bool) -> Spec:
    check_type(right, bool)
    op.check_kinds("uif", x1, x2)
    if len(x1.shape) != 1:
        raise ShapeError(f"searches a vector, and got {x1.shape}")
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


@op.composite(rule=_search_rule, reference=_search_reference, samples=_search_samples, kinds="uif")
def _searchsorted(x1: Tensor, x2: Tensor, *, right: bool) -> Tensor:
    """A binary search of a fixed number of steps."""

    def precedes(position: Tensor) -> Tensor:
        found = gather.apply(x1, position, axis=0)
        if kind(x1.dtype) != "f":
            return found <= x2 if right else found < x2
        return (found <= x2) | isnan(x2) if right else ~((found >= x2) | isnan(found))

    base, left = zeros_like(x2, dtype=int32), x1.size
    while left > 1:
        middle, left = base + left // 2, left - left // 2
        base = where(precedes(middle), middle, base)
    return base + precedes(base) if left else base


@_searchsorted.function
def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, *, side: str = "left", sorter: ArrayLike | None = None
) -> Tensor:
    """Where each of `x2` would go in the sorted vector `x1`: before its equals, or after them."""
    check_choice(side, ("left", "right"), "searchsorted: the side")
    x1, x2 = together(*promoted(x1, x2, at_least=0))
    return _searchsorted.apply(
        x1 if sorter is None else take(x1, sorter), x2, right=side == "right"
    )


def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is among those of `x2`."""
    x1, x2 = (x.detach() for x in together(*promoted(x1, x2)))
    x2 = x2.reshape(x2.size)
    if not x2.size:
        found = zeros_like(x1, dtype=bool_)
    elif kind(x1.dtype) in "bc":  # These have no order to search by.
        found = (x1[..., None] == x2).any(-1)
    else:
        x2 = sort(x2)
        found = gather.apply(x2, searchsorted(x2, x1), axis=0) == x1
    return ~found if invert else found
