"""The `Op` record, and the kinds of lowering that tell the compiler how to implement an op."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polytape._base.dtypes import MAX_RANK, DType, Spec
from polytape._base.errors import DTypeError, PluginError, ShapeError

Attrs = Mapping[str, Any]


@dataclass(frozen=True)
class Elementwise:
    """Lowers an op to a scalar expression over its broadcast operands.

    Attributes:
        expression: `expression(*scalars, **attrs)` returns one element of the result.
        inline: Always recompute the result inside its consumers instead of storing it.
            Dequantization uses this.
        stored: Always store the result, because the op exists to fix a memory layout.
    """

    expression: Callable[..., Any]
    inline: bool = False
    stored: bool = False


@dataclass(frozen=True)
class IndexMap:
    """Lowers a view: an op whose result only rearranges the elements of its operand.

    Attributes:
        source: `source(index, operand_shape, **attrs)` maps an index of the result to an index of
            the operand. None means a reshape, which keeps the row-major order.
    """

    source: Callable[..., Sequence[Any]] | None


@dataclass(frozen=True)
class Position:
    """Lowers an op without operands, such as an iota, whose elements depend only on their index.

    Attributes:
        element: `element(flat, **attrs)` returns the element at the row-major index `flat`.
    """

    element: Callable[..., Any]


@dataclass(frozen=True)
class Table:
    """Lowers an op without operands to a constant, which its reference computes for each size."""


@dataclass(frozen=True)
class Gather:
    """Lowers a gather: the slices of a table at run-time indices, along the attribute `axis`.

    The operands are the table and the int32 indices, which are clamped to the axis.

    Attributes:
        chunked: `chunked(table, indices, axis, rows)` computes the same result with kernels that
            each read at most `rows` slices, for a table that is too large to bind at once.
    """

    chunked: Callable[..., Any]


@dataclass(frozen=True)
class Reduction:
    """Lowers a reduction over the axes in the attribute `axes`.

    Attributes:
        combine: `combine(a, b)` is the associative operator, on kernel scalars.
        identity: `identity(dtype)` returns the operator's identity element.
    """

    combine: Callable[[Any, Any], Any]
    identity: Callable[[DType], Any]


@dataclass(frozen=True)
class Contraction:
    """Lowers a matmul over the last two axes. The leading axes broadcast."""


@dataclass(frozen=True)
class Decomposition:
    """Lowers an op by expressing it with other ops.

    Attributes:
        function: `function(*tensors, **attrs)` computes the result.
        in_place: An alternative to `function` for a result that overwrites the first operand. It
            returns None if it does not apply.
        offered: Keep the op whole on a device for which a plugin offers kernels for it.
        candidates: For an `offered` op, its own kernels, as in `Template`. There may be none.
    """

    function: Callable[..., Any]
    in_place: Callable[..., Any] | None = None
    offered: bool = False
    candidates: Callable[..., Iterable[Any]] | None = None


@dataclass(frozen=True)
class Template:
    """Lowers an op to kernels of its own.

    Attributes:
        candidates: `candidates(body, limits)` returns the candidate kernels for a fusion group that
            ends in this op.
        reads: About how many times the kernels read each element of each operand, or a function
            that computes this from the operands' specs. The last number also applies to all later
            operands. If it is given, views and cheap elementwise producers are fused in as a
            prologue. If it is empty, the operands are the group's inputs.
        in_place: The result's buffer already holds the first operand, and the kernels write only
            the elements that change.
        rewrite: `rewrite(limits, *tensors, **attrs)` computes the result with other ops that suit
            the device better, or returns None.
        native: `native(body, loader)` returns further candidates in the device's own language.
    """

    candidates: Callable[..., Iterable[Any]]
    reads: tuple[int, ...] | Callable[..., tuple[int, ...]] = ()
    in_place: bool = False
    rewrite: Callable[..., Any] | None = None
    native: Callable[..., Iterable[Any]] | None = None


@dataclass(frozen=True)
class ControlFlow:
    """Lowers a loop or a branch. Its regions get plans of their own, which the runtime repeats."""


Lowering = (
    Elementwise
    | IndexMap
    | Position
    | Table
    | Gather
    | Reduction
    | Contraction
    | Decomposition
    | Template
    | ControlFlow
)


@dataclass(frozen=True)
class Sample:
    """One test case of an op, which the conformance suite runs on every backend.

    Attributes:
        name: The name of the case in test reports.
        operands: The operands, as NumPy arrays.
        attrs: The op's attributes.
        terms: The number of terms in the longest sum behind an element of the result, which widens
            the tolerance. With 0, each element must be accurate relative to its own size.
        smooth: Finite differences are valid at these operands, so the gradient is checked too.
        scale: The magnitude of the terms, for when the result's largest element would overstate or
            understate it.
        exact: The op rounds nothing, so the result must match the reference exactly.
    """

    name: str
    operands: tuple[np.ndarray, ...]
    attrs: Attrs = field(default_factory=dict)
    terms: int = 0
    smooth: bool = False
    scale: float | np.ndarray | None = None
    exact: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.operands, tuple):
            raise PluginError(f"the operands of the sample {self.name!r} must be a tuple of arrays")


# The name is quoted because the first use of `np.random` imports it, which is slow.
Samples = Callable[["np.random.Generator", DType], Iterable[Sample]]


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """The complete definition of an op.

    Attributes:
        name: The name under which tapes store the op.
        rule: Shape inference. `rule(*specs, **attrs)` returns the result's spec, or a list of
            specs, and raises for any operands or attributes that the op does not support.
        reference: The NumPy implementation, which defines the correct result.
        lowering: How the compiler implements the op. With None, the reference runs on the host.
        samples: `samples(rng, dtype)` yields the op's conformance cases.
        kinds: The kinds of dtype that `samples` is called for, as NumPy's letters (`"buifc"`).
        effects: The op has side effects, so it is never removed or reordered.
        gradient_rule: The VJP (vector-Jacobian product).
        in_place: The reference receives copies of the operands, which it may overwrite.
    """

    name: str
    rule: Callable[..., Spec | list[Spec]]
    reference: Callable[..., Any]
    lowering: Lowering | None
    samples: Samples | None = None
    kinds: str = "f"
    effects: bool = False
    gradient_rule: Callable[..., Any] | None = None
    in_place: bool = False

    def __post_init__(self) -> None:
        # Kernels are named after their ops.
        if not (self.name.isascii() and self.name.isidentifier()):
            raise PluginError(f"an op's name must be an ASCII identifier, not {self.name!r}")

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def differentiable(self) -> bool:
        """Whether the op has a VJP, or inherits one from its decomposition."""
        return self.gradient_rule is not None or isinstance(self.lowering, Decomposition)

    @property
    def is_elementwise(self) -> bool:
        """Whether the op is lowered to a scalar expression."""
        return isinstance(self.lowering, Elementwise)

    @property
    def is_inline(self) -> bool:
        """Whether the op is always recomputed inside its consumers instead of being stored."""
        return isinstance(self.lowering, Elementwise) and self.lowering.inline

    @property
    def has_kernels(self) -> bool:
        """Whether the op has candidate kernels of its own, instead of being fused into others."""
        offered = isinstance(self.lowering, Decomposition) and self.lowering.offered
        return offered or isinstance(self.lowering, Reduction | Contraction | Template)

    def infer(self, operands: Sequence[Spec], attrs: Attrs) -> list[Spec]:
        """Return the specs of the results. An error's message is prefixed with the op's name."""
        try:
            specs = self.rule(*operands, **attrs)
            specs = [specs] if isinstance(specs, Spec) else specs
            if any(len(spec.shape) > MAX_RANK for spec in specs):
                raise ShapeError(f"a tensor has at most {MAX_RANK} axes")
        except (ShapeError, DTypeError) as error:
            raise type(error)(f"{self.name}: {error}") from None
        return specs
