"""Python's `range` and slicing, for bounds that may be dynamic sizes."""

from __future__ import annotations

import operator
from typing import NamedTuple

from polytape._base.symbolic.bounds import maximum, minimum
from polytape._base.symbolic.sizes import as_index, is_size


class Range(NamedTuple):
    """`length` indices from `start` on. If there are none, `start` may be anything."""

    start: int
    length: int
    step: int = 1

    @staticmethod
    def whole(size: int) -> Range:
        return Range(0, size)

    @staticmethod
    def between(start: int, stop: int, step: int = 1) -> Range:
        """Return what `range(start, stop, step)` holds."""
        return Range(start, maximum(-((start - stop) // step), 0), step)

    @staticmethod
    def of(part: slice, size: int) -> Range:
        """Return what `range(size)[part]` holds. Only the signs of the slice's ends are guarded."""
        start, stop = (x if x is None else as_index(x) for x in (part.start, part.stop))
        if not any(map(is_size, (size, start, stop))):
            indices = range(size)[start : stop : part.step]
            return Range(indices.start, len(indices), indices.step)
        step = 1 if part.step is None else operator.index(part.step)
        if step == 0:
            raise ValueError("slice step cannot be zero")
        low, high = (0, size) if step > 0 else (-1, size - 1)

        # An end is clamped only on the side where that can lengthen the range.
        def end(index: int | None, *, is_lower: bool) -> int:
            if index is None:
                return low if is_lower else high
            index = index + size if index < 0 else index
            return maximum(index, low) if is_lower else minimum(index, high)

        ends = end(start, is_lower=step > 0), end(stop, is_lower=step < 0)
        return Range.between(*ends, step)
