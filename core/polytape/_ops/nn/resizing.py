"""Interpolation, and padding with PyTorch's arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, int32, widened
from polytape._base.errors import ArgumentError, ShapeError
from polytape._base.symbolic.bounds import identical, maximum, minimum
from polytape._base.symbolic.sizes import is_static, is_symbolic
from polytape._ops.arguments import as_integers, check_choice, check_shape, check_type
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.comparison import where
from polytape._ops.indexing.data_dependent import repeat
from polytape._ops.indexing.gather import gather
from polytape._ops.nn.windows import Sizes, per_axis
from polytape._ops.shape import manipulation
from polytape._ops.shape.slicing import pad_constant
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor, assignable

Steps = tuple[float, ...]
_METHODS = ("nearest", "nearest-exact", "linear", "corners")
_LINEAR = ("linear", "bilinear", "trilinear")
_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _source_coordinates(size: int, count: int, step: float, method: str) -> np.ndarray:
    """Return the coordinate on the input axis of each element of the output axis."""
    indices = np.arange(count)
    if method == "corners":
        return indices * ((size - 1) / max(count - 1, 1))
    if method == "linear":
        return np.clip((indices + 0.5) * step - 0.5, 0, size - 1)
    # Compute in float32 like PyTorch, because the rounding decides which neighbour is nearest.
    centres = indices.astype(np.float32) + (0.5 if method == "nearest-exact" else 0.0)
    return np.minimum(np.floor(centres * np.float32(step)), size - 1)


def _infer(x: Spec, *, shape: Shape, steps: Steps, method: str) -> Spec:
    check_shape(shape)
    check_choice(method, _METHODS, "the method")
    check_type(steps, tuple)
    for step in steps:
        check_type(step, float)
    has_axes = len(shape) == len(steps) and 0 < len(shape) <= len(x.shape)
    fits = has_axes and all(is_symbolic(step) or 0 < step < 2**63 for step in steps)
    if not fits or 0 in (*shape, *x.shape[-len(shape) :]):
        raise ShapeError(
            f"cannot resize the last axes of {x.shape} to {shape} by the steps {steps}"
        )
    dtype = op.check_kinds("buifc" if method.startswith("nearest") else "f", x)
    return Spec((*x.shape[: -len(shape)], *shape), dtype)


def _reference(x: np.ndarray, *, shape: Shape, steps: Steps, method: str) -> np.ndarray:
    for axis, (count, step) in enumerate(zip(shape, steps, strict=True), x.ndim - len(shape)):
        sources = _source_coordinates(x.shape[axis], count, step, method)
        left, right = (np.take(x, sources.astype(int) + i, axis, mode="clip") for i in (0, 1))
        weight = (sources % 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = left * (1 - weight) + right * weight if weight.any() else left
    return x


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for method, shape in zip(_METHODS, ((10, 4), (3, 11), (8, 4), (3, 11)), strict=True):
        attrs = {"shape": shape, "steps": (5 / shape[0], 7 / shape[1]), "method": method}
        yield op.Sample(method, (op.random_array(rng, (2, 5, 7), dtype),), attrs, 4, smooth=True)


def _infer_rows(*, size: int, count: int, step: float, method: str) -> Spec:
    return _infer(Spec((size,), int32), shape=(count,), steps=(step,), method="nearest")


def _infer_weights(*, dtype: DType, **attrs: Any) -> Spec:
    check_type(dtype, np.dtype)
    return Spec((2, *_infer_rows(**attrs).shape), dtype)


_AXIS = {"size": 5, "count": 8, "step": 0.625, "method": "linear"}


@op.table(rule=_infer_rows, cases=[_AXIS])
def _resize_rows(**attrs: Any) -> np.ndarray:
    return _source_coordinates(**attrs)


@op.table(rule=_infer_weights, cases=[_AXIS | {"dtype": None}], kinds="f")
def _resize_weights(*, dtype: DType, **attrs: Any) -> np.ndarray:
    """The weights of the element at each of `_resize_rows`, and of the next one."""
    fractions = _source_coordinates(**attrs) % 1
    return np.stack([1 - fractions, fractions])


def _resize_axis(x: Tensor, axis: int, **attrs: Any) -> Tensor:
    size, count, step = attrs["size"], attrs["count"], attrs["step"]
    rows, weights = _resize_rows(**attrs), None
    if not attrs["method"].startswith("nearest"):
        weights = _resize_weights(**attrs, dtype=widened(x.dtype))
    if weights is not None and (isinstance(weights, Tensor) or weights[1].any()):
        left, right = (gather.apply(upcast_half(x), rows + i, axis=axis) for i in (0, 1))
        weights = weights.reshape(2, count, *[1] * (x.ndim - 1 - axis))
        mixed = left * weights[0] + right * weights[1]
        return where(weights[1].any(), mixed, left) if isinstance(weights, Tensor) else mixed
    factor = count // size
    if isinstance(rows, np.ndarray):
        is_repeated = np.array_equal(rows, np.arange(size).repeat(factor))
    else:  # Only a power of two is exact in float32 at any size.
        is_exact = is_static((factor, step)) and factor.bit_count() == 1 and step == 1 / factor
        is_repeated = is_exact and identical(count, size * factor)
    # A repetition is a view, whose gradient is a plain sum.
    return repeat(x, factor, axis=axis) if is_repeated else gather.apply(x, rows, axis=axis)


@op.composite(rule=_infer, reference=_reference, samples=_samples)
def _interpolate(x: Tensor, *, shape: Shape, steps: Steps, method: str) -> Tensor:
    """`steps` are the distances between output elements, measured in input elements."""
    dtype = x.dtype
    for axis, (count, step) in enumerate(zip(shape, steps, strict=True), x.ndim - len(shape)):
        x = _resize_axis(x, axis, size=x.shape[axis], count=count, step=step, method=method)
    return x.astype(dtype)


@_interpolate.function
def interpolate(
    input: ArrayLike,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the spatial axes to a given size, or by a given factor.

    Unlike PyTorch's, it has no `antialias`, and it leaves an axis untouched if `scale_factor` does
    not change its size.

    Args:
        input: A tensor of shape `(N, C, ...)` with one to three spatial axes.
        size: The spatial size of the result. Give either this or `scale_factor`.
        scale_factor: One factor, or one for each spatial axis. Sizes are rounded down.
        mode: `"nearest"`, `"nearest-exact"` or, for one, two or three spatial axes respectively,
            `"linear"`, `"bilinear"` or `"trilinear"`.
        align_corners: In the linear modes, align the centres of the corner elements instead of
            their outer edges.
        recompute_scale_factor: Interpolate by the ratio of the rounded sizes instead of by
            `scale_factor`.

    Example:
        >>> nn.functional.interpolate([[[1.0, 2.0]]], scale_factor=2).tolist()
        [[[1.0, 1.0, 2.0, 2.0]]]
    """
    x = as_tensor(input)
    plane, rank = x.shape[2:], x.ndim - 2
    if not 1 <= rank <= 3:
        raise ShapeError(
            f"interpolate: the input must be (N, C) and one to three more axes, not {x.shape}"
        )
    check_choice(mode, (*_METHODS[:2], _LINEAR[rank - 1]), f"interpolate: for {x.shape}, the mode")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate: give either size or scale_factor")
    if align_corners is not None and mode not in _LINEAR:
        raise ArgumentError(f"interpolate: align_corners does not apply to the mode {mode!r}")
    if size is not None:
        shape, factors = per_axis(size, rank, "interpolate: the size", 1), None
    else:
        given: Any = np.ravel(scale_factor).astype(float)  # type: ignore[arg-type]
        is_valid = len(given) in (1, rank) and np.isfinite(given).all()
        factors = np.broadcast_to(given, rank).tolist() if is_valid else [0.0] * rank
        shape = tuple(math.floor(n * f) for n, f in zip(plane, factors, strict=True))
        if any(count < 1 for count in shape):
            raise ArgumentError(f"interpolate: cannot scale {plane} by {scale_factor}")
    if factors is None or recompute_scale_factor:
        steps = [n / count for n, count in zip(plane, shape, strict=True)]
    else:
        steps = [
            1.0 if n == count else 1 / f for n, count, f in zip(plane, shape, factors, strict=True)
        ]
    method = mode
    if mode in _LINEAR:
        method = "corners" if align_corners else "linear"
    return _interpolate.apply(x, shape=shape, steps=tuple(steps), method=method)


def pad(
    input: ArrayLike, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pad or crop the last axes of a tensor.

    Args:
        input: The tensor to pad.
        pad: The widths before and after the last axis, then those for the axis before it, and so
            on. Negative widths crop.
        mode: `"constant"`, `"reflect"`, `"replicate"` or `"circular"`.
        value: The value that the mode `"constant"` pads with, by default 0.

    Example:
        >>> nn.functional.pad([1, 2, 3], (1, -1)).tolist()
        [0, 1, 2]
    """
    x, amounts = as_tensor(input), as_integers(pad, "pad: the padding")
    check_choice(mode, tuple(_PADDINGS), "pad: the mode")
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ShapeError(f"pad: {amounts} are not pairs for the last axes of {x.shape}")
    amounts += (0,) * (2 * x.ndim - len(amounts))
    widths = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode == "constant":
        return pad_constant(x, widths, assignable(x, False if value is None else value, ()))
    crop, grow = ([[limit(n, 0) for n in pair] for pair in widths] for limit in (minimum, maximum))
    if mode == "circular":  # Crop first, so that cropped elements do not wrap around.
        return manipulation.pad(pad_constant(x, crop), grow, "wrap")
    return pad_constant(manipulation.pad(x, grow, _PADDINGS[mode]), crop)
