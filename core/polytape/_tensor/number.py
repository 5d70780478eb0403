"""Tracers for Python floats, which let a changing float be a run-time input of a recording."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np

from polytape._base.dtypes import DType, Spec, as_array, as_dtype, bool_, float32
from polytape._base.errors import DTypeError
from polytape._base.tree import flatten, unflatten
from polytape._tensor import context
from polytape._tensor.context import Data
from polytape._tensor.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Term:
    """A node `function(*operands)` in an expression over run-time floats.

    Attributes:
        function: The operation, or None for a float that comes from outside the recording.
        operands: Other terms, and constants.
        value: The value that the term had while recording.
        argument: Whether it depends on an argument, and not only on captured variables.
    """

    function: Callable[..., Any] | None
    operands: tuple[Any, ...]
    value: Any
    argument: bool


class FloatLog(Protocol):
    """The part of a recording's `Floats` to which numbers report how they are used."""

    terms: list[Term]
    conditions: list[tuple[Term, Any]]
    closed: bool

    def number(self, term: Term) -> Number: ...

    def tensor(self, term: Term, dtype: DType) -> Tensor: ...


def is_float(value: object) -> bool:
    """Return whether a value can become a run-time input. NumPy's floats keep their dtype."""
    return type(value) in (float, np.float64, np.float32)


def _dtype_of(value: Any) -> DType:
    if isinstance(value, np.generic):
        return value.dtype
    return bool_ if type(value) is bool else float32


def _arithmetic(name: str) -> tuple[Callable[..., Any], ...]:
    """Return the plain, reflected and in-place methods. The last rebinds, as for a float."""
    function = getattr(operator, name)

    def plain(self: Number, other: Any) -> Any:
        return _combine(function, (self, other), getattr(Tensor, f"__{name}__"))

    def reflected(self: Number, other: Any) -> Any:
        method = getattr(Tensor, f"__r{name}__")
        return _combine(function, (other, self), lambda other, self: method(self, other))

    return plain, reflected, plain


def _unary(function: Any) -> Callable[[Number], Any]:
    return lambda self: _combine(function, (self,), function)


def _guarded_method(function: Any) -> Callable[..., Any]:
    return lambda self, *more: self._evaluate_guarded(function, *more)


class Number(Tensor):
    """A weakly typed scalar tensor, which promotes as a Python float does.

    Arithmetic among numbers is done in Python and logged as terms. Any use of the concrete value
    adds a guard to the recording. A number without a `term` is a constant, such as a float that a
    `jit` function returns.
    """

    __slots__ = ("term", "value")
    _is_weak = True

    def __init__(self, value: float, data: Data, term: Term | None = None) -> None:
        super().__init__(Spec((), _dtype_of(value)), data)
        self.value, self.term = value, term

    @classmethod
    def constant(cls, value: float, executor: context.Executor | None = None) -> Number:
        return cls(
            value, (executor or context.executor()).upload(as_array(value, _dtype_of(value)))
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Report the value's type, so that `isinstance(x, float)` holds as without `jit`."""
        return type(self.value)

    def _floats(self) -> FloatLog | None:
        """Return the log of the recording in progress, if this number is one of its inputs."""
        recorder = context.recording.get()
        floats = None if self.term is None or recorder is None else recorder.floats
        return floats if floats is not None and floats.recorder is self.impl.executor else None

    def _evaluate_guarded(self, function: Callable[..., Any], *more: Any) -> Any:
        """Return `function(value, *more)`, and guard that a replay would get the same result."""
        more = unboxed_numbers(more)
        try:
            found = function(self.value, *more)
        # The user's code may catch the error and branch on it.
        except (ArithmeticError, ValueError):
            self._guarded_value()
            raise
        if (floats := self._floats()) is not None and self.term is not None:
            term = Term(function, (self.term, *more), found, self.term.argument)
            floats.terms.append(term)
            floats.conditions.append((term, found))
        return found

    def astype(self, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
        """Return an ordinary tensor, rounded once from the exact value."""
        dtype, floats = as_dtype(dtype), self._floats()
        if floats is not None and self.term is not None and not floats.closed:
            return floats.tensor(self.term, dtype)
        owner = self.impl.executor if self.term is None else context.executor()
        owner = context.recording.get() or (device and device.context) or owner
        return Tensor(Spec((), dtype), owner.upload(as_array(self._guarded_value(), dtype)))

    def traced(self) -> Tensor:
        if self.term is None and context.recording.get() is None:
            return self
        return self.astype(self.dtype)

    def numpy(self) -> np.ndarray:
        return as_array(self._guarded_value(), self.dtype)

    def assign(self, value: Any) -> NoReturn:
        raise DTypeError("a Python float cannot be written to: convert it with polytape.asarray")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._guarded_value(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = unboxed_numbers((args, kwargs))
        return function(*args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """Forward the float methods that a tensor lacks, such as `is_integer`."""
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(f"a Python float has no attribute {name!r}")
        return getattr(self._guarded_value(), name)

    def __copy__(self) -> Number:
        return self

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("sub")
    __mul__, __rmul__, __imul__ = _arithmetic("mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__, __imod__ = _arithmetic("mod")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = (
        _arithmetic(name)[0] for name in ("lt", "le", "gt", "ge", "eq", "ne")
    )
    __pos__, __neg__, __abs__ = map(_unary, (operator.pos, operator.neg, operator.abs))
    __bool__, __int__, __float__, __hash__ = map(_guarded_method, (bool, int, float, hash))
    __round__, __floor__, __ceil__, __trunc__ = map(
        _guarded_method, (round, math.floor, math.ceil, math.trunc)
    )
    __repr__, __str__, __format__ = map(_guarded_method, (repr, str, format))
    _guarded_value = _guarded_method(lambda value: value)
    item = tolist = _guarded_method(lambda value: np.asarray(value).item())


def _combine(function: Callable[..., Any], operands: tuple[Any, ...], on_tensors: Any) -> Any:
    """Apply an operator to numbers, or call `on_tensors` if an operand is an ordinary tensor."""
    if any(isinstance(x, Tensor) and type(x) is not Number for x in operands):
        return on_tensors(*operands)
    value: Any = None
    if all(is_float(x) or type(x) in (bool, int, Number) for x in operands):
        # The user's code may catch the error, so guard the values below.
        with suppress(ArithmeticError):
            value = function(*(x.value if type(x) is Number else x for x in operands))
    if not (is_float(value) or type(value) in (bool, np.bool_)):
        return function(*unboxed_numbers(operands))
    numbers: list[Any] = [x for x in operands if type(x) is Number]
    inputs = [x for x in numbers if x._floats() is not None]
    if not inputs:
        constants = [x for x in numbers if x.term is None]
        owner = constants and (context.recording.get() or constants[0].impl.executor)
        return Number.constant(value, owner) if owner else value

    def operand(x: Any) -> Any:
        return x if type(x) is not Number else x.value if x._floats() is None else x.term

    argument = any(x.term.argument for x in inputs)
    term = Term(function, tuple(map(operand, operands)), value, argument)
    number = inputs[0]._floats().number(term)
    # A captured float is never meant as a tensor, so comparing it gives a Python bool.
    return number if argument or is_float(value) else number._guarded_value()


def unboxed_numbers(nested: Any) -> Any:
    """Replace each `Number` in nested containers by its value, which the recording then guards."""
    numbers: list[Number] = []
    tree = flatten(nested, lambda x: type(x) is Number, numbers)
    return unflatten(tree, (x._guarded_value() for x in numbers)) if numbers else nested
