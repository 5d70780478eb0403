"""Describes a matrix that a kernel stages tile by tile, and finds the cheapest way to copy it.

permute_dims(x)[:, 8:]            strided: a bulk copy by a tensor map
where(covered, windows(x), 0)     masked runs of 16 bytes: asynchronous copies
x * scale                         computed: it passes through registers
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from polytape._base.dtypes import DType, int32
from polytape._base.op import IndexMap
from polytape._base.symbolic.sizes import hint
from polytape._kernel import ir
from polytape._kernel.builder import Builder
from polytape._kernel.index import Digit, Index, Symbol
from polytape._kernel.instructions import WIDE
from polytape._kernel.memory import Memory
from polytape._kernel.scalar import Scalar
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import Element, Fused, is_literal, leaves, sources

_MAX_TENSOR_MAP_RANK = 5


class MaskedView(NamedTuple):
    """An element of an input, which reads as zero unless each condition has the given truth."""

    value: int
    flat: Index
    conditions: tuple[tuple[Element, bool], ...]


class StridedView(NamedTuple):
    """A matrix as a tensor map without its box.

    Attributes:
        batch_digits: The divisor and the modulus that turn a batch into each outer coordinate.
    """

    view: ir.TensorMap
    batch_digits: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Matrix:
    """`batch` matrices of `rows` by `columns`, whose columns should be adjacent in memory.

    Attributes:
        element: Returns the element of the fusion group at a batch, a row and a column.
        convert: Turns such an element into a value of `dtype`, if it is not one.
    """

    body: Graph
    dtype: DType
    batch: int
    rows: int
    columns: int
    element: Callable[[Index, Index, Index], Element]
    convert: Callable[[Scalar], Scalar] | None = None

    def read(self, fused: Fused, batch: Index, row: Index, column: Index) -> Scalar:
        value = fused.at(*self.element(batch, row, column))
        return value if self.convert is None else self.convert(value)

    def masked_view(self, batch: Index, row: Index, column: Index) -> MaskedView | None:
        """Return an element as a view of an input, or None if it is computed."""
        body, element, conditions = self.body, self.element(batch, row, column), []
        while element[0] not in body.inputs:
            command = body.producers.get(element[0])
            if command is None:
                return None
            if _is_move(command):
                (element,) = sources(body, command, element[1])
            elif command.op.name == "where":
                condition, chosen, other = sources(body, command, element[1])
                truth = _is_zero(body, other[0])
                if not (truth or _is_zero(body, chosen[0])):
                    return None
                conditions.append((condition, truth))
                element = chosen if truth else other
            else:
                return None
        return MaskedView(*element, tuple(conditions))

    @functools.cached_property
    def bits(self) -> int:
        """The bits that the largest tensor behind the matrix has for each of its elements."""
        loaded = leaves(self.body, [self.element(*_symbols(self.batch, self.rows, self.columns))])
        nbytes = max((hint(self.body.values[value].nbytes) for value, _ in loaded), default=1)
        return max(8 * nbytes // hint(self.batch * self.rows * self.columns), 1)

    @property
    def is_quantized(self) -> bool:
        """Whether it is computed from fewer than 16 bits for each element."""
        return self.strided is None and not self.is_copyable and self.bits in (4, 8)

    @functools.cached_property
    def is_copyable(self) -> bool:
        """Whether each run of 16 bytes is an aligned run of an input, or else all zeros."""
        if self.columns % WIDE or self.convert:
            return False
        batch, row, chunk = _symbols(self.batch, self.rows, self.columns // WIDE)
        views = [self.masked_view(batch, row, chunk * WIDE + lane) for lane in range(WIDE)]
        first = views[0]
        if first is None or first.flat % WIDE != Index():
            return False
        memory = [Memory(value, x.dtype, x.size) for value, x in enumerate(self.body.values)]
        # Equal conditions are the same term, since the builder computes nothing twice.
        with Builder(ir.KernelBody(1, 1)).active():
            fused = Fused(self.body, memory)
            masks = {
                tuple(fused.at(*condition).term for condition, _ in view.conditions)
                for view in views
                if view is not None
            }
        runs = (x is not None and x.flat == first.flat + lane for lane, x in enumerate(views))
        return len(masks) == 1 and all(runs)

    @functools.cached_property
    def strided(self) -> StridedView | None:
        """The matrix by strides that are multiples of 16 bytes, if it has them."""
        batch, row, column = _symbols(self.batch, self.rows, self.columns)
        found = self.masked_view(batch, row, column)
        if found is None or found.conditions or self.rows == 1 or self.columns == 1:
            return None
        shape, strides, digits = [self.columns, self.rows], [1, found.flat.stride(row)], []
        outer = found.flat - row * strides[1] - column
        for atom, stride in outer.terms.items():
            if isinstance(atom, Symbol) and atom in batch.terms:
                digits.append((1, self.batch))
            elif isinstance(atom, Digit) and atom.base == batch:
                digits.append((atom.divisor, atom.high + 1))
            else:
                return None
            shape.append(atom.high + 1)
            strides.append(stride)
        is_aligned = all(x % WIDE == 0 for x in (outer.constant, *strides[1:]))
        if not is_aligned or any(x < 1 for x in strides) or len(shape) > _MAX_TENSOR_MAP_RANK:
            return None
        view = ir.TensorMap(found.value, outer.constant, tuple(shape), tuple(strides), ())
        return StridedView(view, tuple(digits))


class Block(NamedTuple):
    """The part of a matrix that goes into a tile. Whatever lies outside the matrix is zero."""

    matrix: Matrix
    batch: Index
    row: Index
    column: Index


def _symbols(*sizes: int) -> list[Index]:
    return [Index.symbol(ir.Name(f"axis{i}", int32), size) for i, size in enumerate(sizes)]


def _is_move(command: Command) -> bool:
    return isinstance(command.op.lowering, IndexMap) or command.op.name == "copy"


def _is_zero(body: Graph, value: int) -> bool:
    """Return whether all of a value's bits are known to be zero."""
    while value in body.producers and _is_move(body.producers[value]):
        value = body.producers[value].operands[0]
    return is_literal(body, value) and not any(body.constants[value].tobytes())
