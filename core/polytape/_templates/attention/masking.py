"""Masks in the tiled attention kernels, which skip the blocks of scores that are wholly masked.

    a first launch:  flags[block] = does the mask leave any score visible? does it change any?
    attention:       visit the visible blocks, and evaluate the mask only in those that it changes

The flags are computed once for all the heads and queries that share a mask.
"""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from polytape._base.dtypes import bool_, int32
from polytape._base.symbolic.bounds import always_less
from polytape._base.symbolic.sizes import is_static
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index, flatten, unflatten
from polytape._kernel.memory import Memory
from polytape._kernel.scalar import Scalar, constant, maximum, minimum, scalar, where
from polytape._templates.attention.problem import Attention
from polytape._templates.candidate import Part, Scratch, ceil_div, ceil_power_of_two
from polytape._templates.elementwise import workgroup_size
from polytape._templates.fused import Fused
from polytape._templates.reduce.workgroup import workgroup_reduce
from polytape._templates.tiles.matrix import Block, Matrix
from polytape._templates.tiles.rows import RowLayout, RowTiles, Step, Values
from polytape._templates.tiles.unit_rows import UnitLayout

_VISIBLE, _CHANGED = 1, 2
_RUNS_IN_FLIGHT = 4
_MIN_PEELED_BLOCK = 64  # A smaller one is chosen for lengths that are all in one partial block.


class BlockFlags:
    """The flags for blocks of `queries` by `keys` scores, in a scratch tensor."""

    def __init__(self, problem: Attention, queries: int, keys: int, scratch: Scratch) -> None:
        self._problem, self._block = problem, (queries, keys)
        sizes = (
            *problem.batch_shape,
            ceil_div(problem.queries, queries),
            ceil_div(problem.keys, keys),
        )
        self._shape = [n if axis in problem.mask_axes.used else 1 for axis, n in enumerate(sizes)]
        self._value = scratch.new(math.prod(self._shape), int32)

    def load(self, fused: Fused, head: Index, query_block: Index, key_block: Index) -> Scalar:
        index = [*unflatten(head, self._problem.batch_shape), query_block, key_block]
        return fused.memory[self._value].load(flatten(index, self._shape))

    def part(self, spec: DeviceSpec) -> Part:
        """Return the kernel that computes them."""
        problem, rank = self._problem, len(self._problem.batch_shape)
        rows = self._block[0] if rank in problem.mask_axes.used else 1
        vec4s = self._block[1] // 4
        threads, count = workgroup_size(spec), math.prod(self._shape)
        lanes = 1 if spec.cpu else min(threads, ceil_power_of_two(rows * vec4s))
        runs = ceil_div(rows * vec4s, lanes)
        unroll = math.gcd(runs, _RUNS_IN_FLIGHT)

        def emit(memory: Sequence[Memory], workgroup: Index) -> None:
            assert problem.mask is not None
            fused, flags = Fused(problem.body, memory), k.Variable(constant(0, int32))
            block, lane = divmod(workgroup * threads + k.thread(), lanes)
            *batch, query_block, key_block = unflatten(block.clamp(count), self._shape)
            head = flatten(batch, problem.batch_shape)
            with k.loop(runs // unroll) as step:
                elements = []
                for i in range(unroll):
                    item = ((step * unroll + i) * lanes + lane).clamp(rows * vec4s)
                    query = (query_block * self._block[0] + item // vec4s).clamp(problem.queries)
                    keys = k.clamped_run(key_block * vec4s + item % vec4s, 4, problem.keys)
                    elements += [problem.mask.element(head, query, key) for key, _ in keys]
                fused.prefetch(elements)
                found = (_flags_of(fused.at(*element)) for element in elements)
                flags.set(functools.reduce(operator.or_, found, flags.get()))
            total = workgroup_reduce(flags.get(), operator.or_, lanes, 1, spec.subgroup)
            with k.when(scalar(lane) == 0), k.below(block, count) as position:
                memory[self._value].store(position, total)

        return Part(threads, ceil_div(count * lanes, threads), emit)


def _flags_of(mask: Scalar) -> Scalar:
    if mask.dtype == bool_:
        return where(mask, constant(_VISIBLE, int32), _CHANGED)
    visible = where(mask == -math.inf, constant(0, int32), _VISIBLE)
    return visible | where(mask == 0, constant(0, int32), _CHANGED)


def _as_bias(mask: Scalar) -> Scalar:
    return where(mask, constant(0, "float32"), -math.inf)


class Masking:
    """The mask as one workgroup sees it. It keeps queries or, if `transposed`, keys.

    Attributes:
        head: Its head.
        first_row: The first of the rows that it keeps.
    """

    def __init__(
        self,
        problem: Attention,
        layout: RowLayout,
        tiles: RowTiles,
        fused: Fused,
        position: tuple[Index, Index],
        flags: BlockFlags | None,
        *,
        transposed: bool = False,
    ) -> None:
        """The position is the workgroup's head, and the number of its tile of rows."""
        self._problem, self._layout, self._tiles, self._fused = problem, layout, tiles, fused
        (self.head, self._tile), self._flags, self._transposed = position, flags, transposed
        self.first_row = self._tile * layout.rows
        self._columns = problem.queries if transposed else problem.keys
        self._blocks = ceil_div(self._columns, layout.block)
        self._is_staged = layout.stages_bias and problem.stages_mask
        self._unstaged = problem.masks[1:] if self._is_staged else problem.masks
        self._masks_every_step = problem.modifies_scores or (
            problem.mask is not None and flags is None
        )
        self._is_whole = False  # Whether the block is known to end within the columns.

    def find_steps(self, spec: DeviceSpec) -> Index:
        """Return how many blocks to visit, leaving out the hidden ones at both ends."""
        layout, blocks = self._layout, self._blocks
        first, end = Index(), Index(blocks)
        if self._problem.causal and (layout.has_varying_steps or spec.branch_barriers):
            if self._transposed:
                first = (self.first_row // layout.block).clamp(blocks + 1)
            else:
                end = ((self.first_row + layout.rows + layout.block - 1) // layout.block).clamp(
                    blocks + 1
                )
        if self._flags is not None and layout.has_varying_steps:
            low, high = k.Variable(constant(blocks, int32)), k.Variable(constant(0, int32))
            with k.loop(blocks) as block:
                is_visible = (self._load_flags(block) & _VISIBLE) != 0
                low.set(where(is_visible & (low.get() == blocks), scalar(block), low.get()))
                high.set(where(is_visible, scalar(block + 1), high.get()))
            first = k.index(maximum(low.get(), scalar(first)), blocks + 1)
            end = k.index(minimum(high.get(), scalar(end)), blocks + 1)
        self._first = first
        return (end - first).clamp(blocks + 1)

    def _block(self, step: Index) -> Index:
        return (self._first + step).clamp(self._blocks)

    def first_column(self, step: Index) -> Index:
        column, rest = self._block(step) * self._layout.block, self._layout.block - 1
        return (column + rest).assume_below(self._columns) - rest if self._is_whole else column

    def peeled(self, step: Index, emit: Callable[[Masking], Values]) -> Values:
        """Emit a step's scores twice if that saves the bounds checks of all but a partial block.

        They matter where matrix units leave masking as much of the work, and the length is dynamic.
        """
        layout, tiles = self._layout, self._tiles
        is_long = not is_static(self._columns) and layout.block >= _MIN_PEELED_BLOCK
        if not (is_long and isinstance(layout, UnitLayout) and self._masks_every_step):
            return emit(self)
        is_whole = k.is_below(self.first_column(step) + layout.block - 1, self._columns)
        zeros = [constant(0, self._problem.dtype)] * len(tiles.own_columns)
        scores, case = k.Registers([zeros] * len(tiles.own_rows)), copy.copy(self)

        def emit_case(truth: bool) -> None:
            case._is_whole = truth
            scores.set(emit(case))

        in_cases(True if is_whole is None else is_whole, emit_case)
        return scores.get()

    def _load_flags(self, block: Index) -> Scalar:
        assert self._flags is not None
        blocks = (block, self._tile) if self._transposed else (self._tile, block)
        return self._flags.load(self._fused, self.head, *blocks)

    def _ordered(self, row: Index, column: Index) -> tuple[Index, Index]:
        """Return the query and the key."""
        return (column, row) if self._transposed else (row, column)

    def bias(self, step: Index) -> Block | None:
        """Return the block of the mask to stage, if loading it score by score would be slow."""
        mask: Matrix | None = self._problem.mask
        if mask is None or not self._is_staged:
            return None
        if not self._problem.has_bias:
            mask = replace(mask, dtype=self._problem.q.dtype, convert=_as_bias)
        return Block(mask, self.head, *self._ordered(self.first_row, self.first_column(step)))

    def is_visible(self, step: Index) -> Scalar | None:
        if self._flags is None:
            return None
        return (self._load_flags(self._block(step)) & _VISIBLE) != 0

    def changes(self, step: Index) -> Scalar | bool:
        """Return whether any score of a step is masked, biased or past the end."""
        problem, layout, column = self._problem, self._layout, self.first_column(step)
        if self._masks_every_step:
            return True
        conditions = []
        if self._flags is not None:
            conditions.append((self._load_flags(self._block(step)) & _CHANGED) != 0)
        if self._columns % layout.block:
            conditions.append(scalar(column) > self._columns - layout.block)
        if problem.causal:
            query, _ = self._ordered(self.first_row, column)
            _, key = self._ordered(self.first_row + layout.rows - 1, column + layout.block - 1)
            conditions.append(scalar(key) > scalar(query))
        return functools.reduce(operator.or_, conditions) if conditions else False

    def positions(self, step: Index) -> list[list[tuple[Index, Index]]]:
        """Return the query and the key of each of this thread's scores, clamped."""
        problem, first = self._problem, self.first_column(step)
        return [
            [
                (query.clamp(problem.queries), key.clamp(problem.keys))
                for query, key in (
                    self._ordered(self.first_row + row, first + column)
                    for column in self._tiles.own_columns
                )
            ]
            for row in self._tiles.own_rows
        ]

    def prefetch(self, step: Index) -> None:
        """Start the loads of the masks that are evaluated in every step."""
        if self._unstaged and self._flags is None:
            positions = [x for row in self.positions(step) for x in row]
            self._fused.prefetch(
                mask.element(self.head, *x) for mask in self._unstaged for x in positions
            )

    def apply(self, step: Step, scores: Values) -> Values:
        """Add the bias to the scores, and make the masked ones -inf."""
        problem, first, tiles = self._problem, self.first_column(step.number), self._tiles
        masks = self._masks(step)
        result: Values = []
        for i, row in enumerate(tiles.own_rows):
            result.append([])
            for j, column in enumerate(tiles.own_columns):
                score = problem.masked(scores[i][j], [mask[i][j] for mask in masks])
                is_inside = _is_before(first + column, Index(self._columns))
                if problem.causal:
                    query, key = self._ordered(self.first_row + row, first + column)
                    is_inside = k.all_of(is_inside, _is_before(key, query + 1))
                result[-1].append(k.masked(is_inside, score, -math.inf))
        return result

    def dropped(self, step: Index, weights: Values) -> Values:
        """Apply dropout, if there is any."""
        weigh = self._problem.weigh
        if weigh is None:
            return weights
        return [
            [x * weigh(self._fused, self.head, *at) for x, at in zip(*rows, strict=True)]
            for rows in zip(weights, self.positions(step), strict=True)
        ]

    def _masks(self, step: Step) -> list[Values]:
        masks = [step.bias()] if self._is_staged else []
        for mask in self._unstaged:
            rows = self.positions(step.number)
            masks.append([[self._fused.at(*mask.element(self.head, *x)) for x in y] for y in rows])
        return masks


def _is_before(position: Index, end: Index) -> Scalar | None:
    """Compare so that all of a thread's positions share everything but a constant."""
    gap = position - end
    return None if always_less(gap.high, 0) else scalar(gap - gap.constant) < -gap.constant


def in_cases(condition: Scalar | bool, emit: Callable[[bool], None]) -> None:
    """Emit code for each truth that a condition can have."""
    if isinstance(condition, bool):
        emit(condition)
        return
    for truth in (True, False):
        with k.when(condition if truth else ~condition):
            emit(truth)
