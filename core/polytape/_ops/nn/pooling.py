"""The largest or the mean of each window."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, int32
from polytape._base.errors import ArgumentError, ShapeError
from polytape._ops.arguments import (
    Integers,
    as_integer,
    as_integers,
    check_integers,
    check_shape,
    check_type,
)
from polytape._ops.arithmetic import extremes
from polytape._ops.casts import in_float32
from polytape._ops.gather import NOWHERE, gather, take_along_axis
from polytape._ops.logic import isnan, where
from polytape._ops.nn.windows import (
    Grid,
    Sizes,
    overlap_add,
    per_axis,
    windows,
    with_batch,
)
from polytape._ops.ranges import coordinate
from polytape._templates.candidate import ceil_div
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor

_GRIDS = {
    "padded": ((2, 2, 7, 8), Grid((3, 3), (2, 2), (1, 1), (1, 1), (1, 2))),
    "tiled": ((3, 4, 8), Grid((2, 2), (2, 2), (1, 1), (0, 0), (0, 0))),
    "dilated": ((3, 11), Grid((3,), (1,), (2,), (0,), (0,))),
}


def _rule(x: Spec, kinds: str, attrs: dict[str, Any]) -> Spec:
    grid = Grid(**attrs)
    return Spec((*x.shape[: -grid.rank], *grid.counts(x.shape)), op.check_kinds(kinds, x))


def _taps(grid: Grid) -> Integers:
    """The axes of `windows` that run over one window."""
    return tuple(range(-2 * grid.rank, -grid.rank))


def _max_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for name, (shape, grid) in _GRIDS.items():
        yield op.Sample(
            name, (op.random_array(rng, shape, dtype),), grid.attrs, smooth=True, exact=True
        )
    shape, grid = _GRIDS["padded"]
    yield op.Sample(
        "special", (rng.choice(op.special_values(dtype), shape),), grid.attrs, exact=True
    )


def _max_reference(x: np.ndarray, **attrs: Any) -> np.ndarray:
    grid = Grid(**attrs)
    return grid.host_windows(x, extremes(x.dtype)[0]).max(_taps(grid))


@op.composite(
    rule=lambda x, **attrs: _rule(x, "uif", attrs),
    reference=_max_reference,
    samples=_max_samples,
    kinds="uif",
)
def max_pool(x: Tensor, **attrs: Any) -> Tensor:
    grid = Grid(**attrs)
    return windows(x, grid, extremes(x.dtype)[0]).max(_taps(grid))


def _winners(x: Tensor, result: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """The position in its channel of each element of each window, and of the first largest."""
    plane = x.shape[-grid.rank :]
    places = windows(coordinate((math.prod(plane),), 0, x).reshape(plane), grid, NOWHERE)
    seen = windows(x.detach(), grid)
    largest = result.detach()[(..., *[None] * grid.rank, *[slice(None)] * grid.rank)]
    return places, where((seen == largest) | isnan(seen), places, NOWHERE).min(
        _taps(grid), keepdims=True
    )


@max_pool.gradient
def _(grad: Tensor, x: Tensor, *, result: Tensor, **attrs: Any) -> Tensor:
    """Of tied elements the first gets all, as in PyTorch."""
    places, first = _winners(x, result, Grid(**attrs))
    shares = where(places == first, grad.reshape(first.shape), 0)
    return overlap_add(shares, shape=x.shape[-len(attrs["sizes"]) :], **attrs)


def _divisors(shape: Shape, grid: Grid, counted: Integers) -> np.ndarray:
    """How many of each window's elements are in the input, or in `counted` elements around it."""
    found = np.ones(())
    for n, count, extra, size, stride, dilation, before, _ in zip(
        shape[-grid.rank :], grid.counts(shape), counted, *grid, strict=True
    ):
        starts = np.arange(count) * stride - before
        first, end = (
            np.clip(-((starts - edge) // dilation), 0, size) for edge in (-extra, n + extra)
        )
        found = np.multiply.outer(found, end - first)
    return found


def _average_rule(x: Spec, *, counted: Integers, divisor: int, **attrs: Any) -> Spec:
    spec = _rule(x, "f", attrs)
    check_type(divisor, int)
    check_integers(counted)
    pairs = zip(counted, before := attrs["before"], strict=False)
    if len(counted) != len(before) or not all(0 <= n <= most for n, most in pairs):
        raise ShapeError(f"{counted} is not a part of the padding, {before}")
    return spec


def _average_reference(x: np.ndarray, *, counted: Integers, divisor: int, **attrs: Any) -> Any:
    grid = Grid(**attrs)
    total = grid.host_windows(x.astype(np.float64)).sum(_taps(grid))
    return total / (divisor or _divisors(x.shape, grid, counted))


def _average_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for name, (shape, grid) in _GRIDS.items():
        attrs = {"counted": (0, *grid.before[1:]), "divisor": 5 * (name == "dilated"), **grid.attrs}
        x = op.random_array(rng, shape, dtype)
        yield op.Sample(name, (x,), attrs, math.prod(grid.sizes), smooth=True)


@op.composite(rule=_average_rule, reference=_average_reference, samples=_average_samples)
@in_float32
def average_pool(x: Tensor, *, counted: Integers, divisor: int, **attrs: Any) -> Tensor:
    """`counted` is the part of the padding that counts in the mean. A `divisor` overrides it."""
    grid = Grid(**attrs)
    divisors = np.asarray(divisor or _divisors(x.shape, grid, counted), x.dtype)
    same = (divisors == divisors.flat[0]).all()
    return windows(x, grid).sum(_taps(grid)) / (divisors.flat[0] if same else divisors)


def _grid(
    name: str,
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Grid:
    plane = with_batch(x, rank, name).shape[2:]
    strides = () if stride is None else as_integers(stride, f"{name}: the stride")
    grid = Grid.of(name, rank, size, strides or size, padding, dilation)
    if any(2 * pad > size for pad, size in zip(grid.before, grid.sizes, strict=True)):
        raise ArgumentError(
            f"{name}: the padding {padding} is more than half of the kernel, {size}"
        )
    if not ceil_mode:
        return grid
    # One more window if elements are left over, unless it would begin in the padding at the end.
    after = []
    for n, pad, extent, step in zip(plane, grid.before, grid.extents, grid.strides, strict=True):
        last = ceil_div(n + 2 * pad - extent, step) * step
        after.append(last + extent - n - pad if 0 <= last < n + pad else pad)
    return grid._replace(after=tuple(after))


def _max_pooling(rank: int) -> Callable[..., Any]:
    def function(
        input: ArrayLike,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The largest element of each window, and if asked for, its position in its channel."""
        x = as_tensor(input)
        grid = _grid(function.__name__, rank, x, kernel_size, stride, padding, dilation, ceil_mode)
        y = max_pool(x, **grid.attrs)
        return (y, _winners(x, y, grid)[1].reshape(y.shape)) if return_indices else y

    function.__name__ = function.__qualname__ = f"max_pool{rank}d"
    return function


def _average_pooling(rank: int) -> Callable[..., Tensor]:
    def function(
        input: ArrayLike,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window."""
        x = as_tensor(input)
        grid = _grid(function.__name__, rank, x, kernel_size, stride, padding, 1, ceil_mode)
        if divisor_override == 0:
            raise ArgumentError(f"{function.__name__}: divisor_override cannot be 0")
        counted = grid.before if count_include_pad else (0,) * rank
        divisor = as_integer(divisor_override or 0, f"{function.__name__}: divisor_override")
        return average_pool(x, counted=counted, divisor=divisor, **grid.attrs)

    function.__name__ = function.__qualname__ = f"avg_pool{rank}d"
    return function


max_pool1d, max_pool2d = _max_pooling(1), _max_pooling(2)
avg_pool1d, avg_pool2d = _average_pooling(1), _average_pooling(2)


def _bins(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each of `count` even shares of an axis starts and ends, rounded outwards."""
    edges = np.arange(count + 1) * size
    return edges[:-1] // count, -(-edges[1:] // count)


def _adaptive_rule(x: Spec, *, shape: Shape, largest: bool) -> Spec:
    check_shape(shape)
    check_type(largest, bool)
    if not 0 < len(shape) <= len(x.shape) or 0 in (*shape, *x.shape[-len(shape) :]):
        raise ShapeError(f"cannot pool the last axes of {x.shape} to {shape}")
    return Spec((*x.shape[: -len(shape)], *shape), op.check_kinds("uif" if largest else "f", x))


def _adaptive_reference(x: np.ndarray, *, shape: Shape, largest: bool) -> np.ndarray:
    x, pool = (x, np.max) if largest else (x.astype(np.float64), np.mean)
    for axis, count in enumerate(shape, x.ndim - len(shape)):
        spans = zip(*_bins(x.shape[axis], count), strict=True)
        x = np.stack([pool(np.take(x, range(*span), axis), axis) for span in spans], axis)
    return x


def _adaptive_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for shape, largest in (((3, 4), False), ((3, 4), True), ((1, 5), False), ((9,), True)):
        x, name = op.random_array(rng, (2, 7, 10), dtype), "x".join(map(str, shape))
        attrs = {"shape": shape, "largest": largest}
        yield op.Sample(f"{name}-{'max' if largest else 'mean'}", (x,), attrs, 14, smooth=True)


@op.composite(rule=_adaptive_rule, reference=_adaptive_reference, samples=_adaptive_samples)
@in_float32
def adaptive_pool(x: Tensor, *, shape: Shape, largest: bool) -> Tensor:
    """Where the bins differ in size, an axis at a time, from the last."""
    plane, rank = x.shape[-len(shape) :], len(shape)
    if not any(np.mod(plane, shape)):
        sizes = tuple(np.floor_divide(plane, shape).tolist())
        grid = Grid.unpadded(sizes, sizes, (1,) * rank)
        if largest:
            return max_pool(x, **grid.attrs)
        bins = x.reshape(
            *x.shape[:-rank], *(n for pair in zip(shape, sizes, strict=True) for n in pair)
        )
        return bins.mean(range(1 - 2 * rank, 0, 2))
    for axis, count in zip(range(x.ndim - 1, -1, -1), shape[::-1], strict=False):
        starts, ends = _bins(x.shape[axis], count)
        places = starts + np.arange((ends - starts).max())[:, None]
        bins = gather.apply(x, np.minimum(places, ends - 1).astype(int32), axis=axis)
        trailing = [1] * (x.ndim - 1 - axis)
        if largest:
            found = bins.argmax(axis, keepdims=True)
            x = take_along_axis(bins, found, axis=axis, mode="fill").squeeze(axis)
        else:
            total = where((places < ends).reshape(*places.shape, *trailing), bins, 0).sum(axis)
            x = total / (ends - starts).astype(x.dtype).reshape(-1, *trailing)
    return x


def _adaptive_pooling(rank: int, *, largest: bool) -> Callable[..., Tensor]:
    name = f"adaptive_{'max' if largest else 'avg'}_pool{rank}d"

    def function(input: ArrayLike, output_size: int | Sequence[int | None]) -> Tensor:
        """Pools to this size, by windows that are as even as can be. None keeps an axis."""
        x, sizes = as_tensor(input), output_size
        plane = with_batch(x, rank, name).shape[2:]
        if isinstance(sizes, Sequence) and len(sizes) == rank:
            sizes = [old if new is None else new for old, new in zip(plane, sizes, strict=True)]
        shape = per_axis(sizes, rank, f"{name}: output_size", 1)  # type: ignore[arg-type]
        return adaptive_pool(x, shape=shape, largest=largest)

    function.__name__ = function.__qualname__ = name
    return function


adaptive_avg_pool1d, adaptive_avg_pool2d = (_adaptive_pooling(n, largest=False) for n in (1, 2))
adaptive_max_pool1d, adaptive_max_pool2d = (_adaptive_pooling(n, largest=True) for n in (1, 2))
