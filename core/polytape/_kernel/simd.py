"""Vectorizes a SIMD loop into straight-line code on OpenCL C's vector types.

before:  for (i = 0; i < 16; i++) { float x = a[base + i]; b[base + i] = x * 2; }
after:   float16 x = vload16(0, &a[base]); vstore16(x * 2, 0, &b[base]);
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polytape._base.dtypes import DType, bool_, float32, int32, kind, uint32
from polytape._kernel import ir

_DTYPES = (bool_, int32, uint32, float32)


class ScalarPrinter(NamedTuple):
    """The parts of a dialect that print the scalar code in and around a vectorized loop."""

    ops: Mapping[str, str | None]
    type: Callable[[DType], str]
    term: Callable[[ir.Term], str]
    let: Callable[[str, DType, str], str]
    statement: Callable[[ir.Statement], list[str]]
    element: Callable[[int | ir.Local, ir.Term], str]  # An array element, as an lvalue.
    stored_dtype: Callable[[int | ir.Local], DType]


def _wrapping(operator: str) -> str:
    return f"as_{{T}}(as_{{U}}({{0}}) {operator} as_{{U}}({{1}}))"


# The ops whose scalar format does not work for vectors. A true lane has all of its bits set.
_OPS = {
    "cast": "convert_{T}({0})",
    "index_divide": _wrapping("/"),
    "index_modulo": _wrapping("%"),
    "add:i": _wrapping("+"),
    "subtract:i": _wrapping("-"),
    "multiply:i": _wrapping("*"),
    "shift_left": _wrapping("<<"),
    "to_half": None,
    "from_half": None,
    "shuffle_xor": None,
}


class _NoVectorForm(Exception):
    pass


def vectorized(scalar: ScalarPrinter, loop: ir.SimdLoop) -> list[str] | None:
    """Return the vector code, or None if lanes diverge or an op or dtype has no vector form."""
    assert isinstance(loop.count, ir.Literal)
    printer = _VectorPrinter(scalar, int(np.frombuffer(loop.count.bits, int32)[0]), loop.counter)
    try:
        return _nested("", [scalar.let(loop.counter.text, int32, "0"), *printer.block(loop.body)])
    except _NoVectorForm:
        return None


def _nested(head: str, lines: list[str]) -> list[str]:
    return [f"{head}{{", *(f"  {line}" for line in lines), "}"]


class _VectorPrinter:
    """Classifies each value as a vector, as an index with a fixed stride, or as uniform.

    Strided and uniform values are printed as scalars that hold the value of the first lane.
    """

    def __init__(self, scalar: ScalarPrinter, width: int, counter: ir.Name) -> None:
        self._scalar, self._width = scalar, width
        self._strides: dict[ir.Term, int] = {counter: 1}
        self._vectors: set[ir.Term] = set()

    def block(self, body: Sequence[ir.Statement]) -> list[str]:
        return [line for statement in body for line in self._statement(statement)]

    def _statement(self, statement: ir.Statement) -> list[str]:
        scalar = self._scalar
        match statement:
            case ir.Let(target, _, arguments) if self._varies(*arguments):
                if (stride := self.stride(statement)) is None:
                    return [self._define(target, self._expression(statement))]
                self._strides[target] = stride
            case ir.Load((target,), memory, index) if self._varies(index):
                return [self._define(target, self._load(memory, index, target.dtype))]
            case ir.Load(index=index) if self._varies(index):
                raise _NoVectorForm
            case ir.Let() | ir.Load():
                pass
            case ir.Store((value,), memory, index) if self._varies(index):
                return self._store(memory, index, value)
            case ir.Assign(target, value, declare=True):
                return [self._define(target, self._vector(value), constant=False)]
            case ir.Assign(target, value) if target in self._vectors:
                return [f"{target.text} = {self._vector(value)};"]
            case ir.Loop(counter, count, body) if not self._varies(count):
                i = counter.text
                head = f"for (int {i} = 0; {i} < {scalar.term(count)}; {i}++) "
                return _nested(head, self.block(body))
            case ir.Branch(condition, body) if not self._varies(condition):
                return _nested(f"if ({scalar.term(condition)}) ", self.block(body))
            case _:
                raise _NoVectorForm
        return scalar.statement(statement)

    def _varies(self, *terms: ir.Term) -> bool:
        return any(term in self._vectors or term in self._strides for term in terms)

    def stride(self, let: ir.Let) -> int | None:
        if not self._vectors.isdisjoint(let.arguments):
            return None
        match let.op, let.arguments:
            case "index_add", terms:
                return sum(self._strides.get(term, 0) for term in terms)
            case "index_multiply", (term, ir.Literal(bits)):
                return self._strides[term] * int(np.frombuffer(bits, int32)[0])
        return None

    def _type(self, dtype: DType) -> str:
        if dtype not in _DTYPES:
            raise _NoVectorForm
        return f"{self._scalar.type(int32 if dtype == bool_ else dtype)}{self._width}"

    def _define(self, target: ir.Name, value: str, *, constant: bool = True) -> str:
        self._vectors.add(target)
        qualifier = "const " if constant else ""
        return f"{qualifier}{self._type(target.dtype)} {target.text} = {value};"

    def _vector(self, term: ir.Term) -> str:
        text, vector = self._scalar.term(term), self._type(term.dtype)
        if term in self._vectors:
            return text
        if term in self._strides:
            steps = ", ".join(str(lane * self._strides[term]) for lane in range(self._width))
            return f"({text} + ({vector})({steps}))"
        if term.dtype == bool_:
            text = f"{text} ? -1 : 0"
        return f"(({vector})({text}))"

    def _expression(self, let: ir.Let) -> str:
        dtype, forms = let.arguments[-1].dtype, {**self._scalar.ops, **_OPS}
        keys = (f"{let.op}:{dtype}", f"{let.op}:{kind(dtype)}", let.op)
        form = next((forms[key] for key in keys if key in forms), None)
        if form is None or (let.op == "cast" and bool_ in (dtype, let.target.dtype)):
            raise _NoVectorForm
        types = {"T": let.target.dtype, "U": uint32, "S": dtype}
        names = {letter: self._type(dtype) for letter, dtype in types.items()}
        return form.format(*map(self._vector, let.arguments), **names)

    def _elements(self, memory: int | ir.Local, index: ir.Term) -> list[str]:
        """Return the array element that each lane reads or writes."""
        assert isinstance(index, ir.Name)
        found = []
        for lane in range(self._width):
            if index in self._vectors:
                position = f"{index.text}.s{lane:x}"
            else:
                position = f"{index.text} + {lane * self._strides[index]}"
            found.append(self._scalar.element(memory, ir.Name(position, int32)))
        return found

    def _load(self, memory: int | ir.Local, index: ir.Term, dtype: DType) -> str:
        elements, stored = self._elements(memory, index), self._scalar.stored_dtype(memory)
        if self._strides.get(index) == 1:
            value = f"vload{self._width}(0, &{elements[0]})"
        else:
            value = f"({self._scalar.type(stored)}{self._width})({', '.join(elements)})"
        if stored != dtype or dtype == bool_:
            value = f"convert_{self._type(dtype)}({value})"
        return f"{value} != 0" if dtype == bool_ else value

    def _store(self, memory: int | ir.Local, index: ir.Term, value: ir.Term) -> list[str]:
        elements, stored = self._elements(memory, index), self._scalar.stored_dtype(memory)
        vector, lanes = f"{self._scalar.type(stored)}{self._width}", self._vector(value)
        if stored != value.dtype or stored == bool_:
            mask = " & 1" if value.dtype == bool_ else ""
            lanes = f"convert_{vector}({lanes}{mask})"
        if self._strides.get(index) == 1:
            return [f"vstore{self._width}({lanes}, 0, &{elements[0]});"]
        stores = " ".join(f"{x} = lanes.s{lane:x};" for lane, x in enumerate(elements))
        return [f"{{ const {vector} lanes = {lanes}; {stores} }}"]
