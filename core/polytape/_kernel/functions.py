"""Mathematical functions of real scalars. Dialects supply the primitives, and the rest use those.

`complex_functions` registers the complex forms of the `singledispatch` functions.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import singledispatch

from polytape._base.dtypes import bool_, kind, named
from polytape._kernel import control
from polytape._kernel.builder import current
from polytape._kernel.scalar import Complex, Scalar, compute, constant, maximum, where

_LARGE = 2.0**28  # Above this, x² + 1 rounds to x² in every dtype.


def _primitive(name: str, doc: str) -> Callable[[Scalar], Scalar]:
    def function(x: Scalar) -> Scalar:
        return compute(name, "f", x)

    function.__name__, function.__doc__ = name, doc
    return function


exp = singledispatch(_primitive("exp", "Return e to the power of `x`."))
log = singledispatch(_primitive("log", "Return the natural logarithm."))
log1p = singledispatch(_primitive("log1p", "Return `log(1 + x)`, accurately even for small `x`."))
log2 = singledispatch(_primitive("log2", "Return the base-2 logarithm."))
log10 = singledispatch(_primitive("log10", "Return the base-10 logarithm."))
sqrt = singledispatch(_primitive("sqrt", "Return the square root."))
sin = singledispatch(_primitive("sin", "Return the sine."))
cos = singledispatch(_primitive("cos", "Return the cosine."))
tanh = singledispatch(_primitive("tanh", "Return the hyperbolic tangent."))
erf = _primitive("erf", "Return the error function.")
floor = _primitive("floor", "Round down to a whole number.")
rint = _primitive("rint", "Round to the nearest whole number, with ties to even.")


def atan2(x1: Scalar | float, x2: Scalar | float) -> Scalar:
    """Return the angle of the point (x2, x1), from -π to π."""
    return compute("atan2", "f", x1, x2)


def fmod(x1: Scalar, x2: Scalar) -> Scalar:
    """Return the exact remainder with the sign of `x1`."""
    # A dialect may implement it by a loop, with one iteration for every few binary exponents.
    current().body.iterations += current().trips * (34 if x1.dtype.itemsize == 4 else 192)
    return compute("fmod", "f", x1, x2)


def _sign_bit(x: Scalar) -> int:
    return 1 << (8 * x.dtype.itemsize - 1)


def signbit(x: Scalar) -> Scalar:
    """Return whether the sign bit is set, which also tells the sign of a zero or a NaN."""
    return x.bits() >= _sign_bit(x)


def copysign(x1: Scalar, x2: Scalar) -> Scalar:
    """Return the magnitude of `x1` with the sign of `x2`."""
    return ((x1.bits() & (_sign_bit(x1) - 1)) | (x2.bits() & _sign_bit(x1))).as_float()


def flip_sign(x: Scalar) -> Scalar:
    """Return `-x` through its bits. A driver may compute `0 - x`, which loses a zero's sign."""
    return (x.bits() ^ _sign_bit(x)).as_float()


def isinf(x: Scalar) -> Scalar:
    """Return whether `x` is infinite or, if it is complex, whether either part is."""
    if isinstance(x, Complex):
        return isinf(x.real) | isinf(x.imag)
    if kind(x.dtype) != "f":
        return constant(False, bool_)
    return (x.bits() & (_sign_bit(x) - 1)) == constant(math.inf, x.dtype).bits()


def hypot(x1: Scalar, x2: Scalar) -> Scalar:
    """Return `sqrt(x1² + x2²)`, without overflow or underflow in the squares."""
    threshold, shift = (2.0**50, 2.0**80) if x1.dtype.itemsize == 4 else (2.0**500, 2.0**600)
    size, one = maximum(abs(x1), abs(x2)), constant(1, x1.dtype)
    scale = where(size > threshold, 1 / shift, where(size < 1 / threshold, shift, one))
    unscale = where(size > threshold, shift, where(size < 1 / threshold, 1 / shift, one))
    root = sqrt((x1 * scale) ** 2 + (x2 * scale) ** 2) * unscale
    return where(isinf(x1) | isinf(x2), math.inf, root)


def divmod(x1: Scalar, x2: Scalar) -> tuple[Scalar, Scalar]:
    """Return the floored quotient and the remainder. An integer divided by 0 gives 0 for both."""
    if kind(x1.dtype) == "f":
        remainder = fmod(x1, x2)
        adjust = (remainder != 0) & ((remainder < 0) ^ (x2 < 0))
        quotient = rint((x1 - remainder) / x2) - adjust.astype(x1.dtype)
        return where(x2 == 0, x1 / x2, quotient), where(adjust, remainder + x2, remainder)
    # Divide the magnitudes: drivers disagree on negative operands, and some trap on overflow.
    unsigned = named(f"u{x1.dtype.itemsize}")
    a, b = abs(x1).astype(unsigned), maximum(abs(x2).astype(unsigned), 1)
    quotient, remainder = (compute(op, "u", a, b).astype(x1.dtype) for op in ("divide", "modulo"))
    if kind(x1.dtype) == "i":
        signs_differ = (x1 < 0) ^ (x2 < 0)
        adjust, remainder = signs_differ & (remainder != 0), where(x1 < 0, -remainder, remainder)
        quotient = where(signs_differ, -quotient, quotient) - adjust.astype(x1.dtype)
        remainder = where(adjust, remainder + x2, remainder)
    return where(x2 == 0, 0, quotient), remainder


@singledispatch
def pow(x1: Scalar | float, x2: Scalar | float) -> Scalar:
    """Return `x1` to the power of `x2`, with C's special cases. An integer result is truncated."""
    if not (isinstance(x1, Scalar) and isinstance(x2, Scalar)) or kind(x1.dtype) == "f":
        return compute("pow", "f", x1, x2)
    power, square = control.Variable(constant(1, x1.dtype)), control.Variable(x1)
    left = control.Variable(x2)
    with control.loop(8 * x1.dtype.itemsize):
        power.set(power.get() * where((left.get() & 1) != 0, square.get(), 1))
        square.set(square.get() ** 2)
        left.set(left.get() >> 1)
    return where((x2 < 0) & (abs(x1) != 1), 0, power.get())


@singledispatch
def expm1(x: Scalar) -> Scalar:
    """Return `exp(x) - 1`, accurately even for small `x`."""
    half = tanh(x * 0.5)
    return where(abs(x) < 1, 2 * half / (1 - half), exp(x) - 1)


@singledispatch
def tan(x: Scalar) -> Scalar:
    """Return the tangent."""
    return sin(x) / cos(x)


def _exponentials(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return `exp(|x|) / 2` and `exp(-|x|) / 2`, without overflowing where `exp(|x|)` would."""
    root = exp(abs(x) * 0.5)
    return 0.5 * root * root, 0.5 / root / root


@singledispatch
def sinh(x: Scalar) -> Scalar:
    """Return the hyperbolic sine."""
    half, (rising, falling) = tanh(x * 0.5), _exponentials(x)
    return where(abs(x) < 1, 2 * half / (1 - half * half), copysign(rising - falling, x))


@singledispatch
def cosh(x: Scalar) -> Scalar:
    """Return the hyperbolic cosine."""
    rising, falling = _exponentials(x)
    return rising + falling


@singledispatch
def asin(x: Scalar) -> Scalar:
    """Return the inverse sine."""
    return atan2(x, sqrt((1 - x) * (1 + x)))


@singledispatch
def acos(x: Scalar) -> Scalar:
    """Return the inverse cosine."""
    return atan2(sqrt((1 - x) * (1 + x)), x)


@singledispatch
def atan(x: Scalar) -> Scalar:
    """Return the inverse tangent."""
    return atan2(x, 1)


@singledispatch
def asinh(x: Scalar) -> Scalar:
    """Return the inverse hyperbolic sine."""
    near = log1p(abs(x) + x * x / (1 + sqrt(1 + x * x)))
    return copysign(where(abs(x) > _LARGE, log(abs(x)) + math.log(2), near), x)


@singledispatch
def acosh(x: Scalar) -> Scalar:
    """Return the inverse hyperbolic cosine."""
    above = x - 1
    return where(x > _LARGE, log(x) + math.log(2), log1p(above + sqrt(above) * sqrt(x + 1)))


@singledispatch
def atanh(x: Scalar) -> Scalar:
    """Return the inverse hyperbolic tangent."""
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def fast_exp2(x: Scalar) -> Scalar:
    """Return `2 ** x` to within a few ulp. Results that would be subnormal may be zero."""
    return compute("fast_exp2", "f", x)
