"""Normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polytape._base.dtypes import Shape, float32, int32
from polytape._base.errors import ArgumentError, ShapeError
from polytape._engine.engine import Engine
from polytape._ops.arguments import as_integers, check_shape
from polytape._ops.elementwise.casts import upcast_half
from polytape._tensor.dispatch import as_operand
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._layer import Factory, Layer


class _Affine(Layer):
    def _set_weights(self, make: Factory, shape: int | Shape, weight: bool, bias: bool) -> None:
        self.weight = make.constant(shape, 1) if weight else None
        self.bias = make.constant(shape, 0) if weight and bias else None


class _BatchNorm(_Affine):
    _ranks: tuple[int, ...]
    num_features: int
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Engine | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        self._store_sizes(num_features=num_features)
        self.eps, self.momentum, self.affine = eps, momentum, affine
        self.track_running_stats = tracked = track_running_stats
        make = Factory(device, dtype)
        self._set_weights(make, num_features, affine, bias)
        self.register_buffer("running_mean", make.full(num_features, 0) if tracked else None)
        self.register_buffer("running_var", make.full(num_features, 1) if tracked else None)
        self.register_buffer("num_batches_tracked", make.full((), 0, int32) if tracked else None)

    def __setattr__(self, name: str, value: Any) -> None:
        """Keep the running statistics in float32 or wider, so that updates are not rounded away."""
        if name in ("running_mean", "running_var") and isinstance(value, Tensor):
            value = upcast_half(value)
        super().__setattr__(name, value)

    def forward(self, input: ArrayLike) -> Tensor:
        x, training = as_operand(input), self.training
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            raise ShapeError(
                f"{type(self).__name__}: the input must be (N, {self.num_features}, ...) with "
                f"{' or '.join(map(str, self._ranks))} axes, not {x.shape}"
            )
        count = self.num_batches_tracked
        if count is None or (training and not self.track_running_stats):
            return F.batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)
        # Without a momentum, the running statistics are cumulative averages.
        momentum: Any = 1 / (count + 1).astype(float32) if self.momentum is None else self.momentum
        running = self.running_mean, self.running_var
        y = F.batch_norm(x, *running, self.weight, self.bias, training, momentum, self.eps)
        if training:
            count += 1
        return y


class BatchNorm1d(_BatchNorm):
    """Batch normalization of an (N, C) or (N, C, L) input. See `BatchNorm2d`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalization of an (N, C, H, W) input.

    Training mode uses the statistics of the batch, and evaluation mode uses the running ones. These
    stay float32 in a half-precision layer, and `num_batches_tracked` is int32.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        momentum: The weight of each batch in the running statistics, or None for a cumulative
            average.
        affine: Whether to learn a scale and a shift for each channel.
        track_running_stats: With False, the batch's statistics are always used.
        bias: With False, only the scale is learned.

    Example:
        >>> norm = nn.BatchNorm2d(1, momentum=0.5)
        >>> _ = norm(pt.ones((2, 1, 2, 2)))
        >>> norm.running_mean.tolist()
        [0.5]
    """

    _ranks = (4,)


class GroupNorm(_Affine):
    """Normalizes each group of channels within each sample of an (N, C, ...) input.

    Args:
        num_groups: The number of groups, which must divide `num_channels`.
        num_channels: The number of channels.
        eps: Added to the variance.
        affine: Whether to learn a scale and a shift for each channel.
        bias: With False, only the scale is learned.
    """

    num_groups: int

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Engine | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        self._store_sizes(1, num_groups=num_groups, num_channels=num_channels)
        if num_channels % num_groups:
            raise ArgumentError(
                f"GroupNorm: {num_channels} channels are not divisible by {num_groups} groups"
            )
        self.eps, self.affine = eps, affine
        self._set_weights(Factory(device, dtype), num_channels, affine, bias)

    def forward(self, input: ArrayLike) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


def _shape(normalized_shape: int | Sequence[int]) -> Shape:
    shape = as_integers(normalized_shape, "normalized_shape")
    check_shape(shape)
    return shape


class LayerNorm(_Affine):
    """Normalizes the last axes to zero mean and unit variance, then scales and shifts them.

    Args:
        normalized_shape: The sizes of the last axes.
        eps: Added to the variance.
        elementwise_affine: Whether to learn a scale and a shift.
        bias: With False, only the scale is learned.

    Example:
        >>> nn.LayerNorm(2, eps=0.0)(pt.asarray([1.0, 3.0])).tolist()
        [-1.0, 1.0]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = _shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self._set_weights(Factory(device, dtype), self.normalized_shape, elementwise_affine, bias)

    def forward(self, input: ArrayLike) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Layer):
    """Divides the last axes by their root mean square, then scales them.

    Args:
        normalized_shape: The sizes of the last axes.
        eps: Added to the mean square. See `functional.rms_norm` for the default.
        elementwise_affine: Whether to learn a scale.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = shape = _shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = Factory(device, dtype).constant(shape, 1) if elementwise_affine else None

    def forward(self, input: ArrayLike) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)
