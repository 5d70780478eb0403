"""Activations."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Spec
from polytape._base.errors import ShapeError
from polytape._ops.arguments import as_float, check_choice, check_type, unboxed
from polytape._ops.arithmetic import clip
from polytape._ops.casts import in_float32, widened
from polytape._ops.elementary import erf, exp, logaddexp, tanh
from polytape._ops.logic import where
from polytape._ops.shapes import along
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.dispatch import as_tensor, promoted, together
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Scalar


@op.elementwise(reference=lambda x: np.maximum(x, 0), kinds="uif")
def _relu(x: Scalar) -> Scalar:
    return k.maximum(x, 0)


def _floats(input: ArrayLike) -> Tensor:
    return as_tensor(promoted(input, at_least=0.0)[0])


def finished(input: ArrayLike, result: Tensor, inplace: bool) -> Tensor:
    """The result or, for PyTorch's `inplace`, the input with the result assigned to it."""
    return input.assign(result) if inplace and isinstance(input, Tensor) else result


@_relu.function
def relu(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    return finished(input, _relu.apply(input), inplace)


@_relu.gradient
def _(grad: Tensor, x: Tensor, *, result: Tensor) -> Tensor:
    return where(result <= 0, 0, grad)  # By the result, which the next layer keeps anyway.


def _gelu_rule(x: Spec, *, exact: bool) -> Spec:
    check_type(exact, bool)
    return Spec(x.shape, op.check_kinds("f", x))


def _gelu_reference(x: np.ndarray, *, exact: bool) -> np.ndarray:
    x = x.astype(np.float64)
    if exact:
        return x * (1 + erf.reference(x / math.sqrt(2))) / 2
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2


def _gelu_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for exact in (True, False):
        for sample in op.elementwise_samples(exact=exact)(rng, dtype):
            yield replace(
                sample, name=f"{sample.name}-{'exact' if exact else 'tanh'}", terms=1, scale=4
            )


@op.composite(rule=_gelu_rule, reference=_gelu_reference, samples=_gelu_samples)
@in_float32
def _gelu(x: Tensor, *, exact: bool) -> Tensor:
    if exact:
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))
    scale = math.sqrt(2 / math.pi)
    return 0.5 * x * (1 + tanh(x * (scale + 0.044715 * scale * (x * x))))


@_gelu.function
def gelu(input: ArrayLike, approximate: str = "none") -> Tensor:
    """The Gaussian error linear unit, exact or with `approximate="tanh"`."""
    check_choice(approximate, ("none", "tanh"), "gelu: approximate")
    return _gelu.apply(input, exact=approximate == "none")


def _logistic(x: Scalar) -> Scalar:
    small = k.exp(-abs(x))
    return k.where(x < 0, small, 1) / (1 + small)


def _sigmoid_reference(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x.astype(np.float64)))


@op.elementwise(reference=_sigmoid_reference)
def sigmoid(input: Scalar) -> Scalar:
    """`1 / (1 + exp(-x))`."""
    return _logistic(input)


@sigmoid.gradient
def _(grad: Tensor, x: Tensor, *, result: Tensor) -> Tensor:
    return grad * result * (1 - result)


# Far to the left, the result is a normal number where the sigmoid behind it is not.
@op.elementwise(reference=lambda x: x * _sigmoid_reference(x), scale=lambda x: 1e-29)
def _silu(x: Scalar) -> Scalar:
    return x * _logistic(x)


@_silu.function
def silu(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return finished(input, _silu.apply(_floats(input)), inplace)


@_silu.gradient
def _(grad: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(widened(x))
    return grad * gate * (1 + x * (1 - gate))


def _slope_rule(x: Spec, *, slope: float) -> Spec:
    check_type(slope, float)
    return Spec(x.shape, op.check_kinds("f", x))


@op.elementwise(
    reference=lambda x, *, slope: np.where(x > 0, x, x.astype(np.float64) * slope),
    rule=_slope_rule,
    samples=op.elementwise_samples(slope=0.2),
)
def _leaky_relu(x: Scalar, *, slope: float) -> Scalar:
    return k.where(x > 0, x, x * slope)


@_leaky_relu.function
def leaky_relu(input: ArrayLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x`, times the slope where it is negative."""
    return finished(
        input,
        _leaky_relu.apply(
            _floats(input), slope=as_float(negative_slope, "leaky_relu: negative_slope")
        ),
        inplace,
    )


@_leaky_relu.gradient
def _(grad: Tensor, x: Tensor, *, slope: float) -> Tensor:
    return where(x > 0, grad, grad * slope)


def prelu(input: ArrayLike, weight: ArrayLike) -> Tensor:
    """`leaky_relu` with a slope that is trained: one, or one for each channel of (N, C, ...)."""
    x, slopes = together(input, weight)
    if slopes.size != 1 and slopes.shape != x.shape[1:2]:
        raise ShapeError(f"prelu: {slopes.shape} are not one slope, or one a channel of {x.shape}")
    return where(
        x > 0, x, x * (slopes.reshape(()) if slopes.size == 1 else along(slopes, 1, x.ndim))
    )


@op.elementwise(
    reference=lambda x, *, slope: np.where(x > 0, x, np.expm1(x.astype(np.float64)) * slope),
    rule=_slope_rule,
    samples=op.elementwise_samples(slope=1.5),
)
def _elu(x: Scalar, *, slope: float) -> Scalar:
    return k.where(x > 0, x, k.expm1(x) * slope)


@_elu.function
def elu(input: ArrayLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return finished(input, _elu.apply(_floats(input), slope=as_float(alpha, "elu: alpha")), inplace)


@_elu.gradient
def _(grad: Tensor, x: Tensor, *, slope: float) -> Tensor:
    return where(x > 0, grad, grad * exp(where(x > 0, 0, x)) * slope)


@casts_to_float32
def softplus(input: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above the threshold."""
    x, beta, threshold = _floats(input), unboxed(beta), unboxed(threshold)
    return where(x * beta > threshold, x, logaddexp(x * beta, 0) / beta)


def logsigmoid(input: ArrayLike) -> Tensor:
    """The logarithm of `sigmoid`, without its underflow."""
    return -logaddexp(-_floats(input), 0)


def mish(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    x = _floats(input)
    return finished(input, x * tanh(logaddexp(x, 0)), inplace)


def hardtanh(
    input: ArrayLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`x` held between two numbers. Unlike `clip`, it has no gradient at them."""
    x, min_val, max_val = as_tensor(input), unboxed(min_val), unboxed(max_val)
    held = where((x <= min_val) | (x >= max_val), clip(x.detach(), min_val, max_val), x)
    return finished(input, held, inplace)


def relu6(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`x` held between 0 and 6."""
    return hardtanh(input, 0, 6, inplace)


def hardsigmoid(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return finished(input, relu6(_floats(input) + 3) / 6, inplace)


def hardswish(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    x = _floats(input)
    return finished(input, x * hardsigmoid(x), inplace)
