"""`Size` and `Real`, which act as the `int` and the `float` that they will be at run time.

Arithmetic stays symbolic, and a comparison adds a guard. Whatever needs a plain number, such as
`range` or NumPy, guards the value itself. So code that knows nothing of sizes is still right, and
`bounds.py` lets it need fewer guards. The functions here all take plain integers too.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from polytape._base.errors import RecordingError
from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.guards import Guards, scope
from polytape._base.symbolic.polynomials import Atom, Polynomial, Variable

T = TypeVar("T")

REAL_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": lambda base, exponent: float(base) ** exponent,
    "max": lambda a, b: float(max(a, b)),
    "ceil_power": lambda x, base: float(base) ** math.ceil(math.log2(max(x, 1)) / math.log2(base)),
}
MAX_REAL_PARTS = 64
_MAX_POWER = 8
_EXACT_BITS = 20  # A size of 32 bits times a float of so many is exact in double precision.


class _Unguarded(Guards):
    """Decides for code that runs outside any recording or planning."""

    def simplify(self, p: Polynomial) -> Polynomial:
        return poly.substitute(p, _example_if_escaped) if _has_escaped(p) else p

    def add(self, guard: Any) -> None:
        if not guard.is_proved:
            names = " and ".join(x.name for x in poly.variables(guard.difference))
            raise RecordingError(f"the dynamic size {names} has no value until its tape runs")

    def is_zero(self, p: Polynomial, *, in_core: Callable[[], bool]) -> bool:
        return not self.simplify(p)


def _has_escaped(p: Polynomial) -> bool:
    return any(variable.recording is not None for variable in poly.variables(p))


def _example_if_escaped(atom: Atom) -> Polynomial | None:
    return None if atom.operands or atom.variable.recording is None else poly.constant(atom.example)


_UNGUARDED = _Unguarded()


def current_guards() -> Guards:
    return scope.get() or _UNGUARDED


def _in_core() -> bool:
    """Return whether the code that uses a size is the core's, behind any standard library."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if not module.startswith(__package__) and package not in sys.stdlib_module_names:
            return package == "polytape"
        frame = frame.f_back
    return False


def _on_value(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    """Return a method that needs plain numbers."""

    def method(self: Symbolic, *others: Any) -> Any:
        operands = [plain(x) for x in (self, *others)]
        return function(*(operands[::-1] if reflected else operands))

    return method


def _with_real(symbol: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if type(other) not in (bool, int, float, Size, Real):
            return _foreign(self, other, _OPERATORS[symbol], reflected)
        other = int(other) if type(other) is bool else other
        return real(symbol, *((other, self) if reflected else (self, other)))

    return method


def _foreign(x: Symbolic, other: Any, function: Callable[..., Any], reflected: bool) -> Any:
    """Combine with a number of another type. Tensors and sequences handle that themselves."""
    if not issubclass(type(other), int | float | complex) and not hasattr(other, "denominator"):
        return NotImplemented
    return function(other, plain(x)) if reflected else function(plain(x), other)


_OPERATORS = {**REAL_FUNCTIONS, "**": operator.pow}


class Symbolic:
    """What `Size` and `Real` share. `example` is the value at the dimensions' example sizes."""

    __slots__ = ()
    example: Any

    def value(self) -> Any:
        """Return the plain number, and guard that it is the only possible one."""
        raise NotImplementedError

    def text(self) -> str:
        raise NotImplementedError

    def _is_opaque(self) -> bool:
        """Return whether its hash and its text may be those of the expression, not of the value."""
        if scope.get() is None:
            return not any(x.recording for x in variables_in(self))
        return _in_core()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Report the value's type, so that `isinstance(n, int)` holds as for a static size."""
        return type(self.example)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(
                f"{type(self.example).__name__!r} object has no attribute {name!r}"
            )
        return getattr(self.value(), name)

    def __repr__(self) -> str:
        return self.text() if self._is_opaque() else repr(self.value())

    def __format__(self, spec: str) -> str:
        return self.text() if self._is_opaque() else format(self.value(), spec)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*plain(args), **kwargs)

    def __copy__(self) -> Symbolic:
        return self

    def __deepcopy__(self, memo: object) -> Symbolic:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.example), (self.value(),)

    def __pos__(self) -> Symbolic:
        return self

    __int__, __float__, __complex__ = map(_on_value, (int, float, complex))
    __truediv__, __rtruediv__ = _with_real("/"), _with_real("/", reflected=True)
    __rpow__ = _with_real("**", reflected=True)


def _arithmetic(
    symbol: str, function: Callable[[Polynomial, Polynomial], Polynomial]
) -> tuple[Callable[..., Any], ...]:
    def method(reflected: bool) -> Callable[..., Any]:
        otherwise = _with_real(symbol, reflected=reflected)

        def combine(self: Size, other: Any) -> Any:
            if type(other) not in (int, Size, bool):
                return otherwise(self, other)
            a, b = self.terms, terms_of(other)
            return size_of(function(b, a) if reflected else function(a, b))

        return combine

    return method(False), method(True)


def _quotient(a: Any, b: Any) -> Any:
    if b > 0:
        return size_of(poly.floor_divide(terms_of(a), terms_of(b)))
    if b < 0:
        return _quotient(-a, -b)
    raise ZeroDivisionError("integer division or modulo by zero")


def _division(function: Callable[..., Any], on_sizes: Callable[..., Any]) -> Iterator[Any]:
    for reflected in (False, True):

        def method(self: Size, other: Any, reflected: bool = reflected) -> Any:
            if type(other) not in (int, Size, bool):
                return _foreign(self, plain(other), function, reflected)
            return on_sizes(other, self) if reflected else on_sizes(self, other)

        yield method


def _comparison(function: Callable[..., Any], sign: int, strict: int) -> Callable[..., Any]:
    """Return the method that tests `sign * (self - other) >= strict`."""

    def method(self: Size, other: Any) -> Any:
        if type(other) is float and math.isfinite(other):
            other = math.floor(other) if (sign > 0) == bool(strict) else math.ceil(other)
        elif type(other) is float:
            return function(0, other)
        elif not _is_integer(other):
            return _foreign(self, plain(other), function, False)
        difference = poly.scale(poly.subtract(self.terms, terms_of(other)), sign)
        return current_guards().is_nonnegative(poly.add(difference, poly.constant(-strict)))

    return method


def _is_integer(x: object) -> bool:
    return type(x) in (int, Size, bool) or issubclass(type(x), np.integer)


class Size(Symbolic):
    """An integer that depends on dimensions. There is one object for each expression."""

    __slots__ = ("__weakref__", "example", "terms")

    def __init__(self, terms: Polynomial) -> None:
        self.terms, self.example = terms, poly.example(terms)

    def value(self) -> int:
        return current_guards().value(self.terms)

    def text(self) -> str:
        return poly.text(current_guards().simplify(self.terms))

    __index__ = value

    def __hash__(self) -> int:
        return id(self) >> 4 if self._is_opaque() else hash(self.value())

    def __eq__(self, other: Any) -> Any:
        if self is other:
            return True
        if type(other) is float:
            return other.is_integer() and self == int(other)
        if not _is_integer(other):
            return _foreign(self, plain(other), operator.eq, False)
        return current_guards().is_zero(
            poly.subtract(self.terms, terms_of(other)), in_core=_in_core
        )

    def __bool__(self) -> bool:
        return not current_guards().is_zero(self.terms, in_core=_in_core)

    def __neg__(self) -> Any:
        return size_of(poly.scale(self.terms, -1))

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pow__(self, other: Any) -> Any:
        if not _is_integer(other) or other < 0:
            return _with_real("**")(self, other)
        return math.prod([self] * other) if other <= _MAX_POWER else self.value() ** other

    def __rpow__(self, other: Any) -> Any:
        return other ** self.value() if _is_integer(other) else Symbolic.__rpow__(self, other)

    def __lshift__(self, other: Any) -> Any:
        return self * (1 << other)

    def __rshift__(self, other: Any) -> Any:
        return self // (1 << other)

    def __invert__(self) -> Any:
        return -self - 1

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(self.value(), digits)

    def bit_length(self) -> int:
        """Return the number of bits, with a guard for that range and not for the value."""
        bits, magnitude = self.example.bit_length(), abs(self)
        require((1 << bits) >> 1 <= magnitude < 1 << bits)
        return bits

    __floor__ = __ceil__ = __trunc__ = Symbolic.__pos__
    __add__, __radd__ = _arithmetic("+", poly.add)
    __sub__, __rsub__ = _arithmetic("-", poly.subtract)
    __mul__, __rmul__ = _arithmetic("*", poly.multiply)
    __floordiv__, __rfloordiv__ = _division(operator.floordiv, _quotient)
    __mod__, __rmod__ = _division(operator.mod, lambda a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _division(divmod, lambda a, b: (a // b, a % b))
    __ge__, __gt__ = _comparison(operator.ge, 1, 0), _comparison(operator.gt, 1, 1)
    __le__, __lt__ = _comparison(operator.le, -1, 0), _comparison(operator.lt, -1, 1)
    __and__ = __rand__ = _on_value(operator.and_)
    __or__ = __ror__ = _on_value(operator.or_)
    __xor__ = __rxor__ = _on_value(operator.xor)
    __rlshift__ = _on_value(operator.lshift, reflected=True)
    __rrshift__ = _on_value(operator.rshift, reflected=True)


class Real(Symbolic):
    """A float that depends on dimensions. It is computed in Python, for each set of sizes."""

    __slots__ = ("example", "operands", "parts", "symbol")

    def __init__(self, symbol: str, a: Any, b: Any) -> None:
        self.symbol, self.operands = symbol, (a, b)
        self.example = REAL_FUNCTIONS[symbol](hint(a), hint(b))
        self.parts: int = 1 + sum(x.parts for x in (a, b) if type(x) is Real)

    def value(self) -> float:
        return REAL_FUNCTIONS[self.symbol](*plain(self.operands))

    def text(self) -> str:
        texts = (x.text() if is_symbolic(x) else repr(x) for x in self.operands)
        if self.symbol.isidentifier():
            return f"{self.symbol}({', '.join(texts)})"
        return f" {self.symbol} ".join(f"({x})" if " " in x else x for x in texts)

    def _fraction(self) -> tuple[Any, int] | None:
        """Return a size and a positive integer whose ratio rounds as this float does."""
        a, b = self.operands
        if self.symbol == "*" and type(b) is Size:
            a, b = b, a
        if type(a) is not Size or is_symbolic(b) or not 0 < b < 2**_EXACT_BITS:
            return None
        numerator, denominator = b.as_integer_ratio()
        if self.symbol not in ("*", "/") or max(numerator, denominator) > 2**_EXACT_BITS:
            return None
        return (a * numerator, denominator) if self.symbol == "*" else (a * denominator, numerator)

    def __floor__(self) -> Any:
        fraction = self._fraction()
        return math.floor(self.value()) if fraction is None else fraction[0] // fraction[1]

    def __ceil__(self) -> Any:
        fraction = self._fraction()
        return math.ceil(self.value()) if fraction is None else -(-fraction[0] // fraction[1])

    def __hash__(self) -> int:
        return hash((self.symbol, self.operands) if self._is_opaque() else self.value())

    def __eq__(self, other: Any) -> Any:
        if type(other) is Real and self.text() == other.text():
            return True
        if scope.get() is None and self._is_opaque():
            return False
        return _foreign(self, plain(other), operator.eq, False)

    def __neg__(self) -> Any:
        return self * -1.0

    __add__, __radd__ = _with_real("+"), _with_real("+", reflected=True)
    __sub__, __rsub__ = _with_real("-"), _with_real("-", reflected=True)
    __mul__, __rmul__ = _with_real("*"), _with_real("*", reflected=True)
    __pow__ = _with_real("**")
    __bool__, __abs__ = _on_value(bool), _on_value(abs)
    __round__, __trunc__ = _on_value(round), _on_value(math.trunc)
    __lt__, __le__ = map(_on_value, (operator.lt, operator.le))
    __gt__, __ge__ = map(_on_value, (operator.gt, operator.ge))
    __floordiv__, __mod__ = _on_value(operator.floordiv), _on_value(operator.mod)
    __divmod__ = _on_value(divmod)
    __rfloordiv__ = _on_value(operator.floordiv, reflected=True)
    __rmod__ = _on_value(operator.mod, reflected=True)


_sizes: weakref.WeakValueDictionary[Polynomial, Size] = weakref.WeakValueDictionary()


def size_of(p: Polynomial) -> Any:
    """Return the polynomial as a `Size`, or as an `int` if it is constant."""
    if not (p and p[0][0]):
        return p[0][1] if p else 0
    size = _sizes.get(p)
    return _sizes.setdefault(p, Size(p)) if size is None else size


def terms_of(size: Any) -> Polynomial:
    return size.terms if type(size) is Size else poly.constant(int(size))


def real(symbol: str, a: Any, b: Any) -> Any:
    """Return `a symbol b` in floating point."""
    if is_symbolic(a) or is_symbolic(b):
        found = Real(symbol, a, b)
        is_float = type(found.example) is float
        return found if is_float and found.parts <= MAX_REAL_PARTS else found.value()
    return REAL_FUNCTIONS[symbol](a, b)


def is_size(x: object) -> bool:
    return type(x) is Size


def is_symbolic(x: object) -> bool:
    return type(x) is Size or type(x) is Real


def symbols_in(nested: Any) -> Iterator[Size]:
    """Yield the sizes in tuples, lists, dicts, slices, reals and objects with `map_sizes`."""
    found: list[Size] = []
    map_sizes(nested, lambda size: found.append(size) or size, keep_reals=True)  # type: ignore[func-returns-value]
    return iter(found)


def variables_in(nested: Any) -> list[Variable]:
    found = (x for size in symbols_in(nested) for x in poly.variables(size.terms))
    return list(dict.fromkeys(found))


def is_static(nested: Any) -> bool:
    """Return whether a size, a shape, or any tuple, list or dict of them has no dynamic size."""
    return next(symbols_in(nested), None) is None


def map_sizes(nested: T, function: Callable[[Size], Any], *, keep_reals: bool = False) -> T:
    """Replace each size in a nested value. What contains none is returned as it is."""

    def visit(x: Any) -> Any:
        kind = type(x)
        if kind is Size:
            return function(x)
        if kind in _LEAVES:
            return x
        if kind is Real:
            operands = visit(x.operands)
            return x if operands is x.operands or keep_reals else real(x.symbol, *operands)
        if kind is slice:
            parts = visit(given := (x.start, x.stop, x.step))
            return x if parts is given else slice(*parts)
        if issubclass(kind, tuple | list):
            items = [visit(item) for item in x]
            if all(map(operator.is_, items, x)):
                return x
            return kind._make(items) if hasattr(kind, "_make") else kind(items)
        if kind is dict:
            values = visit(given_values := list(x.values()))
            return x if values is given_values else dict(zip(x, values, strict=True))
        return x.map_sizes(visit) if hasattr(kind, "map_sizes") else x

    return visit(nested)


_LEAVES = frozenset({int, float, bool, str, type(None)})


def map_fields(instance: T, visit: Callable[[Any], Any], *names: str) -> T:
    """Implement `map_sizes` for a dataclass with sizes in these fields."""
    before = [getattr(instance, name) for name in names]
    after = visit(before)
    if after is before:
        return instance
    return dataclasses.replace(instance, **dict(zip(names, after, strict=True)))  # type: ignore[type-var]


def substitute(nested: T, sizes: Mapping[str, Any]) -> T:
    """Replace the dimensions that have these names by integers or other sizes."""

    def replacement(atom: Atom) -> Polynomial | None:
        if atom.operands or atom.variable.name not in sizes:
            return None
        name, _, _, _, step, offset, _ = atom.variable
        return poly.floor_divide(terms_of(sizes[name] - offset), poly.constant(step))

    replaced = functools.cache(lambda terms: size_of(poly.substitute(terms, replacement)))
    return map_sizes(nested, lambda size: replaced(size.terms))


def evaluate(x: Any, sizes: Mapping[str, int], known: dict[Any, Any]) -> Any:
    """Return a number's value at these sizes. `known` is a cache for them, which starts empty."""
    if type(x) is Size:
        if (value := known.get(x.terms)) is None:
            value = known[x.terms] = poly.evaluate(x.terms, sizes, known)
        return value
    if type(x) is Real:
        return REAL_FUNCTIONS[x.symbol](*[evaluate(y, sizes, known) for y in x.operands])
    return x


def plain(nested: T) -> T:
    """Replace each size by its value, which is then guarded."""
    return map_sizes(nested, Size.value)


def require(holds: bool) -> None:
    """Mark a comparison that is true in the example, and is made only for its guard."""
    assert holds


def hint(x: T) -> T:
    """Return the value at the example sizes, with no guard. Use it only to choose what is fast."""
    if type(x) is int:
        return x
    return x.example if is_symbolic(x) else map_sizes(x, operator.attrgetter("example"))  # type: ignore[attr-defined]


def as_index(x: Any) -> int:
    """Like `operator.index`, but the result may be a size, also one that is read from a tensor."""
    if type(x) is int or is_size(x):
        return x
    return x.as_size() if hasattr(type(x), "as_size") else operator.index(x)
