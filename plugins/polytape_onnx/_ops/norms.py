"""Normalization. `stash_type` is the minimum precision of the statistics."""

from __future__ import annotations

import functools
from typing import Literal

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_onnx._limits import check_unroll
from polytape_onnx._ops.common import check_broadcasts, index_axis, normalize_axis, rescaled, upcast
from polytape_onnx._registry import Ints, converts


def _in_stash_type(x: Tensor, stash_type: np.dtype | None) -> Tensor:
    """Float32 needs no conversion, because the norms compute in at least that."""
    return x.astype(pt.float64) if stash_type == "float64" else x


@converts("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: np.dtype | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    axis, wide = normalize_axis(axis, x.ndim), _in_stash_type(x, stash_type)
    y = F.layer_norm(wide, x.shape[axis:], eps=epsilon).astype(x.dtype)
    y = y * check_broadcasts(scale, x.shape, "the scale")
    y = y if bias is None else y + check_broadcasts(bias, x.shape, "the bias")
    if outputs == 1:
        return (y,)
    axes, wide = range(axis, x.ndim), upcast(wide)
    statistics = (
        wide.mean(axes, keepdims=True),
        1 / pt.hypot(wide.std(axes, keepdims=True), epsilon**0.5),
    )
    return y, *(statistic.astype(stash_type or pt.float32) for statistic in statistics)


@converts("RMSNormalization")
def rms_norm(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: np.dtype | None = None,
) -> Tensor:
    y = F.rms_norm(
        _in_stash_type(x, stash_type), x.shape[normalize_axis(axis, x.ndim) :], eps=epsilon
    )
    return (y.astype(x.dtype) * check_broadcasts(scale, x.shape, "the scale")).astype(scale.dtype)


@converts("GroupNormalization", since=21)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: np.dtype | None = None,
) -> Tensor:
    wide = upcast(_in_stash_type(x, stash_type))
    return F.group_norm(wide, num_groups, scale, bias, epsilon).astype(x.dtype)


@converts("GroupNormalization")
def group_norm_scaled_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5, num_groups: int
) -> Tensor:
    scale, bias = (pt.repeat(y, x.shape[1] // num_groups) for y in (scale, bias))
    return group_norm(x, scale, bias, epsilon=epsilon, num_groups=num_groups)


@converts("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, bias, epsilon=epsilon, num_groups=x.shape[1])


@converts("BatchNormalization", max_outputs=1)  # Before opset 14, extra outputs mean training.
@converts("BatchNormalization", since=14)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    wide, axes = upcast(x[:, None] if x.ndim == 1 else x), (0, *range(2, x.ndim))
    if training_mode:  # Unlike batch_norm, a group for each channel allows a single value.
        y = F.group_norm(pt.moveaxis(wide, 1, 0)[None], wide.shape[1], scale, bias, epsilon)
        y = pt.moveaxis(y[0], 0, 1)
    else:
        y = F.batch_norm(wide, mean, variance, scale, bias, eps=epsilon)
    y = y.reshape(x.shape).astype(x.dtype)
    if not training_mode:
        return (y,)
    pairs = zip((mean, variance), (wide.mean(axes), wide.var(axes)), strict=True)
    return y, *((upcast(a) * momentum + b * (1 - momentum)).astype(a.dtype) for a, b in pairs)


@converts("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    wide, over = upcast(x), axes or None
    std = wide.std(over, keepdims=True) + epsilon
    return ((wide - wide.mean(over, keepdims=True)) / std).astype(x.dtype)


@converts("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    wide, _ = rescaled(upcast(x), (axis,))
    total = (abs(wide) if p == 1 else wide * wide).sum(axis, keepdims=True)
    return pt.where(total == 0, 0, wide / (total if p == 1 else pt.sqrt(total))).astype(x.dtype)


@converts("LRN")
def lrn(
    x: Tensor, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Tensor:
    check_unroll(size, "channels in a window")
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    padded = pt.pad(abs(upcast(x)), widths)
    window = [index_axis(padded, 1, slice(i, i + x.shape[1])) for i in range(size)]
    # Large values are squared in a unit that keeps them in range.
    largest = functools.reduce(pt.maximum, window).detach()
    unit = pt.where(pt.isfinite(largest), pt.maximum(largest * 2.0**-20, 1), 1)
    total = bias / unit / unit + alpha / size * sum(pt.square(y / unit) for y in window)
    factor = unit**-beta
    return (x * factor / total**beta * factor).astype(x.dtype)
