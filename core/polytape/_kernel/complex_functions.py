"""Complex elementary functions, with C's branch cuts. Importing this module registers them.

The inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987).
"""

from __future__ import annotations

import math

from polytape._kernel import functions as f
from polytape._kernel.scalar import Complex, Scalar, constant, maximum, minimum, where


def _zero_safe_multiply(magnitude: Scalar, factor: Scalar) -> Scalar:
    """Return the product, which is zero for a zero factor even if `magnitude` has overflowed."""
    return where(factor == 0, factor, magnitude * factor)


def _swap_parts(z: Scalar) -> Complex:
    """Return `i * conj(z)`, which turns a circular function into the hyperbolic one."""
    return Complex(*z.parts[::-1])


def _roots(z: Complex) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """Return the real and imaginary parts of `sqrt(1 - z)` and of `sqrt(1 + z)`."""
    below, above = (
        _sqrt(Complex(1 - z.real, f.flip_sign(z.imag))),
        _sqrt(Complex(1 + z.real, z.imag)),
    )
    return below.real, below.imag, above.real, above.imag


@f.sqrt.register
def _sqrt(z: Complex) -> Complex:
    large = f.sqrt(0.5 * abs(z.real) + 0.5 * f.hypot(z.real, z.imag))
    small = where(large == 0, 0, abs(z.imag) / (2 * large))
    left = z.real < 0
    return Complex(where(left, small, large), f.copysign(where(left, large, small), z.imag))


@f.exp.register
def _exp(z: Complex) -> Complex:
    magnitude = f.exp(z.real)
    return Complex(magnitude * f.cos(z.imag), _zero_safe_multiply(magnitude, f.sin(z.imag)))


@f.expm1.register
def _(z: Complex) -> Complex:
    real = f.expm1(z.real) * f.cos(z.imag) - 2 * f.sin(0.5 * z.imag) ** 2
    return Complex(real, _exp(z).imag)


@f.log.register
def _log(z: Complex) -> Complex:
    a, b = maximum(abs(z.real), abs(z.imag)), minimum(abs(z.real), abs(z.imag))
    near = 0.5 * f.log1p((a - 1) * (a + 1) + b * b)
    real = where((a > 0.5) & (a < 2), near, f.log(f.hypot(a, b)))
    return Complex(real, f.atan2(z.imag, z.real))


@f.log1p.register
def _(z: Complex) -> Complex:
    x, y = z.parts
    far = _log(Complex(1 + x, y))
    near = 0.5 * f.log1p(x * (2 + x) + y * y)
    return Complex(where(abs(x) + abs(y) < 0.5, near, far.real), far.imag)


@f.log2.register
def _(z: Complex) -> Complex:
    return Complex(*(part * math.log2(math.e) for part in _log(z).parts))


@f.log10.register
def _(z: Complex) -> Complex:
    return Complex(*(part * math.log10(math.e) for part in _log(z).parts))


@f.pow.register
def _(z: Complex, w: Complex) -> Scalar:
    at_zero = where(w.real > 0, 0, constant(complex(math.nan, math.nan), z.dtype))
    return where(w == 0, 1, where(z == 0, at_zero, _exp(w * _log(z))))


@f.sinh.register
def _sinh(z: Complex) -> Complex:
    return Complex(
        f.sinh(z.real) * f.cos(z.imag), _zero_safe_multiply(f.cosh(z.real), f.sin(z.imag))
    )


@f.cosh.register
def _cosh(z: Complex) -> Complex:
    return Complex(
        f.cosh(z.real) * f.cos(z.imag), _zero_safe_multiply(f.sinh(z.real), f.sin(z.imag))
    )


@f.tanh.register
def _tanh(z: Complex) -> Complex:
    t, s = f.tan(z.imag), f.sinh(z.real)
    beta, far = 1 + t * t, abs(z.real) > 20
    magnitude, one = 1 + beta * s * s, f.copysign(constant(1, s.dtype), z.real)
    return Complex(
        where(far, one, beta * f.cosh(z.real) * s / magnitude), where(far, 0 * t, t / magnitude)
    )


@f.asin.register
def _asin(z: Complex) -> Complex:
    a, b, c, d = _roots(z)
    return Complex(f.atan2(z.real, a * c - b * d), f.asinh(a * d - b * c))


@f.acos.register
def _acos(z: Complex) -> Complex:
    a, b, c, d = _roots(z)
    return Complex(2 * f.atan2(a, c), f.asinh(c * b - d * a))


@f.acosh.register
def _(z: Complex) -> Complex:
    angle, magnitude = _acos(z).parts
    return Complex(abs(magnitude), f.copysign(angle, z.imag))


@f.atanh.register
def _atanh(z: Complex) -> Complex:
    a, y = abs(z.real), z.imag
    real = 0.25 * f.log1p(4 * a / ((1 - a) ** 2 + y * y))
    return Complex(f.copysign(real, z.real), 0.5 * f.atan2(2 * y, (1 - a) * (1 + a) - y * y))


f.sin.register(Complex, lambda z: _swap_parts(_sinh(_swap_parts(z))))
f.cos.register(Complex, lambda z: _cosh(Complex(f.flip_sign(z.imag), z.real)))
f.tan.register(Complex, lambda z: _swap_parts(_tanh(_swap_parts(z))))
f.asinh.register(Complex, lambda z: _swap_parts(_asin(_swap_parts(z))))
f.atan.register(Complex, lambda z: _swap_parts(_atanh(_swap_parts(z))))
