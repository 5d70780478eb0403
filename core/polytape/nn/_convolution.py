"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from polytape._base.errors import ArgumentError, ShapeError
from polytape._engine.engine import Engine
from polytape._ops.arguments import check_choice
from polytape._ops.nn.convolution import check_padding_name
from polytape._ops.nn.windows import Sizes, WindowSpec, per_axis
from polytape._tensor.dispatch import as_operand
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._layer import Factory, Layer


class _ConvBase(Layer):
    _rank: int
    groups: int

    def _set_window(
        self, channels: tuple[int, int], groups: int, size: Sizes, stride: Sizes, dilation: Sizes
    ) -> None:
        name = type(self).__name__
        self._store_sizes(in_channels=channels[0], out_channels=channels[1])
        self.kernel_size, self.stride, self.dilation, *_ = WindowSpec.of(
            name, self._rank, size, stride, 0, dilation
        )
        self._store_sizes(1, groups=groups)
        if any(count % groups for count in channels):
            raise ArgumentError(
                f"{name}: the channels {channels} are not divisible by {groups} groups"
            )

    def _per_axis(self, given: Sizes, what: str) -> tuple[int, ...]:
        return per_axis(given, self._rank, f"{type(self).__name__}: {what}", 0)

    def _set_weights(self, make: Factory, rows: int, columns: int, biases: int | None) -> None:
        shape = (rows, columns // self.groups, *self.kernel_size)
        fan = math.prod(shape[1:])
        self.weight = make.uniform(shape, fan)
        self.bias = None if biases is None else make.uniform(biases, fan)


class _Conv(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        self._set_window((in_channels, out_channels), groups, kernel_size, stride, dilation)
        modes = ("zeros", "reflect", "replicate", "circular")
        check_choice(padding_mode, modes, f"{name}: padding_mode")
        if isinstance(padding, str):
            check_padding_name(padding, self.stride, name)
        self.padding = padding if isinstance(padding, str) else self._per_axis(padding, "padding")
        self.padding_mode = padding_mode
        make = Factory(device, dtype)
        self._set_weights(make, out_channels, in_channels, out_channels if bias else None)

    def forward(self, input: ArrayLike) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            grid = WindowSpec.of(
                type(self).__name__, self._rank, self.kernel_size, 1, 0, self.dilation
            )
            widths = grid.same().widths if padding == "same" else [(n, n) for n in padding]
            input = F.pad(input, [n for pair in widths[::-1] for n in pair], self.padding_mode)
            padding = 0
        convolve = (F.conv1d, F.conv2d)[self._rank - 1]
        return convolve(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


class Conv1d(_Conv):
    """A 1D convolution of an (N, C, L) input. The arguments are those of `Conv2d`.

    The weight has the shape (out_channels, in_channels / groups, k).
    """

    _rank = 1


class Conv2d(_Conv):
    """A 2D convolution of an (N, C, H, W) input.

    The weight has the shape (out_channels, in_channels / groups, kh, kw). A size is an integer, or
    one integer for each axis.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The size of the window.
        stride: The step between windows.
        padding: The padding on both sides, or "same" or "valid".
        dilation: The spacing between the elements of a window.
        groups: The number of channel groups that are convolved separately.
        bias: Whether to learn a bias.
        padding_mode: "zeros", "reflect", "replicate" or "circular".

    Example:
        >>> nn.Conv2d(3, 8, kernel_size=3, stride=2, padding=1)(pt.ones((1, 3, 8, 8))).shape
        (1, 8, 4, 4)
    """

    _rank = 2


class _ConvTranspose(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_window((in_channels, out_channels), groups, kernel_size, stride, dilation)
        check_choice(padding_mode, ("zeros",), f"{type(self).__name__}: padding_mode")
        self.padding = self._per_axis(padding, "padding")
        self.output_padding = self._per_axis(output_padding, "output_padding")
        make = Factory(device, dtype)
        self._set_weights(make, in_channels, out_channels, out_channels if bias else None)

    def forward(self, input: ArrayLike, output_size: Sequence[int] | None = None) -> Tensor:
        """Apply the layer. The spatial sizes of `output_size` override `output_padding`."""
        extra, rank = self.output_padding, self._rank
        if output_size is not None:
            extents = WindowSpec.unpadded(self.kernel_size, self.stride, self.dilation).extents
            smallest = np.subtract(as_operand(input).shape[-rank:], 1) * self.stride + extents
            extra = tuple((output_size[-rank:] - smallest + np.multiply(self.padding, 2)).tolist())
            if not all(0 <= n < step for n, step in zip(extra, self.stride, strict=True)):
                raise ShapeError(
                    f"{type(self).__name__} cannot produce output_size {output_size} from this "
                    "input"
                )
        convolve = (F.conv_transpose1d, F.conv_transpose2d)[rank - 1]
        window = self.stride, self.padding, extra, self.groups, self.dilation
        return convolve(input, self.weight, self.bias, *window)


class ConvTranspose1d(_ConvTranspose):
    """A transposed 1D convolution. The arguments are those of `ConvTranspose2d`.

    The weight has the shape (in_channels, out_channels / groups, k).
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """A transposed 2D convolution, which is the gradient of `Conv2d` with respect to its input.

    The weight has the shape (in_channels, out_channels / groups, kh, kw). The arguments are those
    of `Conv2d`, except that `output_padding` enlarges the end of each output axis and that
    `padding_mode` must be "zeros".
    """

    _rank = 2
