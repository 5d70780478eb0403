"""Losses that compare an input with a target element by element."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType
from polytape._base.errors import ArgumentError, ShapeError
from polytape._ops.arguments import check_choice
from polytape._ops.checks import check_range
from polytape._ops.elementwise.arithmetic import maximum
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.transcendental import log, log1p, logaddexp
from polytape._ops.reduce.averages import averaged, averaged_over_replicas
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.dispatch import as_tensors, promoted
from polytape._tensor.replicas import current_replicas
from polytape._tensor.tensor import ArrayLike, Tensor

_MIN_LOG = -100.0  # As in PyTorch, logarithms are clamped so that the loss stays finite.


def reduce_loss(
    losses: Tensor, reduction: str, dtype: DType, name: str, total: Tensor | int | None = None
) -> Tensor:
    """Apply a `reduction` to the losses. A mean divides by `total`, by default their number."""
    check_choice(reduction, ("mean", "sum", "none"), f"{name}: reduction")
    if reduction == "none":
        return losses.astype(dtype, copy=False)
    count = losses.size if total is None else total
    if (replicas := current_replicas()) is not None:
        weights = as_tensors(*promoted(losses, count))[1]
        if reduction == "mean":
            mean = partial(replicas.loss, count=weights, reduction="mean", name=name)
            loss = averaged_over_replicas(mean, losses, tuple(range(losses.ndim)))
        else:
            loss = replicas.loss(losses.sum(), weights, "sum", name)
    elif reduction == "mean":
        loss = averaged(lambda terms: terms.sum() / count, losses, losses.size)
    else:
        loss = losses.sum()
    return loss.astype(dtype, copy=False)


def _input_and_target(
    input: ArrayLike, target: ArrayLike, name: str
) -> tuple[Tensor, Tensor, DType]:
    """Convert both. Broadcasting is refused, since (N, 1) with (N,) silently gives a wrong loss."""
    x, y = as_tensors(*promoted(input, target, at_least=0.0))
    if x.shape != y.shape and y.ndim:
        raise ShapeError(f"{name}: the input {x.shape} and the target {y.shape} differ in shape")
    return upcast_half(x), upcast_half(y), x.dtype


@casts_to_float32
def mse_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Tensor:
    """Return the mean squared error.

    Args:
        input: The predictions.
        target: A tensor of the same shape, or one number. Other shapes are not broadcast.
        reduction: `"mean"`, `"sum"`, or `"none"` for the loss of each element.

    Example:
        >>> nn.functional.mse_loss([1.0, 3.0], [1.0, 1.0]).item()
        2.0
    """
    x, y, dtype = _input_and_target(input, target, "mse_loss")
    return reduce_loss((x - y) ** 2, reduction, dtype, "mse_loss")


@casts_to_float32
def l1_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Tensor:
    """Return the mean absolute error. The arguments are those of `mse_loss`."""
    x, y, dtype = _input_and_target(input, target, "l1_loss")
    return reduce_loss(abs(x - y), reduction, dtype, "l1_loss")


def _bce_reference(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    p, y = p.astype(np.float64), y.astype(np.float64)
    return -y * np.maximum(np.log(p), _MIN_LOG) - (1 - y) * np.maximum(np.log1p(-p), _MIN_LOG)


def _bce_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    *ordinary, special, _ = op.elementwise_samples(2, within=(0.05, 0.95))(rng, dtype)
    yield from ordinary
    grid = np.meshgrid(
        np.array([0, 1e-4, 0.5, 1, -1, 2, np.nan], dtype), np.array([0, 0.25, 1], dtype)
    )
    yield replace(special, operands=tuple(grid))


@op.elementwise(reference=_bce_reference, samples=_bce_samples)
def _binary_cross_entropy(p: k.Scalar, y: k.Scalar) -> k.Scalar:
    return -y * k.maximum(k.log(p), _MIN_LOG) - (1 - y) * k.maximum(k.log1p(-p), _MIN_LOG)


@_binary_cross_entropy.function
@casts_to_float32
def binary_cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Tensor:
    """Return the binary cross-entropy between probabilities and a target.

    Args:
        input: Probabilities from 0 to 1.
        target: A tensor of the same shape, or one number.
        weight: An optional factor for each element's loss.
        reduction: `"mean"`, `"sum"` or `"none"`.

    Raises:
        ArgumentError: A probability is outside [0, 1]. For a tensor, the engine's next read raises
            it.
    """
    name = "binary_cross_entropy"
    message = f"{name}: probabilities must be from 0 to 1: for scores, use {name}_with_logits"
    if isinstance(input, np.ndarray) and ((input < 0) | (input > 1)).any():
        raise ArgumentError(message)
    p, y, dtype = _input_and_target(input, target, name)
    check_range(p, low=0, high=1, error=ArgumentError, message=message)
    losses = _binary_cross_entropy.apply(p, y)
    return reduce_loss(losses if weight is None else losses * weight, reduction, dtype, name)


@_binary_cross_entropy.gradient
def _binary_cross_entropy_vjp(grad: Tensor, p: Tensor, y: Tensor) -> Any:
    return (
        lambda: grad * (p - y) / maximum(p * (1 - p), 1e-12),
        lambda: grad * (maximum(log1p(-p), _MIN_LOG) - maximum(log(p), _MIN_LOG)),
    )


@casts_to_float32
def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> Tensor:
    """Return `binary_cross_entropy` of `sigmoid(input)`, accurately even for large scores.

    Args:
        input: Unnormalized scores (logits).
        target: A tensor of the same shape, or one number.
        weight: An optional factor for each element's loss.
        reduction: `"mean"`, `"sum"` or `"none"`.
        pos_weight: An optional factor for the loss of the positive class.
    """
    name = "binary_cross_entropy_with_logits"
    x, y, dtype = _input_and_target(input, target, name)
    positive = y if pos_weight is None else y * pos_weight
    losses = positive * logaddexp(-x, 0) + (1 - y) * logaddexp(x, 0)
    return reduce_loss(losses if weight is None else losses * weight, reduction, dtype, name)
