"""Sliding windows (im2col) and their adjoint (col2im), the basis of convolution and pooling."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from polytape import op
from polytape._base.dtypes import Shape, Spec, int32
from polytape._base.errors import ArgumentError, ShapeError
from polytape._ops.arguments import Integers, as_integers, check_integers, check_shape
from polytape._ops.elementwise.casts import in_float32
from polytape._ops.elementwise.comparison import where
from polytape._ops.indexing.gather import gather
from polytape._ops.overflow import with_overflow_check
from polytape._ops.reduce.reductions import reference_accumulator
from polytape._ops.shape.slicing import pad_constant
from polytape._ops.shape.views import moveaxis, permute_dims, view_samples
from polytape._templates.candidate import ceil_div
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Index

Sizes = int | Sequence[int]
MAX_PLANE = 2**31 - 1  # Indices within one padded channel are int32.


class WindowSpec(NamedTuple):
    """The geometry of sliding windows, with one number per spatial axis in each field.

    `before` and `after` are the padding. Ops take the fields as attributes.
    """

    sizes: Integers
    strides: Integers
    dilations: Integers
    before: Integers
    after: Integers

    @staticmethod
    def of(
        name: str, rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
    ) -> WindowSpec:
        """Build one from PyTorch's arguments, for the function `name`."""
        given = {"the kernel size": size, "the stride": stride, "the dilation": dilation}
        sizes, strides, dilations = (
            per_axis(x, rank, f"{name}: {what}", 1) for what, x in given.items()
        )
        pads = per_axis(padding, rank, f"{name}: the padding", 0)
        return WindowSpec(sizes, strides, dilations, pads, pads)

    @staticmethod
    def unpadded(sizes: Integers, strides: Integers, dilations: Integers) -> WindowSpec:
        return WindowSpec(sizes, strides, dilations, (0,) * len(sizes), (0,) * len(sizes))

    @property
    def attrs(self) -> dict[str, Any]:
        return self._asdict()

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def extents(self) -> Integers:
        """The distance that a dilated window spans along each axis."""
        return tuple((n - 1) * d + 1 for n, d in zip(self.sizes, self.dilations, strict=True))

    @property
    def widths(self) -> list[tuple[int, int]]:
        return list(zip(self.before, self.after, strict=True))

    def same(self) -> WindowSpec:
        """Return a copy with "same" padding, which keeps the input's size at a stride of 1."""
        before, after = (tuple((e - odd) // 2 for e in self.extents) for odd in (1, 0))
        return self._replace(before=before, after=after)

    def counts(self, shape: Shape) -> Integers:
        """Validate the geometry, and return the number of windows along each spatial axis."""
        check_integers(*self)
        if {len(field) for field in self} != {self.rank} or not 0 < self.rank <= min(len(shape), 3):
            raise ShapeError(f"{self} does not fit the last axes of {shape}")
        if any(n < 1 for n in (*self.sizes, *self.strides, *self.dilations)) or any(
            n < 0 for n in self.before
        ):
            raise ShapeError(
                f"{self} has a size, stride or dilation below 1, or negative padding before"
            )
        spans = tuple(a + n + b for n, (a, b) in zip(shape[-self.rank :], self.widths, strict=True))
        if any(span < extent for span, extent in zip(spans, self.extents, strict=True)):
            raise ShapeError(f"a window of {self.extents} is larger than the padded input, {spans}")
        if any(
            n > MAX_PLANE for n in (math.prod(spans), *self.strides, *self.dilations, *self.before)
        ):
            raise ShapeError(f"{self} over {shape} reaches across 2**31 elements or more")
        return tuple(
            (n - e) // s + 1 for n, e, s in zip(spans, self.extents, self.strides, strict=True)
        )

    def taps(self, shape: Shape) -> Iterator[tuple[Any, Any]]:
        """Yield a pair of NumPy indices for each offset within a window, for the references.

        The first indexes the result of `windows`, and the second an input of this `shape`. Both
        skip the windows in which that offset falls on padding.
        """
        counts, axes = self.counts(shape), []
        for n, count, size, stride, dilation, before, _ in zip(
            shape[-self.rank :], counts, *self, strict=True
        ):
            entries = []
            for tap in range(size):
                start = tap * dilation - before
                first, end = (
                    max(ceil_div(-start, stride), 0),
                    min(ceil_div(n - start, stride), count),
                )
                if first < end:
                    elements = slice(start + first * stride, start + (end - 1) * stride + 1, stride)
                    entries.append((tap, slice(first, end), elements))
            axes.append(entries)
        for each in itertools.product(*axes):
            taps, chosen, indices = zip(*each, strict=True)
            yield (..., *taps, *chosen), (..., *indices)

    def host_windows(self, x: np.ndarray, fill: Any = 0) -> np.ndarray:
        """Compute `windows` in NumPy, for the references."""
        entries = np.full(
            (*x.shape[: -self.rank], *self.sizes, *self.counts(x.shape)), fill, x.dtype
        )
        for in_windows, in_input in self.taps(x.shape):
            entries[in_windows] = x[in_input]
        return entries


def per_axis(given: Sizes, rank: int, what: str, least: int) -> Integers:
    """Convert one integer, or one for each spatial axis, to a tuple of `rank` integers."""
    numbers = as_integers(given, what)
    if len(numbers) not in (1, rank) or any(number < least for number in numbers):
        raise ArgumentError(
            f"{what} must be one integer or {rank}, each at least {least}, not {given!r}"
        )
    return numbers * (rank // len(numbers))


def with_batch(x: Tensor, rank: int, name: str) -> Tensor:
    """Return `x` as (N, C, ...), adding a batch axis to an unbatched input."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"{name}: the input must have {rank + 1} or {rank + 2} axes, but its shape is {x.shape}"
        )
    return x if x.ndim == rank + 2 else x[None]


def _infer_slide(x: Spec, *, sizes: Integers, strides: Integers, dilations: Integers) -> Spec:
    counts = WindowSpec.unpadded(sizes, strides, dilations).counts(x.shape)
    return Spec((*x.shape[: -len(sizes)], *sizes, *counts), x.dtype)


@op.index_map(
    rule=_infer_slide,
    reference=lambda x, **window: WindowSpec.unpadded(**window).host_windows(x),
    samples=view_samples(
        ((2, 7, 9), {"sizes": (2, 3), "strides": (2, 1), "dilations": (1, 3)}),
        ((12,), {"sizes": (4,), "strides": (4,), "dilations": (1,)}),
    ),
)
def _slide(
    index: list[Index], operand: Shape, *, sizes: Integers, strides: Integers, dilations: Integers
) -> list[Index]:
    lead, rank = len(operand) - len(sizes), len(sizes)
    axes = zip(index[lead:-rank], dilations, index[-rank:], strides, strict=True)
    return [*index[:lead], *(tap * d + window * s for tap, d, window, s in axes)]


def windows(x: Tensor, window: WindowSpec, fill: Any = 0) -> Tensor:
    """Return the im2col view: (..., H, W) becomes (..., kh, kw, H_out, W_out), for any rank."""
    padded = pad_constant(x, window.widths, fill)
    return _slide.apply(
        padded, sizes=window.sizes, strides=window.strides, dilations=window.dilations
    )


def pixel_windows(x: Tensor, window: WindowSpec) -> Tensor:
    """Return the channels-last im2col view: (N, H, W, C) becomes (N, H_out, W_out, kh, kw, C)."""
    rank, padded = window.rank, pad_constant(x, [*window.widths, (0, 0)])
    if max(*window.sizes, *window.strides) == 1:
        return padded.reshape(*padded.shape[:-1], *window.sizes, x.shape[-1])
    slid = windows(moveaxis(padded, -1, 1), WindowSpec.unpadded(*window[:3]))
    return permute_dims(slid, (0, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank), 1))


@_slide.gradient
def _slide_vjp(grad: Tensor, x: Tensor, **attrs: Any) -> Tensor:
    return overlap_add(
        grad, shape=x.shape[-len(attrs["sizes"]) :], **WindowSpec.unpadded(**attrs).attrs
    )


def _infer_overlap(x: Spec, *, shape: Shape, **attrs: Any) -> Spec:
    check_shape(shape)
    window = WindowSpec(**attrs)
    expected = (*window.sizes, *window.counts(shape))
    if len(shape) != window.rank or x.shape[-len(expected) :] != expected:
        raise ShapeError(f"the windows over {shape} are (..., {expected}), not {x.shape}")
    return Spec((*x.shape[: -len(expected)], *shape), op.check_kinds("uifc", x))


def overlap_reference(x: np.ndarray, *, shape: Shape, **attrs: Any) -> np.ndarray:
    window = WindowSpec(**attrs)
    total = np.zeros((*x.shape[: -2 * window.rank], *shape), reference_accumulator(x.dtype))
    for in_windows, in_input in window.taps(shape):
        total[in_input] += x[in_windows].astype(total.dtype)
    return total


def _overlap_samples(rng: np.random.Generator, dtype: Any) -> Any:
    cases = {
        "overlapping": ((7, 8), WindowSpec((3, 2), (2, 1), (1, 3), (1, 0), (1, 2))),
        "tiled": ((7, 8), WindowSpec((2, 3), (2, 3), (1, 1), (0, 1), (0, 1))),
        "gaps": ((11,), WindowSpec((2,), (3,), (1,), (0,), (0,))),
    }
    for name, (shape, window) in cases.items():
        x = op.random_array(rng, (2, *window.sizes, *window.counts(shape)), dtype)
        yield op.Sample(
            name, (x,), {"shape": shape, **window.attrs}, math.prod(window.sizes), smooth=True
        )


def _infer_entries(*, size: int, count: int, window: Integers, strides: Integers) -> Spec:
    check_shape((size, count, *strides))
    check_integers(window)
    taps, stride, dilation, _ = window
    if len(strides) != 2 or not 0 < taps <= MAX_PLANE or min(stride, dilation) < 1:
        raise ShapeError(f"{window} and {strides} describe no windows")
    return Spec((ceil_div(taps, stride // math.gcd(stride, dilation)), size), int32)


@op.table(
    rule=_infer_entries, cases=[{"size": 9, "count": 5, "window": (3, 2, 1, 1), "strides": (5, 1)}]
)
def _overlap_entries(*, size: int, count: int, window: Integers, strides: Integers) -> np.ndarray:
    """For each position on an axis, the entries of the windows that hold it, then negative ones."""
    (length, stride, dilation, before), taps = window, np.arange(window[0])[:, None]
    number, remainder = divmod(np.arange(size) + before - taps * dilation, stride)
    valid = (remainder == 0) & (number >= 0) & (number < count)
    entries = np.where(valid, taps * strides[0] + number * strides[1], -(2**29))
    return np.sort(entries, 0)[::-1][: ceil_div(length, stride // math.gcd(stride, dilation))]


@op.composite(rule=_infer_overlap, reference=overlap_reference, samples=_overlap_samples)
@in_float32
def overlap_add(x: Tensor, *, shape: Shape, **attrs: Any) -> Tensor:
    """Add each element of `windows` back to its position in the input (col2im).

    Each result element gathers its terms through a small table for each axis, so no scatter is
    needed.
    """
    window = WindowSpec(**attrs)
    rank, lead, counts = window.rank, x.shape[: -2 * window.rank], window.counts(shape)
    if window.strides == window.sizes and max(window.dilations) == 1:  # Nothing overlaps.
        pairs = (len(lead) + a + shift for a in range(rank) for shift in (rank, 0))
        spans = list(map(operator.mul, counts, window.sizes))
        merged = permute_dims(x, (*range(len(lead)), *pairs)).reshape(*lead, *spans)
        ends = zip(window.before, shape, spans, strict=True)
        if all(before < span for before, span in zip(window.before, spans, strict=True)):
            return pad_constant(
                merged, [(-before, size + before - span) for before, size, span in ends]
            )
    block = (*window.sizes, *counts)
    if math.prod(block) >= 2**29:
        raise ShapeError(f"overlap_add: the windows of one channel, {block}, are too many")
    indices: Any = 0
    for axis, size in enumerate(shape):
        entries = _overlap_entries(
            size=size,
            count=counts[axis],
            window=tuple(field[axis] for field in window[:4]),
            strides=(math.prod(block[axis + 1 :]), math.prod(counts[axis + 1 :])),
        )
        if isinstance(entries, np.ndarray):  # Keep only as many rows as any column needs.
            entries = entries[: (entries >= 0).sum(0).max(initial=1)]
        split_shape = [1] * (2 * rank)
        split_shape[axis], split_shape[rank + axis] = entries.shape
        indices = as_tensor(entries.reshape(split_shape)) + indices
    terms = gather.apply(x.reshape(*lead, math.prod(block)), indices, axis=len(lead))
    return where(indices >= 0, terms, 0).sum(range(len(lead), len(lead) + rank), dtype=x.dtype)


@overlap_add.gradient
def _overlap_add_vjp(grad: Tensor, x: Tensor, *, shape: Shape, **attrs: Any) -> Tensor:
    return windows(grad, WindowSpec(**attrs))


def unfold(
    input: ArrayLike, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Extract the sliding windows of an image as columns (im2col).

    The arguments describe the windows as for `conv2d`.

    Returns:
        For an `(N, C, H, W)` input with `L` windows, a tensor of shape `(N, C * kh * kw, L)`.
    """
    x, window = as_tensor(input), WindowSpec.of("unfold", 2, kernel_size, stride, padding, dilation)
    channels, count = with_batch(x, 2, "unfold").shape[1], math.prod(window.counts(x.shape))
    return windows(x, window).reshape(*x.shape[:-3], channels * math.prod(window.sizes), count)


def fold(
    input: ArrayLike,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """Sum columns back into an image of `output_size` (col2im). This is the adjoint of `unfold`.

    Returns:
        For an `(N, C * kh * kw, L)` input, a tensor of shape `(N, C, *output_size)`.
    """
    x, window = as_tensor(input), WindowSpec.of("fold", 2, kernel_size, stride, padding, dilation)
    shape = per_axis(output_size, 2, "fold: output_size", 1)
    counts, area = window.counts(shape), math.prod(window.sizes)
    _, rows, columns = with_batch(x, 1, "fold").shape
    if rows % area or columns != math.prod(counts):
        raise ShapeError(f"fold: needs (N, C * {area}, {math.prod(counts)}), not {x.shape}")
    columns_by_window = x.reshape(*x.shape[:-2], rows // area, *window.sizes, *counts)
    return with_overflow_check(
        "fold", area, lambda x: overlap_add(x, shape=shape, **window.attrs), columns_by_window
    )
