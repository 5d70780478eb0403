"""The arithmetic of an FFT: twiddle factors, and short DFTs in registers."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Sequence

from polytape._base.dtypes import DType, real_dtype
from polytape._kernel.index import Index
from polytape._kernel.scalar import Complex, Scalar, constant, scalar, where

LARGEST_RADIX = 16


def radices(length: int, largest: int = LARGEST_RADIX) -> list[int] | None:
    """Split a length into few factors of at most `largest`, or return None if it cannot be."""
    found = []
    while length > 1:
        radix = next((r for r in range(largest, 1, -1) if length % r == 0), None)
        if radix is None:
            return None
        found.append(radix)
        length //= radix
    return found or [1]


def twiddled(
    points: Sequence[Scalar], step: Index, period: int, first: Index | None = None
) -> list[Scalar]:
    """Multiply point `r` by e^(-2πi (first + r * step) / period).

    Only the factors for `r` = 1, 2, 4 and 8 are evaluated. The others are products of those.
    """
    dtype = real_dtype(points[0].dtype)
    factors = [None if first is None else _twiddle(first, period, dtype)]
    while len(factors) < len(points):
        power = _twiddle(step * len(factors), period, dtype)
        lower = factors[: len(points) - len(factors)]
        factors += [power if factor is None else factor * power for factor in lower]
    return [x if factor is None else x * factor for x, factor in zip(points, factors, strict=True)]


def _twiddle(steps: Index, period: int, dtype: DType) -> Scalar:
    """Return e^(-2πi steps/period), by exact quarter turns and a Taylor series for the rest.

    This needs neither a table nor a sine function, which a device may lack in float64.
    """
    quarters, rest = divmod(steps * 4 + period // 2, period)
    angle = scalar(rest - period // 2).astype(dtype) * (math.pi / 2 / period)
    square, degree = angle * angle, 10 if dtype.itemsize == 4 else 18

    def series(lowest: int) -> Scalar:
        terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(lowest, degree + 1, 2)]
        highest = constant(terms.pop(), dtype)
        return functools.reduce(lambda total, term: total * square + term, terms[::-1], highest)

    z, turns = Complex(series(0), -(angle * square * series(3) + angle)), scalar(quarters)
    if not quarters.high:
        return z
    rotated = where((turns & 1) != 0, _rotate(z, 1, 4), z)
    return where((turns & 2) != 0, -rotated, rotated) if quarters.high > 1 else rotated


def small_dft(points: Sequence[Scalar]) -> list[Scalar]:
    """Compute a short DFT in registers, by Cooley-Tukey on its smallest factor."""
    n = len(points)
    if n <= 2:
        return [points[0] + points[1], points[0] - points[1]] if n == 2 else list(points)
    factor = 4 if n == 16 else next(f for f in range(2, n + 1) if n % f == 0)
    if factor == n:
        return _odd_dft(points)
    parts = [small_dft(points[r::factor]) for r in range(factor)]
    columns = [
        small_dft([_rotate(part[j], r * j, n) for r, part in enumerate(parts)])
        for j in range(n // factor)
    ]
    return [column[q] for q in range(factor) for column in columns]


def _odd_dft(points: Sequence[Scalar]) -> list[Scalar]:
    """Compute a DFT of odd length from the sums and differences of mirrored points."""
    n, half = len(points), range(1, len(points) // 2 + 1)
    sums = [points[r] + points[-r] for r in half]
    differences = [points[r] - points[-r] for r in half]
    results = [functools.reduce(operator.add, sums, points[0])] * n
    for q in half:
        angles = [2 * math.pi * (q * r % n) / n for r in half]
        even = functools.reduce(operator.add, map(_scale, sums, map(math.cos, angles)), points[0])
        odd = functools.reduce(operator.add, map(_scale, differences, map(math.sin, angles)))
        results[q], results[-q] = even + _rotate(odd, 1, 4), even - _rotate(odd, 1, 4)
    return results


def _scale(z: Scalar, factor: float) -> Scalar:
    return Complex(*(part * factor for part in z.parts))


def _rotate(z: Scalar, steps: int, period: int) -> Scalar:
    """Return `z` times e^(-2πi steps/period). Quarter turns need no multiplication."""
    assert isinstance(z, Complex)
    quarters, left = divmod(4 * (steps % period), period)
    if left:
        return z * cmath.exp(-2j * cmath.pi * (steps % period) / period)
    quarter = Complex(z.imag, -z.real) if quarters % 2 else z
    return -quarter if quarters > 1 else quarter
