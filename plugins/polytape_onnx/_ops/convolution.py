"""Convolution and its transpose, over one to three axes."""

from __future__ import annotations

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape_onnx._ops.conventions import along, tape_op
from polytape_onnx._ops.windows import AutoPad, Grid, refused_gap
from polytape_onnx._table import Ints, converts


def _kernel(weight: Tensor, kernel_shape: Ints | None) -> Ints:
    if kernel_shape not in (None, (), weight.shape[2:]):
        raise pt.ShapeError(f"kernel_shape is {kernel_shape}, and the weight is {weight.shape}")
    return weight.shape[2:]


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise pt.ShapeError(f"the bias must have the shape {y.shape[1:2]}, not {bias.shape}")
    return y if bias is None else y + along(bias, 1, y.ndim)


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
    grid = Grid.of(_kernel(weight, kernel_shape), strides, dilations, pads).over(x.shape, auto_pad)
    return _biased(tape_op("convolution")(x, weight, groups=group, **grid.attrs), bias)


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
    grid = Grid.of(_kernel(weight, kernel_shape), strides, dilations, pads).over(x.shape, "NOTSET")
    plane, rank = np.array(x.shape[2:]), len(grid.sizes)
    reach = (plane - 1) * grid.strides + grid.extents
    full = reach + (output_padding or 0)
    if output_shape or auto_pad.startswith("SAME"):
        shape = np.array(output_shape[-rank:]) if output_shape else plane * grid.strides
        if not output_shape and (full < shape).any():
            raise refused_gap(auto_pad)
        grid = grid.padded_by((full - shape).tolist(), auto_pad)
    else:
        grid = grid.over(x.shape, auto_pad)
        shape = full - grid.before - grid.after
    grid = grid._replace(after=tuple((reach - grid.before - shape).tolist()))
    attrs = {"shape": tuple(shape.tolist()), "groups": group, **grid.attrs}
    return _biased(tape_op("transposed_convolution")(x, weight, **attrs), bias)
