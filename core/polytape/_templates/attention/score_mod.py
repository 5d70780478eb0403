"""A score modification, as in FlexAttention: the steps between the dot products and the softmax.

where(keep, scores + bias, -1e9)    ->    ("add", 0, 1.0, "float16"), ("fill", 1, -1e9, "float16")
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from polytape._base.dtypes import bool_, finfo, named
from polytape._kernel.scalar import Scalar, isnan, maximum, where
from polytape._templates.tiles.matrix import Matrix

MAX_MASKS = 4
KINDS = ("scale", "add", "fill", "clamp")


class ScoreStep(NamedTuple):
    """One step. In an op's attributes it is a plain tuple.

    Attributes:
        kind: `scale` multiplies by `number`, and `add` adds `number` times a mask. `fill` gives
            `number` where a bool mask is false, and `clamp` gives at least `number`.
        mask: Which of the masks it reads, if it reads one.
        dtype: What a product or a sum is rounded to. A huge mask absorbs the scores in that.
    """

    kind: str
    mask: int
    number: float
    dtype: str


@dataclass(frozen=True)
class ScoreMod:
    """The steps of an attention that has the meaning of a plain softmax, which hides no key.

    A row of scores is *invalid* if it has a NaN or +inf, or only -inf. Its weights are NaN, or 0
    with `zeroes_nan`.

    Attributes:
        later_masks: The masks after the first, which is the problem's.
    """

    steps: Sequence[ScoreStep]
    later_masks: Sequence[Matrix]
    zeroes_nan: bool

    def apply(self, score: Scalar, masks: Sequence[Scalar]) -> Scalar:
        """Emit the steps. A bool mask may be given as a float, which is 0 where it is true."""
        for kind, position, number, dtype in self.steps:
            if kind == "scale":
                score = (score * number).astype(named(dtype))
            elif kind == "add":
                score = (score + masks[position] * number).astype(named(dtype))
            elif kind == "fill":
                mask = masks[position]
                score = where(mask if mask.dtype == bool_ else mask == 0, score, number)
            else:
                score = maximum(score, number)
        if self.steps and self.steps[-1].kind == "scale":
            # If a compiler fused the product with the subtraction of the row's maximum, a huge
            # score would differ from itself. This select is in between, and keeps the row invalid.
            score = where(isnan(score), math.inf, score)
        return score

    def finite(self, score: Scalar) -> Scalar:
        """Return a finite stand-in for a score, so that a kernel does not take its key as hidden.

        Finite scores shrink by one ULP. Only an invalid row then has the largest or the lowest
        float as its maximum.
        """
        largest, shrunk = _largest(score), score * (1 - float(finfo(score.dtype).epsneg))
        return where(isnan(score) | (score == math.inf), largest, maximum(shrunk, -largest))

    def normalizer(self, total: Scalar, finite_max: Scalar | None) -> Scalar:
        is_invalid = total == 0 if finite_max is None else abs(finite_max) == _largest(total)
        return where(is_invalid, 0 if self.zeroes_nan else math.nan, 1 / total)


def _largest(like: Scalar) -> float:
    return float(finfo(like.dtype).max)
