"""Stores dynamic sizes: a table of the atoms, which tagged items refer to by their positions."""

from __future__ import annotations

from typing import Any

from polytape._base.errors import TapeError
from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.polynomials import Atom, Polynomial, Variable
from polytape._base.symbolic.sizes import REAL_FUNCTIONS, Real, Size, real, size_of
from polytape._tape.origin import sanitize
from polytape._tape.wire import Reader, Writer

MAX_ATOMS = 1 << 12
_KINDS = ("//", "min", "max")
_LIMIT = 2**64  # No dimension's bound is beyond this.


class SizeWriter:
    def __init__(self) -> None:
        self._positions: dict[Atom, int] = {}
        self._table = Writer(lambda *_: False)

    def tagged(self, out: Writer, value: Any) -> bool:
        if type(value) is Size:
            out.data += b"z"
            self._polynomial(out, value.terms)
        elif type(value) is Real:
            out.data += b"r"
            out.text(value.symbol)
            for operand in value.operands:
                out.tagged(operand)
        return type(value) in (Size, Real)

    def write_table(self, out: Writer) -> None:
        _check_count(len(self._positions))
        out.count(len(self._positions))
        out.data += self._table.data

    def _polynomial(self, out: Writer, p: Polynomial) -> None:
        out.count(len(p))
        for monomial, coefficient in p:
            _write_integer(out, coefficient)
            out.numbers("I", [self._position(atom) for atom in monomial])

    def _position(self, atom: Atom) -> int:
        if atom not in self._positions:
            entry = Writer(lambda *_: False)
            entry.text(atom.kind)
            for operand in atom.operands:
                self._polynomial(entry, operand)
            if not atom.operands:
                name, low, high, example, step, offset, _ = atom.variable
                entry.text(name)
                entry.number("?", high is not None)
                for number in (low, high or 0, example, step, offset):
                    _write_integer(entry, number)
            self._positions[atom] = len(self._positions)
            self._table.data += entry.data
        return self._positions[atom]


class SizeReader:
    """Rebuilds sizes by their arithmetic, so that they are canonical whatever the file holds."""

    def __init__(self) -> None:
        self._atoms: list[Polynomial] = []

    def read_table(self, reader: Reader) -> None:
        positions = reader.each()
        _check_count(len(positions))
        for _ in positions:
            kind = reader.text()
            if kind == "variable":
                self._atoms.append(poly.unknown(_read_variable(reader)))
            elif kind in _KINDS:
                self._atoms.append(poly.apply(kind, *(self._polynomial(reader) for _ in range(2))))
            else:
                raise TapeError(f"unknown kind of size {kind!r:.80}")

    def size(self, reader: Reader, depth: int) -> Any:
        return size_of(self._polynomial(reader))

    def real(self, reader: Reader, depth: int) -> Any:
        symbol, a, b = reader.text(), reader.tagged(depth), reader.tagged(depth)
        if symbol not in REAL_FUNCTIONS or not {type(a), type(b)} <= {int, float, Size, Real}:
            raise TapeError("a float that depends on sizes is not made of arithmetic on numbers")
        try:
            return real(symbol, a, b)
        except (ArithmeticError, RuntimeError, ValueError):
            raise TapeError(
                "a float that depends on sizes has no value at their examples"
            ) from None

    def _polynomial(self, reader: Reader) -> Polynomial:
        total = poly.constant(0)
        for _ in reader.each():
            term = poly.constant(_read_integer(reader))
            for position in reader.numbers("I"):
                if position >= len(self._atoms):
                    raise TapeError(f"a size uses entry {position} of {len(self._atoms)}")
                term = poly.multiply(term, self._atoms[position])
            total = poly.add(total, term)
        return total


def _read_variable(reader: Reader) -> Variable:
    name, has_high = reader.text(), reader.number("?")
    low, high, example, step, offset = numbers = [_read_integer(reader) for _ in range(5)]
    variable = Variable(name, low, high if has_high else None, example, step, offset)
    if not name or name != sanitize(name):
        raise TapeError(f"the name of the dimension {name!r:.80} is not short, printable text")
    if max(map(abs, numbers)) > _LIMIT or not (0 <= offset < step and variable.admits(example)):
        raise TapeError(f"the example of the dimension {name!r} is not within its limits")
    return variable


def _check_count(count: int) -> None:
    if count > MAX_ATOMS:
        raise TapeError(f"a tape's sizes have at most {MAX_ATOMS} parts, and these have {count}")


def _write_integer(out: Writer, number: int) -> None:
    out.block(number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True))


def _read_integer(reader: Reader) -> int:
    data = reader.block()
    if 8 * (len(data) - 1) > poly.MAX_BITS:
        raise TapeError(f"an integer in a size has more than {poly.MAX_BITS} bits")
    return int.from_bytes(data, "little", signed=True)
