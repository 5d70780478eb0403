"""Activation functions."""

from __future__ import annotations

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import Spec
from polytape._base.errors import ShapeError
from polytape._kernel.scalar import compute
from polytape._ops.arguments import as_float, check_type, unwrap_scalar
from polytape._ops.elementwise.arithmetic import clip
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.comparison import where
from polytape._ops.elementwise.transcendental import exp, logaddexp, tanh
from polytape._ops.shape.views import along_axis
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.dispatch import apply_promoted, as_tensor, as_tensors, promoted
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Scalar


@op.elementwise(reference=lambda x: np.maximum(x, 0), kinds="uif")
def _relu(x: Scalar) -> Scalar:
    return k.maximum(x, 0)


def _as_floating(input: ArrayLike) -> Tensor:
    return as_tensor(promoted(input, at_least=0.0)[0])


def assign_if_inplace(input: ArrayLike, result: Tensor, inplace: bool) -> Tensor:
    """Return `result` or, for PyTorch's `inplace=True`, assign it to `input` and return that."""
    return input.assign(result) if inplace and isinstance(input, Tensor) else result


@_relu.function
def relu(input: ArrayLike, inplace: bool = False) -> Tensor:
    """Return `max(input, 0)`, elementwise.

    Args:
        input: The tensor to transform.
        inplace: Also assign the result to `input`. The other activations treat it the same way.

    Example:
        >>> nn.functional.relu([-1.0, 2.0]).tolist()
        [0.0, 2.0]
    """
    return assign_if_inplace(input, _relu.apply(input), inplace)


@_relu.gradient
def _relu_vjp(grad: Tensor, x: Tensor, *, result: Tensor) -> Tensor:
    return where(result <= 0, 0, grad)  # The next layer saves the result anyway, but not `x`.


def _logistic(x: Scalar) -> Scalar:
    small = k.exp(-abs(x))
    return k.where(x < 0, small, 1) * compute("fast_reciprocal", "f", 1 + small)


def _sigmoid_reference(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x.astype(np.float64)))


@op.elementwise(reference=_sigmoid_reference)
def _sigmoid(x: Scalar) -> Scalar:
    return _logistic(x)


@_sigmoid.function
def sigmoid(input: ArrayLike) -> Tensor:
    """Return the logistic function `1 / (1 + exp(-input))`, elementwise."""
    return apply_promoted(_sigmoid, (input,), {}, 0.0)


@_sigmoid.gradient
def _sigmoid_vjp(grad: Tensor, x: Tensor, *, result: Tensor) -> Tensor:
    return grad * result * (1 - result)


# For very negative x the sigmoid is subnormal while the result is not, so allow an absolute error.
@op.elementwise(reference=lambda x: x * _sigmoid_reference(x), scale=lambda x: 1e-29)
def _silu(x: Scalar) -> Scalar:
    return x * _logistic(x)


@_silu.function
def silu(input: ArrayLike, inplace: bool = False) -> Tensor:
    """Return `input * sigmoid(input)`, elementwise, which is also known as swish."""
    return assign_if_inplace(input, _silu.apply(_as_floating(input)), inplace)


@_silu.gradient
def _silu_vjp(grad: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(upcast_half(x))
    return grad * gate * (1 + x * (1 - gate))


def _infer_slope(x: Spec, *, slope: float) -> Spec:
    check_type(slope, float)
    return Spec(x.shape, op.check_kinds("f", x))


@op.elementwise(
    reference=lambda x, *, slope: np.where(x > 0, x, x.astype(np.float64) * slope),
    rule=_infer_slope,
    samples=op.elementwise_samples(slope=0.2),
)
def _leaky_relu(x: Scalar, *, slope: float) -> Scalar:
    return k.where(x > 0, x, x * slope)


@_leaky_relu.function
def leaky_relu(input: ArrayLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `input * negative_slope` elsewhere."""
    return assign_if_inplace(
        input,
        _leaky_relu.apply(
            _as_floating(input), slope=as_float(negative_slope, "leaky_relu: negative_slope")
        ),
        inplace,
    )


@_leaky_relu.gradient
def _leaky_relu_vjp(grad: Tensor, x: Tensor, *, slope: float) -> Tensor:
    return where(x > 0, grad, grad * slope)


def prelu(input: ArrayLike, weight: ArrayLike) -> Tensor:
    """Return `leaky_relu` with a learnable slope.

    Args:
        input: A tensor of shape `(N, C, ...)`.
        weight: One slope, or one for each of the `C` channels.
    """
    x, slopes = as_tensors(input, weight)
    if slopes.size != 1 and slopes.shape != x.shape[1:2]:
        raise ShapeError(
            f"prelu: the weight must hold one slope, or one for each channel of {x.shape}, but its "
            f"shape is {slopes.shape}"
        )
    return where(
        x > 0, x, x * (slopes.reshape(()) if slopes.size == 1 else along_axis(slopes, 1, x.ndim))
    )


@op.elementwise(
    reference=lambda x, *, slope: np.where(x > 0, x, np.expm1(x.astype(np.float64)) * slope),
    rule=_infer_slope,
    samples=op.elementwise_samples(slope=1.5),
)
def _elu(x: Scalar, *, slope: float) -> Scalar:
    return k.where(x > 0, x, k.expm1(x) * slope)


@_elu.function
def elu(input: ArrayLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return assign_if_inplace(
        input, _elu.apply(_as_floating(input), slope=as_float(alpha, "elu: alpha")), inplace
    )


@_elu.gradient
def _elu_vjp(grad: Tensor, x: Tensor, *, slope: float) -> Tensor:
    return where(x > 0, grad, grad * exp(where(x > 0, 0, x)) * slope)


@casts_to_float32
def softplus(input: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Return `log(1 + exp(beta * input)) / beta`, or `input` where `beta * input > threshold`."""
    x, beta, threshold = _as_floating(input), unwrap_scalar(beta), unwrap_scalar(threshold)
    return where(x * beta > threshold, x, logaddexp(x * beta, 0) / beta)


def logsigmoid(input: ArrayLike) -> Tensor:
    """Return `log(sigmoid(input))`, elementwise, without underflow."""
    return -logaddexp(-_as_floating(input), 0)


def mish(input: ArrayLike, inplace: bool = False) -> Tensor:
    """Return `input * tanh(softplus(input))`, elementwise."""
    x = _as_floating(input)
    return assign_if_inplace(input, x * tanh(logaddexp(x, 0)), inplace)


def hardtanh(
    input: ArrayLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Clamp `input` between `min_val` and `max_val`. Unlike `clip`, it has no gradient there."""
    x, min_val, max_val = as_tensor(input), unwrap_scalar(min_val), unwrap_scalar(max_val)
    clamped = where((x <= min_val) | (x >= max_val), clip(x.detach(), min_val, max_val), x)
    return assign_if_inplace(input, clamped, inplace)


def relu6(input: ArrayLike, inplace: bool = False) -> Tensor:
    """Clamp `input` between 0 and 6."""
    return hardtanh(input, 0, 6, inplace)


def hardsigmoid(input: ArrayLike, inplace: bool = False) -> Tensor:
    """Return `relu6(input + 3) / 6`, elementwise."""
    return assign_if_inplace(input, relu6(_as_floating(input) + 3) / 6, inplace)


def hardswish(input: ArrayLike, inplace: bool = False) -> Tensor:
    """Return `input * hardsigmoid(input)`, elementwise."""
    x = _as_floating(input)
    return assign_if_inplace(input, x * hardsigmoid(x), inplace)
