"""The source indices and weights of Resize along one axis. They need only NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

import polytape as pt
from polytape import op
from polytape_onnx._limits import check_index_table, check_unroll

Coordinates = Literal[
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
_RADII = {"linear": 1, "cubic": 2}


class Axis(NamedTuple):
    """The resizing of the region from `start` to `end` of one axis, from `size` to `length`.

    The fields are the attributes of this module's ops. `method` is "linear", "cubic" or a rounding
    to the nearest neighbour. A `stretch` below 1 widens the filter.
    """

    size: int
    length: int
    scale: float
    start: float
    end: float
    coordinates: str
    method: str
    stretch: float = 1.0
    cubic_a: float = -0.75
    exclude_outside: bool = False

    @property
    def taps(self) -> int:
        return 2 * math.ceil(_RADII[self.method] / self.stretch) if self.method in _RADII else 1

    def sources(self) -> np.ndarray:
        """Return the input coordinate of each output element."""
        # onnxruntime computes nearest neighbours in float32, whose rounding can decide a tie.
        dtype: Any = np.float64 if self.method in _RADII else np.float32
        new, last, scale = np.arange(self.length, dtype=dtype), self.size - 1, dtype(self.scale)
        mode = self.coordinates
        if mode == "align_corners":
            return new * last / max(self.length - 1, 1)
        if mode == "tf_crop_and_resize":
            start, end = dtype(self.start), dtype(self.end)
            if self.length == 1:
                return new + (start + end) * last / 2
            return start * last + new * (end - start) * last / (self.length - 1)
        if mode == "asymmetric" or (mode == "pytorch_half_pixel" and self.length == 1):
            return new / scale
        if mode == "tf_half_pixel_for_nn":
            return (new + 0.5) / scale
        if mode == "half_pixel_symmetric" and self.length:
            shift = self.size / 2 * (1 - self.length / (scale * self.size))
            return shift + (new + 0.5) / scale - 0.5
        return (new + 0.5) / scale - 0.5

    def indices(self) -> np.ndarray:
        """Return a row for each filter tap. An index may be outside the axis."""
        sources, radius = self.sources().astype(np.float64), self.taps // 2
        if self.method in _ROUNDINGS:
            return _ROUNDINGS[self.method](sources)[None]
        return np.floor(sources) + np.arange(1 - radius, radius + 1)[:, None]


def _checked(attrs: dict[str, Any]) -> Axis:
    try:
        axis = Axis(**attrs)
    except TypeError as error:
        raise pt.ArgumentError(str(error)) from None
    numbers = axis.scale, axis.start, axis.end, axis.stretch, axis.cubic_a
    if not (
        all(isinstance(n, int) and not isinstance(n, bool) and n >= 0 for n in axis[:2])
        and all(isinstance(x, float) and (not op.is_static(x) or math.isfinite(x)) for x in numbers)
        and axis.coordinates in get_args(Coordinates)
        and axis.method in (*_ROUNDINGS, *_RADII)
        and isinstance(axis.exclude_outside, bool)
        and 2**-40 < axis.stretch <= 1
        and (not op.is_static(axis.scale) or 2**-100 < axis.scale < 2**100 or axis.length == 0)
        and (axis.size >= 1 or axis.length <= 0)
    ):
        raise pt.ShapeError(f"cannot resize {axis}")
    check_unroll(axis.taps, "terms for each element")
    check_index_table(op.max_size(axis.size, axis.taps * axis.length))
    return axis


def _infer_indices(**attrs: Any) -> op.Spec:
    axis = _checked(attrs)
    return op.Spec((axis.taps, axis.length), pt.int32)


def _infer_weights(*, dtype: np.dtype, **attrs: Any) -> op.Spec:
    if not isinstance(dtype, np.dtype):
        raise pt.DTypeError(f"{dtype!r} is not a dtype")
    spec = op.Spec(_infer_indices(**attrs).shape, dtype)
    op.check_kinds("fc", spec)
    return spec


def _infer_inside(**attrs: Any) -> op.Spec:
    return op.Spec((_checked(attrs).length,), pt.bool)


_NEAREST = Axis(5, 8, 1.6, 0.0, 1.0, "asymmetric", "floor")._asdict()
_CUBIC = Axis(9, 4, 4 / 9, -0.2, 0.9, "tf_crop_and_resize", "cubic", 0.5, -0.5, True)._asdict()


@op.table(rule=_infer_indices, cases=[_NEAREST, _CUBIC])
def onnx_resize_indices(**attrs: Any) -> np.ndarray:
    axis = Axis(**attrs)
    return np.clip(np.nan_to_num(axis.indices()), 0, axis.size - 1)


@op.table(rule=_infer_weights, cases=[_CUBIC | {"dtype": None}], kinds="f")
def onnx_resize_weights(*, dtype: np.dtype, **attrs: Any) -> np.ndarray:
    axis = Axis(**attrs)
    indices, a = axis.indices(), axis.cubic_a
    distance = abs(indices - axis.sources()) * axis.stretch
    if axis.method == "cubic":
        inner = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        outer = a * (((distance - 5) * distance + 8) * distance - 4)
        weights = np.where(distance < 1, inner, np.where(distance < 2, outer, 0))
    else:
        weights = np.maximum(1 - distance, 0)
    if axis.exclude_outside:
        weights = weights * ((indices >= 0) & (indices < axis.size))
    totals = weights.sum(0)
    return weights / np.where(totals == 0, 1, totals)


@op.table(rule=_infer_inside, cases=[_CUBIC], kinds="b")
def onnx_resize_inside(**attrs: Any) -> np.ndarray:
    axis = Axis(**attrs)
    sources = axis.sources()
    return (sources >= 0) & (sources <= axis.size - 1)
