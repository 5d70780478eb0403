"""Register-blocked column reduction: direct depthwise convolution, pooling, batch norm's sums.

    each thread owns a vec4 of channels at each of `tile` neighbouring positions
    for each run of consecutive columns, unrolled: add every term to its accumulator
    combine the lanes' totals in workgroup memory, if there are several; apply the epilogue

Neighbouring positions read overlapping windows and the same weights. The builder merges equal
loads, so a run of 7 taps for 8 positions loads 14 pixels and 7 weights for its 56 products.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from polytape._base.dtypes import float32, int32, widened
from polytape._base.op import IndexMap
from polytape._base.symbolic.sizes import hint, is_static, require
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index, flatten, unflatten
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, scalar
from polytape._tape.graph import Graph
from polytape._templates.candidate import (
    Candidate,
    Part,
    ceil_div,
    floor_power_of_two,
    limit_growth,
    split_steps,
)
from polytape._templates.elementwise import workgroup_size
from polytape._templates.fused import Fused, leaves
from polytape._templates.reduce.kernel import combine_partials
from polytape._templates.reduce.problem import Accumulation, ReduceProblem, Space, reductions_of
from polytape._templates.reduce.workgroup import any_order, tree_reduce

_TILES = (8, 4)  # The numbers of positions to try, the most promising first.
_UNROLLED_TERMS = 72  # A thread adds up to so many vec4s without a loop.
_UNROLLED_OPS = 4096  # Limits the code size of one run.
_LONGEST_RUN = 11
_SERIAL_TERMS = 2048  # Limits the rounding error of one thread's sum.
_MAX_LANES = 32
_THREADS_PER_CORE = 1024


@dataclass(frozen=True)
class Blocking:
    """How the rows and the columns of a reduction are divided among threads.

    Attributes:
        rows: The rows as (outer, neighbours, positions, channels).
        width: The consecutive channels of a thread, 1 or 4.
        tile: The consecutive positions of a thread.
        line: The length of the last reduced axis, or of all of them if they are one run.
        run: The consecutive columns of a line that one step adds.
        lanes: The threads of a workgroup that share rows.
        splits: The workgroups that share rows.
    """

    rows: tuple[int, int, int, int]
    width: int
    tile: int
    line: int
    run: int
    lanes: int = 1
    splits: int = 1

    @property
    def items(self) -> int:
        """The number of blocks of rows, each of which one thread of each lane accumulates."""
        outer, neighbours, positions, channels = self.rows
        return outer * neighbours * ceil_div(positions, self.tile) * (channels // self.width)

    def runs(self, length: int) -> int:
        return length // self.line * ceil_div(self.line, self.run)


def blocked_candidates(problem: ReduceProblem, spec: DeviceSpec) -> list[Candidate]:
    """Return the kernels for reductions whose last axis is kept, the most promising first."""
    space = Space.of(problem.body, reductions_of(problem.body)[0])
    dtypes = {widened(problem.body.values[r.value].dtype) for p in problem.passes for r in p}
    if problem.contiguous_rows or problem.outputs(per_row=False):
        return []
    if hint(space.inner_rows) < 4 or not dtypes <= {float32, int32}:
        return []
    blockings = (_shared(b, problem, spec) for b in _blockings(problem, space, spec))
    if spec.cpu:  # It gains only from shared loads, and its barriers are expensive.
        blockings = (b for b in blockings if b.tile > 1 and b.lanes == 1)
    return [_BlockedKernel(problem, b, spec).candidate() for b in dict.fromkeys(blockings)]


def _blockings(problem: ReduceProblem, space: Space, spec: DeviceSpec) -> Iterator[Blocking]:
    """Yield blockings along the kept axis whose neighbours share the most loads, if any do."""
    kept = [size for axis, size in enumerate(space.shape) if axis not in space.axes and size != 1]
    line = next(space.shape[axis] for axis in reversed(space.axes) if space.shape[axis] != 1)
    ops = sum(not isinstance(c.op.lowering, IndexMap) for c in problem.body.commands)
    width = 4 if space.inner_rows % 4 == 0 else 1

    def blocking(rows: tuple[int, int, int, int], tile: int) -> Blocking:
        tile = _even_part(rows[2], tile)
        most = max(_UNROLLED_OPS // (ops * tile * width), 1)
        if is_static(problem.length) and problem.length <= min(most, _UNROLLED_TERMS // tile):
            return Blocking(rows, width, tile, problem.length, problem.length)
        is_short = is_static(line) and line <= min(most, _LONGEST_RUN)
        run = line if is_short else _even_part(line, min(most, 8))
        return Blocking(rows, width, tile, line, run)

    plain, options = blocking((1, 1, 1, problem.rows), 1), []
    for axis in range(len(kept) - 1):
        neighbours, channels = kept[axis - 1] if axis else 1, math.prod(kept[axis + 1 :])
        outer = math.prod(kept[:axis]) // neighbours
        if channels % width == 0:
            options.append((outer, neighbours, kept[axis], channels))
    # Away from the padding, count what a second position adds to the loads of the first.
    middle = flatten([(size - 1) // 2 for size in hint(kept)], hint(kept))
    loads = functools.partial(_count_loads, hint(problem.body), *hint((plain.line, plain.run)))
    paired = {rows: loads([middle, middle + hint(rows[-1])]) for rows in reversed(options)}
    best = min(paired, key=paired.__getitem__, default=None)
    if best is None or paired[best] >= 1.8 * loads([middle]):
        yield plain
        return

    def is_too_large(found: Blocking) -> bool:
        """A small window is better unrolled, and a short sum cannot be shared to add threads."""
        length = hint(problem.length)
        if length * _TILES[0] <= _UNROLLED_TERMS and found.run < length:
            return True
        return length < 4 * _UNROLLED_TERMS and hint(found.items) < spec.cores * 256

    # What a first pass loads stays in registers for the next, which leaves no room for a tile.
    fitting = spec.costs.thread_registers // 16 if len(problem.passes) == 1 else 1
    for tile in _TILES:
        found = blocking(best, min(tile, max(fitting, 1)))
        while found.tile > 1 and is_too_large(found):
            found = blocking(best, found.tile // 2)
        yield found


def _even_part(size: int, most: int) -> int:
    """Return a part size of at most `most` with which the parts of `size` overlap little."""
    if not is_static(size):
        return floor_power_of_two(min(most, hint(size) // 2))
    sizes = range(min(most, size), min(most, size) // 2, -1)
    return min(sizes, key=lambda part: ceil_div(size, part) * (part + 1))


def _count_loads(body: Graph, line: int, run: int, rows: list[Index]) -> int:
    """Count the distinct elements that these rows load for a run in the middle of the columns."""
    space = Space.of(body, reductions_of(body)[0])
    reduced = [space.shape[axis] for axis in space.axes]
    start = flatten([size // 2 for size in reduced], reduced) // line * line
    columns = [start + (line - run) // 2 + i for i in range(run)]
    roots = [
        (command.operands[0], space.flat(row, column))
        for command in reductions_of(body)
        for row in rows
        for column in columns
    ]
    # A vector with an element for each channel stays in registers or in the cache anyway.
    loaded = (value for value, _ in leaves(body, roots) if value not in body.producers)
    return sum(body.values[value].size > space.inner_rows for value in loaded)


def _shared(blocking: Blocking, problem: ReduceProblem, spec: DeviceSpec) -> Blocking:
    """Share the rows among lanes and workgroups, until the device is full and the sums short."""
    runs, items, length = hint((blocking.runs(problem.length), blocking.items, problem.length))
    threads = workgroup_size(spec)
    if not problem.splittable:
        return blocking
    wanted = max(
        spec.cores * _THREADS_PER_CORE // (2 * items),
        ceil_div(length, _SERIAL_TERMS),
    )
    # A workgroup reads at least 32 vec4s in a row, unless there are fewer.
    block = min(32, floor_power_of_two(2 * items - 1))
    lanes = floor_power_of_two(min(wanted, runs // 2, threads // block, _MAX_LANES))
    workgroups = ceil_div(items, threads // lanes)
    splits = min(spec.cores * _THREADS_PER_CORE // (threads * workgroups), runs // (2 * lanes))
    splits = max(splits if runs > 8 * lanes else 1, ceil_div(length, _SERIAL_TERMS * lanes))
    return replace(blocking, lanes=lanes, splits=splits)


def _overlapping(part: Index, part_size: int, size: int) -> list[tuple[Index, Scalar | None]]:
    """Return the positions of a part, each with the condition that no earlier part has it.

    The last part is moved back to fit. Its positions then stay consecutive, as clamped ones would
    not, so the builder still sees which loads are equal.
    """
    require(size >= part_size)
    start = (part * part_size).clamp(size - part_size + 1)
    if not is_static(size):
        own = scalar(part * part_size)
        return [
            (start + i, scalar(start + i) >= own if i < part_size - 1 else None)
            for i in range(part_size)
        ]
    return [
        (start + i, k.is_below(part, size // part_size) if i < -size % part_size else None)
        for i in range(part_size)
    ]


class _BlockedKernel:
    def __init__(self, problem: ReduceProblem, blocking: Blocking, spec: DeviceSpec) -> None:
        self.problem, self.blocking, self.spec = problem, blocking, spec
        self.threads, self.runs = workgroup_size(spec), blocking.runs(problem.length)
        self.block = self.threads // blocking.lanes
        self.blocks = ceil_div(blocking.items, self.block)
        self.steps, self.splits = split_steps(ceil_div(self.runs, blocking.lanes), blocking.splits)

    def candidate(self) -> Candidate:
        name = f"blocked-{self.blocking.tile}x{self.blocking.width}"
        part = Part(self.threads, self.splits * self.blocks, self._emit)
        if self.splits == 1:
            return Candidate(name, (part,))
        combine, scratch = combine_partials(self.problem, self.splits, self.spec)
        return Candidate(f"{name}-split", (part, combine), scratch)

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        problem, lanes, fused = self.problem, self.blocking.lanes, Fused(self.problem.body, memory)
        (split, block), (lane, slot) = (
            divmod(workgroup, self.blocks),
            divmod(k.thread(), self.block),
        )
        if problem.splittable:
            limit_growth(self.steps * self.blocking.run, 2 * _SERIAL_TERMS)
        item = block * self.block + slot
        positions = self._positions(item.clamp(self.blocking.items))
        rows = [row for vector, _ in positions for row in vector]
        totals: dict[int, list[Scalar]] = {}
        for reductions in problem.passes:
            first_run = split * self.steps * lanes + lane
            totals |= self._accumulate(fused, reductions, rows, first_run, totals)

        width, in_range = self.blocking.width, k.is_below(item, self.blocking.items)
        shared = {
            value: local(own[0].dtype, self.threads * width, width=width)
            for value, own in (totals.items() if lanes > 1 else ())
        }
        for i, (vector, is_own) in enumerate(positions):
            own = {value: scalars[i * width : (i + 1) * width] for value, scalars in totals.items()}
            if shared:
                self._publish(shared, own, reuse=i > 0)
            conditions = [in_range, is_own, scalar(lane) == 0 if shared else None]
            conditions = [condition for condition in conditions if condition is not None]
            with k.when(functools.reduce(operator.and_, conditions) if conditions else None):
                self._store(fused, split, vector, self._combine(shared, slot) if shared else own)

    def _positions(self, item: Index) -> list[tuple[list[Index], Scalar | None]]:
        """Return the rows at each of a thread's positions, and whether it is the one to store them.

        A workgroup takes a strip of channels over several neighbours, whose windows overlap too.
        """
        blocking = self.blocking
        (outer, neighbours, positions, channels), width = blocking.rows, blocking.width
        vectors = channels // width
        strip = next((n for n in (16, 8) if vectors % n == 0 and neighbours > 1), vectors)
        shape = (outer, ceil_div(positions, blocking.tile), vectors // strip, neighbours, strip)
        first, tile, strips, neighbour, vector = unflatten(item, shape)
        channel = (strips * strip + vector) * width
        starts = [
            (flatten([first, neighbour, position, channel], blocking.rows), is_own)
            for position, is_own in _overlapping(tile, blocking.tile, positions)
        ]
        return [([start + i for i in range(width)], is_own) for start, is_own in starts]

    def _accumulate(
        self,
        fused: Fused,
        reductions: Sequence[Accumulation],
        rows: list[Index],
        first_run: Index,
        earlier: dict[int, list[Scalar]],
    ) -> dict[int, list[Scalar]]:
        """Make one pass over this thread's columns, and return the total of each of its rows."""
        blocking, values = self.blocking, self.problem.body.values
        registers = k.Registers(
            [[constant(r.identity, values[r.value].dtype)] * len(rows) for r in reductions]
        )
        with k.loop(self.steps) as step, k.below(first_run + step * blocking.lanes, self.runs) as i:
            line, run = divmod(i, ceil_div(blocking.line, blocking.run))
            sums = registers.get()
            for column, is_own in _overlapping(run, blocking.run, blocking.line):
                for j, row in enumerate(rows):
                    fused.known.update({value: scalars[j] for value, scalars in earlier.items()})
                    for reduction, own in zip(reductions, sums, strict=True):
                        term = reduction.element(fused, row, line * blocking.line + column)
                        total = any_order(reduction.combine)(own[j], term)
                        own[j] = k.masked(is_own, total, own[j])
            registers.set(sums)
        return {r.value: own for r, own in zip(reductions, registers.get(), strict=True)}

    def _publish(
        self, shared: dict[int, Memory], totals: dict[int, list[Scalar]], *, reuse: bool
    ) -> None:
        if reuse:
            k.barrier()
        for value, scalars in totals.items():
            if len(scalars) == 4:
                shared[value].store4(k.thread(), scalars)
            else:
                shared[value].store(k.thread(), scalars[0])
        k.barrier()

    def _combine(self, shared: dict[int, Memory], slot: Index) -> dict[int, list[Scalar]]:
        totals = {}
        for reduction in self.problem.passes[0]:
            memory, peers = shared[reduction.value], range(0, self.threads, self.block)
            vectors = [
                memory.load4(slot + i) if self.blocking.width == 4 else [memory.load(slot + i)]
                for i in peers
            ]
            columns = zip(*vectors, strict=True)
            totals[reduction.value] = [tree_reduce(reduction.combine, x) for x in columns]
        return totals

    def _store(
        self, fused: Fused, split: Index, rows: list[Index], totals: dict[int, list[Scalar]]
    ) -> None:
        """Write the outputs or, if workgroups share the rows, their partial results."""
        problem = self.problem
        if self.splits == 1:
            fused.write(problem.body.outputs, rows, totals)
            return
        flats = [split * problem.rows + row for row in rows]
        for scratch, reduction in enumerate(problem.passes[0], len(problem.body.values)):
            fused.store(scratch, flats, totals[reduction.value])
