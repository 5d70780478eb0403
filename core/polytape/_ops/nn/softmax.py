"""Softmax and log-softmax."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Spec
from polytape._ops.arguments import as_axis, check_axes
from polytape._ops.creation import asarray
from polytape._ops.elementwise.casts import in_float32, upcast_half
from polytape._ops.elementwise.transcendental import exp, log
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.tensor import ArrayLike, Tensor


def _infer_softmax(x: Spec, *, axis: int) -> Spec:
    check_axes((axis,), x.shape)
    return Spec(x.shape, op.check_kinds("f", x))


def _log_softmax_reference(x: np.ndarray, *, axis: int) -> np.ndarray:
    shifted = x.astype(np.float64) - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _softmax_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for shape, axis in (((9, 10), 1), ((3, 1200), 1), ((2, 37, 6), 1), ((3, 0), 1), ((4, 1), 1)):
        x = op.random_array(rng, shape, dtype) * 3
        yield op.Sample("x".join(map(str, shape)), (x,), {"axis": axis}, shape[axis], smooth=True)
    rows = [[1000, 1001, 999], [-np.inf, 0, 1], [-np.inf] * 3, [np.nan, 0, 1], [np.inf, 0, 1]]
    yield op.Sample("special", (np.array(rows, dtype),), {"axis": 1}, terms=3)


def subtract_max(x: Tensor, axis: int) -> Tensor:
    """Subtract the maximum along an axis, so that `exp` cannot overflow. Softmax is unchanged."""
    return x - x.detach().max(axis, keepdims=True) if x.shape[axis] else x


@op.composite(
    rule=_infer_softmax,
    reference=lambda x, *, axis: np.exp(_log_softmax_reference(x, axis=axis)),
    samples=_softmax_samples,
)
@in_float32
def _softmax(x: Tensor, *, axis: int) -> Tensor:
    exps = exp(subtract_max(x, axis))
    return exps * (1 / exps.sum(axis, keepdims=True))


@_softmax.function
@casts_to_float32
def softmax(input: ArrayLike, dim: int = -1, *, dtype: Any = None) -> Tensor:
    """Return `exp(input)`, normalized to sum to 1 along an axis.

    Args:
        input: Floating-point scores.
        dim: The axis to normalize. Unlike PyTorch's, it defaults to the last.
        dtype: A dtype to convert the input to first.

    Example:
        >>> nn.functional.softmax([1.0, 1.0]).tolist()
        [0.5, 0.5]
    """
    x = asarray(input, dtype=dtype)
    return _softmax.apply(x, axis=as_axis(dim, x.shape, "softmax"))


@_softmax.gradient
def _softmax_vjp(grad: Tensor, x: Tensor, *, axis: int, result: Tensor) -> Tensor:
    result = upcast_half(result)
    return result * (grad - (grad * result).sum(axis, keepdims=True))


@op.composite(rule=_infer_softmax, reference=_log_softmax_reference, samples=_softmax_samples)
@in_float32
def _log_softmax(x: Tensor, *, axis: int) -> Tensor:
    shifted = subtract_max(x, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


@_log_softmax.function
@casts_to_float32
def log_softmax(input: ArrayLike, dim: int = -1, *, dtype: Any = None) -> Tensor:
    """Return the logarithm of `softmax`, without underflow. It takes the same arguments."""
    x = asarray(input, dtype=dtype)
    return _log_softmax.apply(x, axis=as_axis(dim, x.shape, "log_softmax"))


@_log_softmax.gradient
def _log_softmax_vjp(grad: Tensor, x: Tensor, *, axis: int, result: Tensor) -> Tensor:
    return grad - exp(upcast_half(result)) * upcast_half(grad).sum(axis, keepdims=True)
