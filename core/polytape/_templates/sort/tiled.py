"""A merge sort in workgroup memory, in which every access to device memory is coalesced.

    each workgroup sorts a tile: its threads sort their own records, and then merge in rounds
    while run < length:
        find where each tile of the merged runs begins in the two runs
        each workgroup loads the two pieces of its tile, and merges them; run *= 2

Positions are uint32, so that one comparison keeps them in range.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from polytape._base.dtypes import int32, uint32
from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel import ir
from polytape._kernel.builder import current
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, scalar, where
from polytape._templates.candidate import Candidate, Part, Scratch, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.sort.merge_path import Runs, merge_path
from polytape._templates.sort.problem import Record, Sort

_SEARCH_BITS = 2  # A search in device memory is bound by latency, so it is four-way.
_SEARCH_THREADS = 32  # Its loads are scattered, so it is spread over many cores.
_RESIDENT_WORKGROUPS = 4  # About so many run on a core at once.


@dataclass(frozen=True)
class TiledSort:
    """The kernels of one sort.

    Attributes:
        rows: The lines that a workgroup sorts. It is 1 unless a line is a single tile.
        lanes: The threads that share a tile, a power of two.
        items: The records of a thread. An odd number avoids bank conflicts.
    """

    sort: Sort
    spec: DeviceSpec
    rows: int
    lanes: int
    items: int

    @property
    def _threads(self) -> int:
        return self.rows * self.lanes

    @property
    def _tile(self) -> int:
        return self.lanes * self.items

    @property
    def _tiles(self) -> int:
        """The number of tiles in a line."""
        return ceil_div(self.sort.lines.length, self._tile)

    def candidate(self, name: str) -> Candidate:
        sort, scratch, run = self.sort, Scratch(self.sort.body), 1
        workgroups = ceil_div(sort.lines.count, self.rows) * self._tiles
        target = sort.new_arrays(scratch, self._tile)
        steps = [Part(self._threads, workgroups, functools.partial(self._sort_tiles, target))]
        while target:
            source, target = target, sort.new_arrays(scratch, 2 * run * self._tile)
            splits = None
            # If all workgroups run at once, searching for themselves delays them only once.
            if hint(workgroups) > _RESIDENT_WORKGROUPS * self.spec.cores:
                splits = scratch.new(workgroups, uint32)
                steps.append(self._partition(run, source[0], splits))
            merge = functools.partial(self._merge_tiles, run, source, splits, target)
            steps.append(Part(self._threads, workgroups, merge))
            run *= 2
        return Candidate(name, tuple(steps), tuple(scratch))

    def _sort_tiles(
        self, target: tuple[int, ...], memory: Sequence[Memory], workgroup: Index
    ) -> None:
        sort, lines, fused = self.sort, self.sort.lines, Fused(self.sort.body, memory)
        shared, (group, tile) = self._allocate(), divmod(workgroup, self._tiles)
        striped, records = self._striped(group, tile), []
        for _, line, position in striped:
            key, *rest = sort.read(fused, line.clamp(lines.count), position.clamp(lines.length))
            # The sort is stable, so the padding stays behind every real record.
            key = k.masked(k.is_below(position, lines.length), key, sort.last_key())
            records.append((key, *rest))
        _store(shared, [slot for slot, *_ in striped], records)
        k.barrier()
        records = self._sort_registers([_load(shared, slot) for slot in self._blocked()])
        _store(shared, self._blocked(), records)
        k.barrier()
        if self.lanes > 1:
            thread = _unsigned(k.thread())
            with k.loop(self.lanes.bit_length() - 1) as level:
                lanes = constant(1, uint32) << _unsigned(level)  # The threads of one run.
                start, run = (thread & ~(2 * lanes - 1)) * self.items, lanes * self.items
                runs = start, start + run, start + 2 * run
                self._merge(shared, runs, thread * self.items, level + self.items.bit_length())
        self._write(fused, shared, target, group, tile)

    def _sort_registers(self, records: list[Record]) -> list[Record]:
        """Odd-even transposition sort. It exchanges only neighbours, and so is stable."""
        registers = k.Registers(records)
        with k.loop(ceil_div(self.items, 2)):
            rows = [tuple(row) for row in registers.get()]
            for i in (*range(0, self.items - 1, 2), *range(1, self.items - 1, 2)):
                a, b = rows[i : i + 2]
                stays = self.sort.in_order(a[0], b[0])
                rows[i : i + 2] = _choose(stays, a, b), _choose(stays, b, a)
            registers.set(rows)
        return [tuple(row) for row in registers.get()]

    def _merge(
        self, shared: list[Memory], runs: Runs, position: Scalar, steps: int | Index
    ) -> None:
        """Replace two runs in workgroup memory by their merge, of which a thread makes a part."""

        def slot(position: Scalar) -> Index:
            return k.index(position, shared[0].size)

        def key(position: Scalar) -> Scalar:
            return shared[0].load(slot(position))

        _, middle, end = runs
        i = merge_path(self.sort, key, runs, position, steps)
        j = middle + position - i
        left, right, records = key(i), key(j), []
        for item in range(self.items):
            first = (i < middle) & ((j >= end) | self.sort.in_order(left, right))
            taken = where(first, i, j)
            records.append((where(first, left, right), *(x.load(slot(taken)) for x in shared[1:])))
            if item < self.items - 1:
                following = key(taken + 1)
                i, j = where(first, taken + 1, i), where(first, j, taken + 1)
                left, right = where(first, following, left), where(first, right, following)
        k.barrier()
        _store(shared, self._blocked(), records)
        k.barrier()

    def _partition(self, run: int, keys: int, splits: int) -> Part:
        """Return the kernel that stores where each tile of a merge begins in its first run."""
        threads, count = min(_SEARCH_THREADS, self._threads), self.sort.lines.count * self._tiles

        def emit(memory: Sequence[Memory], workgroup: Index) -> None:
            with k.below(workgroup * threads + k.thread(), count) as item:
                line, tile = divmod(item, self._tiles)
                position = _unsigned(tile * self._tile)
                split = self._search(memory[keys], line, self._runs(run, tile), position)
                memory[splits].store(item, split)

        return Part(threads, ceil_div(count, threads), emit)

    def _merge_tiles(
        self,
        run: int,
        source: tuple[int, ...],
        splits: int | None,
        target: tuple[int, ...],
        memory: Sequence[Memory],
        workgroup: Index,
    ) -> None:
        length, (line, tile) = self.sort.lines.length, divmod(workgroup, self._tiles)
        runs = _, middle, end = self._runs(run, tile)
        first = _unsigned(tile * self._tile)
        last = _at_most(first + self._tile, end)
        if splits is None:
            found = local(uint32, 2)
            with k.below(k.thread(), 2) as side:
                position = where(scalar(side) == 0, first, last)
                found.store(side, self._search(memory[source[0]], line, runs, position))
            k.barrier()
            left_start, left_end = found.load(0), found.load(1)
        else:
            following = memory[splits].load((workgroup + 1).clamp(memory[splits].size))
            left_start = memory[splits].load(workgroup)
            left_end = where(last == end, middle, following)
        left_count, right_start = left_end - left_start, middle + first - left_start

        shared, records = self._allocate(), []
        slots = [k.thread() + item * self._threads for item in range(self.items)]
        for slot in map(_unsigned, slots):
            position = slot + where(slot < left_count, left_start, right_start - left_count)
            records.append(
                _load([memory[x] for x in source], line * length + k.index(position, length))
            )
        _store(shared, slots, records)
        k.barrier()
        pieces = constant(0, uint32), left_count, last - first
        position = _at_most(_unsigned(k.thread() * self.items), last - first)
        self._merge(shared, pieces, position, (self._tile // 2).bit_length())
        self._write(Fused(self.sort.body, memory), shared, target, line, tile)

    def _runs(self, run: int, tile: Index) -> Runs:
        """Return the pair of runs, each of `run` tiles, whose merge holds this tile."""
        # As a run-time argument, the run's length lets all passes share one compiled kernel.
        arguments = current().body.arguments
        arguments.append(run)
        tiles = Scalar(ir.Argument(len(arguments) - 1, int32)).astype(uint32)
        length = constant(self.sort.lines.length, uint32)
        start = (_unsigned(tile) & ~(2 * tiles - 1)) * self._tile
        middle = _at_most(start + tiles * self._tile, length)
        return start, middle, _at_most(middle + tiles * self._tile, length)

    def _search(self, keys: Memory, line: Index, runs: Runs, position: Scalar) -> Scalar:
        length = self.sort.lines.length

        def key(position: Scalar) -> Scalar:
            return keys.load(line * length + k.index(position, length))

        steps = ceil_div(self.sort.capacity.bit_length(), _SEARCH_BITS)
        return merge_path(self.sort, key, runs, position, steps, _SEARCH_BITS)

    def _write(
        self, fused: Fused, shared: list[Memory], target: tuple[int, ...], group: Index, tile: Index
    ) -> None:
        lines = self.sort.lines
        for slot, line, position in self._striped(group, tile):
            record = _load(shared, slot)
            with k.below(line, lines.count) as own, k.below(position, lines.length) as place:
                self.sort.write(fused, target, own, place, record)

    def _allocate(self) -> list[Memory]:
        return [local(dtype, self._threads * self.items) for dtype in self.sort.dtypes]

    def _blocked(self) -> list[Index]:
        """Return the consecutive slots of workgroup memory that this thread sorts."""
        return [k.thread() * self.items + item for item in range(self.items)]

    def _striped(self, group: Index, tile: Index) -> list[tuple[Index, Index, Index]]:
        """Return the slot, the line and the position of each record that this thread copies."""
        found = []
        for item in range(self.items):
            if self.sort.lines.stride != 1:
                offset, row = divmod(k.thread() + item * self._threads, self.rows)
            else:
                row, offset = divmod(k.thread() + item * self._threads, self._tile)
            slot = row * self._tile + offset
            found.append((slot, group * self.rows + row, tile * self._tile + offset))
        return found


def _unsigned(index: Index) -> Scalar:
    return scalar(index).astype(uint32)


def _at_most(a: Scalar, b: Scalar) -> Scalar:
    return where(a < b, a, b)


def _choose(condition: Scalar, a: Record, b: Record) -> Record:
    return tuple(where(condition, *parts) for parts in zip(a, b, strict=True))


def _load(arrays: Sequence[Memory], slot: Index) -> Record:
    return tuple(array.load(slot) for array in arrays)


def _store(arrays: Sequence[Memory], slots: Sequence[Index], records: Sequence[Record]) -> None:
    for slot, record in zip(slots, records, strict=True):
        for array, part in zip(arrays, record, strict=True):
            array.store(slot, part)
