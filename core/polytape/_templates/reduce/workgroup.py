"""All-reduce across the threads of a workgroup, by subgroup shuffles and workgroup memory."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from polytape._base.dtypes import DType, widened
from polytape._kernel import control as k
from polytape._kernel.builder import current
from polytape._kernel.memory import local
from polytape._kernel.scalar import Scalar, scalar, where

Combine = Callable[[Scalar, Scalar], Scalar]

_RADIX = 8


def any_order(combine: Combine) -> Combine:
    """Return the function for a reduction, whose additions a compiler is free to reorder."""
    guards = current().guards
    if guards is None or combine is not operator.add:
        return combine

    def add(a: Scalar, b: Scalar) -> Scalar:
        guards.any_order = True
        total = a + b
        guards.any_order = False
        return total

    return add


def tree_reduce(combine: Combine, terms: Sequence[Scalar]) -> Scalar:
    """Combine the terms as a balanced tree, which keeps the chain of dependencies short."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    left, right = tree_reduce(combine, terms[:half]), tree_reduce(combine, terms[half:])
    return any_order(combine)(left, right)


def subgroup_reduce(value: Scalar, combine: Combine, lanes: int, spacing: int = 1) -> Scalar:
    """Like `workgroup_reduce`, for lanes that are all in one subgroup: a butterfly of shuffles."""
    for i in range(lanes.bit_length() - 1):
        value = any_order(combine)(value, k.shuffle_xor(value, spacing << i))
    return value


def workgroup_reduce(
    value: Scalar, combine: Combine, lanes: int, spacing: int, subgroup: int
) -> Scalar:
    """Combine the values of `lanes` threads that are `spacing` apart. All get the same bits."""
    return workgroup_reduce_each([value], [combine], lanes, spacing, subgroup)[0]


def workgroup_reduce_each(
    values: Sequence[Scalar], combines: Sequence[Combine], lanes: int, spacing: int, subgroup: int
) -> list[Scalar]:
    """Apply `workgroup_reduce` to several values, which share its barriers."""
    shuffled = max(min(lanes, subgroup // spacing), 1)
    done = [shuffled if value.dtype.itemsize == 4 else 1 for value in values]
    totals = [subgroup_reduce(*each, spacing) for each in zip(values, combines, done, strict=True)]
    while pending := [i for i, count in enumerate(done) if count < lanes]:
        shared = {i: local(totals[i].dtype, current().body.threads) for i in pending}
        for i in pending:
            shared[i].store(k.thread(), totals[i])
        k.barrier()
        for i in pending:
            # Groups of `done` lanes already agree. Read the first lane of `radix` such groups.
            radix, stride = min(_RADIX, lanes // done[i]), spacing * done[i]
            above, below = divmod(k.thread(), stride * radix)
            first = above * (stride * radix) + below % spacing
            peers = [shared[i].load(first + peer * stride) for peer in range(radix)]
            totals[i], done[i] = tree_reduce(combines[i], peers), done[i] * radix
    return totals


def workgroup_reduce_bytes(dtype: DType, lanes: int, threads: int, subgroup: int) -> int:
    """Return the workgroup memory that `workgroup_reduce` uses for consecutive lanes."""
    itemsize = widened(dtype).itemsize
    done, rounds = min(lanes, subgroup) if itemsize == 4 else 1, 0
    while done < lanes:
        done, rounds = done * _RADIX, rounds + 1
    return rounds * threads * max(itemsize, 4)


def subgroup_reduce_scatter(values: Sequence[Scalar], combine: Combine, lanes: int) -> list[Scalar]:
    """Reduce each of the values over `lanes` consecutive threads, and scatter the results.

    Lane `l` returns the results for the values `l`, `l + lanes`, and so on. That takes fewer
    shuffles than there are values, where an all-reduce takes log2(lanes) for each.
    """
    combine = any_order(combine)
    for bit in (1 << i for i in range(lanes.bit_length() - 1)):
        is_odd = scalar(k.thread() // bit % 2) == 1
        values = [
            combine(where(is_odd, odd, even), k.shuffle_xor(where(is_odd, even, odd), bit))
            for even, odd in zip(values[::2], values[1::2], strict=True)
        ]
    return list(values)
