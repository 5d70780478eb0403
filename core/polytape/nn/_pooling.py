"""Pooling layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from polytape._ops.nn.windows import Sizes
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._layer import Layer, dataclass_layer


@dataclass_layer
class _MaxPool(Layer):
    _pool: ClassVar[Callable[..., Any]]
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def forward(self, input: ArrayLike) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return type(self)._pool(input, *window, self.ceil_mode, self.return_indices)


@dataclass_layer
class _AvgPool(Layer):
    _pool: ClassVar[Callable[..., Tensor]]
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, input: ArrayLike) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return type(self)._pool(input, *window, self.count_include_pad, self.divisor_override)


@dataclass_layer
class _AdaptivePool(Layer):
    _pool: ClassVar[Callable[..., Tensor]]
    output_size: int | Sequence[int | None]

    def forward(self, input: ArrayLike) -> Tensor:
        return type(self)._pool(input, self.output_size)


class MaxPool1d(_MaxPool):
    """Max pooling of an (N, C, L) input. The arguments are those of `MaxPool2d`."""

    _pool = F.max_pool1d


class MaxPool2d(_MaxPool):
    """Max pooling of an (N, C, H, W) input.

    Args:
        kernel_size: The size of the window.
        stride: The step between windows, by default `kernel_size`.
        padding: The padding on both sides.
        dilation: The spacing between the elements of a window.
        return_indices: Also return the position of each maximum.
        ceil_mode: Round the output size up instead of down.

    Example:
        >>> nn.MaxPool2d(2)(pt.ones((1, 3, 8, 8))).shape
        (1, 3, 4, 4)
    """

    _pool = F.max_pool2d


class AvgPool1d(_AvgPool):
    """Average pooling of an (N, C, L) input. The arguments are those of `AvgPool2d`."""

    _pool = F.avg_pool1d


class AvgPool2d(_AvgPool):
    """Average pooling of an (N, C, H, W) input.

    Args:
        kernel_size: The size of the window.
        stride: The step between windows, by default `kernel_size`.
        padding: The zero padding on both sides.
        ceil_mode: Round the output size up instead of down.
        count_include_pad: Whether the padding counts toward the divisor.
        divisor_override: A divisor to use instead of the window's size.
    """

    _pool = F.avg_pool2d


class AdaptiveMaxPool1d(_AdaptivePool):
    """Max pooling of an (N, C, L) input, with windows chosen to give `output_size`."""

    _pool = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptivePool):
    """Max pooling of an (N, C, H, W) input, with windows chosen to give `output_size`."""

    _pool = F.adaptive_max_pool2d


class AdaptiveAvgPool1d(_AdaptivePool):
    """Average pooling of an (N, C, L) input, with windows chosen to give `output_size`."""

    _pool = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptivePool):
    """Average pooling of an (N, C, H, W) input, with windows chosen to give `output_size`."""

    _pool = F.adaptive_avg_pool2d
