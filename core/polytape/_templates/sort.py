"""A stable merge sort that returns the sorted positions (argsort).

    sort short runs: each thread counts the keys of its run that go before its own
    while run < length: merge the runs in pairs; run *= 2

In a merge, each thread finds by binary search where its few results begin in the two runs, and
merges serially from there (Odeh et al., "Merge Path", 2012). No step needs workgroup memory.
"""

from __future__ import annotations

from collections.abc import Callable

from polytape._base.dtypes import DType, int32, kind, uint32, uint64
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant, isnan, maximum, minimum, scalar, where
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Scratch, ceil_div
from polytape._templates.elementwise import per_thread_part
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines

_INITIAL_RUNS = (32, 256)
_PER_THREAD = 8  # The results that one thread produces in a merge.

_Store = Callable[[Fused, Index, Index, Scalar, Scalar], None]
_Visit = Callable[[Fused, Index], None]


def sort_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    """Return the kernels for a group that ends in a command of `(x, axis, descending)`."""
    command = body.commands[-1]
    lines = Lines.of(body.values[command.result].shape, command.attrs["axis"])
    # Longer initial runs cost more comparisons but save launches.
    small = not spec.cpu and lines.size <= 1024 * spec.cores
    runs = dict.fromkeys(min(run, lines.length) for run in sorted(_INITIAL_RUNS, reverse=small))
    return [_candidate(body, lines, run, spec) for run in runs]


def _key(x: Scalar, descending: bool) -> Scalar:
    """Return an unsigned integer that sorts like `x`. The zeros are equal, and NaN is largest."""
    unsigned = _key_dtype(x.dtype)
    top = 1 << (8 * unsigned.itemsize - 1)
    if kind(x.dtype) == "f":
        size = x.bits() & (top - 1)
        key = where(isnan(x), 2 * top - 1, where(x.bits() >= top, top - size, top + size))
    else:
        key = x.astype(unsigned) ^ (top if kind(x.dtype) == "i" else 0)
    return ~key if descending else key


def _key_dtype(dtype: DType) -> DType:
    return uint64 if dtype.itemsize == 8 else uint32


def _candidate(body: Graph, lines: Lines, run: int, spec: DeviceSpec) -> Candidate:
    command, scratch, name = body.commands[-1], Scratch(body), f"merge-from-{run}"
    dtype = _key_dtype(body.values[command.operands[0]].dtype)

    def destination(sorted_length: int) -> tuple[tuple[int, ...], _Store]:
        """Allocate a step's keys and positions, line by line. The last step stores no keys."""
        last = sorted_length >= lines.length
        pair = () if last else (scratch.new(lines.size, dtype), scratch.new(lines.size, int32))

        def store(fused: Fused, line: Index, slot: Index, key: Scalar, origin: Scalar) -> None:
            if last:
                fused.memory[command.result].store(lines.flat(line, slot), origin)
            for value, element in zip(pair, (key, origin), strict=False):
                fused.memory[value].store(line * lines.length + slot, element)

        return pair, store

    pair, store = destination(run)
    steps = [per_thread_part(body, lines.size, spec, _rank_runs(body, lines, run, store))]
    while pair:
        source, (pair, store) = pair, destination(2 * run)
        items = lines.count * ceil_div(lines.length, _PER_THREAD)
        steps.append(
            per_thread_part(body, items, spec, _merge_runs(lines.length, run, source, store))
        )
        run *= 2
    return Candidate(name, tuple(steps), tuple(scratch))


def _rank_runs(body: Graph, lines: Lines, run: int, store: _Store) -> _Visit:
    command = body.commands[-1]

    def visit(fused: Fused, item: Index) -> None:
        def key(position: Index) -> Scalar:
            element = fused.at(command.operands[0], lines.flat(line, position))
            return _key(element, command.attrs["descending"])

        line, position = lines.split(item)
        first, own_key, rank = position // run * run, key(position), k.Variable(constant(0, int32))
        with k.loop(run) as step, k.below(first + step, lines.length) as peer:
            other = key(peer)
            ahead = (other < own_key) | ((other == own_key) & (scalar(peer) < scalar(position)))
            rank.set(rank.get() + ahead.astype(int32))
        slot = (first + k.index(rank.get(), run)).clamp(lines.length)
        store(fused, line, slot, own_key, scalar(position))

    return visit


def _merge_runs(length: int, run: int, source: tuple[int, ...], store: _Store) -> _Visit:
    def visit(fused: Fused, item: Index) -> None:
        line, chunk = divmod(item, ceil_div(length, _PER_THREAD))
        pair, diagonal = divmod(chunk * _PER_THREAD, 2 * run)
        start = pair * (2 * run)

        def load(value: int, offset: Scalar) -> Scalar:
            slot = (start + k.index(offset, 2 * run)).clamp(length)
            return fused.memory[value].load(line * length + slot)

        keys, origins = source
        end = minimum(length - scalar(start), 2 * run)
        middle = minimum(end, run)
        # Search for how many of the results before this thread's come from the first run.
        low = k.Variable(maximum(scalar(diagonal) - (end - middle), 0))
        high = k.Variable(minimum(scalar(diagonal), middle))
        with k.loop(run.bit_length()), k.when(low.get() < high.get()):
            guess = (low.get() + high.get()) >> 1
            more = load(keys, guess) <= load(keys, middle + scalar(diagonal) - 1 - guess)
            low.set(where(more, guess + 1, low.get()))
            high.set(where(more, high.get(), guess))
        with k.loop(_PER_THREAD) as step, k.below(chunk * _PER_THREAD + step, length) as slot:
            i = low.get()
            j = middle + scalar(diagonal + step) - i
            left, right = load(keys, i), load(keys, j)
            first = (i < middle) & ((j >= end) | (left <= right))
            store(fused, line, slot, where(first, left, right), load(origins, where(first, i, j)))
            low.set(i + first.astype(int32))

    return visit
