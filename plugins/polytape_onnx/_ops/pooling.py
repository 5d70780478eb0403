"""Pooling, over one to three axes."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape.op import is_static, max_size
from polytape_onnx._limits import check_index_table
from polytape_onnx._ops.common import along_axis, tape_op, upcast
from polytape_onnx._ops.windows import AutoPad, Window
from polytape_onnx._registry import Ints, converts


@converts("MaxPool")
def max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    storage_order: Literal[0, 1] = 0,
    strides: Ints | None = None,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    window = Window.of(kernel_shape, strides, dilations, pads).over(x.shape, auto_pad)
    window = window.with_ceil_mode(x.shape) if ceil_mode else window
    y = tape_op("max_pool")(x, **window.attrs)
    return y if outputs == 1 else (y, _max_indices(x, y, window, storage_order).astype(pt.int64))


def _max_indices(x: Tensor, y: Tensor, window: Window, storage_order: int) -> Tensor:
    """Return the index in the flattened input of the first maximum of each window."""
    rank, values = len(window.sizes), _windows(x, window)
    positions = _windows(pt.arange(x.size).reshape(x.shape), window, x.size)
    largest = y.reshape(*y.shape[:2], *[1] * rank, *y.shape[2:])
    first = pt.where((values == largest) | pt.isnan(values), positions, x.size).min(
        range(2, 2 + rank)
    )
    if not storage_order:
        return first
    by_columns = pt.arange(x.size).reshape(*x.shape[:2], *x.shape[:1:-1])
    return pt.permute_dims(by_columns, (0, 1, *range(x.ndim - 1, 1, -1))).reshape(x.size)[first]


def _windows(x: Tensor, window: Window, fill: int = 0) -> Tensor:
    """Return a view whose axes after the first two index within a window, and then the windows."""
    widths = list(zip(window.before, window.after, strict=True))
    padded = F.pad(x, [n for pair in widths[::-1] for n in pair], value=fill)
    return tape_op("slide")(
        padded, sizes=window.sizes, strides=window.strides, dilations=window.dilations
    )


def _lp_norm(x: Tensor, p: int, axes: range) -> Tensor:
    """The powers are taken relative to the largest magnitude, so that they stay in range."""
    magnitudes = abs(upcast(x))
    largest = magnitudes.detach().max(axes, keepdims=True) if x.size else pt.ones((), dtype=x.dtype)
    unit = pt.where(pt.isfinite(largest) & (largest > 0), largest, 1)
    return (((magnitudes / unit) ** p).sum(axes, keepdims=True) ** (1 / p) * unit).astype(x.dtype)


@converts("AveragePool")
def average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = Window.of(kernel_shape, strides, dilations, pads).over(x.shape, auto_pad)
    attrs = (window.with_ceil_mode(x.shape) if ceil_mode else window).attrs
    whole = math.prod(window.sizes)
    means = tape_op("average_pool")(
        upcast(x), counted=(0,) * len(window.sizes), divisor=whole, **attrs
    )
    if not ceil_mode and (count_include_pad or not any((*window.before, *window.after))):
        return means.astype(x.dtype)
    check_index_table(math.prod(means.shape[2:]))
    counts: Any = 1
    xp: Any = np if is_static((x.shape[2:], window)) else pt
    axes = zip(x.shape[2:], means.shape[2:], *window, strict=True)
    for axis, (size, windows, taps, stride, dilation, before, after) in enumerate(axes, 2):
        check_index_table(max_size(windows, 1) * taps)
        positions = xp.arange(windows)[:, None] * stride + xp.arange(taps) * dilation - before
        low, high = (-before, size + after) if count_include_pad else (0, size)
        last = (windows - 1) * stride + (taps - 1) * dilation - before
        if count_include_pad and dilation > 1 and windows and last >= high:
            raise pt.UnsupportedError(
                "count_include_pad is not supported where ceil_mode lets a dilated window pass "
                "the pads, since ONNX's tests and onnxruntime count that part differently"
            )
        counts = counts * along_axis(((positions >= low) & (positions < high)).sum(1), axis, x.ndim)
    shares = counts.astype(means.dtype) / whole
    return (means / (shares if xp is pt or np.ptp(shares) else shares.flat[0])).astype(x.dtype)


@converts("LpPool")
def lp_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = Window.of(kernel_shape, strides, dilations, pads).over(x.shape, auto_pad)
    windows = _windows(x, window.with_ceil_mode(x.shape) if ceil_mode else window)
    return _lp_norm(windows, p, range(2, x.ndim)).reshape(*x.shape[:2], *windows.shape[x.ndim :])


@converts("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim), keepdims=True)


@converts("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return _lp_norm(x, p, range(2, x.ndim))
