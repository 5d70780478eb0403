"""Sums of products over named axes, each brought down to matrix products."""

from __future__ import annotations

import math
import operator
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polytape._base.dtypes import kind
from polytape._base.errors import ArgumentError, ShapeError
from polytape._ops.arguments import as_axes, as_axis, as_integer
from polytape._ops.casts import widened
from polytape._ops.overflow import without_overflow
from polytape._ops.shapes import broadcast_to, moveaxis, permute_dims
from polytape._tensor.autocast import casts_to_half
from polytape._tensor.dispatch import promoted, together
from polytape._tensor.narrowing import stored_as
from polytape._tensor.tensor import ArrayLike, Tensor

MAX_OPERANDS = 64  # The search for the best pair grows with the cube of their number.
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor, and a label for each of its axes."""

    x: Tensor
    labels: list[Any]

    def grouped(self, *groups: Sequence[Hashable]) -> Tensor:
        """The tensor with an axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        moved = permute_dims(self.x, [axis for group in axes for axis in group])
        return moved.reshape([math.prod(self.x.shape[axis] for axis in group) for group in axes])

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.x.shape, strict=True))

    def only(self, needed: set[Hashable]) -> _Term:
        """Summed over the other labels."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        x = self.x
        if axes and kind(x.dtype) in "ui":
            x = stored_as(x.sum(axes), x.dtype)
        elif axes:
            x = x.sum(axes, dtype=x.dtype)
        return _Term(x, [label for label in self.labels if label in needed])


def _contract(a: _Term, b: _Term, kept: set[Hashable]) -> _Term:
    a, b = a.only(kept | {*b.labels}), b.only(kept | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label in b.labels and label not in kept]
    left = [label for label in a.labels if label not in b.labels]
    right = [label for label in b.labels if label not in a.labels]
    x, y = a.grouped(batch, left, inner), b.grouped(batch, inner, right)
    labels, sizes = [*batch, *left, *right], a.sizes | b.sizes
    product = x @ y if inner else without_overflow("a product of tensors", 1, operator.mul, x, y)
    return _Term(product.reshape([sizes[label] for label in labels]), labels)


def _labels(text: str, rank: int, what: str) -> list[Any]:
    """Letters, and for an ellipsis the numbers from the last of its axes backwards."""
    if (match := _TERM.fullmatch(text)) is None:
        raise ArgumentError(f"einsum: {text!r} is not letters with at most one '...'")
    front, dots, back = match.groups()
    spare = rank - len(front) - len(back)
    if spare < 0 or (spare and not dots):
        raise ShapeError(f"einsum: {text!r} does not name the axes of {what}")
    return [*front, *range(-spare, 0), *back]


def _diagonals(term: _Term) -> _Term:
    while repeated := [label for label, count in Counter(term.labels).items() if count > 1]:
        axes = [axis for axis, label in enumerate(term.labels) if label == repeated[0]][:2]
        x = moveaxis(term.x, axes, (-2, -1))
        *rest, size, other = x.shape
        if size != other:
            raise ShapeError(f"einsum: {repeated[0]!r} is both {size} and {other} in one operand")
        labels = [label for axis, label in enumerate(term.labels) if axis not in axes]
        term = _Term(x.reshape(*rest, size * size)[..., :: size + 1], [*labels, repeated[0]])
    return term


@casts_to_half
def einsum(subscripts: str, /, *operands: ArrayLike) -> Tensor:
    """The sum of products that the subscripts describe, as in `"bij,jk->bik"`.

    Operands are multiplied in pairs, the pair with the smallest result first.
    """
    if not isinstance(subscripts, str):
        raise ArgumentError(f"einsum: the subscripts are a string, not {type(subscripts).__name__}")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(inputs.split(",")) != len(operands):
        raise ArgumentError(f"einsum: {subscripts!r} does not name {len(operands)} operands")
    if len(operands) > MAX_OPERANDS:
        raise ArgumentError(f"einsum takes at most {MAX_OPERANDS} operands, not {len(operands)}")
    tensors = together(*promoted(*operands))
    # One product of halves accumulates in float32 by itself, and a chain must not round between.
    chain = map(widened, tensors) if len(tensors) > 2 else tensors
    pairs = zip(chain, inputs.split(","), strict=True)
    terms = [_Term(x, _labels(text, x.ndim, str(x.shape))) for x, text in pairs]
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        output = "..." + "".join(sorted(x for x in counts if isinstance(x, str) and counts[x] == 1))
    dotted = sum(isinstance(label, int) for label in counts) * ("..." in output)
    wanted = _labels(output, len(output.replace("...", "")) + dotted, "the result")
    if len({*wanted}) < len(wanted) or not counts.keys() >= {*wanted}:
        raise ArgumentError(f"einsum: the result {output!r} repeats a letter or has a new one")
    terms, sizes = [_diagonals(term) for term in terms], dict[Hashable, int]()
    for label, size in (pair for term in terms for pair in term.sizes.items()):
        if size != 1 and sizes.setdefault(label, size) != size:
            name = repr(label) if isinstance(label, str) else "an axis of '...'"
            raise ShapeError(f"einsum: {name} is both {sizes[label]} and {size}")
    terms = [_Term(broadcast_to(x, [sizes.get(n, 1) for n in names]), names) for x, names in terms]

    def kept(pair: tuple[int, int]) -> set[Hashable]:
        """Those of the pair's labels that another term or the result has."""
        own = [*terms[pair[0]].labels, *terms[pair[1]].labels]
        return {label for label in own if counts[label] > own.count(label)}

    def size_of(pair: tuple[int, int]) -> int:
        return math.prod(sizes.get(label, 1) for label in kept(pair))

    while len(terms) > 1:
        counts = Counter([*wanted, *(label for term in terms for label in term.labels)])
        i, j = pair = min(((i, j) for j in range(len(terms)) for i in range(j)), key=size_of)
        terms[i] = _contract(terms[i], terms[j], kept(pair))
        del terms[j]
    return terms[0].only({*wanted}).grouped(*([label] for label in wanted)).astype(tensors[0].dtype)


@casts_to_half
def tensordot(x1: ArrayLike, x2: ArrayLike, /, *, axes: Any = 2) -> Tensor:
    """The sum of products over the last `axes` of `x1` and the first of `x2`, or over two lists."""
    a, b = together(*promoted(x1, x2))
    if not (isinstance(axes, Sequence) or np.ndim(axes)):
        count = as_integer(axes, "tensordot: axes", 0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"tensordot: axes is a number or two lists, not {axes!r}")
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
    """The dot products along an axis, with `x1` conjugated. The other axes broadcast."""
    a, b = (moveaxis(x, as_axis(axis, x.shape, "vecdot"), -1) for x in together(*promoted(x1, x2)))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot: the vectors have {a.shape[-1]} and {b.shape[-1]} elements")
    return (a.conj()[..., None, :] @ b[..., None]).squeeze((-2, -1))
