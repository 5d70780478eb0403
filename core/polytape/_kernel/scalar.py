"""Typed scalars and their arithmetic, which has the same meaning on every device."""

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
from polytape._base.symbolic.sizes import is_size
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
    """A value in a kernel, with Python's arithmetic, bitwise and comparison operators.

    Both operands must have the same dtype, except that a Python number takes the dtype of the
    scalar. A scalar is never narrower than 32 bits: the elements of a tensor of 8 or 16 bits are
    int32, uint32 or float32 here. A shift count must be at least 0 and less than the bit width.

    A scalar has no value while the kernel is being built, so use `where` or `when`, not `if`.
    """

    __slots__ = ("term",)
    __array_ufunc__ = None

    def __init__(self, term: ir.Term) -> None:
        self.term = term

    @property
    def dtype(self) -> DType:
        """The scalar's type: bool, or a type of at least 32 bits."""
        return self.term.dtype

    @property
    def parts(self) -> Sequence[Scalar]:
        """The real and imaginary parts of a complex scalar, or else the scalar alone."""
        return (self,)

    def astype(self, dtype: Any) -> Scalar:
        """Convert as C does. A float that is out of an integer dtype's range gives any value.

        For a dtype of 8 or 16 bits, the value is rounded or wrapped but remains a 32-bit scalar.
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
        """Return a float's bits as an unsigned integer."""
        return compute("bitcast", "f", self, result=named(f"u{self.dtype.itemsize}"))

    def as_float(self) -> Scalar:
        """Return the float that has this unsigned integer's bits."""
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
    """A complex scalar, which supports `+ - * / == !=`.

    It is a pair of float scalars, `real` and `imag`, so no dialect ever sees a complex number.
    """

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

    def _parts_of(self, other: Scalar | complex) -> Sequence[Scalar]:
        return _as_scalar(other, self.dtype).parts

    def __add__(self, other: Scalar | complex) -> Complex:
        real, imag = self._parts_of(other)
        return Complex(self.real + real, self.imag + imag)

    def __sub__(self, other: Scalar | complex) -> Complex:
        real, imag = self._parts_of(other)
        return Complex(self.real - real, self.imag - imag)

    def __rsub__(self, other: Scalar | complex) -> Complex:
        return Complex(*self._parts_of(other)) - self

    def __mul__(self, other: Scalar | complex) -> Complex:
        real, imag = self._parts_of(other)
        return Complex(self.real * real - self.imag * imag, self.real * imag + self.imag * real)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Scalar | complex) -> Complex:
        """Divide by Smith's algorithm, which squares nothing and so cannot overflow early."""
        c, d = self._parts_of(other)
        real_is_larger = abs(c) >= abs(d)
        large, small = where(real_is_larger, c, d), where(real_is_larger, d, c)
        a, b = (
            where(real_is_larger, self.real, self.imag),
            where(real_is_larger, self.imag, self.real),
        )
        ratio = where(small == 0, 0, small / large)
        denominator = large + small * ratio
        imag = (b - a * ratio) / denominator
        return Complex((a + b * ratio) / denominator, where(real_is_larger, imag, -imag))

    def __rtruediv__(self, other: Scalar | complex) -> Complex:
        return Complex(*self._parts_of(other)) / self

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __eq__(self, other: Scalar | complex) -> Scalar:  # type: ignore[override]
        real, imag = self._parts_of(other)
        return (self.real == real) & (self.imag == imag)


def from_parts(parts: Sequence[Scalar]) -> Scalar:
    """Return the scalar that has these parts. This is the inverse of `Scalar.parts`."""
    return parts[0] if len(parts) == 1 else Complex(*parts)


def constant(value: Any, dtype: Any) -> Scalar:
    """Return a Python number as a scalar of the given dtype."""
    dtype = as_dtype(dtype)
    if is_size(value):
        return Scalar(current().size(value)).astype(dtype)
    if kind(dtype) == "c":
        return Complex(*(constant(x, real_dtype(dtype)) for x in (np.real(value), np.imag(value))))
    with np.errstate(over="ignore"):
        return Scalar(literal(np.asarray(value, dtype), widened(dtype)))


def _as_scalar(value: Scalar | complex, dtype: DType) -> Scalar:
    if not isinstance(value, Scalar):
        return constant(value, dtype)
    if value.dtype != dtype:
        raise CompileError(
            f"scalars of {dtype} and {value.dtype} cannot be combined: convert one with astype"
        )
    return value


def scalar(index: Index) -> Scalar:
    """Convert an `Index` to an int32 scalar."""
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
        if is_size(x):
            x = constant(x, dtype)
        terms.append(x.term if isinstance(x, Scalar) else literal(x, dtype))
    return terms


def compute(op: str, kinds: str, *operands: Scalar | float, result: DType | None = None) -> Scalar:
    """Emit one op of the IR. `kinds` has a letter for each kind of dtype that the op accepts."""
    terms = _terms(op, operands)
    dtype = terms[0].dtype
    if kind(dtype) not in kinds:
        raise CompileError(f"kernels have no {op} for {dtype}")
    return Scalar(current().pure(op, dtype if result is None else result, *terms))


def where(condition: Scalar, a: Scalar | float, b: Scalar | float) -> Scalar:
    """Return `a` where the condition holds, and `b` elsewhere. Both are always computed."""
    for pair in (a, b):
        if isinstance(pair, Complex):
            choices = zip(pair._parts_of(a), pair._parts_of(b), strict=True)
            return Complex(*(where(condition, *choice) for choice in choices))
    terms = _terms("where", (a, b))
    builder, arguments = current(), (condition.astype(bool_).term, *terms)
    chosen = builder.pure("select", terms[0].dtype, *arguments)
    builder.keep(("choice", chosen), arguments)
    return Scalar(chosen)


def maximum(a: Scalar | float, b: Scalar | float) -> Scalar:
    """Return the larger value, or NaN if either is NaN."""
    return compute("maximum", "uif", _min_max_operand(a), _min_max_operand(b))


def minimum(a: Scalar | float, b: Scalar | float) -> Scalar:
    """Return the smaller value, or NaN if either is NaN."""
    return compute("minimum", "uif", _min_max_operand(a), _min_max_operand(b))


def _min_max_operand(x: Scalar | float) -> Scalar | float:
    """Mark an integer operand, so that a dialect can hide from its driver how it was computed."""
    is_integer = isinstance(x, Scalar) and kind(x.dtype) in "ui" and isinstance(x.term, ir.Name)
    return compute("min_max_operand", "ui", x) if is_integer else x


def fma(a: Scalar | float, b: Scalar | float, c: Scalar | float) -> Scalar:
    """Return `a * b + c`, as a fused multiply-add where the device has one."""
    if type(a) is Scalar and type(b) is Scalar and type(c) is Scalar:  # Most of a GEMM's code.
        dtype = a.term.dtype
        if dtype.kind == "f" and b.term.dtype is dtype and c.term.dtype is dtype:
            return Scalar(current().pure("fma", dtype, a.term, b.term, c.term))
    for x in (a, b, c):
        if isinstance(x, Scalar) and kind(x.dtype) != "f":
            return a * b + c  # type: ignore[return-value]
    return compute("fma", "f", a, b, c)


def isnan(x: Scalar) -> Scalar:
    """Return whether `x` is NaN or, if it is complex, whether either part is."""
    if isinstance(x, Complex):
        return isnan(x.real) | isnan(x.imag)
    if kind(x.dtype) != "f":
        return constant(False, bool_)
    return compute("isnan", "f", x, result=bool_)
