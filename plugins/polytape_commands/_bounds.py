"""The ranges of run-time scalars, which are checked on the host whenever one has changed."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from polytape_commands._structure import error_in


class Bound(NamedTuple):
    """For the shapes that a command was lowered for. `offset` counts through all the buffers."""

    offset: int
    wire: str
    low: float
    high: float
    command: int
    operand: str


class Bounds:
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
        """`data` is the buffers, joined."""
        values, below = self._read(data), operator.le
        if all(map(below, self._lows, values)) and all(map(below, values, self._highs)):
            return
        pairs = zip(self._bounds, values, strict=True)
        *_, low, high, command, operand = next(b for b, x in pairs if not b.low <= x <= b.high)
        span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise error_in(buffers, command, f"{operand} must be {span}")
