"""Concatenating, splitting, flipping, rolling, tiling and padding."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, int32
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._base.symbolic.bounds import identical
from polytape._base.symbolic.ranges import Range
from polytape._base.symbolic.sizes import hint, is_static
from polytape._device_spec import DeviceSpec
from polytape._ops.arguments import (
    as_axes,
    as_axis,
    as_integers,
    check_axes,
    check_choice,
    check_integers,
    check_shape,
)
from polytape._ops.creation import zeros
from polytape._ops.indexing.gather import gather
from polytape._ops.shape.slicing import pad_constant, slice_ranges, update_slice
from polytape._ops.shape.views import broadcast_to, expand_dims, replace_axis, view_samples
from polytape._tape.graph import Graph
from polytape._templates.concat import concat_candidates, split_candidates
from polytape._tensor.dispatch import as_operand, as_tensor, as_tensors, promoted
from polytape._tensor.tensor import ArrayLike, Axes, Tensor, alias, assignable, take_apart
from polytape.kernel import Candidate, Index

# Up to this many operands are concatenated by selects, which fuse with the surrounding ops.
_MAX_FUSED_OPERANDS = 4
# Up to this many pieces of a split are views. More are copied out by one kernel.
_MAX_SPLIT_VIEWS = 8
_INDEXED_MODES = ("edge", "reflect", "symmetric", "wrap")


def _infer_concat(*parts: Spec, axis: int) -> Spec:
    check_axes((axis,), parts[0].shape)
    for part in parts:
        if len(part.shape) != len(parts[0].shape) or (
            replace_axis(part.shape, axis) != replace_axis(parts[0].shape, axis)
        ):
            raise ShapeError(
                f"{parts[0].shape} and {part.shape} differ in an axis other than {axis}"
            )
    shape = replace_axis(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Spec(shape, op.check_kinds("buifc", *parts))


def _concat_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    cases = {"many": ((3, 1, 0, 70, 2, 5, 1, 4, 6), 1), "few": ((3, 0, 2), 0), "last": ((4, 8), 2)}
    for name, (sizes, axis) in cases.items():
        parts = tuple(op.random_array(rng, replace_axis((2, 3, 5), axis, n), dtype) for n in sizes)
        yield op.Sample(name, parts, {"axis": axis}, smooth=True, exact=True)


_CONCAT: dict[str, Any] = {
    "rule": _infer_concat,
    "reference": lambda *parts, axis: np.concatenate(parts, axis),
    "samples": _concat_samples,
}


@op.template(**_CONCAT, kinds="i", reads=(1,))
def _join(body: Graph, limits: DeviceSpec) -> list[Candidate]:
    return concat_candidates(body, limits)


def _spans(sizes: Iterable[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(sizes, initial=0))


@op.composite(**_CONCAT, kinds="buifc")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    if len(parts) > _MAX_FUSED_OPERANDS:
        return _join.apply(*parts, axis=axis)
    shape = _infer_concat(*(x.spec for x in parts), axis=axis).shape
    joined = zeros((), dtype=parts[0].dtype)
    for x, span in zip(parts, _spans(x.shape[axis] for x in parts), strict=True):
        ranges = [Range(span[0] if a == axis else 0, size) for a, size in enumerate(x.shape)]
        joined = update_slice(joined, x, ranges, shape)
    return joined


def _as_operands(arrays: Sequence[ArrayLike], name: str) -> list[Tensor]:
    if not isinstance(arrays, list | tuple):
        raise DTypeError(f"{name} takes a list or a tuple, not {type(arrays).__name__}")
    if not arrays:
        raise ArgumentError(f"{name} needs at least one tensor")
    return as_tensors(*promoted(*arrays))


@_concat.function
def concat(arrays: Sequence[ArrayLike], /, *, axis: int | None = 0) -> Tensor:
    """Join tensors along an existing axis.

    Args:
        arrays: A list or tuple of tensors whose shapes differ at most in `axis`.
        axis: The axis to join along. With None, the tensors are flattened first.

    Example:
        >>> pt.concat([pt.arange(2), pt.arange(3)]).tolist()
        [0, 1, 0, 1, 2]
    """
    parts = [x.reshape(x.size) if axis is None else x for x in _as_operands(arrays, "concat")]
    axis = as_axis(axis, parts[0].shape, "concat")
    return _concat.apply(*parts, axis=axis) if len(parts) > 1 else alias(parts[0])


@_concat.gradient
def _concat_vjp(grad: Tensor, *parts: Tensor, axis: int) -> Any:
    return _split_along(grad, axis, tuple(part.shape[axis] for part in parts))


def _infer_split(x: Spec, *, axis: int, sizes: tuple[int, ...]) -> list[Spec]:
    check_axes((axis,), x.shape)
    check_integers(sizes)
    if len(sizes) < 2 or any(size < 0 for size in sizes) or sum(sizes) != x.shape[axis]:
        raise ShapeError(f"the sizes {sizes} do not split the axis {axis} of {x.shape}")
    return [Spec(replace_axis(x.shape, axis, size), x.dtype) for size in sizes]


def _split_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in _concat_samples(rng, dtype):
        axis = sample.attrs["axis"]
        attrs = {"axis": axis, "sizes": tuple(part.shape[axis] for part in sample.operands)}
        yield replace(sample, operands=(np.concatenate(sample.operands, axis),), attrs=attrs)


@op.template(
    rule=_infer_split,
    reference=lambda x, *, axis, sizes: np.split(x, np.cumsum(sizes[:-1]), axis),
    samples=_split_samples,
    kinds="buifc",
)
def _split(body: Graph, limits: DeviceSpec) -> list[Candidate]:
    return split_candidates(body, limits)


@_split.gradient
def _split_vjp(
    grads: list[Tensor | None], x: Tensor, *, axis: int, sizes: tuple[int, ...]
) -> Tensor:
    parts = [
        zeros(replace_axis(x.shape, axis, size), dtype=x.dtype) if grad is None else grad
        for grad, size in zip(grads, sizes, strict=True)
    ]
    return concat(parts, axis=axis)


def _split_along(x: Tensor, axis: int, sizes: tuple[int, ...]) -> Sequence[Tensor]:
    """Split `x` into consecutive slices, which are views if they are few and copies otherwise.

    A view's offset is a constant of the kernel that reads it, so a loop over many views would
    compile a kernel for each iteration. The gradient of each view is also as large as `x`.
    """
    if len(sizes) > _MAX_SPLIT_VIEWS:
        return _split.apply(x, axis=axis, sizes=sizes)
    whole = [Range.whole(size) for size in x.shape]
    return [
        slice_ranges(x, [*whole[:axis], Range(start, stop - start), *whole[axis + 1 :]])
        for start, stop in _spans(sizes)
    ]


def stack(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis, which is at position `axis` of the result.

    Example:
        >>> pt.stack([pt.arange(2), pt.arange(2)], axis=1).tolist()
        [[0, 0], [1, 1]]
    """
    parts = _as_operands(arrays, "stack")
    others = [x.shape for x in parts if x.shape != parts[0].shape]
    if others:
        raise ShapeError(f"stack: the shapes {parts[0].shape} and {others[0]} differ")
    axis = as_axis(axis, (*parts[0].shape, 1), "stack")
    return concat([expand_dims(x, axis) for x in parts], axis=axis)


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Split `x` into a tuple of its slices along `axis`, each without that axis."""
    x = as_tensor(x)
    axis = as_axis(axis, x.shape, "unstack")
    return tuple(part.squeeze(axis) for part in _split_along(x, axis, (1,) * x.shape[axis]))


def flip(x: ArrayLike, /, *, axis: Axes = None) -> Tensor:
    """Reverse the order of the elements along the given axes, by default all of them."""
    x = as_tensor(x)
    axes = as_axes(axis, x.shape, "flip")
    return slice_ranges(
        x, [Range(n - 1, n, -1) if a in axes else Range.whole(n) for a, n in enumerate(x.shape)]
    )


def _infer_roll(x: Spec, *, shifts: tuple[int, ...]) -> Spec:
    check_integers(shifts)
    if len(shifts) != len(x.shape):
        raise ShapeError(f"each axis of {x.shape} needs a shift, but the shifts are {shifts}")
    return x


@op.index_map(
    rule=_infer_roll,
    reference=lambda x, *, shifts: np.roll(x, shifts, range(x.ndim)) if x.ndim else x,
    samples=view_samples(((5, 8), {"shifts": (2, -3)}), ((3, 8), {"shifts": (0, 4)})),
)
def _roll(index: list[Index], operand: Shape, *, shifts: tuple[int, ...]) -> list[Index]:
    return [(i - shift) % size for i, shift, size in zip(index, shifts, operand, strict=True)]


@_roll.function
def roll(x: ArrayLike, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """Shift elements cyclically, so that those that leave one end enter at the other.

    Args:
        x: The tensor to shift.
        shift: The distance for all the axes, or one distance for each.
        axis: The axes to shift along. With None, the flattened tensor is shifted.

    Example:
        >>> pt.roll([1, 2, 3], 1).tolist()
        [3, 1, 2]
    """
    x, amounts = as_tensor(x), as_integers(shift, "roll: the shift")
    if axis is None:
        return roll(x.reshape(x.size), sum(amounts), axis=0).reshape(x.shape)
    axes = [as_axis(a, x.shape, "roll") for a in as_integers(axis, "roll: the axis")]
    shifts = [0] * x.ndim
    if len(amounts) not in (1, len(axes)):
        raise ShapeError(f"roll: the shifts {shift} and the axes {axis} differ in number")
    for a, amount in zip(axes, itertools.cycle(amounts)):
        shifts[a] += amount
        if is_static(x.shape[a]):
            shifts[a] %= max(x.shape[a], 1)
    return _roll.apply(x, shifts=tuple(shifts))


@_roll.gradient
def _roll_vjp(grad: Tensor, x: Tensor, *, shifts: tuple[int, ...]) -> Tensor:
    return _roll.apply(grad, shifts=tuple(-shift for shift in shifts))


def tile(x: ArrayLike, repetitions: Sequence[int], /) -> Tensor:
    """Repeat all of `x` along each of its last axes, as many times as `repetitions` says."""
    x, counts = as_tensor(x), as_integers(repetitions, "tile: the repetitions")
    if any(count < 0 for count in counts):
        raise ArgumentError(f"tile: the repetitions cannot be negative, but are {counts}")
    pairs = list(itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1))[::-1]
    interleaved = x.reshape([n for _, size in pairs for n in (1, size)])
    return broadcast_to(interleaved, [n for pair in pairs for n in pair]).reshape(
        [a * b for a, b in pairs]
    )


def _infer_padded(*, size: int, before: int, after: int, mode: str) -> Spec:
    check_shape((size - 1, before, after))
    check_choice(mode, _INDEXED_MODES, "the mode")
    return Spec((before + size + after,), int32)


@op.table(
    rule=_infer_padded,
    cases=[{"size": 5, "before": 2, "after": 7, "mode": x} for x in _INDEXED_MODES],
)
def _padded_indices(*, size: int, before: int, after: int, mode: Any) -> np.ndarray:
    return np.pad(np.arange(size), (before, after), mode)


def _pairs(widths: Any, rank: int) -> list[list[int]]:
    """Broadcast integers, which may be dynamic sizes, to a pair for each axis."""
    numbers = np.asarray(hint(widths)).astype(int, casting="safe")
    given = numbers.ravel().tolist()
    if not is_static(widths):
        given = take_apart(widths, lambda x: not isinstance(x, list | tuple))[0]
    places = np.broadcast_to(np.arange(numbers.size).reshape(numbers.shape), (rank, 2))
    return [[given[place] for place in pair] for pair in places]


def pad(
    x: ArrayLike, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tensor:
    """Pad the axes of `x`, like `numpy.pad`.

    Args:
        x: The tensor to pad.
        pad_width: One number, one (before, after) pair, or a pair for each axis.
        mode: `"constant"`, `"edge"`, `"reflect"`, `"symmetric"` or `"wrap"`.
        constant_values: The single value that the mode `"constant"` pads with.

    Example:
        >>> pt.pad([1, 2, 3], (2, 0), "reflect").tolist()
        [3, 2, 1, 2, 3]
    """
    x = as_tensor(x)
    check_choice(mode, ("constant", *_INDEXED_MODES), "pad: the mode")
    try:
        widths = _pairs(pad_width, x.ndim)
    except (TypeError, ValueError):
        raise ShapeError(
            f"pad: {pad_width!r} is not a pair of integers for each axis of {x.shape}"
        ) from None
    if any(width < 0 for pair in widths for width in pair):
        raise ArgumentError(f"pad: the widths cannot be negative, but are {pad_width}")
    if mode == "constant":
        if not np.isscalar(constant_values) and as_operand(constant_values).size != 1:
            raise ShapeError("pad: constant_values must be one number, which pads every side")
        return pad_constant(x, widths, assignable(x, constant_values, ()))
    for axis, (before, after) in enumerate(widths):
        if identical((before, after), (0, 0)):
            continue
        if not x.shape[axis]:
            raise ShapeError(f"pad: the mode {mode!r} cannot pad an empty axis of {x.shape}")
        rows = _padded_indices(size=x.shape[axis], before=before, after=after, mode=mode)
        x = gather.apply(x, rows, axis=axis)
    return alias(x)
