"""The record that says everything about an op, and the kinds of lowering."""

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
    """`expression(*scalars, **attrs)` gives one element; the operands broadcast.

    An `inline` op unpacks something: each reader computes it anew, rather than have it stored.
    A `stored` one is there to lay its result out in memory, so no reader does.
    """

    expression: Callable[..., Any]
    inline: bool = False
    stored: bool = False


@dataclass(frozen=True)
class IndexMap:
    """`source(index, operand_shape, **attrs)` says which element of the operand a result shows.

    With no `source`, the elements keep their order and only the shape changes.
    """

    source: Callable[..., Sequence[Any]] | None


@dataclass(frozen=True)
class Position:
    """`element(flat, **attrs)` gives each element from its position in row-major order alone."""

    element: Callable[..., Any]


@dataclass(frozen=True)
class Gather:
    """Of the operands (table, indices), the table's slices along the attribute `axis`.

    Indices are int32, and are clamped. `in_pieces(table, indices, axis, rows)` does the same
    with kernels that each reach only so many slices.
    """

    in_pieces: Callable[..., Any]


@dataclass(frozen=True)
class Reduction:
    """`combine(a, b)` folds the axes in the attribute `axes`, starting from `identity(dtype)`."""

    combine: Callable[[Any, Any], Any]
    identity: Callable[[DType], Any]


@dataclass(frozen=True)
class Contraction:
    """A matrix product over the last two axes; the others broadcast."""


@dataclass(frozen=True)
class Decomposition:
    """`function(*tensors, **attrs)` computes the op with other ops.

    `in_place`, if it does not give None, does so for a result that updates the first operand. An
    op that is `offered` stays whole on a device for which a plugin has candidates for it.
    """

    function: Callable[..., Any]
    in_place: Callable[..., Any] | None = None
    offered: bool = False


@dataclass(frozen=True)
class Template:
    """`candidates(body, limits)` gives the op's own kernels, for a tape that ends in its command.

    With no `reads`, the operands are that tape's inputs. Otherwise views and cheap maps are fused
    in, and `reads` says about how often an element of each operand is needed; the last number
    serves for the rest. It can be a function of the operands' specs. Kernels that `patch` find
    the first operand in the result's place, and write only what differs. `rewrite(limits,
    *tensors, **attrs)` may give the result by other ops that suit the device better. `native(body,
    target)` gives more candidates, in the device's own language.
    """

    candidates: Callable[..., Iterable[Any]]
    reads: tuple[int, ...] | Callable[..., tuple[int, ...]] = ()
    patch: bool = False
    rewrite: Callable[..., Any] | None = None
    native: Callable[..., Iterable[Any]] | None = None


Lowering = (
    Elementwise | IndexMap | Position | Gather | Reduction | Contraction | Decomposition | Template
)


@dataclass(frozen=True)
class Sample:
    """One call of an op for the conformance suite.

    `terms` is the length of the longest sum behind an element of the result, or 0 where every
    element must be accurate on its own. `scale` is the size of those terms, if the result's largest
    element would overstate or understate it. `smooth` says that finite differences are valid here,
    and `exact` that nothing is rounded.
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


# Quoted, since NumPy imports its random module at the first mention.
Samples = Callable[["np.random.Generator", DType], Iterable[Sample]]


@dataclass(eq=False, repr=False)
class Op:
    """An op: its rule, its NumPy reference, one lowering, its samples and its gradient.

    `rule(*specs, **attrs)` gives the result's spec, or a list of specs, and words the op's errors.
    An op with no lowering runs on the host. One with `effects` is never dropped or reordered.
    The reference of one that works `in_place` is lent copies of the operands, to overwrite.
    `kinds` holds NumPy's letters for the kinds of dtype that `samples` is asked for.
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
        """Whether it has a gradient rule, or inherits one from its decomposition."""
        return self.gradient_rule is not None or isinstance(self.lowering, Decomposition)

    @property
    def is_elementwise(self) -> bool:
        """Whether it is an expression over one element of each operand."""
        return isinstance(self.lowering, Elementwise)

    @property
    def is_inline(self) -> bool:
        """Whether each reader computes it anew, rather than have it stored."""
        return isinstance(self.lowering, Elementwise) and self.lowering.inline

    @property
    def has_kernels(self) -> bool:
        """Whether it brings a choice of kernels, and is not just code within another op's."""
        offered = isinstance(self.lowering, Decomposition) and self.lowering.offered
        return offered or isinstance(self.lowering, Reduction | Contraction | Template)

    def infer(self, operands: Sequence[Spec], attrs: Attrs) -> list[Spec]:
        """The specs of the results, or an error that begins with the op's name."""
        try:
            specs = self.rule(*operands, **attrs)
            specs = [specs] if isinstance(specs, Spec) else specs
            if any(len(spec.shape) > MAX_RANK for spec in specs):
                raise ShapeError(f"a tensor has at most {MAX_RANK} axes")
        except (ShapeError, DTypeError) as error:
            raise type(error)(f"{self.name}: {error}") from None
        return specs
