"""Sliding windows over a tensor's last axes, on which convolution and pooling stand."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from polytape import op
from polytape._base.dtypes import Shape, Spec, int32
from polytape._base.errors import ArgumentError, ShapeError
from polytape._ops.arguments import Integers, as_integers, check_integers, check_shape
from polytape._ops.casts import in_float32
from polytape._ops.gather import gather
from polytape._ops.logic import where
from polytape._ops.overflow import without_overflow
from polytape._ops.reductions import host_accumulator
from polytape._ops.shapes import permute_dims, view_samples
from polytape._ops.slices import padded
from polytape._templates.candidate import ceil_div
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Index

Sizes = int | Sequence[int]
MAX_PLANE = 2**31 - 1  # Elements of one padded channel, and of a step: int32 counts them.


class Grid(NamedTuple):
    """Where the windows lie, with a number for each axis in each field. Ops take it as `attrs`."""

    sizes: Integers
    strides: Integers
    dilations: Integers
    before: Integers
    after: Integers

    @staticmethod
    def of(
        name: str, rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
    ) -> Grid:
        """From PyTorch's arguments."""
        given = {"the kernel size": size, "the stride": stride, "the dilation": dilation}
        sizes, strides, dilations = (
            per_axis(x, rank, f"{name}: {what}", 1) for what, x in given.items()
        )
        pads = per_axis(padding, rank, f"{name}: the padding", 0)
        return Grid(sizes, strides, dilations, pads, pads)

    @staticmethod
    def unpadded(sizes: Integers, strides: Integers, dilations: Integers) -> Grid:
        return Grid(sizes, strides, dilations, (0,) * len(sizes), (0,) * len(sizes))

    @property
    def attrs(self) -> dict[str, Any]:
        return self._asdict()

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def extents(self) -> Integers:
        return tuple((n - 1) * d + 1 for n, d in zip(self.sizes, self.dilations, strict=True))

    @property
    def widths(self) -> list[tuple[int, int]]:
        return list(zip(self.before, self.after, strict=True))

    def same(self) -> Grid:
        """With the padding that makes as many windows of stride 1 as there are elements."""
        before, after = (tuple((e - odd) // 2 for e in self.extents) for odd in (1, 0))
        return self._replace(before=before, after=after)

    def counts(self, shape: Shape) -> Integers:
        """How many windows there are along each of a shape's last axes. It checks the grid too."""
        check_integers(*self)
        if {len(field) for field in self} != {self.rank} or not 0 < self.rank <= min(len(shape), 3):
            raise ShapeError(f"{self} does not fit the last axes of {shape}")
        if min(*self.sizes, *self.strides, *self.dilations) < 1 or min(self.before) < 0:
            raise ShapeError(f"{self} has a size or a step below 1, or crops at a start")
        spans = tuple(a + n + b for n, (a, b) in zip(shape[-self.rank :], self.widths, strict=True))
        if any(span < extent for span, extent in zip(spans, self.extents, strict=True)):
            raise ShapeError(f"a window of {self.extents} is larger than the padded input, {spans}")
        if max(math.prod(spans), *self.strides, *self.dilations, *self.before) > MAX_PLANE:
            raise ShapeError(f"{self} over {shape} reaches across 2**31 elements or more")
        return tuple(
            (n - e) // s + 1 for n, e, s in zip(spans, self.extents, self.strides, strict=True)
        )

    def taps(self, shape: Shape) -> Iterator[tuple[Any, Any]]:
        """For the references: each place in a window, as an index into `windows` and into `shape`.

        Both leave out the windows that have padding there.
        """
        counts, axes = self.counts(shape), []
        for n, count, size, stride, dilation, before, _ in zip(
            shape[-self.rank :], counts, *self, strict=True
        ):
            found = []
            for tap in range(size):
                start = tap * dilation - before
                first, end = (
                    max(ceil_div(-start, stride), 0),
                    min(ceil_div(n - start, stride), count),
                )
                if first < end:
                    elements = slice(start + first * stride, start + (end - 1) * stride + 1, stride)
                    found.append((tap, slice(first, end), elements))
            axes.append(found)
        for each in itertools.product(*axes):
            taps, chosen, places = zip(*each, strict=True)
            yield (..., *taps, *chosen), (..., *places)

    def host_windows(self, x: np.ndarray, fill: Any = 0) -> np.ndarray:
        """For the references: what `windows` gives."""
        found = np.full((*x.shape[: -self.rank], *self.sizes, *self.counts(x.shape)), fill, x.dtype)
        for in_windows, in_input in self.taps(x.shape):
            found[in_windows] = x[in_input]
        return found


def per_axis(given: Sizes, rank: int, what: str, least: int) -> Integers:
    numbers = as_integers(given, what)
    if len(numbers) not in (1, rank) or min(numbers) < least:
        raise ArgumentError(
            f"{what} is one integer or {rank}, each at least {least}, not {given!r}"
        )
    return numbers * (rank // len(numbers))


def with_batch(x: Tensor, rank: int, name: str) -> Tensor:
    """An input of (N, C, ...), or of (C, ...) with an axis put in front."""
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"{name}: the input must have {rank + 1} or {rank + 2} axes, and is {x.shape}"
        )
    return x if x.ndim == rank + 2 else x[None]


def _slide_rule(x: Spec, *, sizes: Integers, strides: Integers, dilations: Integers) -> Spec:
    counts = Grid.unpadded(sizes, strides, dilations).counts(x.shape)
    return Spec((*x.shape[: -len(sizes)], *sizes, *counts), x.dtype)


@op.index_map(
    rule=_slide_rule,
    reference=lambda x, **grid: Grid.unpadded(**grid).host_windows(x),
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


def windows(x: Tensor, grid: Grid, fill: Any = 0) -> Tensor:
    """(..., H, W) as (..., kh, kw, rows of windows, columns of windows), and so for any rank."""
    wide = padded(x, grid.widths, fill)
    return _slide.apply(wide, sizes=grid.sizes, strides=grid.strides, dilations=grid.dilations)


@_slide.gradient
def _(grad: Tensor, x: Tensor, **attrs: Any) -> Tensor:
    return overlap_add(grad, shape=x.shape[-len(attrs["sizes"]) :], **Grid.unpadded(**attrs).attrs)


def _overlap_rule(x: Spec, *, shape: Shape, **attrs: Any) -> Spec:
    check_shape(shape)
    grid = Grid(**attrs)
    expected = (*grid.sizes, *grid.counts(shape))
    if len(shape) != grid.rank or x.shape[-len(expected) :] != expected:
        raise ShapeError(f"the windows over {shape} are (..., {expected}), not {x.shape}")
    return Spec((*x.shape[: -len(expected)], *shape), op.check_kinds("uifc", x))


def overlap_reference(x: np.ndarray, *, shape: Shape, **attrs: Any) -> np.ndarray:
    grid = Grid(**attrs)
    total = np.zeros((*x.shape[: -2 * grid.rank], *shape), host_accumulator(x.dtype))
    for in_windows, in_input in grid.taps(shape):
        total[in_input] += x[in_windows].astype(total.dtype)
    return total


def _overlap_samples(rng: np.random.Generator, dtype: Any) -> Any:
    cases = {
        "overlapping": ((7, 8), Grid((3, 2), (2, 1), (1, 3), (1, 0), (1, 2))),
        "tiled": ((7, 8), Grid((2, 3), (2, 3), (1, 1), (0, 1), (0, 1))),
        "gaps": ((11,), Grid((2,), (3,), (1,), (0,), (0,))),
    }
    for name, (shape, grid) in cases.items():
        x = op.random_array(rng, (2, *grid.sizes, *grid.counts(shape)), dtype)
        yield op.Sample(
            name, (x,), {"shape": shape, **grid.attrs}, math.prod(grid.sizes), smooth=True
        )


@op.composite(rule=_overlap_rule, reference=overlap_reference, samples=_overlap_samples)
@in_float32
def overlap_add(x: Tensor, *, shape: Shape, **attrs: Any) -> Tensor:
    """Adds each element of `windows` back to where it came from.

    Each result looks its terms up in a small table for each axis, so nothing is scattered.
    """
    grid = Grid(**attrs)
    rank, lead, counts = grid.rank, x.shape[: -2 * grid.rank], grid.counts(shape)
    if grid.strides == grid.sizes and max(grid.dilations) == 1:  # Nothing overlaps.
        pairs = (len(lead) + a + shift for a in range(rank) for shift in (rank, 0))
        spans = np.multiply(counts, grid.sizes).tolist()
        whole = permute_dims(x, (*range(len(lead)), *pairs)).reshape(*lead, *spans)
        ends = zip(grid.before, shape, spans, strict=True)
        if all(before < span for before, span in zip(grid.before, spans, strict=True)):
            return padded(whole, [(-before, size + before - span) for before, size, span in ends])
    block = (*grid.sizes, *counts)
    if math.prod(block) >= 2**29:
        raise ShapeError(f"overlap_add: the windows of one channel, {block}, are too many")
    places: Any = 0
    for axis, size in enumerate(shape):
        taps = np.arange(grid.sizes[axis])[:, None]
        window, off = divmod(
            np.arange(size) + grid.before[axis] - taps * grid.dilations[axis], grid.strides[axis]
        )
        real = (off == 0) & (window >= 0) & (window < counts[axis])
        found = taps * math.prod(block[axis + 1 :]) + window * math.prod(counts[axis + 1 :])
        # The real terms first, and only as many rows as the fullest column needs.
        table = np.sort(np.where(real, found, -(2**29)), 0)[::-1][: real.sum(0).max(initial=1)]
        apart = [1] * (2 * rank)
        apart[axis], apart[rank + axis] = table.shape
        places = as_tensor(table.astype(int32).reshape(apart)) + places
    terms = gather.apply(x.reshape(*lead, math.prod(block)), places, axis=len(lead))
    return where(places >= 0, terms, 0).sum(range(len(lead), len(lead) + rank), dtype=x.dtype)


@overlap_add.gradient
def _(grad: Tensor, x: Tensor, *, shape: Shape, **attrs: Any) -> Tensor:
    return windows(grad, Grid(**attrs))


def unfold(
    input: ArrayLike, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The windows of (N, C, H, W) as the columns of (N, C * kh * kw, L)."""
    x, grid = as_tensor(input), Grid.of("unfold", 2, kernel_size, stride, padding, dilation)
    channels, count = with_batch(x, 2, "unfold").shape[1], math.prod(grid.counts(x.shape))
    return windows(x, grid).reshape(*x.shape[:-3], channels * math.prod(grid.sizes), count)


def fold(
    input: ArrayLike,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """The columns that `unfold` gives, added back into (N, C, H, W)."""
    x, grid = as_tensor(input), Grid.of("fold", 2, kernel_size, stride, padding, dilation)
    shape = per_axis(output_size, 2, "fold: output_size", 1)
    counts, area = grid.counts(shape), math.prod(grid.sizes)
    _, rows, columns = with_batch(x, 1, "fold").shape
    if rows % area or columns != math.prod(counts):
        raise ShapeError(f"fold: needs (N, C * {area}, {math.prod(counts)}), and got {x.shape}")
    apart = x.reshape(*x.shape[:-2], rows // area, *grid.sizes, *counts)
    return without_overflow(
        "fold", area, lambda x: overlap_add(x, shape=shape, **grid.attrs), apart
    )
