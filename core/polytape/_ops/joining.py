"""Joining, splitting, turning and repeating tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._device import Limits
from polytape._ops.arguments import (
    as_axes,
    as_axis,
    as_integers,
    check_axes,
    check_choice,
    check_integers,
)
from polytape._ops.creation import zeros
from polytape._ops.gather import gather
from polytape._ops.shapes import broadcast_to, expand_dims, resized, view_samples
from polytape._ops.slices import narrowed, overlaid, padded, sliced
from polytape._tape.graph import Graph
from polytape._templates.join import join_candidates, split_candidates
from polytape._tensor.dispatch import as_operand, as_tensor, promoted, together
from polytape._tensor.tensor import ArrayLike, Axes, Tensor
from polytape.kernel import Candidate, Index

# A thread reads every one of so few parts and chooses, which lets the work around them fuse.
_FEW = 4
_MANY = 8


def _concat_rule(*parts: Spec, axis: int) -> Spec:
    check_axes((axis,), parts[0].shape)
    for part in parts:
        if len(part.shape) != len(parts[0].shape) or (
            resized(part.shape, axis) != resized(parts[0].shape, axis)
        ):
            raise ShapeError(f"{parts[0].shape} and {part.shape} differ off the axis {axis}")
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Spec(shape, op.check_kinds("buifc", *parts))


def _concat_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    cases = {"many": ((3, 1, 0, 70, 2, 5, 1, 4, 6), 1), "few": ((3, 0, 2), 0), "last": ((4, 8), 2)}
    for name, (sizes, axis) in cases.items():
        parts = tuple(op.random_array(rng, resized((2, 3, 5), axis, n), dtype) for n in sizes)
        yield op.Sample(name, parts, {"axis": axis}, smooth=True, exact=True)


_CONCAT: dict[str, Any] = {
    "rule": _concat_rule,
    "reference": lambda *parts, axis: np.concatenate(parts, axis),
    "samples": _concat_samples,
}


@op.template(**_CONCAT, kinds="i", reads=(1,))
def _join(body: Graph, limits: Limits) -> list[Candidate]:
    return join_candidates(body, limits)


def _spans(sizes: Iterable[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(sizes, initial=0))


@op.composite(**_CONCAT, kinds="buifc")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    if len(parts) > _FEW:
        return _join.apply(*parts, axis=axis)
    shape, joined = (
        _concat_rule(*(x.spec for x in parts), axis=axis).shape,
        zeros((), dtype=parts[0].dtype),
    )
    for x, span in zip(parts, _spans(x.shape[axis] for x in parts), strict=True):
        ranges = [range(*span) if a == axis else range(size) for a, size in enumerate(shape)]
        joined = overlaid(joined, x, ranges, shape)
    return joined


def _parts(arrays: Sequence[ArrayLike], name: str) -> list[Tensor]:
    if not isinstance(arrays, list | tuple):
        raise DTypeError(f"{name} takes a list or a tuple, not {type(arrays).__name__}")
    if not arrays:
        raise ArgumentError(f"{name} needs at least one tensor")
    return together(*promoted(*arrays))


@_concat.function
def concat(arrays: Sequence[ArrayLike], /, *, axis: int | None = 0) -> Tensor:
    """The tensors one after another along an axis or, with None, flattened."""
    parts = [x.reshape(x.size) if axis is None else x for x in _parts(arrays, "concat")]
    axis = as_axis(axis, parts[0].shape, "concat")
    return _concat.apply(*parts, axis=axis) if parts[1:] else parts[0]._alias()


@_concat.gradient
def _(grad: Tensor, *parts: Tensor, axis: int) -> Any:
    return _cut(grad, axis, tuple(part.shape[axis] for part in parts))


def _split_rule(x: Spec, *, axis: int, sizes: tuple[int, ...]) -> list[Spec]:
    check_axes((axis,), x.shape)
    check_integers(sizes)
    if len(sizes) < 2 or min(sizes) < 0 or sum(sizes) != x.shape[axis]:
        raise ShapeError(f"{sizes} are not parts of the axis {axis} of {x.shape}")
    return [Spec(resized(x.shape, axis, size), x.dtype) for size in sizes]


def _split_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in _concat_samples(rng, dtype):
        axis = sample.attrs["axis"]
        attrs = {"axis": axis, "sizes": tuple(part.shape[axis] for part in sample.operands)}
        yield replace(sample, operands=(np.concatenate(sample.operands, axis),), attrs=attrs)


@op.template(
    rule=_split_rule,
    reference=lambda x, *, axis, sizes: np.split(x, np.cumsum(sizes[:-1]), axis),
    samples=_split_samples,
    kinds="buifc",
)
def _split(body: Graph, limits: Limits) -> list[Candidate]:
    return split_candidates(body, limits)


@_split.gradient
def _(grads: list[Tensor | None], x: Tensor, *, axis: int, sizes: tuple[int, ...]) -> Tensor:
    parts = [
        zeros(resized(x.shape, axis, size), dtype=x.dtype) if grad is None else grad
        for grad, size in zip(grads, sizes, strict=True)
    ]
    return concat(parts, axis=axis)


def _cut(x: Tensor, axis: int, sizes: tuple[int, ...]) -> Sequence[Tensor]:
    """Consecutive slices. A few are views, and many are copied out.

    A view's offset is baked into the kernel that reads it, so a loop over views would need a
    kernel for each turn. And the gradient of each view is as large as the whole.
    """
    if len(sizes) > _MANY:
        return _split.apply(x, axis=axis, sizes=sizes)
    return [narrowed(x, axis, slice(*span)) for span in _spans(sizes)]


def stack(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Tensor:
    """Tensors of one shape, side by side along a new axis."""
    parts = _parts(arrays, "stack")
    if others := [x.shape for x in parts if x.shape != parts[0].shape]:
        raise ShapeError(f"stack: the shapes {parts[0].shape} and {others[0]} differ")
    axis = as_axis(axis, (*parts[0].shape, 1), "stack")
    return concat([expand_dims(x, axis) for x in parts], axis=axis)


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along an axis."""
    x = as_tensor(x)
    axis = as_axis(axis, x.shape, "unstack")
    return tuple(part.squeeze(axis) for part in _cut(x, axis, (1,) * x.shape[axis]))


def flip(x: ArrayLike, /, *, axis: Axes = None) -> Tensor:
    """`x` backwards along these axes, or along all."""
    x = as_tensor(x)
    axes = as_axes(axis, x.shape, "flip")
    return sliced(x, [range(size)[:: -1 if a in axes else 1] for a, size in enumerate(x.shape)])


def _roll_rule(x: Spec, *, shifts: tuple[int, ...]) -> Spec:
    check_integers(shifts)
    if len(shifts) != len(x.shape):
        raise ShapeError(f"each axis of {x.shape} needs a shift, and got {shifts}")
    return x


@op.index_map(
    rule=_roll_rule,
    reference=lambda x, *, shifts: np.roll(x, shifts, range(x.ndim)) if x.ndim else x,
    samples=view_samples(((5, 8), {"shifts": (2, -3)}), ((3, 8), {"shifts": (0, 4)})),
)
def _roll(index: list[Index], operand: Shape, *, shifts: tuple[int, ...]) -> list[Index]:
    return [(i - shift) % size for i, shift, size in zip(index, shifts, operand, strict=True)]


@_roll.function
def roll(x: ArrayLike, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """`x` moved along axes, with what leaves at one end coming in at the other."""
    x, amounts = as_tensor(x), as_integers(shift, "roll: the shift")
    if axis is None:
        return roll(x.reshape(x.size), sum(amounts), axis=0).reshape(x.shape)
    axes, shifts = (
        [as_axis(a, x.shape, "roll") for a in as_integers(axis, "roll: the axis")],
        [0] * x.ndim,
    )
    if len(amounts) not in (1, len(axes)):
        raise ShapeError(f"roll: the shifts {shift} and the axes {axis} differ in number")
    for a, amount in zip(axes, itertools.cycle(amounts)):
        shifts[a] = (shifts[a] + amount) % max(x.shape[a], 1)
    return _roll.apply(x, shifts=tuple(shifts))


@_roll.gradient
def _(grad: Tensor, x: Tensor, *, shifts: tuple[int, ...]) -> Tensor:
    return _roll.apply(grad, shifts=tuple(-shift for shift in shifts))


def tile(x: ArrayLike, repetitions: Sequence[int], /) -> Tensor:
    """`x` repeated so many times along each of the last axes."""
    x, counts = as_tensor(x), as_integers(repetitions, "tile: the repetitions")
    if min(counts, default=0) < 0:
        raise ArgumentError(f"tile: the repetitions cannot be negative, and are {counts}")
    pairs = list(itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1))[::-1]
    apart = x.reshape([n for _, size in pairs for n in (1, size)])
    return broadcast_to(apart, [n for pair in pairs for n in pair]).reshape(
        [a * b for a, b in pairs]
    )


def pad(
    x: ArrayLike, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tensor:
    """`x` with more elements at the ends of its axes, as NumPy's `pad` makes them.

    `pad_width` is a number, a pair (before, after), or a pair for each axis. The modes are
    `constant`, `edge`, `reflect`, `symmetric` and `wrap`.
    """
    x = as_tensor(x)
    check_choice(mode, ("constant", "edge", "reflect", "symmetric", "wrap"), "pad: the mode")
    try:
        widths = np.broadcast_to(np.asarray(pad_width).astype(int, casting="safe"), (x.ndim, 2))
    except (TypeError, ValueError):
        raise ShapeError(
            f"pad: {pad_width!r} is not a pair of integers for each axis of {x.shape}"
        ) from None
    if (widths < 0).any():
        raise ArgumentError(f"pad: the widths cannot be negative, and are {pad_width}")
    if mode == "constant":
        if not np.isscalar(constant_values) and as_operand(constant_values).size != 1:
            raise ShapeError("pad: constant_values is one number for all the ends")
        return padded(x, widths.tolist(), x._admit(constant_values, ()))
    for axis in np.flatnonzero(widths.any(1)).tolist():
        if not x.shape[axis]:
            raise ShapeError(f"pad: the mode {mode!r} needs elements, and {x.shape} has none")
        rows = np.pad(np.arange(x.shape[axis], dtype=np.int32), widths[axis], mode)  # type: ignore[call-overload]
        x = gather.apply(x, rows, axis=axis)
    return x._alias()
