"""Finds the dimensions of a series of calls: the sizes that have changed, and which did so alike.

(4, 7, 64), (4, 7)    and then    (2, 9, 64), (2, 9)    ->    (a, b, 64), (a, b)
"""

from __future__ import annotations

from collections.abc import Sequence


class SizeHistory:
    """The sizes that calls have had, each call's as one flat sequence.

    Attributes:
        first: Those of the first call.
        leaders: For each position, the first one that has always had the same size as it. It is
            None if the size has never changed.
    """

    def __init__(self, first: Sequence[int]) -> None:
        self.first = tuple(first)
        self.leaders: list[int | None] = [None] * len(first)

    def add(self, sizes: Sequence[int]) -> None:
        found: dict[object, int] = {}
        entries = enumerate(zip(self.first, self.leaders, sizes, strict=True))
        self.leaders = [
            None if leader is None and size == first else found.setdefault((first, leader, size), i)
            for i, (first, leader, size) in entries
        ]
