"""Weight initializers. Each fills a tensor in place and returns it.

A slice is a copy, so initialize part of a weight with `weight[i] = ...` under `no_grad`. One seed
gives the same weights on every backend, but not the same ones as PyTorch.
"""

from __future__ import annotations

import math

import numpy as np

from polytape import random
from polytape._base.dtypes import kind
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._ops.arguments import check_choice
from polytape._tensor.context import no_grad
from polytape._tensor.tensor import ArrayLike, Tensor

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = (
    "linear",
    *(f"conv{suffix}{rank}d" for suffix in ("", "_transpose") for rank in (1, 2, 3)),
)
_GAINS = dict.fromkeys((*_LINEAR, "sigmoid"), 1.0) | {"tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the recommended gain for an activation. `param` is the slope of `leaky_relu`."""
    check_choice(nonlinearity, (*_GAINS, "leaky_relu"), "the nonlinearity")
    slope = 0.01 if param is None else param
    return _GAINS.get(nonlinearity) or math.sqrt(2 / (1 + slope**2))


def _checked(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise DTypeError(f"an initializer fills a tensor, not a {type(tensor).__name__}")
    if tensor.grad_node is not None and tensor.requires_grad:
        raise ArgumentError(
            "this tensor was computed from another one, which filling it would not change: to set "
            "part of a weight, assign to its index under no_grad"
        )
    return tensor


def _fill(tensor: Tensor, value: ArrayLike) -> Tensor:
    with no_grad():
        return _checked(tensor).assign(value)


def _sample(tensor: Tensor, *, normal: bool, a: float = 0.0, b: float = 1.0) -> Tensor:
    if kind(_checked(tensor).dtype) != "f":
        raise DTypeError(f"a random initializer needs floats, not {tensor.spec}")
    with tensor.device.activate():
        return (random.normal if normal else random.uniform)(tensor.shape, a, b)


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill a tensor with `val`."""
    return _fill(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill a tensor with zeros."""
    return _fill(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill a tensor with ones."""
    return _fill(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with ones on its diagonal and zeros elsewhere."""
    if _checked(tensor).ndim != 2:
        raise ShapeError(f"eye_ fills a matrix, not {tensor.shape}")
    return _fill(tensor, np.eye(tensor.shape[0], tensor.shape[1], dtype=tensor.dtype))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Fill a tensor from the uniform distribution between `a` and `b`."""
    return _fill(tensor, _sample(tensor, normal=False, a=a, b=b))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Fill a tensor from a normal distribution."""
    return _fill(tensor, _sample(tensor, normal=True, a=mean, b=std))


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """Fill a tensor from a normal distribution truncated to the range from `a` to `b`."""
    if not (std > 0 and a < b):
        raise ArgumentError(f"trunc_normal_ needs std > 0 and a < b, but got {std}, {a} and {b}")
    # Invert the CDF by interpolation. The grid is uniform in z, which keeps the tails accurate.
    ends = np.clip([(a - mean) / std, (b - mean) / std], -37, 37)
    side = -1 if ends.sum() > 0 else 1  # The CDF is accurate near 0 but not near 1.
    grid = np.linspace(min(side * ends), max(side * ends), 1 << 14)
    cdf = np.array([math.erfc(-z / math.sqrt(2)) for z in grid])
    uniform = _sample(tensor, normal=False).numpy().astype(float) + 2.0**-25
    found = np.interp(cdf[0] + uniform * (cdf[-1] - cdf[0]), cdf, grid)
    return _fill(tensor, np.clip(mean + side * std * found, a, b))


def _fans(tensor: Tensor) -> tuple[int, int]:
    """Return a weight's fan-in and fan-out."""
    if _checked(tensor).ndim < 2:
        raise ShapeError(f"a weight needs at least two axes, not the shape {tensor.shape}")
    window = math.prod(tensor.shape[2:])
    return max(tensor.shape[1] * window, 1), max(tensor.shape[0] * window, 1)


def _uniform_with_std(tensor: Tensor, std: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Fill a weight uniformly, with standard deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _uniform_with_std(tensor, gain * math.sqrt(2 / sum(_fans(tensor))))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Fill a weight normally, with standard deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(tensor, 0.0, gain * math.sqrt(2 / sum(_fans(tensor))))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    check_choice(mode, ("fan_in", "fan_out"), "the mode")
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode == "fan_out"])


def kaiming_uniform_(
    tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Fill a weight from a uniform distribution with standard deviation `gain / sqrt(fan)`.

    Args:
        tensor: A weight with at least two axes.
        a: The negative slope, if the nonlinearity is "leaky_relu".
        mode: "fan_in" preserves the variance of activations, and "fan_out" that of gradients.
        nonlinearity: The activation whose gain is used. See `calculate_gain`.

    Example:
        >>> layer = nn.Linear(6, 4)
        >>> weight = nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        >>> abs(weight).max().item() <= 1
        True
    """
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Fill a weight as `kaiming_uniform_` does, but from a normal distribution."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Fill a weight with orthonormal rows or columns, whichever are fewer, times `gain`."""
    _fans(tensor)
    shape = tensor.shape[0], math.prod(tensor.shape[1:])
    matrix, wide = _sample(tensor, normal=True).numpy().reshape(shape), shape[0] < shape[1]
    q, r = np.linalg.qr((matrix.T if wide else matrix).astype(float))
    q *= gain * np.where(np.diag(r) < 0, -1, 1)
    return _fill(tensor, (q.T if wide else q).reshape(tensor.shape))
