"""Running sums of squared gradients, which stay right where the squares overflow.

An infinite sum would silently stop a weight's updates for good. A sum above the largest float is
therefore stored scaled down, and negated to say so. All others are stored as in PyTorch.
"""

from __future__ import annotations

from polytape._base.dtypes import finfo
from polytape._ops.creation import ones_like
from polytape._ops.elementwise.arithmetic import maximum, minimum
from polytape._ops.elementwise.comparison import where
from polytape._ops.elementwise.transcendental import sqrt
from polytape._tensor.tensor import Tensor


def _limit_and_scale(stored: Tensor) -> tuple[float, float]:
    """Return the largest root that is squared as it is, and the factor of the larger ones."""
    return (2.0**62, 2.0**-80) if finfo(stored.dtype).bits == 32 else (2.0**510, 2.0**-528)


def accumulate(stored: Tensor, grad: Tensor, decay: float = 1, weight: float = 1) -> Tensor:
    """Update a stored sum in place to `sum * decay + grad**2 * weight`, and return it."""
    limit, scale = _limit_and_scale(stored)
    is_large = (abs(grad) > limit) | (stored < 0) | (stored > limit**2)
    unit = where(is_large, scale, ones_like(stored))
    grad = grad * unit
    total = where(stored < 0, -stored, stored * unit * unit) * decay + grad * grad * weight
    inverse = where(is_large, 1 / scale, unit)
    stays_large = is_large & (total > float(finfo(stored.dtype).max) * scale * scale)
    return stored.assign(where(stays_large, -total, total * inverse * inverse))


def larger(a: Tensor, b: Tensor) -> Tensor:
    """Return the larger of two stored sums."""
    least = minimum(a, b)
    return where(least < 0, least, maximum(a, b))


def root(stored: Tensor, mean: Tensor | None = None) -> Tensor:
    """Return the root of a stored sum, less the square of `mean` if that is given."""
    scale, one, total = _limit_and_scale(stored)[1], ones_like(stored), abs(stored)
    if mean is not None:
        mean = mean * where(stored < 0, scale, one)
        total = total - mean * mean
    return sqrt(total) * where(stored < 0, 1 / scale, one)
