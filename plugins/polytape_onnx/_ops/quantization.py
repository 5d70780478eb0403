"""Linear quantization to integers of 8 bits or more, and integer matmul and convolution."""

from __future__ import annotations

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape_onnx._ops.common import (
    along_axis,
    check_broadcasts,
    index_axis,
    normalize_axis,
    upcast,
)
from polytape_onnx._ops.convolution import conv
from polytape_onnx._ops.windows import AutoPad
from polytape_onnx._registry import Ints, converts


def _broadcastable(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Expand a per-tensor, per-axis or per-block scale or zero point to broadcast with `x`."""
    if parameter.size == 1 and not block_size:
        return parameter.reshape(())
    axis = normalize_axis(axis, x.ndim)
    if block_size:
        parameter = index_axis(
            pt.repeat(parameter, block_size, axis=axis), axis, slice(x.shape[axis])
        )
    else:
        parameter = along_axis(parameter, axis, x.ndim)
    return check_broadcasts(parameter, x.shape, "the scale or the zero point")


def _saturate(x: Tensor, dtype: np.dtype) -> Tensor:
    return pt.clip(x, pt.iinfo(dtype).min, pt.iinfo(dtype).max).astype(dtype)


@converts("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
    precision: np.dtype | None = None,
    saturate: int = 1,  # It affects only 8-bit floats, which are unsupported.
) -> Tensor:
    dtype = precision or scale.dtype
    steps = upcast(
        pt.round(x.astype(dtype) / _broadcastable(scale, x, axis, block_size).astype(dtype))
    )
    if zero is None:
        return _saturate(steps, output_dtype or pt.uint8)
    return _saturate(steps + _broadcastable(zero, x, axis, block_size), zero.dtype)


@converts("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
) -> Tensor:
    steps = _minus_zero_point(
        x, None if zero is None else _broadcastable(zero, x, axis, block_size)
    )
    return (steps * upcast(_broadcastable(scale, x, axis, block_size))).astype(
        output_dtype or scale.dtype
    )


@converts("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = pt.minimum(x.min(), 0), pt.maximum(x.max(), 0)
    scale = pt.where(high == low, 1, (high - low) / 255)
    zero = _saturate(pt.round(-low / scale), pt.uint8)
    return quantize(x, scale, zero), scale, zero


def _minus_zero_point(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.astype(pt.int32) if zero is None else x.astype(pt.int32) - zero.astype(pt.int32)


@converts("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if a_zero is not None and a_zero.ndim == 1 and a.ndim > 1:
        a_zero = a_zero[:, None]  # A zero point for each row.
    return _minus_zero_point(a, a_zero) @ _minus_zero_point(b, b_zero)


@converts("ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    return conv(
        _minus_zero_point(x, None if x_zero is None else x_zero.reshape(())),
        _minus_zero_point(
            weight, None if weight_zero is None else _broadcastable(weight_zero, weight, 0, 0)
        ),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
