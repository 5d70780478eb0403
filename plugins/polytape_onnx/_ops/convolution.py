"""Convolution and its transpose, over one to three axes."""

from __future__ import annotations

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape_onnx._ops.common import along_axis, tape_op
from polytape_onnx._ops.windows import AutoPad, Window, negative_pads_error
from polytape_onnx._registry import Ints, converts
from polytape_onnx._values import objects


def _kernel_shape(weight: Tensor, kernel_shape: Ints | None) -> Ints:
    if kernel_shape not in (None, (), weight.shape[2:]):
        raise pt.ShapeError(f"kernel_shape is {kernel_shape}, but the weight is {weight.shape}")
    return weight.shape[2:]


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise pt.ShapeError(f"the bias must have the shape {y.shape[1:2]}, not {bias.shape}")
    return y if bias is None else y + along_axis(bias, 1, y.ndim)


@converts("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = Window.of(_kernel_shape(weight, kernel_shape), strides, dilations, pads).over(
        x.shape, auto_pad
    )
    return _add_bias(tape_op("convolution")(x, weight, groups=group, **window.attrs), bias)


@converts("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = Window.of(_kernel_shape(weight, kernel_shape), strides, dilations, pads).over(
        x.shape, "NOTSET"
    )
    spatial_shape, rank = objects(x.shape[2:], (x.ndim - 2,)), len(window.sizes)
    reach = (spatial_shape - 1) * window.strides + window.extents
    full = reach + (output_padding or 0)
    if output_shape or auto_pad.startswith("SAME"):
        shape = np.array(output_shape[-rank:]) if output_shape else spatial_shape * window.strides
        if not output_shape and (full < shape).any():
            raise negative_pads_error(auto_pad)
        window = window.padded_by((full - shape).tolist(), auto_pad)
    else:
        window = window.over(x.shape, auto_pad)
        shape = full - window.before - window.after
    window = window._replace(after=tuple((reach - window.before - shape).tolist()))
    attrs = {"shape": tuple(shape.tolist()), "groups": group, **window.attrs}
    return _add_bias(tape_op("transposed_convolution")(x, weight, **attrs), bias)
