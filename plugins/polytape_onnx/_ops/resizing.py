"""Resize, one axis at a time, with source indices and weights computed on the host."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape_onnx._limits import check_index_table, check_unroll
from polytape_onnx._ops.common import along_axis, normalize_axes, upcast
from polytape_onnx._registry import Ints, converts

_Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_TIE_TOLERANCE = 1e-6  # A coordinate this close to halfway counts as a tie.
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE_TOLERANCE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE_TOLERANCE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    """The resizing of the region from `start` to `end` of one axis, from `size` to `new_size`."""

    size: int
    new_size: int
    scale: float
    start: float
    end: float

    def sources(self, mode: _Coordinates, dtype: type[np.floating]) -> np.ndarray:
        """Return the input coordinate of each output element."""
        new, last, scale = np.arange(self.new_size, dtype=dtype), self.size - 1, dtype(self.scale)
        if mode == "align_corners":
            return new * last / max(self.new_size - 1, 1)
        if mode == "tf_crop_and_resize":
            start, end = dtype(self.start), dtype(self.end)
            if self.new_size == 1:
                return new + (start + end) * last / 2
            return start * last + new * (end - start) * last / (self.new_size - 1)
        if mode == "asymmetric" or (mode == "pytorch_half_pixel" and self.new_size == 1):
            return new / scale
        if mode == "tf_half_pixel_for_nn":
            return (new + 0.5) / scale
        shift = self.size / 2 * (1 - self.new_size / (scale * self.size))
        return (shift if mode == "half_pixel_symmetric" else 0) + (new + 0.5) / scale - 0.5


@converts("Resize")
def resize(
    x: Tensor,
    roi: np.ndarray | None = None,
    scales: np.ndarray | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: _Coordinates = "half_pixel",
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
    plans = map(
        _Axis._make,
        zip(old, counts, factors, *region or ([0] * len(old), [1] * len(old)), strict=True),
    )
    y, inside = x if mode == "nearest" else upcast(x), np.ones((1,) * x.ndim, bool)
    for axis, plan in zip(axes, plans, strict=True):
        if plan == (plan.size, plan.size, 1, 0, 1):
            continue
        check_index_table(max(plan.size, plan.new_size))
        # onnxruntime computes nearest neighbours in float32, whose rounding can decide a tie.
        precision = np.float32 if mode == "nearest" else np.float64
        sources = plan.sources(coordinate_transformation_mode, precision)
        if crops:
            check_index_table(inside.size * plan.new_size)
            inside = inside & along_axis((sources >= 0) & (sources <= plan.size - 1), axis, x.ndim)
        if mode == "nearest":
            y = _gather_axis(y, axis, _ROUNDINGS[nearest_mode](sources.astype(np.float64)))
            continue
        stretch = min(plan.scale, 1) if antialias else 1
        indices, weights = _taps(sources, stretch, cubic_coeff_a if mode == "cubic" else None)
        if exclude_outside:
            weights = weights * ((indices >= 0) & (indices < plan.size))
        totals = weights.sum(0)
        y = _interpolate(y, axis, indices, weights / np.where(totals == 0, 1, totals))
    y = y.astype(x.dtype)
    return y if inside.all() else pt.where(inside, y, np.array(extrapolation_value).astype(x.dtype))


def _output_sizes(
    old: list[int], scales: np.ndarray | None, sizes: Ints | None, policy: str
) -> tuple[list[int], list[float]]:
    """Return the output sizes, and the scales that map the coordinates."""
    if (scales is not None and scales.size > 0) == bool(sizes):
        raise pt.ArgumentError("it needs exactly one of scales and sizes")
    if not sizes:
        assert scales is not None
        if scales.shape != (len(old),) or not (scales > 0).all():
            raise pt.ShapeError(f"the scales {scales.tolist()} do not fit the sizes {old}")
        return (scales * np.array(old, scales.dtype)).astype(int).tolist(), scales.tolist()
    factors = [new / size if size else 1 for new, size in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return list(sizes), factors
    factor = min(factors) if policy == "not_larger" else max(factors)
    return [int(factor * size + 0.5) for size in old], [factor] * len(old)


def _taps(sources: np.ndarray, stretch: float, a: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Return indices and weights, with a row for each filter tap. With `a`, the filter is cubic."""
    radius = math.ceil((1 if a is None else 2) / stretch) if sources.size else 1
    check_unroll(2 * radius, "terms for each element")
    check_index_table(2 * radius * sources.size)
    indices = np.floor(sources) + np.arange(1 - radius, radius + 1)[:, None]
    distance = abs(indices - sources) * stretch
    if a is None:
        return indices, np.maximum(1 - distance, 0)
    inner = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    outer = a * (((distance - 5) * distance + 8) * distance - 4)
    return indices, np.where(distance < 1, inner, np.where(distance < 2, outer, 0))


def _gather_axis(x: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    size = x.shape[axis]
    rows = np.clip(indices, 0, size - 1).astype(np.int32)
    if size and np.array_equal(rows, np.arange(size).repeat(rows.size // size)):
        return pt.repeat(x, rows.size // size, axis=axis)  # A view, which needs no index table.
    return pt.take(x, rows, axis=axis)


def _interpolate(x: Tensor, axis: int, indices: np.ndarray, weights: np.ndarray) -> Tensor:
    terms = [
        _gather_axis(x, axis, rows) * along_axis(tap_weights.astype(x.dtype), axis, x.ndim)
        for rows, tap_weights in zip(indices, weights, strict=True)
        if tap_weights.any() or not tap_weights.size
    ]
    return sum(terms[1:], terms[0])
