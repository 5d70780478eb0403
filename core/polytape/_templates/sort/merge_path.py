"""Merge Path (Odeh et al., 2012): the search that lets a merge begin at any of its results.

runs:  1 4 6 | 2 3 9      merged:  1 2 3 4 6 9
the results from position 3 on begin at the 4 of the first run, and at the 9 of the second
"""

from __future__ import annotations

from collections.abc import Callable

from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, where
from polytape._templates.sort.problem import Sort

# Two adjacent sorted runs: where the first begins, where the second begins, and where it ends.
Runs = tuple[Scalar, Scalar, Scalar]


def merge_path(
    sort: Sort,
    key: Callable[[Scalar], Scalar],
    runs: Runs,
    position: Scalar,
    steps: int | Index,
    bits: int = 1,
) -> Scalar:
    """Return how far into the first run a merge has read when it comes to a position.

    Args:
        sort: The order of the keys.
        key: Loads the key at a position.
        runs: The runs. Their merge takes the same positions as they do.
        position: A position from their start to their end.
        steps: At least the bit length of the shorter run's length, divided by `bits`.
        bits: Each step probes `2**bits - 1` places at once, which hides the latency of the loads.
    """
    start, middle, end = runs
    mirror = middle + position  # The positions that the merge has reached in both runs sum to it.
    low = k.Variable(where(mirror > start + end, mirror - end, start))
    high = k.Variable(where(position < middle, position, middle))
    with k.loop(steps), k.when(low.get() < high.get()):
        first, last = low.get(), high.get()
        probes = _subdivide(first, last, bits)
        taken = [sort.in_order(key(probe), key(mirror - 1 - probe)) for probe in probes]
        for probe, is_taken in zip(probes, taken, strict=True):
            first = where(is_taken, probe + 1, first)
        for probe, is_taken in zip(probes[::-1], taken[::-1], strict=True):
            last = where(is_taken, last, probe)
        low.set(first)
        high.set(last)
    return low.get()


def _subdivide(low: Scalar, high: Scalar, bits: int) -> list[Scalar]:
    """Return `2**bits - 1` evenly spaced positions in order, all below `high`."""
    if not bits:
        return []
    middle = (low + high) >> 1
    return [*_subdivide(low, middle, bits - 1), middle, *_subdivide(middle, high, bits - 1)]
