"""Resize, one axis at a time, with source indices and weights computed on the host."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape.op import is_static
from polytape_onnx._limits import check_index_table
from polytape_onnx._ops.common import along_axis, normalize_axes, tape_op, upcast
from polytape_onnx._registry import Ints, converts
from polytape_onnx._resize_tables import (
    Axis,
    Coordinates,
    onnx_resize_indices,
    onnx_resize_inside,
    onnx_resize_weights,
)

_MAX_RATIO = 256  # A scale whose fraction has larger terms needs a static size.


@converts("Resize")
def resize(
    x: Tensor,
    roi: np.ndarray | None = None,
    scales: np.ndarray | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
) -> Tensor:
    if mode != "nearest" and x.dtype.kind in "bui":
        raise pt.UnsupportedError(f"mode={mode!r} is not supported for {x.dtype}")
    axes = normalize_axes(axes or range(x.ndim), x.ndim)
    old = [x.shape[axis] for axis in axes]
    crops = coordinate_transformation_mode.startswith("tf_crop")
    counts, factors = _output_sizes(old, scales, sizes, keep_aspect_ratio_policy)
    region = roi.reshape(2, -1).tolist() if crops and roi is not None and roi.size else None
    bounds = region or ([0.0] * len(old), [1.0] * len(old))
    y = x if mode == "nearest" else upcast(x)
    inside: Any = np.ones((1,) * x.ndim, bool)
    for axis, size, length, scale, start, end in zip(
        axes, old, counts, factors, *bounds, strict=True
    ):
        if _is_same(size, length) and is_static(scale) and (scale, start, end) == (1, 0, 1):
            continue
        plan = Axis(
            *(size, length, scale, float(start), float(end), coordinate_transformation_mode),
            nearest_mode if mode == "nearest" else mode,
            float(min(scale, 1)) if antialias and mode != "nearest" and length else 1.0,
            float(cubic_coeff_a),
            bool(exclude_outside),
        )
        if crops:
            check_index_table(inside.size * length)
            inside = inside & along_axis(onnx_resize_inside(**plan._asdict()), axis, x.ndim)
        y = _nearest(y, axis, plan) if mode == "nearest" else _interpolate(y, axis, plan)
    y = y.astype(x.dtype)
    if isinstance(inside, np.ndarray) and inside.all():
        return y
    return pt.where(inside, y, np.array(extrapolation_value).astype(x.dtype))


def _is_same(a: int, b: int) -> bool:
    return is_static(a - b) and a == b


def _scaled(size: int, scale: np.floating) -> int:
    """Return the size of the output, for which ONNX multiplies in the scale's dtype."""
    numerator, denominator = float(scale).as_integer_ratio()
    if (
        not is_static(size)
        and max(numerator, denominator) <= _MAX_RATIO
        and size * numerator < 2**24
    ):
        return size * numerator // denominator
    return int(scale * np.array(size, scale.dtype))


def _output_sizes(
    old: list[int], scales: np.ndarray | None, sizes: Ints | None, policy: str
) -> tuple[list[int], list[float]]:
    """Return the output sizes, and the scales that map the coordinates."""
    if (scales is not None and scales.size > 0) == bool(sizes):
        raise pt.ArgumentError("it needs exactly one of scales and sizes")
    if not sizes:
        assert scales is not None
        if scales.shape != (len(old),) or not (np.isfinite(scales) & (scales > 0)).all():
            raise pt.ShapeError(f"the scales {scales.tolist()} do not fit the sizes {old}")
        return list(map(_scaled, old, scales)), scales.astype(float).tolist()
    factors = [
        1.0 if _is_same(new, size) or not size else new / size
        for new, size in zip(sizes, old, strict=True)
    ]
    if policy == "stretch":
        return list(sizes), factors
    factor = min(factors) if policy == "not_larger" else max(factors)
    return [int(factor * size + 0.5) for size in old], [factor] * len(old)


def _nearest(x: Tensor, axis: int, plan: Axis) -> Tensor:
    # A power of two is exact in float32, so these modes then repeat elements at any size.
    is_doubling = is_static(plan.scale) and plan.scale in (2, 4, 8, 16)
    if (
        is_doubling
        and (plan.coordinates, plan.method) == ("asymmetric", "floor")
        and plan.length < 2**24
    ):
        return pt.repeat(x, int(plan.scale), axis=axis)
    return _gather_axis(x, axis, onnx_resize_indices(**plan._asdict())[0])


def _gather_axis(x: Tensor, axis: int, rows: Any) -> Tensor:
    size = x.shape[axis]
    if isinstance(rows, Tensor):
        return tape_op("gather")(x, rows, axis=axis)
    if size and np.array_equal(rows, np.arange(size).repeat(rows.size // size)):
        return pt.repeat(x, rows.size // size, axis=axis)  # A view, which needs no index table.
    return pt.take(x, rows, axis=axis)


def _interpolate(x: Tensor, axis: int, plan: Axis) -> Tensor:
    """A tap whose weights are all zero is left out, so that it spreads no infinity."""
    indices = onnx_resize_indices(**plan._asdict())
    weights, terms = onnx_resize_weights(**plan._asdict(), dtype=x.dtype), []
    for tap in range(plan.taps):
        is_used = weights[tap].any()
        if isinstance(is_used, Tensor) or is_used or not plan.length:
            term = _gather_axis(x, axis, indices[tap]) * along_axis(weights[tap], axis, x.ndim)
            terms.append(pt.where(is_used, term, 0) if isinstance(is_used, Tensor) else term)
    return sum(terms[1:], terms[0])
