"""The geometry of a group around a matrix product."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

from polytape._base.dtypes import DType, Shape
from polytape._base.op import Contraction
from polytape._kernel.index import Index, flatten, unflatten
from polytape._kernel.scalar import Scalar
from polytape._tape.graph import Graph
from polytape._templates.fold import Fold, Problem
from polytape._templates.fused import Element, Fused, anchors, contiguous, leaves


@dataclass(frozen=True)
class Factor:
    """An operand by (batch, outer, inner): the inner axis is summed, the outer one stays."""

    body: Graph
    value: int
    batch_shape: Shape
    left: bool

    def element(self, batch: Index, outer: Index, inner: Index) -> Element:
        shape = self.body.values[self.value].shape
        leading = unflatten(batch, self.batch_shape)[len(self.batch_shape) + 2 - len(shape) :]
        last = (outer, inner) if self.left else (inner, outer)
        return self.value, flatten([*leading, *last], shape)

    @property
    def outer(self) -> int:
        return self.body.values[self.value].shape[-2 if self.left else -1]

    @property
    def inner(self) -> int:
        return self.body.values[self.value].shape[-1 if self.left else -2]

    def symbols(self) -> tuple[Index, Index, Index]:
        """Any batch, outer and inner position."""
        sizes = {"batch": math.prod(self.batch_shape), "outer": self.outer, "inner": self.inner}
        batch, outer, inner = (Index.symbol(name, size) for name, size in sizes.items())
        return batch, outer, inner

    @functools.cached_property
    def inner_contiguous(self) -> bool:
        """Whether the next term is mostly the next element of the largest tensor that is read."""
        batch, outer, inner = self.symbols()
        if contiguous(self.body, [self.element(batch, outer, inner)], inner):
            return True
        # Through windows or packed words there is no plain stride, so try some places.
        near = [0, 0]
        for part in (0.31, 0.47, 0.59, 0.73, 0.83):
            i, j = int(part * (self.outer - 1)), int(part * (self.inner - 1))
            for axis, moved in enumerate(((min(i + 1, self.outer - 1), j), (i, j + 1))):
                here, there = (self._read(Index(a), Index(b)) for a, b in ((i, j), moved))
                near[axis] += moved != (i, j) and 0 <= (there - here).constant <= 2
        return self.inner > 1 and near[1] > near[0]

    @functools.cached_property
    def comes_in_fours(self) -> bool:
        """Whether four neighbours in memory can be loaded at once."""
        outer, inner = Index.symbol("outer", self.outer), Index.symbol("inner", self.inner)
        if self.inner_contiguous:
            flat = self._read(outer, Index.symbol("quad", max(self.inner // 4, 1)) * 4)
        else:
            flat = self._read(Index.symbol("quad", max(self.outer // 4, 1)) * 4, inner)
        return not (flat % 4).terms

    def _read(self, outer: Index, inner: Index) -> Index:
        reads = leaves(self.body, [self.element(Index(), outer, inner)])
        return max(reads, key=lambda x: self.body.values[x[0]].size, default=(0, Index()))[1]


@dataclass(frozen=True)
class Product:
    """`batch` products of an m by k and a k by n matrix."""

    body: Graph
    a: Factor
    b: Factor
    result: int
    dtype: DType
    batch: int
    m: int
    n: int
    k: int

    @staticmethod
    def of(body: Graph, *, beside_others: bool = False) -> Product | None:
        """The body's product, if it has one and, unless that is allowed, no reductions."""
        found = [c for c in body.commands if isinstance(c.op.lowering, Contraction)]
        if not found or (len(anchors(body)) > 1 and not beside_others):
            return None
        result = found[0].result
        (*batch, m, n), dtype = body.values[result]
        a = Factor(body, found[0].operands[0], tuple(batch), left=True)
        b = Factor(body, found[0].operands[1], tuple(batch), left=False)
        return Product(body, a, b, result, dtype, math.prod(batch), m, n, a.inner)

    def as_fold(self, *, along: bool) -> Problem:
        """Each element of the result is a row, whose columns are the terms of its sum."""

        def term(fused: Fused, row: Index, inner: Index) -> Scalar:
            batch, i, j = unflatten(row, (self.batch, self.m, self.n))
            a, b = self.a.element(batch, i, inner), self.b.element(batch, j, inner)
            return fused.at(*a) * fused.at(*b)

        fold = Fold(self.result, operator.add, 0, term)
        return Problem(self.body, self.batch * self.m * self.n, self.k, [[fold]], along)
