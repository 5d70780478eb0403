"""Convolution, as a matrix product that reads the input through its windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, is_half
from polytape._base.errors import ArgumentError, ShapeError
from polytape._ops.arguments import as_integer, check_choice, check_shape, check_type
from polytape._ops.casts import in_float32, laid_out
from polytape._ops.joining import flip
from polytape._ops.nn.windows import (
    Grid,
    Sizes,
    overlap_add,
    overlap_reference,
    per_axis,
    windows,
    with_batch,
)
from polytape._ops.overflow import without_overflow
from polytape._ops.quantized import Quantized, Weight, beside
from polytape._ops.shapes import along, moveaxis, permute_dims
from polytape._tensor.autocast import casts_to_half
from polytape._tensor.dispatch import promoted, together
from polytape._tensor.tensor import ArrayLike, Tensor

_CHANNEL_RUN = 8

# The input's shape, the result's channels, the groups and the grid.
_CASES: dict[str, tuple[Shape, int, int, Grid]] = {
    "padded": ((2, 3, 6, 8), 5, 1, Grid((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))),
    "grouped": ((1, 4, 9, 7), 6, 2, Grid((2, 3), (2, 1), (1, 2), (1, 0), (0, 2))),
    "deep": ((1, 16, 5, 4), 16, 2, Grid((2, 3), (1, 1), (2, 1), (1, 0), (2, 1))),
    "depthwise": ((2, 3, 20), 3, 3, Grid((5,), (3,), (1,), (2,), (2,))),
    "no-batch": ((0, 2, 5), 3, 1, Grid((2,), (1,), (1,), (0,), (0,))),
}


def _check(x: Spec, weight: Spec, groups: int, grid: Grid) -> DType:
    check_type(groups, int)
    if not len(x.shape) == len(weight.shape) == grid.rank + 2 or weight.shape[2:] != grid.sizes:
        raise ShapeError(f"the input {x.shape} and the weight {weight.shape} do not fit {grid}")
    if groups < 1 or weight.shape[0] % groups:
        raise ShapeError(f"the weight {weight.shape} does not make {groups} groups")
    return op.check_kinds("uifc", x, weight)


def _rule(x: Spec, weight: Spec, *, groups: int, **attrs: Any) -> Spec:
    grid = Grid(**attrs)
    counts, dtype = grid.counts(x.shape), _check(x, weight, groups, grid)
    if x.shape[1] != weight.shape[1] * groups:
        raise ShapeError(
            f"a weight of {weight.shape} in {groups} groups takes {weight.shape[1] * groups} "
            f"channels, and the input {x.shape} has {x.shape[1]}"
        )
    return Spec((x.shape[0], weight.shape[0], *counts), dtype)


def _grouped(x: Any, groups: int, rank: int) -> Any:
    """(N, C, ..., positions) as a matrix for each sample and group, with a column a position."""
    rows, columns = math.prod(x.shape[1:-rank]), math.prod(x.shape[-rank:])
    return x.reshape(x.shape[0], groups, rows // groups, columns)


def _matrices(weight: Any, groups: int) -> Any:
    return weight.reshape(groups, weight.shape[0] // groups, math.prod(weight.shape[1:]))


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if is_half(x.dtype) else x


def _reference(x: np.ndarray, weight: np.ndarray, *, groups: int, **attrs: Any) -> np.ndarray:
    grid = Grid(**attrs)
    found = _matrices(_wide(weight), groups) @ _grouped(
        grid.host_windows(_wide(x)), groups, grid.rank
    )
    return found.reshape(len(x), len(weight), *grid.counts(x.shape))


def _samples(*, transposed: bool) -> op.Samples:
    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
        for name, (shape, channels, groups, grid) in _CASES.items():
            weight = op.random_array(rng, (channels, shape[1] // groups, *grid.sizes), dtype)
            attrs = {"groups": groups, **grid.attrs}
            if transposed:
                attrs["shape"], shape = shape[2:], (shape[0], channels, *grid.counts(shape))
            x = op.random_array(rng, shape, dtype)
            yield op.Sample(name, (x, weight), attrs, weight.size // groups, smooth=True)

    return samples


@op.composite(rule=_rule, reference=_reference, samples=_samples(transposed=False))
def convolution(x: Tensor, weight: Tensor, *, groups: int, **attrs: Any) -> Tensor:
    grid = Grid(**attrs)
    left, right = _matrices(weight, groups), _grouped(windows(x, grid), groups, grid.rank)
    channels, taps = weight.shape[1], math.prod(grid.sizes)
    if taps > 1 and channels % _CHANNEL_RUN == 0:
        # With the channels innermost, a run of terms shares its place in the picture, and so its
        # address and its test for padding. Weights that never change are laid out just once.
        left = laid_out(left.reshape(*left.shape[:2], channels, taps).mT.reshape(left.shape))
        apart = right.reshape(*right.shape[:2], channels, taps, right.shape[-1])
        right = permute_dims(apart, (0, 1, 3, 2, 4)).reshape(right.shape)
    return (left @ right).reshape(x.shape[0], weight.shape[0], *grid.counts(x.shape))


def _weight_gradient(wide: Tensor, narrow: Tensor, groups: int, grid: Grid) -> Tensor:
    """From a convolution's input and its result's gradient. The batch is part of the one sum."""
    a, b = (
        permute_dims(_grouped(x, groups, grid.rank), (1, 2, 0, 3))
        for x in (narrow, windows(wide, grid))
    )
    a, b = (x.reshape(*x.shape[:2], math.prod(x.shape[2:])) for x in (a, b))
    return (a @ b.mT).reshape(narrow.shape[1], wide.shape[1] // groups, *grid.sizes)


@convolution.gradient
def _(grad: Tensor, x: Tensor, weight: Tensor, *, groups: int, **attrs: Any) -> Any:
    return (
        lambda: transposed_convolution(grad, weight, shape=x.shape[2:], groups=groups, **attrs),
        lambda: _weight_gradient(x, grad, groups, Grid(**attrs)),
    )


def _transposed_rule(x: Spec, weight: Spec, *, shape: Shape, groups: int, **attrs: Any) -> Spec:
    check_shape(shape)
    grid = Grid(**attrs)
    counts, dtype = grid.counts(shape), _check(x, weight, groups, grid)
    if x.shape[1:] != (weight.shape[0], *counts) or len(shape) != grid.rank:
        raise ShapeError(
            f"a weight of {weight.shape} takes {weight.shape[0]} channels of {counts}, "
            f"and the input is {x.shape}"
        )
    return Spec((x.shape[0], weight.shape[1] * groups, *shape), dtype)


def _columns(x: Any, weight: Any, groups: int) -> Any:
    found = _matrices(weight, groups).mT @ _grouped(x, groups, x.ndim - 2)
    return found.reshape(x.shape[0], weight.shape[1] * groups, *weight.shape[2:], *x.shape[2:])


def _transposed_reference(x: np.ndarray, weight: np.ndarray, *, groups: int, **attrs: Any) -> Any:
    return overlap_reference(_columns(_wide(x), _wide(weight), groups), **attrs)


@op.composite(
    rule=_transposed_rule, reference=_transposed_reference, samples=_samples(transposed=True)
)
@in_float32
def transposed_convolution(x: Tensor, weight: Tensor, *, groups: int, **attrs: Any) -> Tensor:
    grid = Grid(**{name: value for name, value in attrs.items() if name != "shape"})
    before, after = (np.subtract(grid.extents, ends) - 1 for ends in (grid.before, grid.after))
    if max(grid.strides) > 1 or min(*before, *after, *grid.after) < 0 or not weight.size:
        return overlap_add(_columns(x, weight, groups), **attrs)
    # With no stride it is a convolution too, which never stores the windows.
    apart = flip(weight, axis=tuple(range(2, weight.ndim)))
    apart = moveaxis(apart.reshape(groups, -1, *weight.shape[1:]), 1, 2)
    grid = grid._replace(before=tuple(before.tolist()), after=tuple(after.tolist()))
    return convolution(x, apart.reshape(-1, *apart.shape[2:]), groups=groups, **grid.attrs)


@transposed_convolution.gradient
def _(grad: Tensor, x: Tensor, weight: Tensor, *, shape: Shape, groups: int, **attrs: Any) -> Any:
    return (
        lambda: convolution(grad, weight, groups=groups, **attrs),
        lambda: _weight_gradient(grad, x, groups, Grid(**attrs)),
    )


def check_padding_name(padding: object, strides: Shape, name: str) -> None:
    check_choice(padding, ("same", "valid"), f"{name}: a padding by name")
    if padding == "same" and max(strides) > 1:
        raise ArgumentError(f"{name}: the padding 'same' needs a stride of 1")


def _tensors(input: ArrayLike, weight: Weight, bias: ArrayLike | None) -> list[Tensor]:
    biases = [] if bias is None else [bias]
    if not isinstance(weight, Quantized):
        return together(*promoted(input, weight, *biases))
    x, *added = beside(weight, input, *biases)
    return [x, weight._unpacked(x.dtype), *added]


def _convolve(
    rank: int,
    operands: tuple[ArrayLike, Weight, ArrayLike | None],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes | None = None,
) -> Tensor:
    name = f"conv{'' if output_padding is None else '_transpose'}{rank}d"
    x, weight, *bias = _tensors(*operands)
    batch, groups = with_batch(x, rank, name), as_integer(groups, f"{name}: groups", 1)
    if weight.ndim != rank + 2:
        raise ShapeError(f"{name}: the weight must have {rank + 2} axes, and is {weight.shape}")
    by_name = isinstance(padding, str) and output_padding is None
    grid = Grid.of(name, rank, weight.shape[2:], stride, 0 if by_name else padding, dilation)  # type: ignore[arg-type]
    if by_name:
        check_padding_name(padding, grid.strides, name)
        grid = grid.same() if padding == "same" else grid
    if output_padding is None:
        convolve = functools.partial(convolution, groups=groups, **grid.attrs)
    else:
        shape, grid = _transposed_shape(batch.shape[2:], grid, output_padding, name)
        convolve = functools.partial(
            transposed_convolution, shape=shape, groups=groups, **grid.attrs
        )

    def with_bias(batch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = convolve(batch, weight)
        if bias is not None and bias.shape != y.shape[1:2]:
            raise ShapeError(
                f"{name}: the bias must have the shape {y.shape[1:2]}, not {bias.shape}"
            )
        return y if bias is None else y + along(bias, 1, y.ndim)

    terms = batch.shape[1] // groups * math.prod(grid.sizes) + 1
    y = without_overflow(name, terms, with_bias, batch, weight, *bias)
    return y if batch is x else y[0]


def _transposed_shape(
    counts: Shape, grid: Grid, output_padding: Sizes, name: str
) -> tuple[Shape, Grid]:
    extra = per_axis(output_padding, grid.rank, f"{name}: output_padding", 0)
    if any(e >= max(s, d) for e, s, d in zip(extra, grid.strides, grid.dilations, strict=True)):
        raise ArgumentError(f"{name}: output_padding must be less than the stride or the dilation")
    reach = (np.array(counts) - 1) * grid.strides + grid.extents
    shape = reach - np.multiply(grid.before, 2) + extra
    if shape.min() < 1:
        raise ShapeError(f"{name}: the padding leaves a result of {tuple(shape.tolist())}")
    # What is added at the end is beyond every window.
    return tuple(shape.tolist()), grid._replace(after=tuple((reach - grid.before - shape).tolist()))


@casts_to_half
def conv1d(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slides a weight of (out, in / groups, k) over (N, in, L)."""
    return _convolve(1, (input, weight, bias), stride, padding, dilation, groups)


@casts_to_half
def conv2d(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slides a weight of (out, in / groups, kh, kw) over (N, in, H, W)."""
    return _convolve(2, (input, weight, bias), stride, padding, dilation, groups)


@casts_to_half
def conv_transpose1d(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv1d`, with a weight of (in, out / groups, k)."""
    return _convolve(1, (input, weight, bias), stride, padding, dilation, groups, output_padding)


@casts_to_half
def conv_transpose2d(
    input: ArrayLike,
    weight: Weight,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`, with a weight of (in, out / groups, kh, kw)."""
    return _convolve(2, (input, weight, bias), stride, padding, dilation, groups, output_padding)
