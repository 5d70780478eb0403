"""The description of an attention problem, which the attention templates share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from polytape._base.dtypes import DType, Shape, bool_, widened
from polytape._base.symbolic.bounds import ceiling
from polytape._kernel import control as k
from polytape._kernel.functions import exp
from polytape._kernel.index import Index, flatten
from polytape._kernel.scalar import Scalar, scalar, where
from polytape._tape.graph import Graph
from polytape._templates.attention.score_mod import ScoreMod
from polytape._templates.candidate import ceil_power_of_two
from polytape._templates.dependence import dependence
from polytape._templates.fused import Fused
from polytape._templates.tiles.matrix import Matrix

# Emits one element, given its head, its row and its column.
Read = Callable[[Fused, Index, Index, Index], Scalar]


def safe_max_weight(keys: int) -> float:
    """Return a weight, before normalization, for the highest score among so many keys.

    A row's weights then add up to at most 1, so a weighted sum of finite values cannot overflow.
    It is a power of two, and so adds no rounding error.
    """
    return 1 / ceil_power_of_two(ceiling(keys))


class MaskAxes(NamedTuple):
    """The axes of the scores along which a mask varies, and whether it loads one for each score."""

    used: frozenset[int]
    is_dense: bool


@dataclass(frozen=True)
class Attention:
    """Independent problems, one for each head, with `queries` by `keys` scores.

    Attributes:
        batch_shape: The axes that the heads are numbered along.
        result: Where the result is stored or, for a gradient, read.
        mask: A bool that is true where a key takes part, or a float that is added to the score.
        weigh: Gives the dropout factor of a weight after the softmax, if there is dropout.
        causal: Whether the keys after a query's own position are masked too.
        span: If the heads are the splits of split-KV, the keys of each and the number of splits.
        score_mod: If given, it decides what the masks mean, and no key is hidden.
        max_weight: The weight of a row's highest score, if the sums are stored unnormalized.
    """

    body: Graph
    batch_shape: Shape
    q: Matrix
    k: Matrix
    v: Matrix
    result: Matrix
    mask: Matrix | None
    scale: float
    weigh: Read | None
    causal: bool
    span: tuple[int, int] | None = None
    score_mod: ScoreMod | None = None
    max_weight: float | None = None

    @property
    def heads(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def queries(self) -> int:
        return self.q.rows

    @property
    def keys(self) -> int:
        return self.k.rows if self.span is None else self.span[0]

    @property
    def depth(self) -> int:
        """The number of features of a query and of a key."""
        return self.q.columns

    @property
    def width(self) -> int:
        """The number of features of a value."""
        return self.v.columns

    @property
    def dtype(self) -> DType:
        """The dtype that scores and sums are computed in."""
        return widened(self.body.values[self.body.outputs[0]].dtype)

    @property
    def has_bias(self) -> bool:
        return self.mask is not None and self.mask.dtype != bool_

    @property
    def masks(self) -> list[Matrix]:
        later = self.score_mod.later_masks if self.score_mod else ()
        return [] if self.mask is None else [self.mask, *later]

    @property
    def modifies_scores(self) -> bool:
        return self.score_mod is not None and bool(self.score_mod.steps)

    @property
    def stages_mask(self) -> bool:
        """Whether a kernel that has room should copy the mask's blocks to workgroup memory."""
        fits_tile = self.mask is not None and self.mask.dtype in (bool_, self.q.dtype)
        return fits_tile and self.mask_axes.is_dense

    @functools.cached_property
    def mask_axes(self) -> MaskAxes:
        mask, rank = self.mask, len(self.batch_shape)
        if mask is None:
            return MaskAxes(frozenset(), False)
        used, loads = dependence(
            self.body,
            (*self.batch_shape, mask.rows, mask.columns),
            lambda index: mask.element(flatten(index[:rank], self.batch_shape), *index[rank:]),
        )
        return MaskAxes(used, any(axes >= {rank, rank + 1} for axes in loads))

    def query(self, fused: Fused, head: Index, query: Index, column: Index) -> Scalar:
        return self.q.read(fused, head, query, column)

    def key(self, fused: Fused, head: Index, key: Index, column: Index) -> Scalar:
        return self.k.read(fused, head, self._row(head, key), column)

    def value(self, fused: Fused, head: Index, key: Index, column: Index) -> Scalar:
        return self.v.read(fused, head, self._row(head, key), column)

    def prefetch(
        self, fused: Fused, matrix: Matrix, head: Index, keys: list[Index], columns: list[Index]
    ) -> None:
        """Issue the loads for rows of `k` or `v`."""
        rows = [self._row(head, key) for key in keys]
        fused.prefetch(matrix.element(head, row, column) for row in rows for column in columns)

    def masked(self, score: Scalar, masks: Sequence[Scalar]) -> Scalar:
        """Apply an element of each mask, or of the bias that stands for a bool one."""
        if self.score_mod is not None:
            return self.score_mod.apply(score, masks)
        if not masks:
            return score
        (mask,) = masks
        if mask.dtype == bool_:
            return where(mask, score, -math.inf)
        return where(mask == -math.inf, mask, score + mask if self.has_bias else score)

    def adjust(self, fused: Fused, head: Index, query: Index, key: Index, dot: Scalar) -> Scalar:
        """Turn the dot product of a query and a key into a score, or -inf if the key is hidden."""
        score, key = dot * self.scale, self._position(head, key)
        masks = [mask.read(fused, head, query, key.clamp(self.k.rows)) for mask in self.masks]
        score = self.masked(score, masks)
        if self.score_mod is not None:
            score = self.score_mod.finite(score)
        if self.causal:
            score = where(scalar(key) <= scalar(query), score, -math.inf)
        return k.masked(k.is_below(key, self.k.rows), score, -math.inf)

    def weight(self, exponent: Scalar) -> Scalar:
        """Return a key's weight before normalization, given its score less the row's maximum."""
        return exp(exponent) * (self.max_weight or safe_max_weight(self.k.rows))

    def normalizer(self, total: Scalar, row_max: Scalar | None = None) -> Scalar:
        """Return the factor for a row's sums. Give its maximum if the scores are from `adjust`."""
        if self.score_mod is not None:
            return self.score_mod.normalizer(total, row_max)
        return where(total == 0, 0, 1 / total)

    def split_keys(self, span: int, splits: int) -> Attention:
        """Give each of `splits` equal groups of heads its own `span` consecutive keys."""
        return replace(self, span=(span, splits))

    def _row(self, head: Index, key: Index) -> Index:
        """Return a key's row of `k` and `v`, or the last one if it is past the end."""
        return self._position(head, key).clamp(self.k.rows)

    def _position(self, head: Index, key: Index) -> Index:
        if self.span is None:
            return key
        return head // (self.heads // self.span[1]) * self.span[0] + key
