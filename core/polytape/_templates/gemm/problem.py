"""Describes the matmul of a fusion group: its sizes, and how its operands lie in memory."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

from polytape._base.dtypes import DType, Shape
from polytape._base.op import Contraction
from polytape._base.symbolic.bounds import maximum
from polytape._base.symbolic.sizes import hint, is_static
from polytape._kernel.index import Index, flatten, unflatten
from polytape._kernel.scalar import Scalar
from polytape._tape.graph import Graph
from polytape._templates.candidate import ceil_div
from polytape._templates.fused import Element, Fused, anchors, contiguous, leaves
from polytape._templates.reduce.problem import Accumulation, ReduceProblem
from polytape._templates.tiles.matrix import Matrix

_FUNCTIONS = (
    "divide",
    "erf",
    "exp",
    "log",
    "pow",
    "sqrt",
    "tanh",
    "half_gelu",
    "half_gelu_gradient",
)
_FUNCTION_OPS, _ROUNDED_OPS = 16, 3


@dataclass(frozen=True)
class Operand:
    """A matmul operand, indexed by (batch, outer, inner). Inner is K, and outer is M or N."""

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
        """Return a symbolic batch, outer and inner index."""
        sizes = {"batch": math.prod(self.batch_shape), "outer": self.outer, "inner": self.inner}
        batch, outer, inner = (Index.symbol(name, size) for name, size in sizes.items())
        return batch, outer, inner

    @functools.cached_property
    def inner_contiguous(self) -> bool:
        """Whether K is the contiguous axis of the largest tensor that the operand loads."""
        batch, outer, inner = self.symbols()
        if contiguous(self.body, [self.element(batch, outer, inner)], inner):
            return True
        if self.body.variables:
            return Operand(
                hint(self.body), self.value, hint(self.batch_shape), self.left
            ).inner_contiguous
        # An im2col view or packed weights have no constant stride, so sample a few positions.
        hits = [0, 0]
        for fraction in (0.31, 0.47, 0.59, 0.73, 0.83):
            i, j = int(fraction * (self.outer - 1)), int(fraction * (self.inner - 1))
            for axis, moved in enumerate(((min(i + 1, self.outer - 1), j), (i, j + 1))):
                here, there = (self._address(Index(a), Index(b)) for a, b in ((i, j), moved))
                hits[axis] += moved != (i, j) and 0 <= (there - here).constant <= 2
        return self.inner > 1 and hits[1] > hits[0]

    @functools.cached_property
    def loads_as_vec4(self) -> bool:
        """Whether four consecutive elements along the contiguous axis are one aligned load."""
        outer, inner = Index.symbol("outer", self.outer), Index.symbol("inner", self.inner)
        if self.inner_contiguous:
            flat = self._address(outer, Index.symbol("vec4", maximum(self.inner // 4, 1)) * 4)
        else:
            flat = self._address(Index.symbol("vec4", maximum(self.outer // 4, 1)) * 4, inner)
        return not (flat % 4).terms

    @functools.cached_property
    def matrix(self) -> Matrix:
        """The operand as a matrix whose rows run along its contiguous axis."""
        first = self.body, self.body.values[self.value].dtype, math.prod(self.batch_shape)
        if self.inner_contiguous:
            return Matrix(*first, self.outer, self.inner, self.element)
        return Matrix(*first, self.inner, self.outer, lambda b, i, j: self.element(b, j, i))

    def _address(self, outer: Index, inner: Index) -> Index:
        reads = leaves(self.body, [self.element(Index(), outer, inner)])
        return max(reads, key=lambda x: hint(self.body.values[x[0]].size), default=(0, Index()))[1]


@dataclass(frozen=True)
class Matmul:
    """`batch` independent products of an M by K matrix and a K by N matrix."""

    body: Graph
    a: Operand
    b: Operand
    result: int
    dtype: DType
    batch: int
    m: int
    n: int
    k: int

    @staticmethod
    def of(body: Graph, *, with_reductions: bool = False) -> Matmul | None:
        """Return the body's matmul, if it has one. It must be alone unless `with_reductions`."""
        found = [c for c in body.commands if isinstance(c.op.lowering, Contraction)]
        if not found or (len(anchors(body)) > 1 and not with_reductions):
            return None
        result = found[0].result
        (*batch, m, n), dtype = body.values[result]
        a = Operand(body, found[0].operands[0], tuple(batch), left=True)
        b = Operand(body, found[0].operands[1], tuple(batch), left=False)
        return Matmul(body, a, b, result, dtype, math.prod(batch), m, n, a.inner)

    @functools.cached_property
    def example(self) -> Matmul:
        """The matmul at the example sizes, for cost models."""
        found = Matmul.of(hint(self.body), with_reductions=True) if self.body.variables else self
        assert found is not None
        return found

    @property
    def is_static(self) -> bool:
        return is_static((self.batch, self.m, self.n, self.k))

    def k_steps(self, depth: int, splits: int) -> tuple[int, int]:
        """Return the steps of `depth` along K that each workgroup of split-K takes, and the splits.

        The partial sums take memory, so their number does not grow with a dynamic K.
        """
        steps = ceil_div(self.k, depth * splits)
        return steps, ceil_div(self.k, depth * steps) if is_static(self.k) else splits

    @functools.cached_property
    def epilogue_ops(self) -> int:
        """About how many instructions the epilogue takes for each result."""
        later, count = {self.result}, 0
        for command in self.body.commands:
            if not later.isdisjoint(command.operands):
                later.add(command.result)
                if command.op.is_elementwise:
                    count += _FUNCTION_OPS if command.op.name in _FUNCTIONS else _ROUNDED_OPS
        return count

    def as_reduction(self, *, contiguous_rows: bool) -> ReduceProblem:
        """Express the matmul as a reduction over K, with one row for each result."""

        def term(fused: Fused, row: Index, inner: Index) -> Scalar:
            batch, i, j = unflatten(row, (self.batch, self.m, self.n))
            a, b = self.a.element(batch, i, inner), self.b.element(batch, j, inner)
            return fused.at(*a) * fused.at(*b)

        reduction = Accumulation(self.result, operator.add, 0, term)
        return ReduceProblem(
            self.body, self.batch * self.m * self.n, self.k, [[reduction]], contiguous_rows
        )
