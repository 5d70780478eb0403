"""The functions of real scalars. Dialects supply a few, and the rest are built on those here.

Those that can be dispatched get their complex forms in `complex_functions`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import singledispatch

from polytape._base.dtypes import bool_, kind, named
from polytape._kernel import control
from polytape._kernel.builder import current
from polytape._kernel.scalar import Complex, Scalar, compute, constant, maximum, where

_LARGE = 2.0**28  # From here on, 1 is lost beside a square in any dtype.


def _primitive(name: str, doc: str) -> Callable[[Scalar], Scalar]:
    def function(x: Scalar) -> Scalar:
        return compute(name, "f", x)

    function.__name__, function.__doc__ = name, doc
    return function


exp = singledispatch(_primitive("exp", "e to the power of `x`."))
log = singledispatch(_primitive("log", "The natural logarithm."))
log1p = singledispatch(_primitive("log1p", "`log(1 + x)`, accurate for small `x`."))
log2 = singledispatch(_primitive("log2", "The logarithm to the base 2."))
log10 = singledispatch(_primitive("log10", "The logarithm to the base 10."))
sqrt = singledispatch(_primitive("sqrt", "The square root."))
sin = singledispatch(_primitive("sin", "The sine."))
cos = singledispatch(_primitive("cos", "The cosine."))
tanh = singledispatch(_primitive("tanh", "The hyperbolic tangent."))
erf = _primitive("erf", "The error function.")
floor = _primitive("floor", "The largest whole number that is not above `x`.")
rint = _primitive("rint", "The nearest whole number, and of two the even one.")


def atan2(x1: Scalar | float, x2: Scalar | float) -> Scalar:
    """The angle of the point (x2, x1), from -π to π."""
    return compute("atan2", "f", x1, x2)


def fmod(x1: Scalar, x2: Scalar) -> Scalar:
    """The exact remainder with the sign of `x1`."""
    # A dialect may need a loop for it, of a step for every few bits of the exponent.
    current().routine.iterations += current().trips * (34 if x1.dtype.itemsize == 4 else 192)
    return compute("fmod", "f", x1, x2)


def _sign_bit(x: Scalar) -> int:
    return 1 << (8 * x.dtype.itemsize - 1)


def signbit(x: Scalar) -> Scalar:
    """Whether the sign is negative, for a zero and a NaN too."""
    return x.bits() >= _sign_bit(x)


def copysign(x1: Scalar, x2: Scalar) -> Scalar:
    """The size of `x1` with the sign of `x2`."""
    return ((x1.bits() & (_sign_bit(x1) - 1)) | (x2.bits() & _sign_bit(x1))).as_float()


def flipped(x: Scalar) -> Scalar:
    """`-x`, which no driver can take as `0 - x` and so lose a zero's sign."""
    return (x.bits() ^ _sign_bit(x)).as_float()


def isinf(x: Scalar) -> Scalar:
    """Whether `x`, or a part of it, is infinite."""
    if isinstance(x, Complex):
        return isinf(x.real) | isinf(x.imag)
    if kind(x.dtype) != "f":
        return constant(False, bool_)
    return (x.bits() & (_sign_bit(x) - 1)) == constant(math.inf, x.dtype).bits()


def hypot(x1: Scalar, x2: Scalar) -> Scalar:
    """`sqrt(x1² + x2²)`, scaled by a power of two so that the squares stay in range."""
    edge, shift = (2.0**50, 2.0**80) if x1.dtype.itemsize == 4 else (2.0**500, 2.0**600)
    size, one = maximum(abs(x1), abs(x2)), constant(1, x1.dtype)
    scale = where(size > edge, 1 / shift, where(size < 1 / edge, shift, one))
    unscale = where(size > edge, shift, where(size < 1 / edge, 1 / shift, one))
    root = sqrt((x1 * scale) ** 2 + (x2 * scale) ** 2) * unscale
    return where(isinf(x1) | isinf(x2), math.inf, root)


def divmod(x1: Scalar, x2: Scalar) -> tuple[Scalar, Scalar]:
    """The quotient rounded down, and the remainder. Integers that are divided by 0 give 0."""
    if kind(x1.dtype) == "f":
        rest = fmod(x1, x2)
        crossed = (rest != 0) & ((rest < 0) ^ (x2 < 0))
        whole = rint((x1 - rest) / x2) - crossed.astype(x1.dtype)
        return where(x2 == 0, x1 / x2, whole), where(crossed, rest + x2, rest)
    # By sizes alone: drivers differ on negative operands, and some trap on overflow.
    unsigned = named(f"u{x1.dtype.itemsize}")
    a, b = abs(x1).astype(unsigned), maximum(abs(x2).astype(unsigned), 1)
    whole, rest = (compute(op, "u", a, b).astype(x1.dtype) for op in ("divide", "modulo"))
    if kind(x1.dtype) == "i":
        opposed = (x1 < 0) ^ (x2 < 0)
        crossed, rest = opposed & (rest != 0), where(x1 < 0, -rest, rest)
        whole = where(opposed, -whole, whole) - crossed.astype(x1.dtype)
        rest = where(crossed, rest + x2, rest)
    return where(x2 == 0, 0, whole), rest


@singledispatch
def pow(x1: Scalar | float, x2: Scalar | float) -> Scalar:
    """`x1` to the power of `x2`, with C's special cases. An integer result is truncated."""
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
    """`exp(x) - 1`, accurate for small `x`."""
    half = tanh(x * 0.5)
    return where(abs(x) < 1, 2 * half / (1 - half), exp(x) - 1)


@singledispatch
def tan(x: Scalar) -> Scalar:
    """The tangent."""
    return sin(x) / cos(x)


def _exponentials(x: Scalar) -> tuple[Scalar, Scalar]:
    """Half of e^|x|, which is finite for longer than e^|x| is, and half of e^-|x|."""
    root = exp(abs(x) * 0.5)
    return 0.5 * root * root, 0.5 / root / root


@singledispatch
def sinh(x: Scalar) -> Scalar:
    """The hyperbolic sine."""
    half, (rising, falling) = tanh(x * 0.5), _exponentials(x)
    return where(abs(x) < 1, 2 * half / (1 - half * half), copysign(rising - falling, x))


@singledispatch
def cosh(x: Scalar) -> Scalar:
    """The hyperbolic cosine."""
    rising, falling = _exponentials(x)
    return rising + falling


@singledispatch
def asin(x: Scalar) -> Scalar:
    """The inverse sine."""
    return atan2(x, sqrt((1 - x) * (1 + x)))


@singledispatch
def acos(x: Scalar) -> Scalar:
    """The inverse cosine."""
    return atan2(sqrt((1 - x) * (1 + x)), x)


@singledispatch
def atan(x: Scalar) -> Scalar:
    """The inverse tangent."""
    return atan2(x, 1)


@singledispatch
def asinh(x: Scalar) -> Scalar:
    """The inverse hyperbolic sine."""
    near = log1p(abs(x) + x * x / (1 + sqrt(1 + x * x)))
    return copysign(where(abs(x) > _LARGE, log(abs(x)) + math.log(2), near), x)


@singledispatch
def acosh(x: Scalar) -> Scalar:
    """The inverse hyperbolic cosine."""
    above = x - 1
    return where(x > _LARGE, log(x) + math.log(2), log1p(above + sqrt(above) * sqrt(x + 1)))


@singledispatch
def atanh(x: Scalar) -> Scalar:
    """The inverse hyperbolic tangent."""
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)
