"""Elementwise arithmetic."""

import polytape as pt
from polytape_commands._registry import Float, In, Out, elementwise, opcode

_EPSILON = 1e-7


@elementwise(100)
def add(a: In, b: In, c: Out) -> None:
    """c = a + b"""
    c.set(a + b)


@opcode(102)
def add_into(src: In, dest: Out) -> None:
    """dest += src, flat"""
    dest.flat(src.shape).add(src)


@elementwise(104)
def add_scalar(x: In, y: Out, s: Float) -> None:
    """y = x + s"""
    y.set(x + s)


@elementwise(106)
def subtract(a: In, b: In, c: Out) -> None:
    """c = a - b"""
    c.set(a - b)


@opcode(108)
def subtract_into(src: In, dest: Out) -> None:
    """dest -= src, flat"""
    dest.flat(src.shape).add(-src)


@elementwise(110)
def multiply(a: In, b: In, c: Out) -> None:
    """c = a * b"""
    c.set(a * b)


@elementwise(111)
def multiply_backward(g: In, other: In, dx: Out) -> None:
    """dx += g * other, where `other` is the other operand of MULTIPLY"""
    dx.add(g * other)


@elementwise(112)
def divide(a: In, b: In, c: Out) -> None:
    """c = a / b"""
    c.set(a / b)


@elementwise(113)
def divide_backward(a: In, b: In, g: In, da: Out, db: Out) -> None:
    """da += g / b; db -= g * a / b^2"""
    da.add(g / b)
    db.add(-(g / b) * (a / b))


@elementwise(114)
def exp_elementwise(x: In, y: Out) -> None:
    """y = exp(x)"""
    y.set(pt.exp(x))


@elementwise(115)
def exp_backward(g: In, y: In, dx: Out) -> None:
    """dx += g * y"""
    dx.add(g * y)


@elementwise(116)
def log_elementwise(x: In, y: Out) -> None:
    """y = log(max(x, 1e-7))"""
    y.set(pt.log(pt.maximum(x, _EPSILON)))


@elementwise(117)
def log_backward(g: In, x: In, dx: Out) -> None:
    """dx += g / max(x, 1e-7)"""
    dx.add(g / pt.maximum(x, _EPSILON))


@elementwise(118)
def abs_elementwise(x: In, y: Out) -> None:
    """y = abs(x)"""
    y.set(abs(x))


@elementwise(119)
def abs_backward(g: In, x: In, dx: Out) -> None:
    """dx += g * sign(x)"""
    dx.add(g * pt.sign(x))


@elementwise(120)
def sqrt_elementwise(x: In, y: Out) -> None:
    """y = sqrt(max(x, 1e-7))"""
    y.set(pt.sqrt(pt.maximum(x, _EPSILON)))


@elementwise(121)
def sqrt_backward(g: In, y: In, dx: Out) -> None:
    """dx += g / (2 * max(y, 1e-7))"""
    dx.add(g / (2 * pt.maximum(y, _EPSILON)))


@elementwise(122)
def pow_elementwise(x: In, y: Out, p: Float) -> None:
    """y = x^p"""
    y.set(x**p)


@elementwise(123)
def pow_backward(g: In, x: In, dx: Out, p: Float) -> None:
    """dx += g * p * x^(p - 1)"""
    dx.add(pt.where(p == 0, 0, g * p * x ** (p - 1)))


@elementwise(124)
def clamp_elementwise(x: In, y: Out, lo: Float, hi: Float) -> None:
    """y = min(max(x, lo), hi)"""
    y.set(pt.minimum(pt.maximum(x, lo), hi))


@elementwise(125)
def clamp_backward(g: In, x: In, dx: Out, lo: Float, hi: Float) -> None:
    """dx += g where lo <= x <= hi"""
    dx.add(pt.where((lo <= x) & (x <= hi), g, 0))


@elementwise(206)
def scale_matrix(x: In, y: Out, s: Float) -> None:
    """y = s * x"""
    y.set(s * x)


@elementwise(207)
def scale_matrix_backward(g: In, dx: Out, s: Float) -> None:
    """dx += s * g"""
    dx.add(s * g)
