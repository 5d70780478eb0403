"""Pooling as layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from polytape._ops.nn.windows import Sizes
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._layer import Layer, options


@options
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


@options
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


@options
class _AdaptivePool(Layer):
    _pool: ClassVar[Callable[..., Tensor]]
    output_size: int | Sequence[int | None]

    def forward(self, input: ArrayLike) -> Tensor:
        return type(self)._pool(input, self.output_size)


class MaxPool1d(_MaxPool):
    """The largest element of each window of (N, C, L)."""

    _pool = F.max_pool1d


class MaxPool2d(_MaxPool):
    """The largest element of each window of (N, C, H, W)."""

    _pool = F.max_pool2d


class AvgPool1d(_AvgPool):
    """The mean of each window of (N, C, L)."""

    _pool = F.avg_pool1d


class AvgPool2d(_AvgPool):
    """The mean of each window of (N, C, H, W)."""

    _pool = F.avg_pool2d


class AdaptiveMaxPool1d(_AdaptivePool):
    """Pools (N, C, L) to a size, by the largest elements."""

    _pool = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptivePool):
    """Pools (N, C, H, W) to a size, by the largest elements."""

    _pool = F.adaptive_max_pool2d


class AdaptiveAvgPool1d(_AdaptivePool):
    """Pools (N, C, L) to a size, by means."""

    _pool = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptivePool):
    """Pools (N, C, H, W) to a size, by means."""

    _pool = F.adaptive_avg_pool2d
