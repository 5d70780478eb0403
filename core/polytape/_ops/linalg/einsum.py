"""Tensor contractions (`einsum`, `tensordot`, `vecdot`), computed as batched matmuls."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polytape import op
from polytape._base.dtypes import kind
from polytape._base.errors import ArgumentError, ShapeError
from polytape._base.symbolic.sizes import hint
from polytape._ops.arguments import as_axes, as_axis, as_integer
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.overflow import with_overflow_check
from polytape._ops.shape.views import broadcast_to, moveaxis, permute_dims
from polytape._tensor.autocast import casts_to_half
from polytape._tensor.dispatch import as_tensors, promoted
from polytape._tensor.narrowing import checked_cast
from polytape._tensor.tensor import ArrayLike, Tensor

MAX_OPERANDS = 64  # The limit keeps the search for a contraction order fast.
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """An operand, with a label for each of its axes."""

    x: Tensor
    labels: list[Any]

    def grouped(self, *groups: Sequence[Hashable]) -> Tensor:
        """Return the tensor, permuted and reshaped to have one axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        moved = permute_dims(self.x, [axis for group in axes for axis in group])
        return moved.reshape([math.prod(self.x.shape[axis] for axis in group) for group in axes])

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.x.shape, strict=True))

    def reduce_to(self, needed: set[Hashable]) -> _Term:
        """Sum over every axis whose label is not in `needed`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        x = self.x
        if axes and kind(x.dtype) in "ui":
            x = checked_cast(x.sum(axes), x.dtype)
        elif axes:
            x = x.sum(axes, dtype=x.dtype)
        return _Term(x, [label for label in self.labels if label in needed])


def _contract(a: _Term, b: _Term, kept: set[Hashable]) -> _Term:
    """Contract two terms with one batched matmul, summing over the labels that are not `kept`."""
    a, b = a.reduce_to(kept | {*b.labels}), b.reduce_to(kept | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label in b.labels and label not in kept]
    left = [label for label in a.labels if label not in b.labels]
    right = [label for label in b.labels if label not in a.labels]
    x, y = a.grouped(batch, left, inner), b.grouped(batch, inner, right)
    labels, sizes = [*batch, *left, *right], a.sizes | b.sizes
    product = x @ y if inner else with_overflow_check("a tensor contraction", 1, operator.mul, x, y)
    return _Term(product.reshape([sizes[label] for label in labels]), labels)


def _labels(text: str, rank: int, what: str) -> list[Any]:
    """Parse one operand's subscripts. The axes of an ellipsis get the labels ..., -2, -1."""
    if (match := _TERM.fullmatch(text)) is None:
        raise ArgumentError(f"einsum: {text!r} must consist of letters and at most one '...'")
    front, dots, back = match.groups()
    spare = rank - len(front) - len(back)
    if spare < 0 or (spare and not dots):
        raise ShapeError(f"einsum: {text!r} does not name the axes of {what}")
    return [*front, *range(-spare, 0), *back]


def _diagonals(term: _Term) -> _Term:
    """Take the diagonal for each label that is repeated within one operand."""
    while len(set(term.labels)) < len(term.labels):
        repeated = next(label for label in term.labels if term.labels.count(label) > 1)
        axes = [axis for axis, label in enumerate(term.labels) if label == repeated][:2]
        x = moveaxis(term.x, axes, (-2, -1))
        *rest, size, other = x.shape
        if size != other:
            raise ShapeError(f"einsum: {repeated!r} is both {size} and {other} in one operand")
        labels = [label for axis, label in enumerate(term.labels) if axis not in axes]
        term = _Term(x.reshape(*rest, size * size)[..., :: size + 1], [*labels, repeated])
    return term


def _output_labels(output: str | None, terms: Sequence[_Term]) -> list[Any]:
    """Parse the output's subscripts. Without any, keep the letters that occur once, sorted."""
    counts = Counter(label for term in terms for label in term.labels)
    if output is None:
        output = "..." + "".join(sorted(x for x in counts if isinstance(x, str) and counts[x] == 1))
    rank = len(output.replace("...", ""))
    if "..." in output:
        rank += sum(isinstance(label, int) for label in counts)
    labels = _labels(output, rank, "the result")
    if len(set(labels)) < len(labels) or any(label not in counts for label in labels):
        raise ArgumentError(f"einsum: the result {output!r} repeats a letter or has a new one")
    return labels


def _broadcast(terms: Sequence[_Term]) -> list[_Term]:
    """Broadcast the axes of size 1, so that each label has the same size in every term."""
    sizes: dict[Hashable, int] = {}
    for term in terms:
        for label, size in term.sizes.items():
            try:
                (sizes[label],) = op.broadcast_shapes((sizes.get(label, 1),), (size,))
            except ShapeError:
                name = repr(label) if isinstance(label, str) else "an axis of '...'"
                raise ShapeError(f"einsum: {name} is both {sizes[label]} and {size}") from None
    return [
        _Term(broadcast_to(x, [sizes.get(label, 1) for label in labels]), labels)
        for x, labels in terms
    ]


@functools.lru_cache(maxsize=256)
def _contraction_path(
    operands: tuple[tuple[tuple[Hashable, int], ...], ...], output: tuple[Hashable, ...]
) -> Sequence[Sequence[int]]:
    """Return a cheap contraction order, given the (label, size) pairs of each operand.

    Each step removes the terms at its positions from the list, and appends their contraction.
    """
    # Imported here because only three operands or more need it.
    import opt_einsum  # type: ignore[import-untyped]

    sizes = dict(pair for operand in operands for pair in operand)
    symbols = {label: opt_einsum.get_symbol(i) for i, label in enumerate(sizes)}
    return opt_einsum.paths.auto(
        [frozenset(symbols[label] for label, _ in operand) for operand in operands],
        frozenset(symbols[label] for label in output),
        {symbols[label]: size for label, size in sizes.items()},
    )


def _contract_all(terms: list[_Term], output: Sequence[Hashable]) -> _Term:
    path: Sequence[Sequence[int]] = [range(len(terms))]
    if len(terms) > 2:
        path = _contraction_path(hint(tuple(tuple(t.sizes.items()) for t in terms)), tuple(output))
    for step in path:
        result, *pending = (terms[i] for i in step)
        terms = [term for i, term in enumerate(terms) if i not in step]
        while pending:
            other = pending.pop()
            kept = {*output, *(label for term in terms + pending for label in term.labels)}
            result = _contract(result, other, kept)
        terms.append(result)
    return terms[0].reduce_to(set(output))


@casts_to_half
def einsum(subscripts: str, /, *operands: ArrayLike) -> Tensor:
    """Evaluate an Einstein summation, with NumPy's subscripts.

    The operands are contracted in pairs, by matmuls, in an order that `opt_einsum` chooses.

    Args:
        subscripts: A letter for each axis of each operand, and optionally `->` and the letters of
            the result. `...` stands for axes that broadcast.
        *operands: Up to 64 tensors.

    Example:
        >>> pt.einsum("bij,jk->bik", pt.ones((2, 3, 4)), pt.ones((4, 5))).shape
        (2, 3, 5)
    """
    if not isinstance(subscripts, str):
        raise ArgumentError(
            f"einsum: the subscripts must be a string, not {type(subscripts).__name__}"
        )
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(inputs.split(",")) != len(operands):
        raise ArgumentError(f"einsum: {subscripts!r} does not name {len(operands)} operands")
    if len(operands) > MAX_OPERANDS:
        raise ArgumentError(f"einsum takes at most {MAX_OPERANDS} operands, not {len(operands)}")
    tensors = as_tensors(*promoted(*operands))
    dtype = tensors[0].dtype
    if len(tensors) > 2:
        # One fp16 or bf16 matmul accumulates in float32 anyway, but a sequence of them would round
        # its intermediate results.
        tensors = [upcast_half(x) for x in tensors]
    pairs = zip(tensors, inputs.split(","), strict=True)
    terms = [_Term(x, _labels(text, x.ndim, str(x.shape))) for x, text in pairs]
    labels = _output_labels(output if arrow else None, terms)
    result = _contract_all(_broadcast([_diagonals(term) for term in terms]), labels)
    return result.grouped(*([label] for label in labels)).astype(dtype)


@casts_to_half
def tensordot(x1: ArrayLike, x2: ArrayLike, /, *, axes: Any = 2) -> Tensor:
    """Contract two tensors over the given pairs of axes.

    Args:
        x1: The first operand, whose remaining axes come first in the result.
        x2: The second operand.
        axes: A number `n`, which pairs the last `n` axes of `x1` with the first `n` of `x2`, or two
            sequences of axes, one for each operand.
    """
    a, b = as_tensors(*promoted(x1, x2))
    if not (isinstance(axes, Sequence) or np.ndim(axes)):
        count = as_integer(axes, "tensordot: axes", 0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"tensordot: axes must be a number or two lists, not {axes!r}")
    first, second = as_axes(axes[0], a.shape, "tensordot"), as_axes(axes[1], b.shape, "tensordot")
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ShapeError(
            f"tensordot: the axes {first} of {a.shape} and {second} of {b.shape} differ"
        )
    shared = dict(zip(second, first, strict=True))
    left = _Term(a, list(range(a.ndim)))
    right = _Term(b, [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)])
    return _contract(left, right, {*left.labels} ^ {*right.labels}).x


@casts_to_half
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """Return the dot products along `axis`, with `x1` conjugated. The other axes broadcast."""
    a, b = (
        moveaxis(x, as_axis(axis, x.shape, "vecdot"), -1) for x in as_tensors(*promoted(x1, x2))
    )
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot: the vectors have {a.shape[-1]} and {b.shape[-1]} elements")
    return (a.conj()[..., None, :] @ b[..., None]).squeeze((-2, -1))
