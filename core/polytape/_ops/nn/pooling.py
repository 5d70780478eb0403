"""Max, average and adaptive pooling."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, int32, widened
from polytape._base.errors import ArgumentError, ShapeError
from polytape._base.symbolic.bounds import always_at_most, always_less, identical
from polytape._base.symbolic.sizes import is_static
from polytape._ops.arguments import (
    Integers,
    as_integer,
    as_integers,
    check_integers,
    check_shape,
    check_type,
)
from polytape._ops.elementwise.arithmetic import value_range
from polytape._ops.elementwise.casts import in_float32
from polytape._ops.elementwise.comparison import isnan, where
from polytape._ops.indexing.gather import OUT_OF_RANGE, gather, take_along_axis
from polytape._ops.nn.windows import (
    Sizes,
    WindowSpec,
    overlap_add,
    per_axis,
    windows,
    with_batch,
)
from polytape._ops.ranges import iota
from polytape._ops.reduce.averages import averaged
from polytape._ops.shape.views import broadcast_to
from polytape._templates.candidate import ceil_div
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor

_CASES = {
    "padded": ((2, 2, 7, 8), WindowSpec((3, 3), (2, 2), (1, 1), (1, 1), (1, 2))),
    "tiled": ((3, 4, 8), WindowSpec((2, 2), (2, 2), (1, 1), (0, 0), (0, 0))),
    "dilated": ((3, 11), WindowSpec((3,), (1,), (2,), (0,), (0,))),
}


def _pooled_spec(x: Spec, kinds: str, attrs: dict[str, Any]) -> Spec:
    window = WindowSpec(**attrs)
    return Spec((*x.shape[: -window.rank], *window.counts(x.shape)), op.check_kinds(kinds, x))


def _window_axes(window: WindowSpec) -> Integers:
    """Return the axes of the result of `windows` that index within one window."""
    return tuple(range(-2 * window.rank, -window.rank))


def _max_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for name, (shape, window) in _CASES.items():
        yield op.Sample(
            name, (op.random_array(rng, shape, dtype),), window.attrs, smooth=True, exact=True
        )
    shape, window = _CASES["padded"]
    yield op.Sample(
        "special", (rng.choice(op.special_values(dtype), shape),), window.attrs, exact=True
    )


def _max_reference(x: np.ndarray, **attrs: Any) -> np.ndarray:
    window = WindowSpec(**attrs)
    return window.host_windows(x, value_range(x.dtype)[0]).max(_window_axes(window))


@op.composite(
    rule=lambda x, **attrs: _pooled_spec(x, "uif", attrs),
    reference=_max_reference,
    samples=_max_samples,
    kinds="uif",
)
def max_pool(x: Tensor, **attrs: Any) -> Tensor:
    window = WindowSpec(**attrs)
    return windows(x, window, value_range(x.dtype)[0]).max(_window_axes(window))


def _max_indices(x: Tensor, result: Tensor, window: WindowSpec) -> tuple[Tensor, Tensor]:
    """Return the in-channel index of every window element, and of each window's first maximum."""
    plane = x.shape[-window.rank :]
    indices = windows(iota((math.prod(plane),), 0, x).reshape(plane), window, OUT_OF_RANGE)
    elements = windows(x.detach(), window)
    largest = result.detach()[(..., *[None] * window.rank, *[slice(None)] * window.rank)]
    return indices, where((elements == largest) | isnan(elements), indices, OUT_OF_RANGE).min(
        _window_axes(window), keepdims=True
    )


def _infer_gradient(grad: Spec, x: Spec, result: Spec, /, **attrs: Any) -> Spec:
    pooled = _pooled_spec(x, "f", attrs)
    if not grad == result == pooled:
        raise ShapeError(f"pooling {x} gives {pooled}, not {result} with a gradient of {grad}")
    return x


def _gradient_reference(grad: np.ndarray, x: np.ndarray, result: np.ndarray, **attrs: Any) -> Any:
    total, unclaimed = np.zeros(x.shape), np.ones(result.shape, bool)
    for in_windows, in_input in WindowSpec(**attrs).taps(x.shape):
        chosen = (..., *in_windows[-len(attrs["sizes"]) :])
        wins = unclaimed[chosen] & ((x[in_input] == result[chosen]) | np.isnan(x[in_input]))
        total[in_input] += np.where(wins, grad[chosen], 0).astype(total.dtype)
        unclaimed[chosen] &= ~wins
    return total


def _gradient_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in _max_samples(rng, dtype):
        result = _max_reference(*sample.operands, **sample.attrs)
        operands = (op.random_array(rng, result.shape, dtype), *sample.operands, result)
        yield op.Sample(sample.name, operands, sample.attrs, math.prod(sample.attrs["sizes"]))


@op.composite(rule=_infer_gradient, reference=_gradient_reference, samples=_gradient_samples)
def max_pool_gradient(grad: Tensor, x: Tensor, result: Tensor, **attrs: Any) -> Tensor:
    """Each element adds up the gradients of those windows over it whose maximum it is.

    With every window's gradient repeated by the stride, these windows are at fixed offsets from
    the element. So it reads them through a view, and needs neither a table nor a scatter.
    """
    window = WindowSpec(**attrs)
    plane, (indices, first) = x.shape[-window.rank :], _max_indices(x, result, window)
    if max(window.dilations) > 1 or any(map(always_less, plane, window.strides)):
        window_grads = where(indices == first, grad.reshape(first.shape), 0)
        return overlap_add(window_grads, shape=plane, **attrs)
    lead, counts = x.shape[: -window.rank], grad.shape[-window.rank :]
    sizes = tuple(map(ceil_div, window.sizes, window.strides))
    spans = tuple(map(operator.mul, counts, window.strides))
    covering = WindowSpec(
        sizes=sizes,
        strides=(1,) * window.rank,
        dilations=window.strides,
        before=tuple(
            (n - 1) * s - b for n, s, b in zip(sizes, window.strides, window.before, strict=True)
        ),
        after=tuple(n + b - span for n, b, span in zip(plane, window.before, spans, strict=True)),
    )

    def of_covering_windows(values: Tensor, fill: int) -> Tensor:
        values = values.reshape(*lead, *(n for count in counts for n in (count, 1)))
        pairs = zip(counts, window.strides, strict=True)
        repeated = broadcast_to(values, (*lead, *(n for pair in pairs for n in pair)))
        return windows(repeated.reshape(*lead, *spans), covering, fill)

    is_maximum = of_covering_windows(first, -1) == iota((math.prod(plane),), 0, x).reshape(plane)
    terms = where(is_maximum, of_covering_windows(grad, 0), 0)
    return terms.sum(_window_axes(window), dtype=grad.dtype)


@max_pool.gradient
def _max_pool_vjp(grad: Tensor, x: Tensor, *, result: Tensor, **attrs: Any) -> Tensor:
    """As in PyTorch, the first of several tied elements receives the whole gradient."""
    return max_pool_gradient(grad, x.detach(), result.detach(), **attrs)


def _divisors(shape: Shape, window: WindowSpec, counted: Integers) -> np.ndarray:
    """Count the elements of each window that lie in the input or in `counted` of its padding."""
    sizes = np.ones(())
    for n, count, extra, size, stride, dilation, before, _ in zip(
        shape[-window.rank :], window.counts(shape), counted, *window, strict=True
    ):
        starts = np.arange(count) * stride - before
        first, end = (
            np.clip(-((starts - edge) // dilation), 0, size) for edge in (-extra, n + extra)
        )
        sizes = np.multiply.outer(sizes, end - first)
    return sizes


def _infer_average(x: Spec, *, counted: Integers, divisor: int, **attrs: Any) -> Spec:
    spec = _pooled_spec(x, "f", attrs)
    check_type(divisor, int)
    check_integers(counted)
    before = attrs["before"]
    pairs = zip(counted, before, strict=False)
    if len(counted) != len(before) or not all(0 <= n <= most for n, most in pairs):
        raise ShapeError(f"the counted padding {counted} must lie within the padding {before}")
    return spec


def _average_reference(x: np.ndarray, *, counted: Integers, divisor: int, **attrs: Any) -> Any:
    window = WindowSpec(**attrs)
    total = window.host_windows(x.astype(np.float64)).sum(_window_axes(window))
    return total / (divisor or _divisors(x.shape, window, counted))


def _average_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for name, (shape, window) in _CASES.items():
        attrs = {
            "counted": (0, *window.before[1:]),
            "divisor": 5 if name == "dilated" else 0,
            **window.attrs,
        }
        x = op.random_array(rng, shape, dtype)
        yield op.Sample(name, (x,), attrs, math.prod(window.sizes), smooth=True)


def _infer_divisors(*, shape: Shape, dtype: DType, **attrs: Any) -> Spec:
    check_shape(shape)
    check_type(dtype, np.dtype)
    return _infer_average(Spec(shape, dtype), divisor=0, **attrs)


@op.table(
    rule=_infer_divisors,
    cases=[{"shape": (7, 8), "counted": (0, 1), "dtype": None, **_CASES["padded"][1].attrs}],
    kinds="f",
)
def _pooling_divisors(*, shape: Shape, counted: Integers, dtype: DType, **attrs: Any) -> np.ndarray:
    return _divisors(shape, WindowSpec(**attrs), counted)


@op.composite(rule=_infer_average, reference=_average_reference, samples=_average_samples)
def average_pool(x: Tensor, *, counted: Integers, divisor: int, **attrs: Any) -> Tensor:
    """`counted` is how much of the padding counts in the mean. A nonzero `divisor` overrides it."""
    window = WindowSpec(**attrs)
    dtype, ends = widened(x.dtype), (*window.before, *window.after)
    if divisor or all(map(always_at_most, ends, counted * 2)):
        divisors = np.asarray(divisor or math.prod(window.sizes), dtype)
    else:
        plane = x.shape[-window.rank :]
        divisors = _pooling_divisors(shape=plane, counted=counted, dtype=dtype, **attrs)
    if isinstance(divisors, np.ndarray) and (divisors == divisors.flat[0]).all():
        divisors = np.asarray(divisors.flat[0])

    def average(y: Tensor) -> Tensor:
        return windows(y, window).sum(_window_axes(window)) / divisors

    return averaged(average, x, math.prod(window.sizes)).astype(x.dtype)


def _pooling_window(
    name: str,
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> WindowSpec:
    plane = with_batch(x, rank, name).shape[2:]
    strides = () if stride is None else as_integers(stride, f"{name}: the stride")
    window = WindowSpec.of(name, rank, size, strides or size, padding, dilation)
    if any(2 * pad > size for pad, size in zip(window.before, window.sizes, strict=True)):
        raise ArgumentError(
            f"{name}: the padding {padding} is more than half of the kernel, {size}"
        )
    if not ceil_mode:
        return window
    # Add a partial window for the remaining elements, unless it would start in the end padding.
    after = []
    for n, pad, extent, step in zip(
        plane, window.before, window.extents, window.strides, strict=True
    ):
        last = ceil_div(n + 2 * pad - extent, step) * step
        always_starts = extent - pad >= step  # This spares a dynamic size the guard.
        is_added = last >= 0 and (always_starts or last < n + pad)
        after.append(last + extent - n - pad if is_added else pad)
    return window._replace(after=tuple(after))


def _max_pool(
    x: Tensor, window: WindowSpec, return_indices: bool
) -> Tensor | tuple[Tensor, Tensor]:
    y = max_pool(x, **window.attrs)
    return (y, _max_indices(x, y, window)[1].reshape(y.shape)) if return_indices else y


def max_pool1d(
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the maximum of each window of an `(N, C, L)` or `(C, L)` tensor. See `max_pool2d`."""
    x = as_tensor(input)
    window = _pooling_window("max_pool1d", 1, x, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(x, window, return_indices)


def max_pool2d(
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the maximum of each window.

    Args:
        input: A tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size: The size of a window: one integer, or one for each spatial axis.
        stride: The distance between windows, by default `kernel_size`.
        padding: The padding on each side, at most half of `kernel_size`.
        dilation: The distance between the elements of a window.
        ceil_mode: Round the size of the result up, which keeps a partial last window.
        return_indices: Also return the int32 index of each maximum in its flattened channel.

    Example:
        >>> nn.functional.max_pool2d(pt.arange(16).reshape(1, 4, 4), 2).tolist()
        [[[5, 7], [13, 15]]]
    """
    x = as_tensor(input)
    window = _pooling_window("max_pool2d", 2, x, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(x, window, return_indices)


def _avg_pool(
    name: str, x: Tensor, window: WindowSpec, count_include_pad: bool, divisor_override: int | None
) -> Tensor:
    if divisor_override == 0:
        raise ArgumentError(f"{name}: divisor_override cannot be 0")
    counted = window.before if count_include_pad else (0,) * window.rank
    divisor = as_integer(divisor_override or 0, f"{name}: divisor_override")
    return average_pool(x, counted=counted, divisor=divisor, **window.attrs)


def avg_pool1d(
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Return the mean of each window of an `(N, C, L)` or `(C, L)` tensor. See `avg_pool2d`."""
    x = as_tensor(input)
    window = _pooling_window("avg_pool1d", 1, x, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool("avg_pool1d", x, window, count_include_pad, divisor_override)


def avg_pool2d(
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Return the mean of each window.

    Args:
        input: A floating-point tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size: The size of a window: one integer, or one for each spatial axis.
        stride: The distance between windows, by default `kernel_size`.
        padding: The number of zeros on each side, at most half of `kernel_size`.
        ceil_mode: Round the size of the result up, which keeps a partial last window.
        count_include_pad: Whether the padding counts in the mean's divisor.
        divisor_override: A divisor to use instead of the number of elements.
    """
    x = as_tensor(input)
    window = _pooling_window("avg_pool2d", 2, x, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool("avg_pool2d", x, window, count_include_pad, divisor_override)


def _bins(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and ends of `count` nearly equal bins of an axis, rounded outward."""
    edges = np.arange(count + 1) * size
    return edges[:-1] // count, -(-edges[1:] // count)


def _infer_adaptive(x: Spec, *, shape: Shape, largest: bool) -> Spec:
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


def _longest_bin(size: int, count: int) -> int:
    if not is_static((size, count)):
        return ceil_div(size, count) + 1
    starts, ends = _bins(size, count)
    return int((ends - starts).max())


def _infer_bins(*, size: int, count: int, length: int) -> Spec:
    check_shape((size - 1, count - 1, length))
    return Spec((length, count), int32)


@op.table(rule=_infer_bins, cases=[{"size": 11, "count": 4, "length": 4}])
def _bin_indices(*, size: int, count: int, length: int) -> np.ndarray:
    """The indices in each bin. Past its end comes the last one again, with its bits inverted."""
    starts, ends = _bins(size, count)
    indices = starts + np.arange(length)[:, None]
    return np.where(indices < ends, indices, ~(ends - 1))


def _bin_means(axis: int, counts: np.ndarray, terms: Tensor) -> Tensor:
    return terms.sum(axis) / counts


@op.composite(rule=_infer_adaptive, reference=_adaptive_reference, samples=_adaptive_samples)
@in_float32
def adaptive_pool(x: Tensor, *, shape: Shape, largest: bool) -> Tensor:
    """Pool equal bins directly. Unequal ones are pooled one axis at a time, from the last."""
    plane, rank = x.shape[-len(shape) :], len(shape)
    if all(identical(size % count, 0) for size, count in zip(plane, shape, strict=True)):
        sizes = tuple(map(operator.floordiv, plane, shape))
        window = WindowSpec.unpadded(sizes, sizes, (1,) * rank)
        if largest:
            return max_pool(x, **window.attrs)
        bins = x.reshape(
            *x.shape[:-rank], *(n for pair in zip(shape, sizes, strict=True) for n in pair)
        )
        return bins.mean(range(1 - 2 * rank, 0, 2))
    for axis, count in zip(range(x.ndim - 1, -1, -1), shape[::-1], strict=False):
        length = _longest_bin(x.shape[axis], count)
        indices = _bin_indices(size=x.shape[axis], count=count, length=length)
        bins = gather.apply(x, indices ^ (indices >> 31), axis=axis)
        trailing = [1] * (x.ndim - 1 - axis)
        if largest:
            picked = bins.argmax(axis, keepdims=True)
            x = take_along_axis(bins, picked, axis=axis, mode="fill").squeeze(axis)
        else:
            terms = where((indices >= 0).reshape(*indices.shape, *trailing), bins, 0)
            counts = (indices >= 0).astype(x.dtype).sum(0).reshape(count, *trailing)
            x = averaged(partial(_bin_means, axis, counts), terms, length)
    return x


def _adaptive_pool(rank: int, input: ArrayLike, sizes: Any, *, largest: bool) -> Tensor:
    x, name = as_tensor(input), f"adaptive_{'max' if largest else 'avg'}_pool{rank}d"
    plane = with_batch(x, rank, name).shape[2:]
    if isinstance(sizes, Sequence) and len(sizes) == rank:
        sizes = [old if new is None else new for old, new in zip(plane, sizes, strict=True)]
    shape = per_axis(sizes, rank, f"{name}: output_size", 1)
    return adaptive_pool(x, shape=shape, largest=largest)


def adaptive_avg_pool1d(input: ArrayLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Average an `(N, C, L)` or `(C, L)` tensor over `output_size` nearly equal windows."""
    return _adaptive_pool(1, input, output_size, largest=False)


def adaptive_avg_pool2d(input: ArrayLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Average over nearly equal windows, so that the result has the given spatial size.

    Args:
        input: A floating-point tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        output_size: One size, or one for each spatial axis. None keeps the size of an axis.
    """
    return _adaptive_pool(2, input, output_size, largest=False)


def adaptive_max_pool1d(input: ArrayLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Return the maximum of each window of `adaptive_avg_pool1d`, without indices."""
    return _adaptive_pool(1, input, output_size, largest=True)


def adaptive_max_pool2d(input: ArrayLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Return the maximum of each window of `adaptive_avg_pool2d`, without indices."""
    return _adaptive_pool(2, input, output_size, largest=True)
