"""Attention for a few queries over a cache, which reads only the keys that the mask lets through.

A workgroup takes one query. A few lanes share each key, and every such team keeps a running
softmax of its own, so nothing is exchanged until the keys have gone by.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from polytape._base.dtypes import float32, int32
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.functions import exp
from polytape._kernel.index import Index, unflatten
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, fma, maximum, scalar, where
from polytape._templates.attention import Attention, Splits
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.sharing import by_halves, pooled, shuffled

_QUADS = 4  # The most of a key, or of a value, that a lane takes.
_ALONE_ELEMENTS = 1 << 17  # Reading so many on one core takes about as long as a second launch.


def piece_of(depth: int, width: int, limits: Limits) -> int:
    """The keys that a workgroup reads at once, where a second step costs little. Else 0."""
    lanes, threads = _lanes(depth, width, limits), min(_threads(limits), limits.threads)
    if not lanes or not (limits.overlaps or limits.chain):
        return 0
    return threads // lanes * (2 * _QUADS // ceil_div(max(depth, width), 4 * lanes))


def _threads(limits: Limits) -> int:
    """A chain's routines all have the usual number, and 1024 threads leave few registers."""
    return 512 if limits.overlaps else 256 if limits.chain else 1024


def _lanes(depth: int, width: int, limits: Limits) -> int:
    """How many share a key, or 0 if this template does not take such keys."""
    quads = max(depth, width) // 4
    lanes = min(1 << max(ceil_div(quads, 2) - 1, 0).bit_length(), limits.subgroup)
    return 0 if limits.cpu or depth % 4 or width % 4 or quads > lanes * _QUADS else lanes


def decoding_candidates(problem: Attention, limits: Limits) -> list[Candidate]:
    lanes = _lanes(problem.depth, problem.width, limits)
    if not lanes or problem.queries >= 4 or problem.dtype != float32 or problem.weigh:
        return []
    rows, most = problem.heads * problem.queries, _threads(limits)
    own = piece_of(problem.depth, problem.width, limits)
    own = own or _ALONE_ELEMENTS // (problem.depth + problem.width)
    splits = min(ceil_div(problem.keys, own), ceil_div(2 * limits.cores, rows))
    # Many small workgroups fill the device as well as few large ones, and have less to pool.
    most = min(limits.threads, most if rows * splits <= limits.cores else 256)
    most = min(most, limits.local_bytes // 8 // (problem.width + 4) * limits.subgroup)
    most = max(min(most, problem.keys * lanes), limits.subgroup)
    threads = 1 << (most.bit_length() - 1)
    counts = dict.fromkeys((threads, max(threads // 2, limits.subgroup)))
    return [_Kernel(problem, n, lanes, splits, limits).candidate() for n in counts]


class _Kernel:
    """Threads beyond the last key or column repeat the last one, and are masked."""

    def __init__(
        self, problem: Attention, threads: int, lanes: int, splits: int, limits: Limits
    ) -> None:
        self.problem, self.threads, self.lanes, self.limits = problem, threads, lanes, limits
        self.teams, self.near = threads // lanes, limits.subgroup // lanes
        quads = ceil_div(max(problem.depth, problem.width), 4 * lanes)
        held = _QUADS * (2 if threads <= 512 else 1)  # What the registers have room for.
        self.keys = min(held // quads, ceil_div(problem.keys, self.teams * splits))
        self.steps = ceil_div(problem.keys, self.teams * self.keys * splits)
        self.result = Splits(problem, ceil_div(problem.keys, self.teams * self.keys * self.steps))

    def candidate(self) -> Candidate:
        workgroups = self.problem.heads * self.problem.queries * self.result.count
        part = Part(self.threads, workgroups, self._emit)
        return self.result.candidate(f"decoding-{self.threads}", part, self.limits)

    def _columns(self, size: int) -> list[tuple[list[Index], Scalar | None]]:
        """This lane's quads of an axis, and whether each exists."""
        quads = [k.thread() % self.lanes + start for start in range(0, size // 4, self.lanes)]
        return [
            ([quad.clamp(size // 4) * 4 + i for i in range(4)], k.is_below(quad, size // 4))
            for quad in quads
        ]

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        problem, fused = self.problem, Fused(self.problem.body, memory)
        head, query, split = unflatten(
            workgroup, (problem.heads, problem.queries, self.result.count)
        )
        depths, widths = self._columns(problem.depth), self._columns(problem.width)
        asked = [[problem.query(fused, head, query, d) for d in quad] for quad, _ in depths]
        zero, nothing = constant(0, float32), constant(-math.inf, float32)

        def score(key: Index, product: Scalar) -> Scalar:
            found = problem.adjust(fused, head, query, key.clamp(problem.keys), product)
            return k.masked(k.is_below(key, problem.keys), found, nothing)

        def dot(key: Index) -> Scalar:
            total = zero
            for left, (quad, exists) in zip(asked, depths, strict=True):
                found = total
                for x, d in zip(left, quad, strict=True):
                    found = fma(x, problem.key(fused, head, key, d), found)
                total = k.masked(exists, found, total)
            return total

        # The last of the sums is that of the weights alone.
        peak, sums = k.Variable(nothing), k.Registers([[zero] * (4 * len(widths) + 1)])
        with k.loop(self.steps) as step:
            first = (
                (split * self.steps + step) * self.teams + k.thread() // self.lanes
            ) * self.keys
            keys = [first + i for i in range(self.keys)]
            wanted = [score(key, zero) != nothing for key in keys]
            held, busy = [key.clamp(problem.keys) for key in keys], None
            if self.steps == 1:
                # With no branch, the loads can start early. Masked keys all read the first.
                held = [
                    k.index(where(is_wanted, scalar(key), 0), problem.keys)
                    for key, is_wanted in zip(held, wanted, strict=True)
                ]
            else:
                some = functools.reduce(operator.or_, wanted).astype(int32)
                busy = shuffled(some, operator.or_, self.near, self.lanes)
            with k.when(busy):
                dots = [dot(key) for key in held]
                values = [
                    [problem.value(fused, head, key, d) for quad, _ in widths for d in quad]
                    for key in held
                ]
                products = [shuffled(x, operator.add, self.lanes) for x in dots]
                scores = [score(key, x) for key, x in zip(keys, products, strict=True)]
                top = functools.reduce(maximum, scores, peak.get())
                sums.set(
                    [_faded(sums.get()[0], peak.get(), top) if self.steps > 1 else sums.get()[0]]
                )
                for found, row in zip(scores, values, strict=True):
                    weight = exp(found - top)
                    with k.when(found != nothing):  # A masked key's values may be NaN.
                        pairs = zip([*row, constant(1, float32)], sums.get()[0], strict=True)
                        sums.set([[fma(weight, x, total) for x, total in pairs]])
                peak.set(top)
        top = pooled(peak.get(), maximum, self.teams, self.lanes, self.limits.subgroup)
        self._store(fused, workgroup, top, _faded(sums.get()[0], peak.get(), top))

    def _store(self, fused: Fused, place: Index, top: Scalar, totals: list[Scalar]) -> None:
        """Add up the teams: within a subgroup by shuffles, and then a thread for each column."""
        width, parts = self.problem.width, self.teams // self.near
        totals = [shuffled(total, operator.add, self.near, self.lanes) for total in totals]
        part, lane = divmod(k.thread(), self.limits.subgroup)
        shared, weights = local(float32, parts * width), local(float32, parts)
        with k.when(k.is_below(lane, self.lanes)):
            for i, (quad, exists) in enumerate(self._columns(width)):
                with k.when(exists):
                    for column, total in zip(quad, totals[4 * i :], strict=False):
                        shared.store(part * width + column, total)
        with k.when(scalar(lane) == 0):
            weights.store(part, totals[-1])
        k.barrier()
        for start in range(0, width, self.threads):
            with k.below(k.thread() + start, width) as column:
                total = by_halves(
                    operator.add, [shared.load(column + i * width) for i in range(parts)]
                )
                weight = by_halves(operator.add, [weights.load(i) for i in range(parts)])
                self.result.store(fused, place, [column], [total], (top, weight))


def _faded(totals: list[Scalar], peak: Scalar, top: Scalar) -> list[Scalar]:
    """Sums that were weighed against one top score, as against another."""
    fade = where(top == -math.inf, 1, exp(peak - top))
    return [total * fade for total in totals]
