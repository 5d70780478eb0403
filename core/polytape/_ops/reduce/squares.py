"""Sums of squares that neither overflow nor underflow, in one pass.

A float32 square overflows from 1.8e19, and a norm that divides by its root would silently give 0.
As in Blue's algorithm (1978), the squares are therefore also summed at other scales, and a sum that
stayed in range is selected. Scaling by a power of two is exact.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polytape._base.dtypes import DType, Shape, finfo, float16, widened
from polytape._ops.creation import ones_like
from polytape._ops.elementwise.arithmetic import clip
from polytape._ops.elementwise.comparison import where
from polytape._ops.elementwise.transcendental import sqrt
from polytape._tensor.tensor import Tensor

Square = Callable[[Tensor], Tensor]


class Scaled(NamedTuple):
    """A sum or a mean of the squares of values that were multiplied by `scale`."""

    value: Tensor
    scale: Tensor | float

    def unscaled(self) -> Tensor:
        return self.value / self.scale / self.scale

    def root(self) -> Tensor:
        # The derivative of sqrt is infinite at 0, where the gradient should be 0 and not NaN.
        return sqrt(where(self.value == 0, 0, self.value)) / self.scale

    def inverse_root(self, eps: float) -> Tensor:
        return self.scale / sqrt(self.value + eps * self.scale * self.scale)


def in_range(statistic: Callable[[Square], Tensor], dtype: DType, eps: float) -> Scaled:
    """Evaluate a sum or a mean of squares, which `statistic` makes with the function it gets.

    The data was widened from `dtype`, and a result far below `eps` does not matter.
    """
    plain = statistic(lambda x: x * x)
    if dtype == float16:
        return Scaled(plain, 1.0)
    info = finfo(widened(dtype))
    most, least = float(info.max), float(info.smallest_normal / info.eps * 8)
    scale = 2.0 ** (84 if info.bits == 32 else 532)  # Leaves room for 2**40 terms.

    def of_large(x: Tensor) -> Tensor:
        # The offset is negligible if this sum is selected. CPUs are slow on subnormal numbers.
        x = x * (1 / scale) + 2 * float(info.smallest_normal) ** 0.5
        return x * x

    def of_small(x: Tensor) -> Tensor:
        x = clip(x * scale, -most, most)  # An infinity would make gradients NaN.
        return x * x

    large, small = statistic(of_large), None if eps > least else statistic(of_small)
    fits, one = plain <= most, ones_like(plain)
    value, factor = where(fits, plain, large), where(fits, one, 1 / scale)
    if small is None:
        return Scaled(value, factor)
    is_small = plain < least
    return Scaled(where(is_small, small, value), where(is_small, scale, factor))


def inverse_rms_reference(x: np.ndarray, axes: Shape, eps: float) -> np.ndarray:
    """Return `1 / sqrt(mean(x**2) + eps)` in float64, with the reduced axes kept."""
    unit = np.maximum(abs(x).max(axes, keepdims=True, initial=0), abs(eps) ** 0.5)
    unit = np.where(np.isfinite(unit) & (unit > 0), unit, 1)
    squares = np.square(x / unit).sum(axes, keepdims=True) / (x.size // max(unit.size, 1))
    return 1 / np.sqrt(squares + eps / unit / unit) / unit
