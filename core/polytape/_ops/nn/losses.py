"""The losses that compare element by element."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType
from polytape._base.errors import ArgumentError, ShapeError
from polytape._ops.arguments import check_choice
from polytape._ops.arithmetic import maximum
from polytape._ops.casts import widened
from polytape._ops.checks import check_range
from polytape._ops.elementary import log, log1p, logaddexp
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.dispatch import promoted, together
from polytape._tensor.replicas import current_replicas
from polytape._tensor.tensor import ArrayLike, Tensor

_FLOOR = -100.0  # Of a logarithm, as in PyTorch, so that a certain mistake has a finite loss.


def reduced_loss(
    losses: Tensor, reduction: str, dtype: DType, name: str, total: Tensor | int | None = None
) -> Tensor:
    """The losses, their sum, or that over `total`, which is by default their number."""
    check_choice(reduction, ("mean", "sum", "none"), f"{name}: reduction")
    if reduction == "none":
        return losses.astype(dtype, copy=False)
    found, count = losses.sum(), losses.size if total is None else total
    if (replicas := current_replicas()) is not None:
        weights = together(*promoted(found, count))[1]
        found = replicas.loss(found, weights, "mean" if reduction == "mean" else "sum", name)
    elif reduction == "mean":
        found = found / count
    return found.astype(dtype, copy=False)


def _pair(input: ArrayLike, target: ArrayLike, name: str) -> tuple[Tensor, Tensor, DType]:
    """Broadcasting (N, 1) against (N,) would give a wrong loss quietly, so it is refused."""
    x, y = together(*promoted(input, target, at_least=0.0))
    if x.shape != y.shape and y.ndim:
        raise ShapeError(f"{name}: the input {x.shape} and the target {y.shape} differ in shape")
    return widened(x), widened(y), x.dtype


@casts_to_float32
def mse_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Tensor:
    """The squared differences."""
    x, y, dtype = _pair(input, target, "mse_loss")
    return reduced_loss((x - y) ** 2, reduction, dtype, "mse_loss")


@casts_to_float32
def l1_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Tensor:
    """The absolute differences."""
    x, y, dtype = _pair(input, target, "l1_loss")
    return reduced_loss(abs(x - y), reduction, dtype, "l1_loss")


def _bce_reference(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    p, y = p.astype(np.float64), y.astype(np.float64)
    return -y * np.maximum(np.log(p), _FLOOR) - (1 - y) * np.maximum(np.log1p(-p), _FLOOR)


def _bce_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    *ordinary, special, _ = op.elementwise_samples(2, within=(0.05, 0.95))(rng, dtype)
    yield from ordinary
    grid = np.meshgrid(
        np.array([0, 1e-4, 0.5, 1, -1, 2, np.nan], dtype), np.array([0, 0.25, 1], dtype)
    )
    yield replace(special, operands=tuple(grid))


@op.elementwise(reference=_bce_reference, samples=_bce_samples)
def _binary_cross_entropy(p: k.Scalar, y: k.Scalar) -> k.Scalar:
    return -y * k.maximum(k.log(p), _FLOOR) - (1 - y) * k.maximum(k.log1p(-p), _FLOOR)


@_binary_cross_entropy.function
@casts_to_float32
def binary_cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities. One outside [0, 1] is an error."""
    name = "binary_cross_entropy"
    message = f"{name}: probabilities are from 0 to 1: for scores, use {name}_with_logits"
    if isinstance(input, np.ndarray) and ((input < 0) | (input > 1)).any():
        raise ArgumentError(message)
    p, y, dtype = _pair(input, target, name)
    check_range(p, low=0, high=1, error=ArgumentError, message=message)
    losses = _binary_cross_entropy.apply(p, y)
    return reduced_loss(losses if weight is None else losses * weight, reduction, dtype, name)


@_binary_cross_entropy.gradient
def _(grad: Tensor, p: Tensor, y: Tensor) -> Any:
    return (
        lambda: grad * (p - y) / maximum(p * (1 - p), 1e-12),
        lambda: grad * (maximum(log1p(-p), _FLOOR) - maximum(log(p), _FLOOR)),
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
    """The cross-entropy of `sigmoid(input)`, which stays accurate for large scores."""
    name = "binary_cross_entropy_with_logits"
    x, y, dtype = _pair(input, target, name)
    losses = (y if pos_weight is None else y * pos_weight) * logaddexp(-x, 0) + (1 - y) * logaddexp(
        x, 0
    )
    return reduced_loss(losses if weight is None else losses * weight, reduction, dtype, name)
