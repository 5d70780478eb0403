"""Prints a loop over lanes as one pass over OpenCL C's vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from polytape._base.dtypes import DType, bool_, float32, int32, kind, uint32
from polytape._kernel import ir

if TYPE_CHECKING:
    from polytape._kernel.printer import Dialect

_DTYPES = (bool_, int32, uint32, float32)


def _wrapping(operator: str) -> str:
    return f"as_{{T}}(as_{{U}}({{0}}) {operator} as_{{U}}({{1}}))"


# The ops whose scalar form does not serve for vectors. A lane that is true has all bits set.
_OPS = {
    "cast": "convert_{T}({0})",
    "index_divide": _wrapping("/"),
    "index_modulo": _wrapping("%"),
    "add:i": _wrapping("+"),
    "subtract:i": _wrapping("-"),
    "multiply:i": _wrapping("*"),
    "shift_left": _wrapping("<<"),
    # In PoCL 3.1, one huge angle spoils the tiny ones in its vector.
    "sin": None,
    "cos": None,
    "to_half": None,
    "from_half": None,
    "shuffle_xor": None,
}


class _NoVectorForm(Exception):
    pass


def vectorized(dialect: Dialect, loop: ir.Lanes) -> list[str] | None:
    """None if lanes would part ways, or need an op or a dtype that has no vector form here."""
    assert isinstance(loop.count, ir.Literal)
    printer = _Vectors(dialect, int(np.frombuffer(loop.count.bits, int32)[0]), loop.counter)
    try:
        return _nested("", [dialect.let(loop.counter.text, int32, "0"), *printer.block(loop.body)])
    except _NoVectorForm:
        return None


def _nested(head: str, lines: list[str]) -> list[str]:
    return [f"{head}{{", *(f"  {line}" for line in lines), "}"]


class _Vectors:
    """A name is a vector, or an index with a stride from lane to lane, or the same in all lanes.

    The last two are printed as scalars, with the value of the first lane.
    """

    def __init__(self, dialect: Dialect, width: int, counter: ir.Name) -> None:
        self._dialect, self._width = dialect, width
        self._strides: dict[ir.Term, int] = {counter: 1}
        self._vectors: set[ir.Term] = set()

    def block(self, body: Sequence[ir.Statement]) -> list[str]:
        return [line for statement in body for line in self._statement(statement)]

    def _statement(self, statement: ir.Statement) -> list[str]:
        dialect = self._dialect
        match statement:
            case ir.Let(target, _, arguments) if self._varies(*arguments):
                if (stride := self._stride(statement)) is None:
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
                head = f"for (int {i} = 0; {i} < {dialect.term(count)}; {i}++) "
                return _nested(head, self.block(body))
            case ir.Branch(condition, body) if not self._varies(condition):
                return _nested(f"if ({dialect.term(condition)}) ", self.block(body))
            case _:
                raise _NoVectorForm
        return dialect._statement(statement)

    def _varies(self, *terms: ir.Term) -> bool:
        return any(term in self._vectors or term in self._strides for term in terms)

    def _stride(self, let: ir.Let) -> int | None:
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
        return f"{self._dialect.type(int32 if dtype == bool_ else dtype)}{self._width}"

    def _define(self, target: ir.Name, value: str, *, constant: bool = True) -> str:
        self._vectors.add(target)
        return f"{'const ' * constant}{self._type(target.dtype)} {target.text} = {value};"

    def _vector(self, term: ir.Term) -> str:
        text, vector = self._dialect.term(term), self._type(term.dtype)
        if term in self._vectors:
            return text
        if term in self._strides:
            steps = ", ".join(str(lane * self._strides[term]) for lane in range(self._width))
            return f"({text} + ({vector})({steps}))"
        return f"(({vector})({text}{' ? -1 : 0' * (term.dtype == bool_)}))"

    def _expression(self, let: ir.Let) -> str:
        dtype, forms = let.arguments[-1].dtype, {**self._dialect.OPS, **_OPS}
        keys = (f"{let.op}:{dtype}", f"{let.op}:{kind(dtype)}", let.op)
        form = next((forms[key] for key in keys if key in forms), None)
        if form is None or (let.op == "cast" and bool_ in (dtype, let.target.dtype)):
            raise _NoVectorForm
        types = {"T": let.target.dtype, "U": uint32, "S": dtype}
        names = {letter: self._type(dtype) for letter, dtype in types.items()}
        return form.format(*map(self._vector, let.arguments), **names)

    def _elements(self, memory: int | ir.Local, index: ir.Term) -> list[str]:
        """What each lane reads or writes."""
        assert isinstance(index, ir.Name)
        found = []
        for lane in range(self._width):
            if index in self._vectors:
                own = f"{index.text}.s{lane:x}"
            else:
                own = f"{index.text} + {lane * self._strides[index]}"
            address = self._dialect._address(memory, ir.Name(own, int32), 1)
            found.append(self._dialect._element(*address, 1))
        return found

    def _stored_as(self, memory: int | ir.Local) -> DType:
        if isinstance(memory, ir.Local):
            return memory.dtype
        return self._dialect._dtype(self._dialect._address(memory, _ANYWHERE, 1)[0])

    def _load(self, memory: int | ir.Local, index: ir.Term, dtype: DType) -> str:
        elements, stored = self._elements(memory, index), self._stored_as(memory)
        if self._strides.get(index) == 1:
            value = f"vload{self._width}(0, &{elements[0]})"
        else:
            value = f"({self._dialect.type(stored)}{self._width})({', '.join(elements)})"
        if stored != dtype or dtype == bool_:
            value = f"convert_{self._type(dtype)}({value})"
        return f"{value} != 0" if dtype == bool_ else value

    def _store(self, memory: int | ir.Local, index: ir.Term, value: ir.Term) -> list[str]:
        elements, stored = self._elements(memory, index), self._stored_as(memory)
        vector, lanes = f"{self._dialect.type(stored)}{self._width}", self._vector(value)
        if stored != value.dtype or stored == bool_:
            lanes = f"convert_{vector}({lanes}{' & 1' * (value.dtype == bool_)})"
        if self._strides.get(index) == 1:
            return [f"vstore{self._width}({lanes}, 0, &{elements[0]});"]
        stores = " ".join(f"{x} = lanes.s{lane:x};" for lane, x in enumerate(elements))
        return [f"{{ const {vector} lanes = {lanes}; {stores} }}"]


_ANYWHERE = ir.Name("0", int32)
