"""Range checks for run-time scalars, which run on the host whenever a scalar has changed."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from polytape_commands._structure import error_in


class Bound(NamedTuple):
    """The valid range of one scalar, given the shapes that its command was lowered for.

    `offset` is the scalar's position in the concatenated buffers.
    """

    offset: int
    wire: str
    low: float
    high: float
    command: int
    operand: str


class Bounds:
    """All bounds of a program. One `struct` call reads every bounded scalar."""

    def __init__(self, bounds: Iterable[Bound]) -> None:
        self._bounds = sorted(bounds)
        ends = [0, *(bound.offset + 4 for bound in self._bounds)]
        fields = (
            f"{b.offset - end}x{b.wire[0]}" for b, end in zip(self._bounds, ends, strict=False)
        )
        self._read = struct.Struct("<" + "".join(fields)).unpack_from
        self._lows = [bound.low for bound in self._bounds]
        self._highs = [bound.high for bound in self._bounds]

    def check(self, data: bytes, buffers: Sequence[bytes]) -> None:
        """Raise CommandError for the first scalar out of range. `data` is the joined `buffers`."""
        values, less_equal = self._read(data), operator.le
        if all(map(less_equal, self._lows, values)) and all(map(less_equal, values, self._highs)):
            return
        pairs = zip(self._bounds, values, strict=True)
        *_, low, high, command, operand = next(b for b, x in pairs if not b.low <= x <= b.high)
        span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise error_in(buffers, command, f"{operand} must be {span}")
