"""Evenly spaced parts of a tensor: taking them out, and putting them in."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, as_array, bool_
from polytape._base.errors import ShapeError
from polytape._base.op import Position
from polytape._kernel.index import unflatten
from polytape._ops.arguments import Integers, check_integers, check_shape
from polytape._ops.logic import where
from polytape._ops.shapes import broadcast_to, view_samples
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Index


def _check_window(whole: Shape, part: Shape, starts: Integers, steps: Integers) -> None:
    check_integers(starts, steps)
    if not len(whole) == len(part) == len(starts) == len(steps) or 0 in steps:
        raise ShapeError(f"each axis of {whole} needs a start, a size and a step that is not 0")
    for size, count, start, step in zip(whole, part, starts, steps, strict=True):
        if count and not (0 <= start < size and 0 <= start + (count - 1) * step < size):
            raise ShapeError(f"{count} elements from {start} by {step} do not lie within {size}")


def _slice_rule(x: Spec, *, starts: Integers, steps: Integers, shape: Shape) -> Spec:
    check_shape(shape)
    _check_window(x.shape, shape, starts, steps)
    return Spec(shape, x.dtype)


def _slice_reference(x: np.ndarray, *, starts: Integers, steps: Integers, shape: Shape) -> Any:
    moved = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return moved[tuple(map(slice, shape))]


@op.index_map(
    rule=_slice_rule,
    reference=_slice_reference,
    samples=view_samples(
        ((6, 8), {"starts": (1, 4), "steps": (1, 1), "shape": (4, 4)}),
        ((7, 9), {"starts": (5, 1), "steps": (-2, 3), "shape": (3, 3)}),
        ((4,), {"starts": (0,), "steps": (1,), "shape": (0,)}),
    ),
)
def slice_(
    index: list[Index], operand: Shape, *, starts: Integers, steps: Integers, shape: Shape
) -> list[Index]:
    return [i * step + start for i, start, step in zip(index, starts, steps, strict=True)]


def sliced(x: Tensor, ranges: Sequence[range]) -> Tensor:
    """The elements at a range of positions on each axis."""
    if list(ranges) == [range(size) for size in x.shape]:
        return x._alias()
    return slice_.apply(x, **_window(ranges), shape=tuple(map(len, ranges)))


def narrowed(x: Tensor, axis: int, part: slice) -> Tensor:
    """A slice along one axis."""
    return sliced(x, [range(n)[part if a == axis else slice(None)] for a, n in enumerate(x.shape)])


def overlaid(under: ArrayLike, x: Tensor, ranges: Sequence[range], shape: Shape) -> Tensor:
    """The inverse of `sliced`: `x` at these positions of a shape, and `under` elsewhere."""
    if list(ranges) == [range(size) for size in shape]:
        return x._alias()
    under = under if isinstance(under, Tensor) else as_array(under, x.dtype)
    return overlay.apply(under, x, **_window(ranges), shape=shape)


def padded(x: Tensor, widths: Sequence[Sequence[int]], value: ArrayLike = 0) -> Tensor:
    """`x` with so many elements before and after on each of its last axes, or so many fewer."""
    widths = [(0, 0)] * (x.ndim - len(widths)) + list(widths)
    shape = tuple(a + size + b for (a, b), size in zip(widths, x.shape, strict=True))
    if min(shape, default=0) < 0:
        raise ShapeError(f"the shape {x.shape} is too small to be padded by {widths}")
    kept = [range(max(-a, 0), n - max(-b, 0)) for (a, b), n in zip(widths, x.shape, strict=True)]
    places = [range(r.start + a, r.stop + a) for r, (a, _) in zip(kept, widths, strict=True)]
    return overlaid(value, sliced(x, kept), places, shape)


def padded_along(x: Tensor, axis: int, before: int, after: int, value: ArrayLike = 0) -> Tensor:
    """`padded` on one axis."""
    return padded(x, [(before, after), *[(0, 0)] * (x.ndim - 1 - axis)], value)


def _window(ranges: Sequence[range]) -> dict[str, Integers]:
    starts = tuple(r.start if r else 0 for r in ranges)
    return {"starts": starts, "steps": tuple(r.step if len(r) > 1 else 1 for r in ranges)}


@slice_.gradient
def _(grad: Tensor, x: Tensor, *, starts: Integers, steps: Integers, shape: Shape) -> Any:
    return overlay.apply(np.zeros((), x.dtype), grad, starts=starts, steps=steps, shape=x.shape)


def _spread_rule(x: Spec, *, starts: Integers, steps: Integers, shape: Shape) -> Spec:
    check_shape(shape)
    _check_window(shape, x.shape, starts, steps)
    if not x.size:
        raise ShapeError("there is nothing to spread")
    return Spec(shape, x.dtype)


def _spread_reference(x: np.ndarray, *, starts: Integers, steps: Integers, shape: Shape) -> Any:
    for axis, (start, step, size) in enumerate(zip(starts, steps, shape, strict=True)):
        x = np.take(x, (np.arange(size) - start) // step, axis, mode="clip")
    return x


@op.index_map(
    rule=_spread_rule,
    reference=_spread_reference,
    samples=view_samples(((3, 3), {"starts": (5, 1), "steps": (-2, 3), "shape": (7, 9)})),
    kinds="i",
)
def _spread(
    index: list[Index], operand: Shape, *, starts: Integers, steps: Integers, shape: Shape
) -> list[Index]:
    """Puts a slice's elements back where they were, and a neighbour everywhere between."""
    return [
        ((i - start if step > 0 else start - i) // abs(step)).clamp(size)
        for i, start, step, size in zip(index, starts, steps, operand, strict=True)
    ]


def _slices(part: Shape, starts: Integers, steps: Integers) -> Any:
    return np.ix_(*(a + b * np.arange(n) for n, a, b in zip(part, starts, steps, strict=True)))


def _covered_rule(*, part: Shape, starts: Integers, steps: Integers, shape: Shape) -> Spec:
    check_shape(part)
    check_shape(shape)
    _check_window(shape, part, starts, steps)
    return Spec(shape, bool_)


def _covered_element(
    flat: Index, *, part: Shape, starts: Integers, steps: Integers, shape: Shape
) -> k.Scalar:
    tests = [k.constant(math.prod(part) > 0, bool_)]
    for i, count, start, step in zip(unflatten(flat, shape), part, starts, steps, strict=True):
        taken, off = divmod(i - start if step > 0 else start - i, abs(step))
        tests += [k.scalar(taken) >= 0] if taken.low < 0 else []
        tests += [k.scalar(taken) < count] if taken.high >= count else []
        tests += [k.scalar(off) == 0] if off.high else []
    return functools.reduce(operator.and_, tests)


_WINDOW = {"starts": (5, 1), "steps": (-2, 3), "shape": (7, 9)}
# Whether each element is in a slice. As a view, it costs its readers no memory.
_covered = op.Op(
    "covered",
    _covered_rule,
    lambda *, part, **window: _overlay_reference(np.False_, np.ones(part, bool), **window),
    Position(_covered_element),
    lambda rng, dtype: [op.Sample("strided", (), {"part": (3, 2), **_WINDOW})],
    "b",
)


def _overlay_rule(under: Spec, x: Spec, *, starts: Integers, steps: Integers, shape: Shape) -> Spec:
    _covered_rule(part=x.shape, starts=starts, steps=steps, shape=shape)
    if under.shape not in ((), shape):
        raise ShapeError(f"what lies under a slice is a scalar or {shape}, not {under.shape}")
    return Spec(shape, op.check_kinds("buifc", under, x))


def _overlay_reference(
    under: Any, x: np.ndarray, *, starts: Integers, steps: Integers, shape: Shape
) -> np.ndarray:
    result = np.array(np.broadcast_to(under, shape))
    result[_slices(x.shape, starts, steps)] = x
    return result


def _overlay_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    cases: dict[str, tuple[Shape, Shape, dict]] = {
        "strided": ((7, 9), (3, 2), _WINDOW),
        "padded": ((), (3, 4), {"starts": (1, 4), "steps": (1, 1), "shape": (5, 12)}),
        "nothing": ((7, 9), (0, 2), _WINDOW),
    }
    for name, (*shapes, attrs) in cases.items():
        operands = tuple(op.random_array(rng, shape, dtype) for shape in shapes)
        yield op.Sample(name, operands, attrs, smooth=True, exact=True)


@op.composite(
    rule=_overlay_rule, reference=_overlay_reference, samples=_overlay_samples, kinds="buifc"
)
def overlay(under: Tensor, x: Tensor, **window: Any) -> Tensor:
    if not x.size:
        return broadcast_to(under, window["shape"])
    return where(_covered.apply(part=x.shape, **window), _spread.apply(x, **window), under)


@overlay.gradient
def _(grad: Tensor, under: Tensor, x: Tensor, **window: Any) -> Any:
    return (
        lambda: where(_covered.apply(part=x.shape, **window), 0, grad),
        lambda: slice_.apply(grad, **(window | {"shape": x.shape})),
    )
