"""Initializers. Each fills a tensor in place, and returns it."""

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

_LINEAR = ("linear", *(f"conv{way}{rank}d" for way in ("", "_transpose") for rank in (1, 2, 3)))
_GAINS = dict.fromkeys((*_LINEAR, "sigmoid"), 1.0) | {"tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for an activation. `param` is the slope of `leaky_relu`."""
    check_choice(nonlinearity, (*_GAINS, "leaky_relu"), "the nonlinearity")
    slope = 0.01 if param is None else param
    return _GAINS.get(nonlinearity) or math.sqrt(2 / (1 + slope**2))


def _checked(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise DTypeError(f"an initializer fills a tensor, not a {type(tensor).__name__}")
    if tensor._origin is not None and tensor.requires_grad:
        raise ArgumentError(
            "this tensor was computed from another, which filling it would not change: "
            "to set a part of a weight, assign to its index under no_grad"
        )
    return tensor


def _fill(tensor: Tensor, value: ArrayLike) -> Tensor:
    with no_grad():
        return _checked(tensor).assign(value)


def _drawn(tensor: Tensor, *, normal: bool, a: float = 0.0, b: float = 1.0) -> Tensor:
    if kind(_checked(tensor).dtype) != "f":
        raise DTypeError(f"random numbers fill floats, and this is {tensor.spec}")
    with tensor.device.activate():
        return (random.normal if normal else random.uniform)(tensor.shape, a, b)


def constant_(tensor: Tensor, val: float) -> Tensor:
    """With one number."""
    return _fill(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """With zeros."""
    return _fill(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """With ones."""
    return _fill(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """A matrix, with ones on its diagonal and zeros elsewhere."""
    if _checked(tensor).ndim != 2:
        raise ShapeError(f"eye_ fills a matrix, not {tensor.shape}")
    return _fill(tensor, np.eye(tensor.shape[0], tensor.shape[1], dtype=tensor.dtype))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Evenly from `a` up to `b`."""
    return _fill(tensor, _drawn(tensor, normal=False, a=a, b=b))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """From a normal distribution."""
    return _fill(tensor, _drawn(tensor, normal=True, a=mean, b=std))


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """From the part of a normal distribution between `a` and `b`."""
    if not (std > 0 and a < b):
        raise ArgumentError(f"trunc_normal_ needs std > 0 and a < b, and got {std}, {a} and {b}")
    # The quantiles are interpolated in a table that is even in the deviate, so the tails are too.
    ends = np.clip([(a - mean) / std, (b - mean) / std], -37, 37)
    side = -1 if ends.sum() > 0 else 1  # Chances are accurate near 0, and not near 1.
    deviates = np.linspace(min(side * ends), max(side * ends), 1 << 14)
    chances = np.array([math.erfc(-z / math.sqrt(2)) for z in deviates])
    shares = _drawn(tensor, normal=False).numpy().astype(float) + 2.0**-25
    found = np.interp(chances[0] + shares * (chances[-1] - chances[0]), chances, deviates)
    return _fill(tensor, np.clip(mean + side * std * found, a, b))


def _fans(tensor: Tensor) -> tuple[int, int]:
    """How many inputs an output has, and how many outputs an input."""
    if _checked(tensor).ndim < 2:
        raise ShapeError(f"a weight has two axes or more, and this is {tensor.shape}")
    window = math.prod(tensor.shape[2:])
    return max(tensor.shape[1] * window, 1), max(tensor.shape[0] * window, 1)


def _evenly(tensor: Tensor, std: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Evenly, with a deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _evenly(tensor, gain * math.sqrt(2 / sum(_fans(tensor))))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normally, with a deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(tensor, 0.0, gain * math.sqrt(2 / sum(_fans(tensor))))


def _kaiming(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    check_choice(mode, ("fan_in", "fan_out"), "the mode")
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode == "fan_out"])


def kaiming_uniform_(
    tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Evenly, with a deviation of `gain / sqrt(fan)`."""
    return _evenly(tensor, _kaiming(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Normally, with a deviation of `gain / sqrt(fan)`."""
    return normal_(tensor, 0.0, _kaiming(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """With orthonormal rows or columns, whichever are fewer, times the gain."""
    _fans(tensor)
    shape = tensor.shape[0], math.prod(tensor.shape[1:])
    drawn, wide = _drawn(tensor, normal=True).numpy().reshape(shape), shape[0] < shape[1]
    q, r = np.linalg.qr((drawn.T if wide else drawn).astype(float))
    q *= gain * np.where(np.diag(r) < 0, -1, 1)
    return _fill(tensor, (q.T if wide else q).reshape(tensor.shape))
