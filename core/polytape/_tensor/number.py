"""A Python float that is a run-time input of a recording."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from polytape._base.dtypes import DType, Spec, as_array, as_dtype, bool_, float32
from polytape._base.errors import DTypeError
from polytape._base.tree import flatten, unflatten
from polytape._tensor import context
from polytape._tensor.context import Data
from polytape._tensor.tensor import Tensor

if TYPE_CHECKING:
    from polytape._tensor.recorder import Link, Recorder


@dataclass(frozen=True, eq=False)
class Term:
    """`function(*operands)`, of terms and constants. With no function, it is a float from outside.

    `value` is what it was while recording. `argument` says that it depends on an argument, and
    not only on what the function closes over.
    """

    function: Callable[..., Any] | None
    operands: tuple[Any, ...]
    value: Any
    argument: bool


class Floats:
    """What one recording does with its run-time floats. Each replay evaluates `terms` on the host.

    `conditions` hold a term and the value that it must have again, for Python has looked at it.
    `inputs` are the terms that reach the tape, each in a dtype. If the floats have been
    `inspected` in a way that only real ones can answer, the recording must be made again.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.terms: list[Term] = []
        self.conditions: list[tuple[Term, Any]] = []
        self.inputs: dict[tuple[Term, DType], Link] = {}
        self.inspected = self.closed = False
        self.recorder = recorder

    def source(self, value: float, *, argument: bool) -> Number:
        return self.number(Term(None, (), value, argument))

    def number(self, term: Term) -> Number:
        self.terms.append(term)
        return Number(term.value, Data(self.recorder), term)

    def tensor(self, term: Term, dtype: DType) -> Tensor:
        if (term, dtype) not in self.inputs:
            self.inputs[term, dtype] = self.recorder.link(Spec((), dtype), None)
        return self.inputs[term, dtype].stand_in._copy()


def is_float(value: object) -> bool:
    """Whether it can become a run-time input. NumPy's floats keep their dtype."""
    return type(value) in (float, np.float64, np.float32)


def _dtype_of(value: Any) -> DType:
    if isinstance(value, np.generic):
        return value.dtype
    return bool_ if type(value) is bool else float32


def _arithmetic(name: str) -> tuple[Callable[..., Any], ...]:
    """The plain, the reflected and the in-place form, which rebinds as it does for a float."""
    function = getattr(operator, name)

    def plain(self: Number, other: Any) -> Any:
        return _combine(function, (self, other), getattr(Tensor, f"__{name}__"))

    def reflected(self: Number, other: Any) -> Any:
        method = getattr(Tensor, f"__r{name}__")
        return _combine(function, (other, self), lambda other, self: method(self, other))

    return plain, reflected, plain


def _unary(function: Any) -> Callable[[Number], Any]:
    return lambda self: _combine(function, (self,), function)


def _looked_at(function: Any) -> Callable[..., Any]:
    return lambda self, *more: self._look(function, *more)


class Number(Tensor):
    """A weakly typed tensor: beside another, it has the dtype that a Python float would have.

    Arithmetic among numbers is Python's. Whatever takes its `value` makes that a condition of the
    recording. One with no `term` is a constant, such as the result of a `jit` function.
    """

    __slots__ = ("term", "value")
    _is_weak = True

    def __init__(self, value: float, data: Data, term: Term | None = None) -> None:
        super().__init__(Spec((), _dtype_of(value)), data)
        self.value, self.term = value, term

    @classmethod
    def constant(cls, value: float, executor: context.Executor | None = None) -> Number:
        return cls(
            value, (executor or context.executor())._upload(as_array(value, _dtype_of(value)))
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, float)` holds, as in the plain function."""
        return type(self.value)

    def _floats(self) -> Floats | None:
        """Those of the recording in progress, if this is an input of that."""
        recorder = context.recording.get()
        if self.term is None or recorder is not self._data.executor:
            return None
        return recorder.floats

    def _look(self, function: Callable[..., Any], *more: Any) -> Any:
        more = unboxed_numbers(more)
        try:
            found = function(self.value, *more)
        except (ArithmeticError, ValueError):  # The function may catch it, and go another way.
            self._taken()
            raise
        if (floats := self._floats()) is not None and self.term is not None:
            term = Term(function, (self.term, *more), found, self.term.argument)
            floats.terms.append(term)
            floats.conditions.append((term, found))
        return found

    def astype(self, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
        """An ordinary tensor, rounded once from the exact value."""
        dtype, floats = as_dtype(dtype), self._floats()
        if floats is not None and self.term is not None and not floats.closed:
            return floats.tensor(self.term, dtype)
        owner = self._data.executor if self.term is None else context.executor()
        owner = context.recording.get() or device or owner
        return Tensor(Spec((), dtype), owner._upload(as_array(self._taken(), dtype)))

    def _live(self) -> Tensor:
        if self.term is None and context.recording.get() is None:
            return self
        return self.astype(self.dtype)

    def numpy(self) -> np.ndarray:
        return as_array(self._taken(), self.dtype)

    def assign(self, value: Any) -> NoReturn:
        raise DTypeError(
            "a Python float cannot be written: make a tensor of it by polytape.asarray"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._taken(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = unboxed_numbers((args, kwargs))
        return function(*args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """The methods of a float that a tensor lacks, such as `is_integer`."""
        if name.startswith("_") or not hasattr(float, name):
            raise AttributeError(f"a Python float has no attribute {name!r}")
        return getattr(self._taken(), name)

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
    __bool__, __int__, __float__, __hash__ = map(_looked_at, (bool, int, float, hash))
    __round__, __floor__, __ceil__, __trunc__ = map(
        _looked_at, (round, math.floor, math.ceil, math.trunc)
    )
    __repr__, __str__, __format__ = map(_looked_at, (repr, str, format))
    _taken = _looked_at(lambda value: value)
    item = tolist = _looked_at(lambda value: np.asarray(value).item())


def _combine(function: Callable[..., Any], operands: tuple[Any, ...], on_tensors: Any) -> Any:
    if any(isinstance(x, Tensor) and type(x) is not Number for x in operands):
        return on_tensors(*operands)
    value: Any = None
    if all(is_float(x) or type(x) in (bool, int, Number) for x in operands):
        with suppress(ArithmeticError):  # The function may catch it, so the values matter.
            value = function(*(x.value if type(x) is Number else x for x in operands))
    if not (is_float(value) or type(value) in (bool, np.bool_)):
        return function(*unboxed_numbers(operands))
    numbers: list[Any] = [x for x in operands if type(x) is Number]
    inputs = [x for x in numbers if x._floats() is not None]
    if not inputs:
        constants = [x for x in numbers if x.term is None]
        owner = constants and (context.recording.get() or constants[0]._data.executor)
        return Number.constant(value, owner) if owner else value

    def operand(x: Any) -> Any:
        return x if type(x) is not Number else x.value if x._floats() is None else x.term

    argument = any(x.term.argument for x in inputs)
    term = Term(function, tuple(map(operand, operands)), value, argument)
    number = inputs[0]._floats().number(term)
    # A float that the function closes over was never a tensor, so its comparisons give bools.
    return number if argument or is_float(value) else number._taken()


def unboxed_numbers(nested: Any) -> Any:
    """With the value of each `Number` in these tuples, lists and dicts."""
    numbers: list[Number] = []
    tree = flatten(nested, lambda x: type(x) is Number, numbers)
    return unflatten(tree, (x._taken() for x in numbers)) if numbers else nested
