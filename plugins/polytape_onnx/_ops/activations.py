"""Activations, Softmax, LogSoftmax and Hardmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_onnx._ops.common import along_axis, check_broadcasts, normalize_axis, upcast
from polytape_onnx._ops.reductions import shifted_log_sum_exp
from polytape_onnx._registry import converts


@converts("Relu")
def relu(x: Tensor) -> Tensor:
    return F.relu(x)


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@converts("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return pt.where(x < 0, x * check_broadcasts(slope, x.shape, "the slope"), x)


@converts("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return pt.where(upcast(x) > alpha, x, 0)


@converts("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@converts("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631922, gamma: float = 1.0507010221) -> Tensor:
    return (gamma * F.elu(upcast(x), alpha)).astype(x.dtype)


@converts("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return pt.where(x > 0, x, (alpha * pt.expm1(upcast(x) / alpha)).astype(x.dtype))


@converts("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate)


@converts("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return F.sigmoid(x)


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return pt.clip(upcast(x) * alpha + beta, 0, 1).astype(x.dtype)


@converts("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return F.hardswish(upcast(x)).astype(x.dtype)


@converts("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else (x * F.sigmoid(upcast(x) * alpha)).astype(x.dtype)


@converts("Mish")
def mish(x: Tensor) -> Tensor:
    return F.mish(upcast(x)).astype(x.dtype)


@converts("Softplus")
def softplus(x: Tensor) -> Tensor:
    return pt.logaddexp(x, 0)


@converts("Softsign")
def softsign(x: Tensor) -> Tensor:
    return (x / (1 + abs(upcast(x)))).astype(x.dtype)


@converts("Dropout")
def dropout(
    x: Tensor, ratio: np.ndarray | None = None, training_mode: int | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode and (ratio is None or ratio.item()):
        raise pt.UnsupportedError("training_mode is not supported, since it draws random numbers")
    return x, pt.ones(x.shape, dtype=pt.bool)


def _softmax(x: Tensor, axis: int) -> Tensor:
    if x.dtype != pt.float16 or not x.size or x.shape[axis] > pt.finfo(pt.float16).max:
        return F.softmax(x, axis)
    # ONNX's definition rounds after each step, and its float16 tests require the same last digit.
    exponentials = pt.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """Unlike `F.log_softmax`, this stays accurate for results near 0, as ONNX's tests require."""
    if not x.size:
        return x
    wide = upcast(x)
    maximum = wide.max(axis, keepdims=True)
    return (wide - maximum - shifted_log_sum_exp(wide, maximum, (axis,))).astype(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if not x.size:
        return x
    positions = along_axis(pt.arange(x.shape[axis]), axis, x.ndim)
    return (positions == x.argmax(axis, keepdims=True)).astype(x.dtype)


def _register(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @converts(name)
    def over_flattened_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        axis = normalize_axis(axis, x.ndim)
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), axis).reshape(
            x.shape
        )

    @converts(name, since=13)
    def along_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, normalize_axis(axis, x.ndim))


_register("Softmax", _softmax)
_register("LogSoftmax", _log_softmax)
_register("Hardmax", _hardmax)
