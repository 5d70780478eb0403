"""Typed scalars and their arithmetic, which means the same on every device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import (
    DType,
    as_dtype,
    bool_,
    complex_dtype,
    kind,
    named,
    real_dtype,
    widened,
)
from polytape._base.errors import CompileError
from polytape._kernel import ir, narrow
from polytape._kernel.builder import current, literal
from polytape._kernel.index import Index


def _operator(
    op: str, kinds: str, *, swap: bool = False, result: DType | None = None
) -> Callable[[Scalar, Scalar | float], Scalar]:
    def method(self: Scalar, other: Scalar | float) -> Scalar:
        return compute(op, kinds, *((other, self) if swap else (self, other)), result=result)

    return method


class Scalar:
    """One value in a kernel. A Python number beside it takes its dtype; nothing else converts.

    The elements of a tensor of 8 or 16 bits are int32, uint32 or float32 here.
    """

    __slots__ = ("term",)
    __array_ufunc__ = None

    def __init__(self, term: ir.Term) -> None:
        self.term = term

    @property
    def dtype(self) -> DType:
        """Of 32 bits or more, or bool."""
        return self.term.dtype

    @property
    def parts(self) -> Sequence[Scalar]:
        """The real scalars that this one is made of."""
        return (self,)

    def astype(self, dtype: Any) -> Scalar:
        """Convert as C does. A float beyond an integer dtype's range gives any value.

        For a dtype of 8 or 16 bits, the value is rounded or wrapped and stays in 32.
        """
        dtype = as_dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype == bool_:
            return self != 0
        if kind(dtype) == "c":
            parts = [part.astype(real_dtype(dtype)) for part in self.parts]
            return Complex(*(*parts, constant(0, real_dtype(dtype)))[:2])
        if dtype != widened(dtype):
            return Scalar(narrow.rounded(self.astype(widened(dtype)).term, dtype))
        if self.dtype == bool_:
            return where(self, constant(1, dtype), 0)
        return Scalar(current().pure("cast", dtype, self.term))

    def bits(self) -> Scalar:
        """A float's bits, as an unsigned integer."""
        return compute("bitcast", "f", self, result=named(f"u{self.dtype.itemsize}"))

    def as_float(self) -> Scalar:
        """The float with this unsigned integer's bits."""
        return compute("bitcast", "u", self, result=named(f"f{self.dtype.itemsize}"))

    __add__ = __radd__ = _operator("add", "uif")
    __mul__ = __rmul__ = _operator("multiply", "uif")
    __sub__ = _operator("subtract", "uif")
    __rsub__ = _operator("subtract", "uif", swap=True)
    __truediv__ = _operator("divide", "f")
    __rtruediv__ = _operator("divide", "f", swap=True)
    __and__ = __rand__ = _operator("and", "bui")
    __or__ = __ror__ = _operator("or", "bui")
    __xor__ = __rxor__ = _operator("xor", "bui")
    # The count must be from 0 to less than the width.
    __lshift__ = _operator("shift_left", "ui")
    __rshift__ = _operator("shift_right", "ui")
    __lt__ = _operator("less", "uif", result=bool_)
    __gt__ = _operator("less", "uif", swap=True, result=bool_)
    __le__ = _operator("less_equal", "uif", result=bool_)
    __ge__ = _operator("less_equal", "uif", swap=True, result=bool_)

    def __eq__(self, other: Scalar | float) -> Scalar:  # type: ignore[override]
        return compute("equal", "buif", self, other, result=bool_)

    def __ne__(self, other: Scalar | float) -> Scalar:  # type: ignore[override]
        return ~(self == other)

    def __pow__(self, other: Scalar | float) -> Scalar:
        if isinstance(other, int) and other == 2:
            return self * self
        return compute("pow", "f", self, other)

    def __invert__(self) -> Scalar:
        return compute("not", "bui", self)

    def __neg__(self) -> Scalar:
        return compute("negate", "f", self) if kind(self.dtype) == "f" else 0 - self

    def __abs__(self) -> Scalar:
        if kind(self.dtype) == "f":
            return compute("abs", "f", self)
        return where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise CompileError("a scalar has no value while its kernel is built: use where or when")


class Complex(Scalar):
    """A pair of floats, with `+ - * / == !=`. No dialect ever sees a complex number."""

    __slots__ = ("imag", "real")

    def __init__(self, real: Scalar, imag: Scalar) -> None:
        self.real, self.imag = real, imag

    def __getattr__(self, name: str) -> Any:
        if name == "term":
            raise CompileError(f"kernels cannot do this with {self.dtype}: use .real and .imag")
        raise AttributeError(name)

    @property
    def dtype(self) -> DType:
        return complex_dtype(self.real.dtype)

    @property
    def parts(self) -> Sequence[Scalar]:
        return self.real, self.imag

    def _peer(self, other: Scalar | complex) -> Sequence[Scalar]:
        return _like(other, self.dtype).parts

    def __add__(self, other: Scalar | complex) -> Complex:
        real, imag = self._peer(other)
        return Complex(self.real + real, self.imag + imag)

    def __sub__(self, other: Scalar | complex) -> Complex:
        real, imag = self._peer(other)
        return Complex(self.real - real, self.imag - imag)

    def __rsub__(self, other: Scalar | complex) -> Complex:
        return Complex(*self._peer(other)) - self

    def __mul__(self, other: Scalar | complex) -> Complex:
        real, imag = self._peer(other)
        return Complex(self.real * real - self.imag * imag, self.real * imag + self.imag * real)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Scalar | complex) -> Complex:
        """Smith's way, in which nothing is squared and so nothing overflows early."""
        c, d = self._peer(other)
        flat = abs(c) >= abs(d)
        large, small = where(flat, c, d), where(flat, d, c)
        a, b = where(flat, self.real, self.imag), where(flat, self.imag, self.real)
        ratio = where(small == 0, 0, small / large)
        size = large + small * ratio
        imag = (b - a * ratio) / size
        return Complex((a + b * ratio) / size, where(flat, imag, -imag))

    def __rtruediv__(self, other: Scalar | complex) -> Complex:
        return Complex(*self._peer(other)) / self

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __eq__(self, other: Scalar | complex) -> Scalar:  # type: ignore[override]
        real, imag = self._peer(other)
        return (self.real == real) & (self.imag == imag)


def from_parts(parts: Sequence[Scalar]) -> Scalar:
    """The inverse of `Scalar.parts`."""
    return parts[0] if len(parts) == 1 else Complex(*parts)


def constant(value: Any, dtype: Any) -> Scalar:
    """A number of a given dtype."""
    dtype = as_dtype(dtype)
    if kind(dtype) == "c":
        return Complex(*(constant(x, real_dtype(dtype)) for x in (np.real(value), np.imag(value))))
    with np.errstate(over="ignore"):
        return Scalar(literal(np.asarray(value, dtype), widened(dtype)))


def _like(value: Scalar | complex, dtype: DType) -> Scalar:
    if not isinstance(value, Scalar):
        return constant(value, dtype)
    if value.dtype != dtype:
        raise CompileError(f"scalars of {dtype} and {value.dtype} meet: convert with astype")
    return value


def scalar(index: Index) -> Scalar:
    """An index as an int32."""
    return Scalar(current().index(index))


def _terms(op: str, operands: tuple[Scalar | float, ...]) -> list[ir.Term]:
    dtype = None
    for x in operands:
        if isinstance(x, Scalar):
            if dtype is None:
                dtype = x.dtype
            elif x.dtype != dtype:
                found = sorted({str(x.dtype) for x in operands if isinstance(x, Scalar)})
                raise CompileError(
                    f"{op} needs scalars of one dtype, and got {' and '.join(found)}"
                )
    if dtype is None:
        raise CompileError(f"{op} needs scalars of one dtype, and got only Python numbers")
    terms = []
    for x in operands:
        if isinstance(x, float) and kind(dtype) != "f":
            raise CompileError(f"{op} of {dtype} and a Python float: convert with astype first")
        terms.append(x.term if isinstance(x, Scalar) else literal(x, dtype))
    return terms


def compute(op: str, kinds: str, *operands: Scalar | float, result: DType | None = None) -> Scalar:
    """One op of the IR, which takes these kinds of dtype."""
    terms = _terms(op, operands)
    dtype = terms[0].dtype
    if kind(dtype) not in kinds:
        raise CompileError(f"kernels have no {op} for {dtype}")
    return Scalar(current().pure(op, dtype if result is None else result, *terms))


def where(condition: Scalar, a: Scalar | float, b: Scalar | float) -> Scalar:
    """`a` if the condition holds, else `b`. Both are computed."""
    for pair in (a, b):
        if isinstance(pair, Complex):
            choices = zip(pair._peer(a), pair._peer(b), strict=True)
            return Complex(*(where(condition, *choice) for choice in choices))
    terms = _terms("where", (a, b))
    builder, arguments = current(), (condition.astype(bool_).term, *terms)
    chosen = builder.pure("select", terms[0].dtype, *arguments)
    builder.keep(("choice", chosen), arguments)
    return Scalar(chosen)


def maximum(a: Scalar | float, b: Scalar | float) -> Scalar:
    """The larger of two, or NaN if either is NaN."""
    return compute("maximum", "uif", a, b)


def minimum(a: Scalar | float, b: Scalar | float) -> Scalar:
    """The smaller of two, or NaN if either is NaN."""
    return compute("minimum", "uif", a, b)


def fma(a: Scalar | float, b: Scalar | float, c: Scalar | float) -> Scalar:
    """`a * b + c`, in one instruction where the device has it."""
    for x in (a, b, c):
        if isinstance(x, Scalar) and kind(x.dtype) != "f":
            return a * b + c  # type: ignore[return-value]
    return compute("fma", "f", a, b, c)


def isnan(x: Scalar) -> Scalar:
    """Whether `x`, or a part of it, is NaN."""
    if isinstance(x, Complex):
        return isnan(x.real) | isnan(x.imag)
    if kind(x.dtype) != "f":
        return constant(False, bool_)
    return compute("isnan", "f", x, result=bool_)
