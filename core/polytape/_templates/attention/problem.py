"""The description of an attention problem, which the attention templates share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from polytape._base.dtypes import DType, widened
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant
from polytape._tape.graph import Graph
from polytape._templates.fused import Fused

# Emits one element, given its head, its row and its column.
Read = Callable[[Fused, Index, Index, Index], Scalar]


@dataclass(frozen=True)
class Attention:
    """`heads` independent problems, each with `queries` by `keys` scores.

    Attributes:
        depth: The number of features of a query and of a key.
        width: The number of features of a value.
        adjust: Turns the dot product of a query and a key into a score, or -inf if it is masked.
        weigh: Gives the dropout factor of a weight after the softmax, if there is dropout.
        causal: `adjust` masks the keys after a query's own position, so a kernel may skip them.
        is_split: The heads are the splits of split-KV, which should not be split again.
    """

    body: Graph
    heads: int
    queries: int
    keys: int
    depth: int
    width: int
    query: Read
    key: Read
    value: Read
    adjust: Callable[[Fused, Index, Index, Index, Scalar], Scalar]
    weigh: Read | None
    causal: bool
    is_split: bool = False

    @property
    def dtype(self) -> DType:
        """The dtype that scores and sums are computed in."""
        return widened(self.body.values[self.body.outputs[0]].dtype)

    def split_keys(self, span: int, splits: int) -> Attention:
        """Give each of `splits` equal groups of heads its own `span` consecutive keys."""

        def position(head: Index, key: Index) -> Index:
            return head // (self.heads // splits) * span + key

        def shifted(read: Read) -> Read:
            return lambda fused, head, key, column: read(
                fused, head, position(head, key).clamp(self.keys), column
            )

        def adjust(fused: Fused, head: Index, query: Index, key: Index, dot: Scalar) -> Scalar:
            key = position(head, key)
            score = self.adjust(fused, head, query, key.clamp(self.keys), dot)
            return k.masked(k.is_below(key, self.keys), score, constant(-math.inf, score.dtype))

        key, value = shifted(self.key), shifted(self.value)
        return replace(self, keys=span, key=key, value=value, adjust=adjust, is_split=True)
