"""Builds the IR of a kernel body while a template runs, with common subexpression elimination."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from polytape._base.dtypes import DType, int32
from polytape._base.errors import CompileError
from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.bounds import always_at_most
from polytape._base.symbolic.sizes import is_size, size_of, terms_of
from polytape._kernel import ir
from polytape._kernel.fast_math import Guards
from polytape._kernel.index import Atom, Bounded, Digit, Index, Symbol

T = TypeVar("T")

THREAD = ir.Name("thread_id", int32)
WORKGROUP = ir.Name("group_id", int32)
_INDEX_LIMIT = 2**31
MAX_BLOCKS = 60  # The nesting depth of loops and branches. The printer recurses into them.
_current: ContextVar[Builder | None] = ContextVar("builder", default=None)


def current() -> Builder:
    """Return the active builder, or raise CompileError outside a kernel."""
    builder = _current.get()
    if builder is None:
        raise CompileError("the kernel language works only inside a kernel or a scalar expression")
    return builder


@functools.lru_cache(maxsize=4096)
def _integer(value: int, dtype: DType) -> ir.Literal:
    return _literal(value, dtype)


def literal(value: Any, dtype: DType) -> ir.Literal:
    return _integer(value, dtype) if type(value) is int else _literal(value, dtype)


def _literal(value: Any, dtype: DType) -> ir.Literal:
    try:
        with np.errstate(over="ignore"):
            return ir.Literal(np.asarray(value, dtype).tobytes(), dtype)
    except OverflowError:
        raise CompileError(
            f"the kernel needs the number {value}, which {dtype} cannot hold"
        ) from None


class Builder:
    """Appends statements to the innermost open block, and reuses values that are still in scope.

    Attributes:
        body: The kernel body that is being built.
        any_size: Whether the constants in index arithmetic become run-time arguments, so that the
            same source serves other shapes.
        guards: What protects float arithmetic, if the device's compiler has fast math.
        trips: An upper bound on how often the current block runs in one thread.
    """

    def __init__(
        self, body: ir.KernelBody, *, any_size: bool = False, fast_math: bool = False
    ) -> None:
        self.body = body
        self.any_size = any_size
        self.guards = Guards(lambda x: self.pure("keep", x.dtype, x)) if fast_math else None
        self.trips = 1
        self._blocks = [body.statements]
        # What the open blocks have cached, oldest first, and the entries that they have replaced.
        self._cached: dict[Hashable, Any] = {}
        self._replaced: list[tuple[Hashable, Any]] = []
        # An inner block never redefines a pure op, so one table serves all of the open blocks.
        self._computed: dict[Hashable, ir.Name] = {}
        self._sizes: dict[poly.Polynomial, ir.Argument] = {}
        self._names = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make the kernel language record into this builder."""
        token = _current.set(self)
        try:
            yield
        except RecursionError:
            # Scalars are flat statements, but an index is a tree that deepens with each division.
            raise CompileError(
                "the kernel's index arithmetic, or its own code, nests too deeply: "
                "index(scalar(i), count) ends a chain of // and %"
            ) from None
        finally:
            _current.reset(token)

    @contextmanager
    def block(self, statement: ir.Loop | ir.Branch) -> Iterator[None]:
        """Add a loop or a branch, and make its body the innermost open block."""
        if len(self._blocks) > MAX_BLOCKS:
            raise CompileError(f"a kernel's loops and branches nest at most {MAX_BLOCKS} deep")
        self.add(statement)
        self._blocks.append(statement.body)
        computed, cached, replaced = len(self._computed), len(self._cached), len(self._replaced)
        yield
        self._blocks.pop()
        while len(self._replaced) > replaced:
            key, value = self._replaced.pop()
            self._cached[key] = value
        while len(self._cached) > cached:
            self._cached.popitem()
        while len(self._computed) > computed:
            self._computed.popitem()

    def add(self, statement: ir.Statement) -> None:
        self._blocks[-1].append(statement)

    def name(self, dtype: DType) -> ir.Name:
        self._names += 1
        return ir.Name(f"v{self._names}", dtype)

    def recall(self, key: Hashable) -> Any:
        """Return the value that an open block has cached under `key`, or None."""
        return self._cached.get(key)

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the cached value for `key`, calling `make` and caching its result if needed."""
        value = self._cached.get(key)
        return self.keep(key, make()) if value is None else value

    def keep(self, key: Hashable, value: T) -> T:
        """Cache a value until the innermost open block ends, and return it."""
        earlier = self._cached.setdefault(key, value)
        if earlier is not value:
            self._replaced.append((key, earlier))
            self._cached[key] = value
        return value

    def emit(self, op: str, dtype: DType, *arguments: ir.Term) -> ir.Name:
        """Add an op, even if the same one has been computed before."""
        if (guards := self.guards) is None:
            let = ir.Let(self.name(dtype), op, arguments)
        else:
            arguments = guards.operands(op, arguments)
            let = ir.Let(self.name(dtype), op, arguments)
            guards.note(let)
        self._blocks[-1].append(let)
        return let.target

    def pure(self, op: str, dtype: DType, *arguments: ir.Term) -> ir.Name:
        """Add an op without side effects, unless its result is already in scope."""
        key = op, dtype, arguments
        if (target := self._computed.get(key)) is None:
            target = self._computed[key] = self.emit(op, dtype, *arguments)
        return target

    def size(self, value: int) -> ir.Term:
        """Return the term for a number that comes from a shape."""
        if not -_INDEX_LIMIT < value < _INDEX_LIMIT:
            raise CompileError(f"kernels index with 32 bits, and this one needs {value}")
        if is_size(value):
            return self._dynamic_size(terms_of(value))
        return self.argument(value) if self.any_size else literal(value, int32)

    def argument(self, value: int) -> ir.Argument:
        """Add a run-time integer."""
        self.body.arguments.append(value)
        return ir.Argument(len(self.body.arguments) - 1, int32)

    def _dynamic_size(self, p: poly.Polynomial) -> ir.Term:
        """Sizes that differ only by a constant factor and offset share one argument."""
        varying = tuple(term for term in p if term[0])
        factor = math.gcd(*(c for _, c in varying)) * (1 if varying[0][1] > 0 else -1)
        base = poly.divide(varying, poly.constant(factor))[0]
        if base not in self._sizes:
            if not -_INDEX_LIMIT < size_of(base) < _INDEX_LIMIT:
                raise CompileError(
                    f"kernels index with 32 bits, and this one needs {size_of(base)}"
                )
            self._sizes[base] = self.argument(size_of(base))
        term: ir.Term = self._sizes[base]
        if factor != 1:
            term = self.pure("index_multiply", int32, term, literal(factor, int32))
        if offset := poly.constant_term(p):
            term = self.pure("index_add", int32, term, literal(offset, int32))
        return term

    def index(self, index: Index) -> ir.Term:
        """Emit the code that computes an index, and return its result."""
        return self._cached.get(index) or self.keep(index, self._sum(index))

    def _sum(self, index: Index) -> ir.Term:
        if index.high >= _INDEX_LIMIT or index.low <= -_INDEX_LIMIT:
            raise CompileError(f"kernels index with 32 bits, and this one reaches {index.high}")
        if not index.terms:
            return self.size(index.constant)
        if index.constant:
            varying = self.index(index - index.constant)
            return self.pure("index_add", int32, varying, self.size(index.constant))
        total = None
        for atom, factor in index.terms.items():
            term = self._atom(atom)
            if factor != 1:
                term = self.pure("index_multiply", int32, term, self.size(factor))
            total = term if total is None else self.pure("index_add", int32, total, term)
        assert total is not None
        return total

    def _atom(self, atom: Atom) -> ir.Term:
        match atom:
            case Symbol(key=ir.Name() as name):
                return name
            case Symbol(key) if (bound := self.recall(key)) is not None:
                return bound
            case Digit(base, divisor, modulus):
                term = self.index(base)
                if divisor != 1:
                    term = self.pure("index_divide", int32, term, self.size(divisor))
                if modulus:
                    term = self.pure("index_modulo", int32, term, self.size(modulus))
                return term
            case Bounded(base, low, high, clamped):
                term = self.index(base)
                if clamped and not always_at_most(low, base.low):
                    term = self.pure("maximum", int32, term, self.size(low))
                if clamped and not always_at_most(base.high, high):
                    term = self.pure("minimum", int32, term, self.size(high))
                return term
        raise CompileError(f"{atom} has no value in this kernel")
