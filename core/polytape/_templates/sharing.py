"""Combining a value that several threads of a workgroup each hold a part of."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polytape._kernel import control as k
from polytape._kernel.builder import current
from polytape._kernel.memory import local
from polytape._kernel.scalar import Scalar

Combine = Callable[[Scalar, Scalar], Scalar]

_RADIX = 8


def by_halves(combine: Combine, terms: Sequence[Scalar]) -> Scalar:
    """All the terms combined, in an order in which the steps do not wait for each other."""
    if half := len(terms) // 2:
        return combine(by_halves(combine, terms[:half]), by_halves(combine, terms[half:]))
    return terms[0]


def shuffled(value: Scalar, combine: Combine, lanes: int, spacing: int = 1) -> Scalar:
    """`pooled`, for lanes that all lie in one subgroup."""
    for i in range(lanes.bit_length() - 1):
        value = combine(value, k.shuffle_xor(value, spacing << i))
    return value


def pooled(value: Scalar, combine: Combine, lanes: int, spacing: int, subgroup: int) -> Scalar:
    """Combine `lanes` threads that lie `spacing` apart, so that all of them hold the same bits."""
    done = max(min(lanes, subgroup // spacing), 1) if value.dtype.itemsize == 4 else 1
    value = shuffled(value, combine, done, spacing)
    while done < lanes:
        radix, shared = min(_RADIX, lanes // done), local(value.dtype, current().routine.threads)
        shared.store(k.thread(), value)
        k.barrier()
        # The first thread of each of the `radix` runs of `done` lanes that this one joins.
        above, below = divmod(k.thread(), spacing * done * radix)
        first = above * (spacing * done * radix) + below % spacing
        peers = [shared.load(first + i * spacing * done) for i in range(radix)]
        value, done = by_halves(combine, peers), done * radix
    return value
