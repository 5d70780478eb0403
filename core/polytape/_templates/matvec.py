"""A matrix times one vector, at the speed of memory.

Every thread asks for all of its weights first. The workgroup makes the vector meanwhile, with any
norm that was absorbed, so that a launch waits for memory just once.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from polytape._base.dtypes import float32, widened
from polytape._base.op import Reduction
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, fma, scalar
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.fold import Layout, Sweep
from polytape._templates.fused import Element, Fused, anchors, is_pointwise, leaves
from polytape._templates.map import workgroup_size
from polytape._templates.product import Factor, Product
from polytape._templates.reduce import problem_of
from polytape._templates.sharing import shuffled

_PER_THREAD = 64  # The most terms of one row that a thread takes.
_HELD = 96  # Weights that can wait in a thread's registers.
_ROWS = 8


@dataclass(frozen=True)
class _Shape:
    """`lanes` threads share `rows` rows, and each takes `run` neighbouring terms at a time."""

    lanes: int
    rows: int
    run: int


def can_absorb(body: Graph, length: int, limits: Limits) -> bool:
    """Whether this template would take the body with reductions over so many elements added."""
    product = Product.of(body)
    if product is None or not _suits(product, limits):
        return False
    return length <= 2 * product.k and 8 * product.k <= limits.local_bytes - _sums_bytes(limits)


def matvec_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    product = Product.of(body, beside_others=True)
    if product is None or not (len(anchors(body)) > 1 or _suits(product, limits)):
        return []
    matrix = _factors(product)[1]
    read = leaves(body, [matrix.element(*matrix.symbols())])
    bits = max(8 * max((body.values[v].nbytes for v, _ in read), default=1) // _size(matrix), 1)
    # Enough for each thread that its loads keep memory busy, unless threads would be too few.
    share = min(max(_size(matrix) // (limits.cores * 512), 24), 1536 // max(bits, 8))
    share = max(share, 2)  # A small slice of a large tensor seems to have very many bits.
    shapes = dict.fromkeys(_shape(product, bits, n, limits) for n in (share, share * 2, share // 2))
    return [_Kernel(product, shape, limits).candidate() for shape in shapes]


def _factors(product: Product) -> tuple[Factor, Factor]:
    """The vector and the matrix."""
    return (product.a, product.b) if product.m == 1 else (product.b, product.a)


def _size(factor: Factor) -> int:
    return factor.outer * factor.inner


def _sums_bytes(limits: Limits) -> int:
    """The most that a workgroup needs to add up its rows, and to pool a norm's passes."""
    return 4 * workgroup_size(limits) * (ceil_div(_ROWS, limits.subgroup) + 9)


def _suits(product: Product, limits: Limits) -> bool:
    return (
        not limits.cpu
        and product.batch == 1 == min(product.m, product.n)
        and widened(product.dtype) == float32
        and product.k % 4 == 0
        and 64 <= product.k <= _PER_THREAD * workgroup_size(limits)
        and product.m * product.n >= 16
        and _factors(product)[1].inner_contiguous
    )


def _shape(product: Product, bits: int, share: int, limits: Limits) -> _Shape:
    """The layout that wastes least, with about `share` weights for each thread."""
    threads = workgroup_size(limits)
    run = max(n for n in (4, 8, 16, 32) if n == 4 or _fills(n, product.k, bits, share))
    run = max(run, math.gcd(32 // bits, product.k)) if bits < 8 else run

    def cost(lanes: int) -> float:
        own = ceil_div(product.k, lanes * run) * run
        waste = own * lanes / product.k
        return waste * max(own / min(share, _PER_THREAD), 1) * (1 + 6 / own) * (1 + 2 / lanes)

    lanes = min((1 << i for i in range(threads.bit_length())), key=cost)
    own, teams = ceil_div(product.k, lanes * run) * run, threads // lanes
    # A core's workgroups would each make the vector, so one for each core is best where it fits.
    rows = ceil_div(product.m * product.n, teams * limits.cores)
    if rows > _ROWS or rows * own > min(3 * share, _HELD):
        rows = 1 << (max(min(share // own, _ROWS), 1).bit_length() - 1)
    return _Shape(lanes, rows, run)


def _fills(run: int, terms: int, bits: int, share: int) -> bool:
    """Whether packed weights can be read so many at a time, in 16 bytes or fewer."""
    return bits < 16 and run * bits <= 128 and terms % run == 0 and 3 * run <= share


class _Kernel:
    """Threads beyond the last row or term repeat the last one, and are masked."""

    def __init__(self, product: Product, shape: _Shape, limits: Limits) -> None:
        self.product, self.shape, self.limits = product, shape, limits
        self.vector, self.matrix = _factors(product)
        self.threads, self.runs = workgroup_size(limits), product.k // shape.run
        self.block = self.threads // shape.lanes * shape.rows
        self.workgroups = ceil_div(self.matrix.outer, self.block)
        body = product.body
        self.norm = None
        if any(isinstance(command.op.lowering, Reduction) for command in body.commands):
            self.norm = Sweep(problem_of(body), Layout(self.threads), limits)
        # In a chain the vector may come past the nearest cache, where long runs are dear to gather.
        is_dear = self._behind(self.vector) > 1 or (limits.chain > 0 and shape.run > 4)
        self.staged = is_dear and 4 * product.k <= limits.local_bytes - _sums_bytes(limits)

    def candidate(self) -> Candidate:
        name = f"matvec-{self.shape.lanes}x{self.shape.rows}x{self.shape.run}"
        return Candidate(name, (Part(self.threads, self.workgroups, self._emit),))

    def _behind(self, factor: Factor) -> int:
        """How many commands of arithmetic lead to a factor."""
        needed, count = {factor.value}, 0
        for command in reversed(factor.body.commands):
            if command.result in needed:
                needed.update(command.operands)
                count += command.op.is_elementwise or not is_pointwise(command)
        return count

    def _terms(self, factor: Factor, outer: Index, run: Index) -> list[Element]:
        first = run.clamp(self.runs) * self.shape.run
        return [factor.element(Index(), outer, first + i) for i in range(self.shape.run)]

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        product, shape, fused = self.product, self.shape, Fused(self.product.body, memory)
        team, lane = divmod(k.thread(), shape.lanes)
        first, count = workgroup * self.block, self.matrix.outer
        rows = [(first + team * shape.rows + r).clamp(count) for r in range(shape.rows)]
        runs = [lane + start for start in range(0, self.runs, shape.lanes)]
        weights = [[self._terms(self.matrix, row, run) for row in rows] for run in runs]
        every = [element for of_run in weights for of_row in of_run for element in of_row]
        fused._prefetch(every)
        # The thread that will finish a row asks for its bias now.
        places = [k.thread() + start for start in range(0, self.block, self.threads)]
        finished = [(first + place).clamp(count) for place in places]
        fused._prefetch((value, row) for row in finished for value in product.body.outputs)
        # Weights that are few enough to wait in registers can be unpacked ahead as well.
        read = leaves(product.body, every[:1])
        if (
            (self.limits.overlaps or self.limits.chain)
            and len(every) <= _HELD
            and self.workgroups <= 4 * self.limits.cores
            and all(v not in product.body.producers for v, _ in read)
        ):
            k.compute_now([fused.at(*element) for element in every])

        totals = [constant(0, float32) for _ in rows]
        for run, terms, of_run in zip(runs, self._vector(fused, runs), weights, strict=True):
            for r, of_row in enumerate(of_run):
                total = totals[r]
                for x, element in zip(terms, of_row, strict=True):
                    total = fma(x, fused.at(*element), total)
                totals[r] = k.masked(k.is_below(run, self.runs), total, totals[r])

        near = min(shape.lanes, self.limits.subgroup)
        parts = shape.lanes // near
        sums = local(float32, self.block * parts)
        totals = [shuffled(total, operator.add, near) for total in totals]
        with k.when(scalar(lane % near) == 0 if near > 1 else None):
            for r, total in enumerate(totals):
                sums.store(lane // near * self.block + team * shape.rows + r, total)
        k.barrier()
        for place, row in zip(places, finished, strict=True):
            with k.below(place, self.block) as own, k.when(k.is_below(first + place, count)):
                found = [sums.load(own + part * self.block) for part in range(parts)]
                total = functools.reduce(operator.add, found)
                fused.write(product.body.outputs, [row], {product.result: [total]})

    def _vector(self, fused: Fused, runs: list[Index]) -> list[list[Scalar]]:
        """This thread's terms. A dear vector is made once, in workgroup memory."""
        quads, per_run = self.product.k // 4, self.shape.run // 4
        mine = [(k.thread() + start).clamp(quads) for start in range(0, quads, self.threads)]
        made = [[self.vector.element(Index(), Index(), q * 4 + i) for i in range(4)] for q in mine]
        if self.staged:
            fused._prefetch(element for quad in made for element in quad)
        if self.norm:
            self.norm.fold(fused, Index())
        if not self.staged:
            return [[fused.at(*x) for x in self._terms(self.vector, Index(), run)] for run in runs]
        # Neighbouring threads' runs lie side by side, a quad at a time.
        shared = local(float32, self.product.k, width=4)
        for start, quad, elements in zip(range(0, quads, self.threads), mine, made, strict=True):
            values = [fused.at(*element) for element in elements]
            with k.when(k.is_below(k.thread() + start, quads)):
                shared.store4(quad % per_run * self.runs + quad // per_run, values)
        k.barrier()
        return [
            [x for i in range(per_run) for x in shared.load4(run.clamp(self.runs) + i * self.runs)]
            for run in runs
        ]
