"""Elementwise arithmetic, logic and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape.op import Spec
from polytape_onnx._ops.common import is_integer, truncated_quotient, upcast
from polytape_onnx._registry import Operand, converts

_UNARY: dict[str, Callable[..., Tensor]] = {
    **{"Abs": pt.abs, "Neg": pt.negative, "Sign": pt.sign, "Reciprocal": pt.reciprocal},
    **{"Floor": pt.floor, "Ceil": pt.ceil, "Round": pt.round, "Sqrt": pt.sqrt},
    **{"Exp": pt.exp, "Expm1": pt.expm1, "Log": pt.log, "Log1p": pt.log1p},
    **{"Sin": pt.sin, "Cos": pt.cos, "Tan": pt.tan},
    **{"Asin": pt.asin, "Acos": pt.acos, "Atan": pt.atan},
    **{"Sinh": pt.sinh, "Cosh": pt.cosh, "Tanh": pt.tanh},
    **{"Asinh": pt.asinh, "Acosh": pt.acosh, "Atanh": pt.atanh},
    **{"IsNaN": pt.isnan, "Not": pt.logical_not, "BitwiseNot": pt.bitwise_invert},
}
# Max, Min and Sum take any number of inputs. The schemas limit the others to two.
_VARIADIC: dict[str, Callable[..., Tensor]] = {
    **{"Add": pt.add, "Sub": pt.subtract, "Mul": pt.multiply},
    **{"Max": pt.maximum, "Min": pt.minimum, "Sum": pt.add},
    **{"Equal": pt.equal, "Less": pt.less, "Greater": pt.greater},
    **{"LessOrEqual": pt.less_equal, "GreaterOrEqual": pt.greater_equal},
    **{"And": pt.logical_and, "Or": pt.logical_or, "Xor": pt.logical_xor},
    **{"BitwiseAnd": pt.bitwise_and, "BitwiseOr": pt.bitwise_or, "BitwiseXor": pt.bitwise_xor},
}


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor) -> Tensor:
        return function(x)

    return convert


def _variadic(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(*xs: Tensor) -> Tensor:
        return functools.reduce(function, xs)

    return convert


for _name, _function in _UNARY.items():
    converts(_name)(_unary(_function))
for _name, _function in _VARIADIC.items():
    converts(_name)(_variadic(_function))


@converts("Erf")
def erf(x: Tensor) -> Tensor:
    return pt.erf(x).astype(x.dtype)


@converts("Mean")
def mean(*xs: Tensor) -> Tensor:
    return (functools.reduce(pt.add, map(upcast, xs)) / len(xs)).astype(xs[0].dtype)


@converts("Div")
def div(a: Tensor, b: Tensor) -> Tensor:
    return truncated_quotient(a, b) if is_integer(a) else a / b


@converts("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    if not fmod:
        return a % b
    if is_integer(a):
        return pt.where((a % b != 0) & ((a < 0) != (b < 0)), a % b - b, a % b)
    return pt.copysign(abs(a) % abs(b), a)


@converts("Pow")
def power(x: Tensor, y: Operand) -> Tensor:
    if isinstance(y, np.ndarray) and y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):
        return pt.pow(upcast(x), int(y.item())).astype(x.dtype)
    exponent = pt.asarray(y)
    if not is_integer(x):
        base = upcast(x)
        return pt.pow(base, exponent.astype(base.dtype)).astype(x.dtype)
    # A float power may fall just short of an integer, so it is used only for fractional exponents.
    integer_power = pt.pow(x, exponent.astype(x.dtype))
    if is_integer(y) or (isinstance(y, np.ndarray) and not (y % 1).any()):
        return integer_power
    float_power = pt.pow(x.astype(pt.float64), exponent.astype(pt.float64))
    return pt.where(exponent == pt.trunc(exponent), integer_power, float_power.astype(x.dtype))


@converts("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@converts("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return pt.isinf(x) & pt.where(x < 0, bool(detect_negative), bool(detect_positive))


@converts("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return pt.clip(x, *(None if bound is None else bound.reshape(()) for bound in (low, high)))


@converts("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return pt.where(condition, x, y)


# `saturate` and `round_mode` affect only casts to 8-bit floats, which are unsupported.
@converts("Cast")
def cast(x: Tensor, *, to: np.dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(to)


@converts("CastLike")
def cast_like(x: Tensor, like: Spec, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(like.dtype)
