"""Decode attention: up to three queries over a KV cache, which skips the keys that are masked.

    one workgroup for each head and query, and for each split of the keys (flash-decoding)
    each team of a few lanes: an online softmax over its own keys
    at the end: rescale the teams' sums to one maximum, and add them

The teams exchange nothing until all keys have been read. A team's lanes add up each dot product by
shuffles or, if the head is too large for one subgroup, through workgroup memory.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from polytape._base.dtypes import float32, int32, is_half
from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.builder import current
from polytape._kernel.functions import exp
from polytape._kernel.index import Index, unflatten
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, fma, maximum, scalar, where
from polytape._templates.attention.output import AttentionOutput
from polytape._templates.attention.problem import Attention
from polytape._templates.candidate import (
    Candidate,
    Part,
    ceil_div,
    floor_power_of_two,
    modest_local_bytes,
    split_steps,
)
from polytape._templates.fused import Fused
from polytape._templates.reduce.workgroup import subgroup_reduce, tree_reduce, workgroup_reduce

MAX_QUERIES = 3
_MAX_VEC4S = 4  # Of a key or of a value, for each lane.
_MAX_LANES = 32  # Of a team that is larger than a subgroup.
_REGISTERS = 80  # For each of 512 threads. The rest of a core holds a workgroup of the next GEMV.
_CORE_SHARE = 1 / 8  # The part of the memory's throughput that one core can draw on its own.


def decode_candidates(problem: Attention, spec: DeviceSpec) -> list[Candidate]:
    lanes = _lanes(problem.depth, problem.width, spec)
    keys, queries = hint(problem.keys), hint(problem.queries)
    if not lanes or queries > MAX_QUERIES or problem.dtype != float32 or problem.weigh:
        return []
    rows, splits = hint(problem.heads) * queries, 1
    if problem.span is None:
        span = kv_span(rows, keys, problem.depth, problem.width, spec)
        splits = ceil_div(keys, span)
    # Many small workgroups fill the device as well as a few large ones, and have less to reduce.
    most = min(spec.threads, _threads(spec) if rows * splits <= spec.cores else 256)
    unit = max(lanes, _subgroup(spec))  # So many threads leave one row of sums in workgroup memory.
    most = min(most, modest_local_bytes(spec) // 8 // (problem.width + 4) * unit)
    threads = floor_power_of_two(max(min(most, keys * lanes), unit))
    sizes = dict.fromkeys((threads, max(threads // 2, unit)))
    return [_Decode(problem, size, lanes, splits, spec).candidate() for size in sizes]


def kv_span(
    rows: int, keys: int, depth: int, width: int, spec: DeviceSpec, max_splits: float = math.inf
) -> int:
    """Return how many keys each workgroup should take, for `rows` queries over all heads.

    The result is at least `keys` if they should not be split. It keeps to `max_splits` unless
    further splits would save more time than a launch takes.
    """
    lanes = _lanes(depth, width, spec)
    if not lanes:
        return keys
    step = per_launch = max(_launch_elements(spec) // (depth + width), 1)
    if spec.dependent_launch or spec.chain:  # Launches are cheap, so aim for a single step.
        teams = min(_threads(spec), spec.threads) // lanes
        step = teams * (2 * _MAX_VEC4S // ceil_div(max(depth, width), 4 * lanes))
    # A stage of a persistent kernel has one workgroup for each core.
    workgroups = spec.cores if spec.chain else 2 * spec.cores
    splits = max(min(ceil_div(keys, step), workgroups // rows), 1)
    if splits > max_splits and keys / max_splits - keys / splits <= per_launch:
        splits = int(max_splits)
    return ceil_div(keys, splits * step) * step


def _launch_elements(spec: DeviceSpec) -> int:
    """Return about how many float32 elements one core reads in the time of a launch."""
    launch_bytes = spec.costs.launch_seconds * spec.costs.bytes_per_second
    return floor_power_of_two(int(launch_bytes * _CORE_SHARE / 4))


def _subgroup(spec: DeviceSpec) -> int:
    """Return how many threads of one workgroup can exchange values by shuffles."""
    return min(spec.subgroup, floor_power_of_two(spec.threads))


def _threads(spec: DeviceSpec) -> int:
    """Return the largest workgroup worth using. A persistent kernel's bodies all have 256."""
    if spec.dependent_launch:
        return 512  # This leaves registers for the next kernel, which starts early.
    return 256 if spec.chain else 1024


def _lanes(depth: int, width: int, spec: DeviceSpec) -> int:
    """Return how many threads share a key, or 0 if the template does not take such keys."""
    if spec.cpu or depth % 4 or width % 4:
        return 0

    def needed(vec4s_per_lane: int) -> int:
        return 1 << max(ceil_div(max(depth, width), 4 * vec4s_per_lane) - 1, 0).bit_length()

    lanes = max(min(needed(2), _subgroup(spec)), needed(_MAX_VEC4S))
    return lanes if lanes <= min(max(spec.subgroup, _MAX_LANES), spec.threads) else 0


class _Decode:
    """Threads past the last key or column repeat the last one, and are masked."""

    def __init__(
        self, problem: Attention, threads: int, lanes: int, splits: int, spec: DeviceSpec
    ) -> None:
        self.problem, self.threads, self.lanes, self.spec = problem, threads, lanes, spec
        self.is_wide = spec.async_copies and is_half(problem.k.dtype) and problem.k.is_copyable
        self.teams, self.teams_per_subgroup = threads // lanes, max(_subgroup(spec) // lanes, 1)
        vec4s = ceil_div(max(problem.depth, problem.width), 4 * lanes)
        has_spare_registers = threads <= 512 and spec.costs.thread_registers >= 128
        vec4s_in_registers = _MAX_VEC4S * (2 if has_spare_registers else 1)
        self.team_keys = min(
            vec4s_in_registers // vec4s, ceil_div(hint(problem.keys), self.teams * splits)
        )
        step_keys = self.teams * self.team_keys
        self.steps, splits = split_steps(ceil_div(problem.keys, step_keys), splits)
        self.output = AttentionOutput(problem, splits)

    def candidate(self) -> Candidate:
        workgroups = self.problem.heads * self.problem.queries * self.output.splits
        part = Part(self.threads, workgroups, self._emit)
        return self.output.candidate(f"decoding-{self.threads}", part, self.spec)

    def _columns(self, size: int) -> list[tuple[list[Index], Scalar | None]]:
        """Return this lane's vec4s along a feature axis, each with whether it is in range."""
        lane, starts = k.thread() % self.lanes, range(0, size // 4, self.lanes)
        vec4s = [lane + start for start in starts]
        if self.is_wide and size % (8 * self.lanes) == 0:  # Two adjacent ones are one load.
            vec4s = [lane * 2 + start + i for start in starts[::2] for i in (0, 1)]
        return [
            ([vec4.clamp(size // 4) * 4 + i for i in range(4)], k.is_below(vec4, size // 4))
            for vec4 in vec4s
        ]

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        problem, fused = self.problem, Fused(self.problem.body, memory, wide=self.is_wide)
        if self.spec.dependent_launch and self.threads == _threads(self.spec):
            current().body.registers = _REGISTERS
        grid = problem.heads, problem.queries, self.output.splits
        head, query, split = unflatten(workgroup, grid)
        depths, widths = self._columns(problem.depth), self._columns(problem.width)
        zero, minus_infinity = constant(0, float32), constant(-math.inf, float32)

        def unmasked_rows(step: Index) -> tuple[list[Index], list[Index], Scalar | None]:
            team = (split * self.steps + step) * self.teams + k.thread() // self.lanes
            keys = [team * self.team_keys + i for i in range(self.team_keys)]
            unmasked = [score(key, zero) != minus_infinity for key in keys]
            return keys, *self._rows_to_load(keys, unmasked)

        def score(key: Index, dot: Scalar) -> Scalar:
            adjusted = problem.adjust(fused, head, query, key.clamp(problem.keys), dot)
            return k.masked(k.is_below(key, problem.keys), adjusted, minus_infinity)

        only_step = unmasked_rows(Index()) if self.steps == 1 else None
        if only_step is not None:  # The query's prologue, such as RoPE, runs while the rows load.
            features = [[d for vec4, _ in own for d in vec4] for own in (depths, widths)]
            fused.prefetch(problem.q.element(head, query, d) for d in features[0])
            for matrix, columns in zip((problem.k, problem.v), features, strict=True):
                problem.prefetch(fused, matrix, head, only_step[1], columns)
        q = [[problem.query(fused, head, query, d) for d in vec4] for vec4, _ in depths]

        def partial_dot(key: Index) -> Scalar:
            total = zero
            for q_vec4, (vec4, in_range) in zip(q, depths, strict=True):
                added = total
                for x, d in zip(q_vec4, vec4, strict=True):
                    added = fma(x, problem.key(fused, head, key, d), added)
                total = k.masked(in_range, added, total)
            return total

        # The last accumulator is the softmax's denominator.
        running_max = k.Variable(minus_infinity)
        sums = k.Registers([[zero] * (4 * len(widths) + 1)])
        exchange = None
        if self.lanes > self.spec.subgroup:
            exchange = _DotExchange(self.threads, self.lanes, self.team_keys)
        with k.loop(self.steps) as step:
            keys, rows, any_unmasked = only_step or unmasked_rows(step)
            if exchange is not None:
                with k.when(any_unmasked):
                    exchange.put(step, [partial_dot(row) for row in rows])
                k.barrier()  # Outside the branches, which some teams skip.
            with k.when(any_unmasked):
                dots = [partial_dot(row) for row in rows] if exchange is None else []
                values = [
                    [problem.value(fused, head, row, d) for vec4, _ in widths for d in vec4]
                    for row in rows
                ]
                if exchange is None:
                    dots = [subgroup_reduce(dot, operator.add, self.lanes) for dot in dots]
                else:
                    dots = exchange.totals(step)
                scores = [score(key, dot) for key, dot in zip(keys, dots, strict=True)]
                new_max = functools.reduce(maximum, scores, running_max.get())
                if self.steps != 1:
                    sums.set([_rescaled(sums.get()[0], running_max.get(), new_max)])
                for key_score, value in zip(scores, values, strict=True):
                    weight = problem.weight(key_score - new_max)
                    with k.when(key_score != minus_infinity):  # A masked key's value may be NaN.
                        pairs = zip([*value, constant(1, float32)], sums.get()[0], strict=True)
                        sums.set([[fma(weight, x, total) for x, total in pairs]])
                running_max.set(new_max)
        subgroup = self.spec.subgroup
        row_max = workgroup_reduce(running_max.get(), maximum, self.teams, self.lanes, subgroup)
        self._store(fused, workgroup, row_max, _rescaled(sums.get()[0], running_max.get(), row_max))

    def _rows_to_load(
        self, keys: list[Index], unmasked: list[Scalar]
    ) -> tuple[list[Index], Scalar | None]:
        """Return the rows of the cache to load for these keys, and whether to run the step."""
        count = self.problem.keys
        rows = [key.clamp(count) for key in keys]
        if self.steps == 1:
            # Without a branch the loads can start early. Masked keys all load row 0 instead.
            pairs = zip(rows, unmasked, strict=True)
            return [k.index(where(is_used, scalar(row), 0), count) for row, is_used in pairs], None
        in_team = functools.reduce(operator.or_, unmasked).astype(int32)
        return rows, subgroup_reduce(in_team, operator.or_, self.teams_per_subgroup, self.lanes)

    def _store(self, fused: Fused, position: Index, row_max: Scalar, sums: list[Scalar]) -> None:
        """Add up the teams: by shuffles within each subgroup, then with a thread a column."""
        width, subgroups = self.problem.width, self.teams // self.teams_per_subgroup
        sums = [subgroup_reduce(x, operator.add, self.teams_per_subgroup, self.lanes) for x in sums]
        subgroup, lane = divmod(k.thread(), self.lanes * self.teams_per_subgroup)
        partial_sums, denominators = local(float32, subgroups * width), local(float32, subgroups)
        with k.when(k.is_below(lane, self.lanes)):
            for i, (vec4, in_range) in enumerate(self._columns(width)):
                with k.when(in_range):
                    for column, total in zip(vec4, sums[4 * i :], strict=False):
                        partial_sums.store(subgroup * width + column, total)
        with k.when(scalar(lane) == 0):
            denominators.store(subgroup, sums[-1])
        k.barrier()
        for start in range(0, width, self.threads):
            with k.below(k.thread() + start, width) as column:
                terms = [partial_sums.load(column + i * width) for i in range(subgroups)]
                total = tree_reduce(operator.add, terms)
                denominator = tree_reduce(
                    operator.add, list(map(denominators.load, range(subgroups)))
                )
                self.output.store(fused, position, [column], [total], (row_max, denominator))


class _DotExchange:
    """Adds up the partial dot products of a team's lanes through workgroup memory.

    The steps use two buffers in turn, so each needs only one barrier, between `put` and `totals`.
    """

    def __init__(self, threads: int, lanes: int, keys: int) -> None:
        self._threads, self._lanes, self._keys = threads, lanes, keys
        self._memory = local(float32, 2 * keys * threads)

    def put(self, step: Index, partial_dots: list[Scalar]) -> None:
        for key, dot in enumerate(partial_dots):
            self._memory.store(self._start(step, key) + k.thread(), dot)

    def totals(self, step: Index) -> list[Scalar]:
        """Return the dot product for each of the team's keys. All lanes get the same bits."""
        team = k.thread() // self._lanes * self._lanes
        starts = [self._start(step, key) + team for key in range(self._keys)]
        return [
            tree_reduce(operator.add, [self._memory.load(start + i) for i in range(self._lanes)])
            for start in starts
        ]

    def _start(self, step: Index, key: int) -> Index:
        return (step % 2 * self._keys + key) * self._threads


def _rescaled(sums: list[Scalar], old_max: Scalar, new_max: Scalar) -> list[Scalar]:
    """Return the sums of an online softmax, relative to a new maximum."""
    factor = where(new_max == -math.inf, 1, exp(old_max - new_max))
    return [total * factor for total in sums]
