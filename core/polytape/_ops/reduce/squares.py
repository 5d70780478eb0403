"""Sums of squares that neither overflow nor underflow, in one pass.

A float32 square overflows from 1.8e19, and a norm that divides by its root would silently give 0.
As in Blue's algorithm (1978), the squares are therefore also summed at other scales, and a sum that
stayed in range is selected. Scaling by a power of two is exact.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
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


class Squares:
    """The scales that data of `dtype` needs, if a result far below `eps` does not matter."""

    def __init__(self, dtype: DType, eps: float) -> None:
        info = finfo(widened(dtype))
        self._max, self._min = float(info.max), float(info.smallest_normal / info.eps * 8)
        self._scale = 2.0 ** (84 if info.bits == 32 else 532)  # Leaves room for 2**40 terms.
        self._offset = 2 * float(info.smallest_normal) ** 0.5
        self.functions: list[Square] = [lambda x: x * x]
        if dtype != float16:
            self.functions += (
                [self._of_large] if eps > self._min else [self._of_large, self._of_small]
            )

    def _of_large(self, x: Tensor) -> Tensor:
        # The offset is negligible if this sum is selected. CPUs are slow on subnormal numbers.
        x = x * (1 / self._scale) + self._offset
        return x * x

    def _of_small(self, x: Tensor) -> Tensor:
        x = clip(x * self._scale, -self._max, self._max)  # An infinity would make gradients NaN.
        return x * x

    def select(self, results: Sequence[Tensor]) -> Scaled:
        """Choose among the results of the same computation with each of the `functions`."""
        plain, *others = results
        chosen = Scaled(plain, 1.0)
        if others:
            fits, one = plain <= self._max, ones_like(plain)
            chosen = Scaled(where(fits, plain, others[0]), where(fits, one, 1 / self._scale))
        if len(others) == 2:
            small = plain < self._min
            chosen = Scaled(
                where(small, others[1], chosen.value), where(small, self._scale, chosen.scale)
            )
        return chosen


def in_range(statistic: Callable[[Square], Tensor], dtype: DType, eps: float) -> Scaled:
    """Evaluate a sum or a mean of squares, which `statistic` makes with the function it gets."""
    squares = Squares(dtype, eps)
    return squares.select([statistic(square) for square in squares.functions])


def inverse_rms_reference(x: np.ndarray, axes: Shape, eps: float) -> np.ndarray:
    """Return `1 / sqrt(mean(x**2) + eps)` in float64, with the reduced axes kept."""
    unit = np.maximum(abs(x).max(axes, keepdims=True, initial=0), abs(eps) ** 0.5)
    unit = np.where(np.isfinite(unit) & (unit > 0), unit, 1)
    squares = np.square(x / unit).sum(axes, keepdims=True) / (x.size // max(unit.size, 1))
    return 1 / np.sqrt(squares + eps / unit / unit) / unit
