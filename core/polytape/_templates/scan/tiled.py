"""The workgroup scan: threads share a tile of a line, and access it in coalesced runs.

    each thread loads a few runs, and reduces each
    the totals are scanned within a subgroup by shuffles, and across subgroups in workgroup memory
    each thread scans its runs, starting from the total of all that precedes them

Every intermediate result is the total of consecutive elements.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from polytape._base.dtypes import kind, uint32, uint64
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index, unflatten
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Complex, Scalar, from_parts, scalar, where
from polytape._templates.candidate import Part, ceil_div, ceil_power_of_two, limit_growth
from polytape._templates.elementwise import workgroup_size
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines
from polytape._templates.scan.problem import Pass, Scan, Total

MAX_STEPS = 64  # Tiles are added up serially, so their number bounds the rounding error.
_COALESCED = 32  # So many threads should access consecutive addresses.
_RADIX = 8  # The totals that a thread combines in one round through workgroup memory.


@dataclass(frozen=True)
class Tiled:
    """A workgroup's threads form an array of `rows` by `lanes` by `columns`.

    Attributes:
        rows: With `columns`, the number of lines that a workgroup scans.
        lanes: The threads that share a line.
        columns: The lines that are side by side in memory.
        team: The lanes that are in one subgroup. Their runs are interleaved.
        runs: The runs that a thread holds.
        width: The elements in a run: one, or a vec4.
        steps: The tiles in a chunk, which a workgroup scans one after another.
    """

    rows: int
    lanes: int
    columns: int
    team: int
    runs: int
    width: int
    steps: int

    @staticmethod
    def of(lines: Lines, spec: DeviceSpec, per_thread: int, max_steps: int) -> Tiled:
        threads = workgroup_size(spec)
        width = 4 if lines.stride == 1 and lines.length % 4 == 0 else 1
        lines = lines.example
        count, most_runs = lines.length // width, max(per_thread // width, 1)
        columns = min(ceil_power_of_two(lines.stride), _COALESCED, threads)
        # A short line is spread over a few lanes, but each keeps enough loads to hide latency.
        spread = min(ceil_div(lines.length, 4), _COALESCED // 4 // columns)
        wanted = max(ceil_div(count, most_runs), spread)
        lanes = min(ceil_power_of_two(wanted), threads // columns)
        runs = min(ceil_div(count, lanes), most_runs)
        steps = ceil_div(count, lanes * runs)
        team = min(max(spec.subgroup // columns, 1), lanes)
        rows = threads // (lanes * columns)
        return Tiled(rows, lanes, columns, team, runs, width, steps if steps <= max_steps else 1)

    @property
    def chunk(self) -> int:
        return self.steps * self.lanes * self.runs * self.width

    def covering(self, lines: Lines) -> Tiled:
        return replace(self, steps=ceil_div(lines.length, self.lanes * self.runs * self.width))

    def line_groups(self, lines: Lines) -> int:
        return ceil_div(lines.count, self.rows * self.columns)

    def part(self, work: Pass) -> Part:
        lines, chunks = work.lines, work.chunks.length
        workgroups = self.line_groups(lines) * chunks

        def emit(memory: Sequence[Memory], workgroup: Index) -> None:
            limit_growth(self.steps, MAX_STEPS)
            fused = Fused(work.scan.body, memory)
            if work.totals:  # Backwards, so that the scan begins with what is still in the cache.
                workgroup = workgroups - 1 - workgroup
            group, chunk = divmod(workgroup, chunks)
            row, lane, column = unflatten(k.thread(), (self.rows, self.lanes, self.columns))
            line = (group * self.rows + row) * self.columns + column
            carry = k.Registers([work.start(fused, line.clamp(lines.count), chunk)])
            with k.loop(self.steps) as step:
                tile = chunk * self.steps + step
                carry.set([self._scan_tile(work, fused, line, tile, lane, tuple(carry.get()[0]))])
                if self.steps != 1 and self.team < self.lanes:
                    k.barrier()
            if work.totals:
                with k.when(scalar(lane) == 0), k.below(line, lines.count) as own:
                    work.store_total(fused, own, chunk, tuple(carry.get()[0]))

        return Part(self.rows * self.lanes * self.columns, workgroups, emit)

    def _scan_tile(
        self, work: Pass, fused: Fused, line: Index, tile: Index, lane: Index, start: Total
    ) -> Total:
        """Scan one tile from `start`, and return the total at its end."""
        scan, lines, count = work.scan, work.lines, work.lines.length // self.width

        def flats(line: Index, run: Index) -> list[Index]:
            return [lines.flat(line, run * self.width + i) for i in range(self.width)]

        team, member = divmod(lane, self.team)
        first = (tile * self.lanes + team * self.team) * self.runs + member
        runs = [first + i * self.team for i in range(self.runs)]
        # Nothing that is stored depends on what lies past the end of a line, so it needs no mask.
        loaded = [
            [work.read(fused, flat) for flat in flats(line.clamp(lines.count), run.clamp(count))]
            for run in runs
        ]
        in_team = [self._scan_team(scan, functools.reduce(scan.combine, x)) for x in loaded]
        team_total = functools.reduce(scan.combine, (total for _, total in in_team))
        before, tile_total = self._scan_teams(scan, team_total)
        if work.target is not None:
            before = scan.combine(start, before)
            for run, elements, (prefix, total) in zip(runs, loaded, in_team, strict=True):
                running, results = scan.combine(before, prefix), []
                for element in elements:
                    running = scan.combine(running, element)
                    results.append(running[0])
                with k.below(line, lines.count) as own, k.below(run, count) as position:
                    fused.store(work.target, flats(own, position), results)
                before = scan.combine(before, total)
        return scan.combine(start, tile_total)

    def _scan_team(self, scan: Scan, total: Total) -> tuple[Total, Total]:
        """Return the total of the team's earlier lanes, and that of all: a butterfly scan."""
        prefix = scan.empty()
        for mask in (self.columns << i for i in range(self.team.bit_length() - 1)):
            other = tuple(_shuffle_xor(part, mask) for part in total)
            is_later = scalar(k.thread() // mask % 2) == 1
            prefix = _choose(is_later, scan.combine(other, prefix), prefix)
            if len(total) == 1:  # The operator commutes, unless there are segments.
                total = scan.combine(total, other)
            else:
                total = _choose(is_later, scan.combine(other, total), scan.combine(total, other))
        return prefix, total

    def _scan_teams(self, scan: Scan, total: Total) -> tuple[Total, Total]:
        """Return the total of the line's earlier teams, and that of all."""
        prefix, done = scan.empty(), self.team
        while done < self.lanes:
            radix, spacing = min(_RADIX, self.lanes // done), done * self.columns
            shared = [local(part.dtype, self.rows * self.lanes * self.columns) for part in total]
            for array, part in zip(shared, total, strict=True):
                array.store(k.thread(), part)
            k.barrier()
            # Groups of `done` lanes already agree. Read the first lane of each of `radix` groups.
            first = k.thread() // (spacing * radix) * (spacing * radix) + k.thread() % self.columns
            rank, earlier = scalar(k.thread() // spacing % radix), scan.empty()
            total = tuple(array.load(first) for array in shared)
            for i in range(1, radix):
                earlier = _choose(rank == i, total, earlier)
                total = scan.combine(total, tuple(x.load(first + i * spacing) for x in shared))
            prefix, done = scan.combine(earlier, prefix), done * radix
        return prefix, total


def _choose(condition: Scalar, a: Total, b: Total) -> Total:
    return tuple(where(condition, *parts) for parts in zip(a, b, strict=True))


def _shuffle_xor(value: Scalar, mask: int) -> Scalar:
    """Shuffle a scalar of any dtype, one 32-bit word at a time."""
    if isinstance(value, Complex):
        return from_parts([_shuffle_xor(part, mask) for part in value.parts])
    if value.dtype.itemsize == 4:
        return k.shuffle_xor(value, mask)
    is_float = kind(value.dtype) == "f"
    bits = value.bits() if is_float else value.astype(uint64)
    low, high = (k.shuffle_xor(x.astype(uint32), mask).astype(uint64) for x in (bits, bits >> 32))
    bits = (high << 32) | low
    return bits.as_float() if is_float else bits.astype(value.dtype)
