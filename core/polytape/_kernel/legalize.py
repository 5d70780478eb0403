"""Type legalization: expands 64-bit integers into pairs of words, for a device that has none.

    before:  x: int64 = load(a, i);  y = x + 1;  z = int32(y)
    after:   low: uint32 = load(a, 2 * i);  z = int32(low + 1)

An array of 64-bit integers becomes one of twice as many uint32, the low word first. The bytes in
memory are the same, so nothing outside the kernel changes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from polytape._base.dtypes import DType, int32, int64, uint32, uint64
from polytape._base.errors import CompileError, UnsupportedError
from polytape._kernel import ir, word_pairs
from polytape._kernel.builder import Builder, literal
from polytape._kernel.dead_code import defined_and_used, walk, without_dead_code
from polytape._kernel.folding import folded, known
from polytape._kernel.scalar import Scalar
from polytape._kernel.word_pairs import Pair

EMULATED_DTYPES = frozenset({"int64", "uint64"})
_WIDE = (int64, uint64)
_BITWISE: dict[str, Callable[..., Scalar]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
# The ops that do the same for int64 and for uint64. Division is always unsigned.
_SIGNLESS: dict[str, Callable[..., Pair | Scalar]] = {
    "add": word_pairs.add,
    "subtract": word_pairs.subtract,
    "multiply": word_pairs.multiply,
    "divide": word_pairs.divide,
    "modulo": word_pairs.modulo,
    "equal": word_pairs.equal,
    "select": word_pairs.select,
}


def expand_wide_integers(body: ir.KernelBody) -> ir.KernelBody:
    """Return an equivalent body without 64-bit integers, or the body itself if it has none."""
    if not any(map(_is_wide, walk(body.statements))) and not any(
        local.dtype in _WIDE for local in body.locals
    ):
        return body
    accesses = {value: _in_words(access) for value, access in body.accesses.items()}
    expanded = replace(body, statements=[], accesses=accesses, locals={})
    expander = _Expander(expanded, body.locals)
    with expander.active():
        expander.expand(body.statements)
    return replace(expanded, statements=without_dead_code(expanded.statements, expander.high_loads))


def _is_wide(statement: ir.Statement) -> bool:
    return any(term.dtype in _WIDE for terms in defined_and_used(statement) for term in terms)


def _in_words(access: ir.Access) -> ir.Access:
    if access.dtype not in _WIDE:
        return access
    high = 2 * access.high + 1
    if high >= 2**31:
        raise CompileError(f"kernels index with 32 bits, and this one reaches {high}")
    return replace(access, dtype=uint32, low=2 * access.low, high=high)


class _Expander(Builder):
    """Copies statements into a new body, and folds the code that replaces those of 64 bits.

    A value that is not of 64 bits keeps its name, so its users are copied unchanged.

    Attributes:
        high_loads: The second of each pair of loads, which is often unused.
    """

    def __init__(self, body: ir.KernelBody, locals_: dict[ir.Local, int]) -> None:
        super().__init__(body)
        self.high_loads: set[ir.Load] = set()
        self._pairs: dict[ir.Term, Pair] = {}
        self._constants: dict[ir.Term, ir.Term] = {}
        self._words: dict[int | ir.Local, ir.Local] = {}
        body.locals.update({x: length for x, length in locals_.items() if x.dtype not in _WIDE})
        for local in (x for x in locals_ if x.dtype in _WIDE):
            number = sum((x.dtype, x.width) == (uint32, local.width) for x in body.locals)
            self._words[local] = ir.Local(number, uint32, local.width)
            body.locals[self._words[local]] = 2 * locals_[local]

    def name(self, dtype: DType) -> ir.Name:
        """Return a name that the traced statements do not use."""
        return ir.Name(f"w{super().name(dtype).text}", dtype)

    def pure(self, op: str, dtype: DType, *arguments: ir.Term) -> Any:
        result = folded(op, dtype, arguments)
        return super().pure(op, dtype, *arguments) if result is None else result

    def expand(self, statements: Sequence[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Loop(body=body) | ir.Branch(body=body):
                    with self.block(replace(statement, body=[])):
                        self.expand(body)
                case _ if not _is_wide(statement):
                    self.add(statement)
                case ir.Let():
                    self._define(statement.target, self._result(statement))
                case ir.Assign():
                    self._assign(statement)
                case ir.Load():
                    self._load(statement)
                case ir.Store():
                    self._store(statement)
                case ir.Instruction(op=op):
                    raise UnsupportedError(f"kernels have no {op} for int64 on this device")

    def _pair(self, term: ir.Term) -> Pair:
        value = known(term)
        return self._pairs[term] if value is None else word_pairs.of_number(value)

    def _operand(self, term: ir.Term) -> Any:
        return self._pair(term) if term.dtype in _WIDE else Scalar(self._constants.get(term, term))

    def _define(self, target: ir.Name, result: Pair | Scalar) -> None:
        if isinstance(result, Pair):
            self._pairs[target] = result
            return
        # A literal must not take the name's place in a copied statement: WGSL would then reject
        # a division by 0 or a shift by 32 whose result a select discards.
        self.add(ir.Let(target, "copy", (result.term,)))
        if isinstance(result.term, ir.Literal):
            self._constants[target] = result.term

    def _result(self, let: ir.Let) -> Pair | Scalar:
        op, dtype, source = let.op, let.target.dtype, let.arguments[0].dtype
        operands, signed = [self._operand(term) for term in let.arguments], source == int64
        if op in _SIGNLESS:
            return _SIGNLESS[op](*operands)
        if op in _BITWISE:
            return word_pairs.wordwise(_BITWISE[op], *operands)
        match op, operands:
            case "copy" | "shuffle_xor", [Pair() as a, *_]:
                # Neither is pure: a copy reads a variable, and a shuffle reads another thread.
                rest = let.arguments[1:]
                return Pair(*(Scalar(self.emit(op, uint32, x.term, *rest)) for x in a))
            case "keep" | "min_max_operand", [Pair() as a]:
                return a
            case "cast", [Pair() as a]:
                return a if dtype in _WIDE else word_pairs.to_scalar(a, dtype, signed=signed)
            case "cast", [x]:
                return word_pairs.from_scalar(x)
            case "bitcast", [x]:
                return self._float64_bitcast(x)
            case "shift_left", [a, count]:
                return word_pairs.shift_left(a, count.low)
            case "shift_right", [a, count]:
                return word_pairs.shift_right(a, count.low, signed=signed)
            case "less", [a, b]:
                return word_pairs.less(a, b, signed=signed)
            case "less_equal", [a, b]:
                return ~word_pairs.less(b, a, signed=signed)
            case "minimum", [a, b]:
                return word_pairs.select(word_pairs.less(a, b, signed=signed), a, b)
            case "maximum", [a, b]:
                return word_pairs.select(word_pairs.less(a, b, signed=signed), b, a)
        raise UnsupportedError(f"kernels have no {op} for {source} on this device")

    def _float64_bitcast(self, x: Pair | Scalar) -> Pair | Scalar:
        """Go through a native uint64, which a dialect with float64 has for its op `bitcast`."""
        if isinstance(x, Pair):
            return ((x.high.astype(uint64) << 32) | x.low.astype(uint64)).as_float()
        return Pair(x.bits().astype(uint32), (x.bits() >> 32).astype(uint32))

    def _assign(self, assign: ir.Assign) -> None:
        if assign.declare:
            self._pairs[assign.target] = Pair(Scalar(self.name(uint32)), Scalar(self.name(uint32)))
        for word, value in zip(self._pairs[assign.target], self._pair(assign.value), strict=True):
            assert isinstance(word.term, ir.Name)
            self.add(ir.Assign(word.term, value.term, assign.declare))

    def _indices(self, index: ir.Term) -> tuple[ir.Term, ir.Term]:
        """Return the indices of the two words, or the two vec4s of words, that take its place."""
        value = known(index)
        if value is not None:
            return literal(2 * value, int32), literal(2 * value + 1, int32)
        first = self.pure("index_multiply", int32, index, literal(2, int32))
        return first, self.pure("index_add", int32, first, literal(1, int32))

    def _load(self, load: ir.Load) -> None:
        width, memory = len(load.targets), self._words.get(load.memory, load.memory)
        words = tuple(self.name(uint32) for _ in range(2 * width))
        for i, target in enumerate(load.targets):
            self._pairs[target] = Pair(Scalar(words[2 * i]), Scalar(words[2 * i + 1]))
        first, second = self._indices(load.index)
        high = ir.Load(words[width:], memory, second)
        self.add(ir.Load(words[:width], memory, first))
        self.add(high)
        self.high_loads.add(high)

    def _store(self, store: ir.Store) -> None:
        width, memory = len(store.values), self._words.get(store.memory, store.memory)
        words = tuple(word.term for value in store.values for word in self._pair(value))
        first, second = self._indices(store.index)
        self.add(ir.Store(words[:width], memory, first))
        self.add(ir.Store(words[width:], memory, second))
