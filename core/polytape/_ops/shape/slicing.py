"""Strided slices: reading them (`slice`), replacing them (`overlay`), and constant padding."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, as_array, bool_
from polytape._base.errors import ShapeError
from polytape._base.op import Position
from polytape._base.symbolic.bounds import always_at_most, always_less, identical, maximum
from polytape._base.symbolic.ranges import Range
from polytape._base.symbolic.sizes import is_static
from polytape._kernel.index import unflatten
from polytape._ops.arguments import Integers, check_axes, check_integers, check_shape
from polytape._ops.elementwise.comparison import where
from polytape._ops.shape.views import broadcast_to, view_samples
from polytape._tensor.tensor import ArrayLike, Tensor, alias
from polytape.kernel import Index


def _check_slice(whole: Shape, part: Shape, starts: Integers, steps: Integers) -> None:
    check_integers(starts, steps)
    if not len(whole) == len(part) == len(starts) == len(steps) or 0 in steps:
        raise ShapeError(f"each axis of {whole} needs a start, a size and a step that is not 0")
    for size, count, start, step in zip(whole, part, starts, steps, strict=True):
        if count and not (0 <= start < size and 0 <= start + (count - 1) * step < size):
            raise ShapeError(
                f"{count} elements from index {start} with step {step} do not fit in an axis of "
                f"{size}"
            )


def _effective_steps(part: Shape, steps: Integers) -> Integers:
    """Use a step of 1 on axes with one element, where any step is valid, even beyond 32 bits."""
    return tuple(
        1 if always_at_most(count, 1) else step for count, step in zip(part, steps, strict=True)
    )


def _infer_slice(x: Spec, *, starts: Integers, steps: Integers, shape: Shape) -> Spec:
    check_shape(shape)
    _check_slice(x.shape, shape, starts, steps)
    return Spec(shape, x.dtype)


def _slice_reference(x: np.ndarray, *, starts: Integers, steps: Integers, shape: Shape) -> Any:
    moved = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return moved[tuple(map(slice, shape))]


@op.index_map(
    rule=_infer_slice,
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


def slice_ranges(x: Tensor, ranges: Sequence[Range]) -> Tensor:
    """Slice `x` by one range of indices for each axis."""
    if _covers(ranges, x.shape):
        return alias(x)
    return slice_.apply(x, **_slice_attrs(ranges), shape=tuple(r.length for r in ranges))


def slice_axis(x: Tensor, axis: int, part: slice) -> Tensor:
    """Slice `x` along one axis."""
    return slice_ranges(
        x, [Range.of(part, n) if a == axis else Range.whole(n) for a, n in enumerate(x.shape)]
    )


def update_slice(base: ArrayLike, x: Tensor, ranges: Sequence[Range], shape: Shape) -> Tensor:
    """Return a tensor of `shape` that holds `x` at `ranges` and `base` everywhere else."""
    if _covers(ranges, shape):
        return alias(x)
    base = base if isinstance(base, Tensor) else as_array(base, x.dtype)
    return overlay.apply(base, x, **_slice_attrs(ranges), shape=shape)


def pad_constant(x: Tensor, widths: Sequence[Sequence[int]], value: ArrayLike = 0) -> Tensor:
    """Pad the last axes of `x` by (before, after) pairs. Negative widths crop."""
    widths = [(0, 0)] * (x.ndim - len(widths)) + list(widths)
    shape = tuple(a + size + b for (a, b), size in zip(widths, x.shape, strict=True))
    if any(size < 0 for size in shape):
        raise ShapeError(f"the shape {x.shape} is too small to be padded by {widths}")
    pairs = zip(widths, x.shape, strict=True)
    kept = [Range.between(maximum(-a, 0), n - maximum(-b, 0)) for (a, b), n in pairs]
    targets = [Range(r.start + a, r.length) for r, (a, _) in zip(kept, widths, strict=True)]
    return update_slice(value, slice_ranges(x, kept), targets, shape)


def pad_axis(x: Tensor, axis: int, before: int, after: int, value: ArrayLike = 0) -> Tensor:
    """Pad one axis of `x` with a constant. Negative widths crop."""
    return pad_constant(x, [(before, after), *[(0, 0)] * (x.ndim - 1 - axis)], value)


def _slice_attrs(ranges: Sequence[Range]) -> dict[str, Integers]:
    starts = tuple(0 if identical(r.length, 0) else r.start for r in ranges)
    steps = _effective_steps(tuple(r.length for r in ranges), tuple(r.step for r in ranges))
    return {"starts": starts, "steps": steps}


def _covers(ranges: Sequence[Range], shape: Shape) -> bool:
    """Return whether the ranges select every element, in order."""
    if not identical([r.length for r in ranges], shape):
        return False
    attrs = _slice_attrs(ranges)
    return identical(attrs["starts"], [0] * len(shape)) and set(attrs["steps"]) <= {1}


@slice_.gradient
def _slice_vjp(grad: Tensor, x: Tensor, *, starts: Integers, steps: Integers, shape: Shape) -> Any:
    return overlay.apply(np.zeros((), x.dtype), grad, starts=starts, steps=steps, shape=x.shape)


def _infer_spread(
    x: Spec, *, starts: Integers, steps: Integers, shape: Shape, scalar_axes: Integers = ()
) -> Spec:
    check_shape(shape)
    check_axes(scalar_axes, shape)
    _check_slice(shape, x.shape, starts, steps)
    if not x.size:
        raise ShapeError("the operand must not be empty")
    return Spec(shape, x.dtype)


def _vector_width(size: int, start: int, step: int, whole: int) -> int:
    """Return how many neighbours along an axis are always inside or outside the slice together."""
    return next(
        (n for n in (8, 4) if step == 1 and all(x % n < 1 for x in (size, start, whole))), 1
    )


def _spread_reference(
    x: np.ndarray, *, starts: Integers, steps: Integers, shape: Shape, scalar_axes: Integers = ()
) -> Any:
    for axis, (start, step, whole) in enumerate(zip(starts, steps, shape, strict=True)):
        width = 1 if axis in scalar_axes else _vector_width(x.shape[axis], start, step, whole)
        vector, lane = divmod((np.arange(whole) - start) // step, width)
        x = np.take(x, vector.clip(0, x.shape[axis] // width - 1) * width + lane, axis)
    return x


@op.index_map(
    rule=_infer_spread,
    reference=_spread_reference,
    samples=view_samples(
        ((3, 3), {"starts": (5, 1), "steps": (-2, 3), "shape": (7, 9)}),
        ((4, 16), {"starts": (4, 8), "steps": (1, 1), "shape": (12, 40)}),
        ((4, 8), {"starts": (4, 8), "steps": (1, 1), "shape": (12, 20), "scalar_axes": (0,)}),
    ),
    kinds="i",
)
def _spread(
    index: list[Index],
    operand: Shape,
    *,
    starts: Integers,
    steps: Integers,
    shape: Shape,
    scalar_axes: Integers = (),
) -> list[Index]:
    """Map each index of the whole tensor to its element of the slice, or else to a nearby one.

    Aligned vectors are clamped as a whole, so that each is still one load. That would need a
    guard for dynamic sizes, so those are among the `scalar_axes`.
    """
    steps, found = _effective_steps(operand, steps), []
    for axis, (i, start, step, size) in enumerate(zip(index, starts, steps, operand, strict=True)):
        width = 1 if axis in scalar_axes else _vector_width(size, start, step, shape[axis])
        vector, lane = divmod((i - start if step > 0 else start - i) // abs(step), width)
        found.append(vector.clamp(size // width) * width + lane)
    return found


def _slices(part: Shape, starts: Integers, steps: Integers) -> Any:
    return np.ix_(*(a + b * np.arange(n) for n, a, b in zip(part, starts, steps, strict=True)))


def _infer_covered(*, part: Shape, starts: Integers, steps: Integers, shape: Shape) -> Spec:
    check_shape(part)
    check_shape(shape)
    _check_slice(shape, part, starts, steps)
    return Spec(shape, bool_)


def _covered_element(
    flat: Index, *, part: Shape, starts: Integers, steps: Integers, shape: Shape
) -> k.Scalar:
    if 0 in part:
        return k.constant(False, bool_)
    conditions, steps = [k.constant(True, bool_)], _effective_steps(part, steps)
    for i, count, start, step in zip(unflatten(flat, shape), part, starts, steps, strict=True):
        position, remainder = divmod(i - start if step > 0 else start - i, abs(step))
        # Emit only the comparisons that the bounds of the index do not already decide.
        if not always_at_most(0, position.low):
            conditions.append(k.scalar(position) >= 0)
        if not always_less(position.high, count):
            conditions.append(k.scalar(position) < count)
        if remainder.high:
            conditions.append(k.scalar(remainder) == 0)
    return functools.reduce(operator.and_, conditions)


_STRIDED = {"starts": (5, 1), "steps": (-2, 3), "shape": (7, 9)}
# A mask that is true inside a slice. It is computed from the index, so it needs no memory.
_covered = op.Op(
    "covered",
    _infer_covered,
    lambda *, part, **attrs: _overlay_reference(np.False_, np.ones(part, bool), **attrs),
    Position(_covered_element),
    lambda rng, dtype: [op.Sample("strided", (), {"part": (3, 2), **_STRIDED})],
    "b",
)


def _infer_overlay(base: Spec, x: Spec, *, starts: Integers, steps: Integers, shape: Shape) -> Spec:
    _infer_covered(part=x.shape, starts=starts, steps=steps, shape=shape)
    if base.shape not in ((), shape):
        raise ShapeError(
            f"the base of a slice update must be a scalar or have the shape {shape}, not "
            f"{base.shape}"
        )
    return Spec(shape, op.check_kinds("buifc", base, x))


def _overlay_reference(
    base: Any, x: np.ndarray, *, starts: Integers, steps: Integers, shape: Shape
) -> np.ndarray:
    result = np.array(np.broadcast_to(base, shape))
    result[_slices(x.shape, starts, steps)] = x
    return result


def _overlay_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    cases: dict[str, tuple[Shape, Shape, dict]] = {
        "strided": ((7, 9), (3, 2), _STRIDED),
        "padded": ((), (3, 4), {"starts": (1, 4), "steps": (1, 1), "shape": (5, 12)}),
        "nothing": ((7, 9), (0, 2), _STRIDED),
    }
    for name, (*shapes, attrs) in cases.items():
        operands = tuple(op.random_array(rng, shape, dtype) for shape in shapes)
        yield op.Sample(name, operands, attrs, smooth=True, exact=True)


@op.composite(
    rule=_infer_overlay, reference=_overlay_reference, samples=_overlay_samples, kinds="buifc"
)
def overlay(base: Tensor, x: Tensor, **attrs: Any) -> Tensor:
    """Replace a strided slice of `base` with `x`."""
    if not x.size:
        return broadcast_to(base, attrs["shape"])
    sizes = zip(x.shape, attrs["starts"], attrs["shape"], strict=True)
    dynamic = tuple(axis for axis, found in enumerate(sizes) if not is_static(found))
    spread = _spread.apply(x, **attrs, **({"scalar_axes": dynamic} if dynamic else {}))
    return where(_covered.apply(part=x.shape, **attrs), spread, base)


@overlay.gradient
def _overlay_vjp(grad: Tensor, base: Tensor, x: Tensor, **attrs: Any) -> Any:
    return (
        lambda: where(_covered.apply(part=x.shape, **attrs), 0, grad),
        lambda: slice_.apply(grad, **(attrs | {"shape": x.shape})),
    )
