"""A stable merge sort that gives positions: rank within short runs, then merge runs in pairs.

In a merge, a thread searches for where its few results begin in the two runs, and goes on from
there (Odeh et al., "Merge Path", 2012). No step needs workgroup memory.
"""

from __future__ import annotations

from collections.abc import Callable

from polytape._base.dtypes import DType, int32, kind, uint32, uint64
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant, isnan, maximum, minimum, scalar, where
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Scratch, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines
from polytape._templates.map import each_unit

_RUNS = (32, 256)
_SHARE = 8  # Results of a merge for each thread.

Put = Callable[[Fused, Index, Index, Scalar, Scalar], None]
Visit = Callable[[Fused, Index], None]


def sort_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    """For a command of `(x, axis, descending)`."""
    command = body.commands[-1]
    lines = Lines.of(body.values[command.result].shape, command.attrs["axis"])
    # Longer first runs cost more comparisons and save launches.
    small = not limits.cpu and lines.size <= 1024 * limits.cores
    runs = dict.fromkeys(min(run, lines.length) for run in _RUNS[:: -1 if small else 1])
    return [_candidate(body, lines, run, limits) for run in runs]


def _key(x: Scalar, descending: bool) -> Scalar:
    """An unsigned integer that orders as `x` does, with the zeros equal and NaN above all."""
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


def _candidate(body: Graph, lines: Lines, run: int, limits: Limits) -> Candidate:
    command, scratch, name = body.commands[-1], Scratch(body), f"merge-from-{run}"
    dtype = _key_dtype(body.values[command.operands[0]].dtype)

    def destination(sorted_length: int) -> tuple[tuple[int, ...], Put]:
        """Between steps, keys and positions lie line by line. The last step keeps no keys."""
        last = sorted_length >= lines.length
        pair = () if last else (scratch.new(lines.size, dtype), scratch.new(lines.size, int32))

        def put(fused: Fused, line: Index, place: Index, key: Scalar, origin: Scalar) -> None:
            if last:
                fused.memory[command.result].store(lines.flat(line, place), origin)
            for value, element in zip(pair, (key, origin), strict=False):
                fused.memory[value].store(line * lines.length + place, element)

        return pair, put

    pair, put = destination(run)
    steps = [each_unit(body, lines.size, limits, _ranking(body, lines, run, put))]
    while pair:
        source, (pair, put) = pair, destination(2 * run)
        units = lines.count * ceil_div(lines.length, _SHARE)
        steps.append(each_unit(body, units, limits, _merging(lines.length, run, source, put)))
        run *= 2
    return Candidate(name, tuple(steps), tuple(scratch))


def _ranking(body: Graph, lines: Lines, run: int, put: Put) -> Visit:
    command = body.commands[-1]

    def visit(fused: Fused, unit: Index) -> None:
        def key(position: Index) -> Scalar:
            element = fused.at(command.operands[0], lines.flat(line, position))
            return _key(element, command.attrs["descending"])

        line, position = lines.split(unit)
        first, own, rank = position // run * run, key(position), k.Variable(constant(0, int32))
        with k.loop(run) as step, k.below(first + step, lines.length) as peer:
            other = key(peer)
            ahead = (other < own) | ((other == own) & (scalar(peer) < scalar(position)))
            rank.set(rank.get() + ahead.astype(int32))
        place = (first + k.index(rank.get(), run)).clamp(lines.length)
        put(fused, line, place, own, scalar(position))

    return visit


def _merging(length: int, run: int, source: tuple[int, ...], put: Put) -> Visit:
    def visit(fused: Fused, unit: Index) -> None:
        line, share = divmod(unit, ceil_div(length, _SHARE))
        pair, done = divmod(share * _SHARE, 2 * run)
        start = pair * (2 * run)

        def load(value: int, offset: Scalar) -> Scalar:
            place = (start + k.index(offset, 2 * run)).clamp(length)
            return fused.memory[value].load(line * length + place)

        keys, origins = source
        end = minimum(length - scalar(start), 2 * run)
        middle = minimum(end, run)
        # How many of the results before this thread's come from the first run.
        low = k.Variable(maximum(scalar(done) - (end - middle), 0))
        high = k.Variable(minimum(scalar(done), middle))
        with k.loop(run.bit_length()), k.when(low.get() < high.get()):
            guess = (low.get() + high.get()) >> 1
            more = load(keys, guess) <= load(keys, middle + scalar(done) - 1 - guess)
            low.set(where(more, guess + 1, low.get()))
            high.set(where(more, high.get(), guess))
        with k.loop(_SHARE) as step, k.below(share * _SHARE + step, length) as place:
            i = low.get()
            j = middle + scalar(done + step) - i
            left, right = load(keys, i), load(keys, j)
            first = (i < middle) & ((j >= end) | (left <= right))
            put(fused, line, place, where(first, left, right), load(origins, where(first, i, j)))
            low.set(i + first.astype(int32))

    return visit
