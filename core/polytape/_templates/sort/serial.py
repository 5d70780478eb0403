"""A merge sort whose threads work alone, with no workgroup memory. It suits CPUs.

    sort short runs: each thread counts the keys of its run that go before its own
    while run < length: merge the runs in pairs; run *= 2

In a merge, each thread finds by binary search where its few results begin in the two runs, and
merges serially from there.
"""

from __future__ import annotations

import functools

from polytape._base.dtypes import int32
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant, minimum, scalar, where
from polytape._templates.candidate import Candidate, Scratch, ceil_div
from polytape._templates.elementwise import per_thread_part
from polytape._templates.fused import Fused
from polytape._templates.sort.merge_path import merge_path
from polytape._templates.sort.problem import Sort

_PER_THREAD = 8  # The results that one thread produces in a merge.


def serial_sort(sort: Sort, spec: DeviceSpec, run: int) -> Candidate:
    """Return the sort that begins with runs of this length."""
    body, lines, name = sort.body, sort.lines, f"merge-from-{run}"
    scratch = Scratch(body)
    target = sort.new_arrays(scratch, run)
    steps = [per_thread_part(body, lines.size, spec, functools.partial(_rank, sort, run, target))]
    while target:
        source, target = target, sort.new_arrays(scratch, 2 * run)
        items = lines.count * ceil_div(lines.length, _PER_THREAD)
        merge = functools.partial(_merge, sort, run, source, target)
        steps.append(per_thread_part(body, items, spec, merge))
        run *= 2
    return Candidate(name, tuple(steps), tuple(scratch))


def _rank(sort: Sort, run: int, target: tuple[int, ...], fused: Fused, item: Index) -> None:
    lines = sort.lines
    line, position = lines.split(item)
    first, own = position // run * run, sort.read(fused, line, position)
    rank = k.Variable(constant(0, int32))
    with k.loop(run) as step, k.below(first + step, lines.length) as peer:
        other, is_earlier = sort.read(fused, line, peer)[0], scalar(peer) < scalar(position)
        ahead = ~sort.in_order(own[0], other) | (is_earlier & sort.in_order(other, own[0]))
        rank.set(rank.get() + ahead.astype(int32))
    sort.write(fused, target, line, (first + k.index(rank.get(), run)).clamp(lines.length), own)


def _merge(
    sort: Sort,
    run: int,
    source: tuple[int, ...],
    target: tuple[int, ...],
    fused: Fused,
    item: Index,
) -> None:
    length, (keys, *others) = sort.lines.length, source
    line, chunk = divmod(item, ceil_div(length, _PER_THREAD))
    pair, diagonal = divmod(chunk * _PER_THREAD, 2 * run)
    start = pair * (2 * run)

    def load(value: int, offset: Scalar) -> Scalar:
        slot = (start + k.index(offset, 2 * run)).clamp(length)
        return fused.memory[value].load(line * length + slot)

    end = minimum(length - scalar(start), 2 * run)
    middle = minimum(end, run)
    runs, key = (constant(0, int32), middle, end), functools.partial(load, keys)
    taken = k.Variable(merge_path(sort, key, runs, scalar(diagonal), run.bit_length()))
    with k.loop(_PER_THREAD) as step, k.below(chunk * _PER_THREAD + step, length) as slot:
        i = taken.get()
        j = middle + scalar(diagonal + step) - i
        left, right = key(i), key(j)
        first = (i < middle) & ((j >= end) | sort.in_order(left, right))
        record = where(first, left, right), *(load(x, where(first, i, j)) for x in others)
        sort.write(fused, target, line, slot, record)
        taken.set(i + first.astype(int32))
