"""FlashAttention-2's forward pass on tile operations, with any mask, dropout and grouped heads.

    for each block of keys that is not wholly masked:
        weights = online_softmax(mask(q @ k.T));  sums += weights @ v
    result = sums / the softmax's denominator

See Dao (2023).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._kernel.scalar import Scalar, constant
from polytape._templates.attention import layouts, softmax
from polytape._templates.attention.masking import BlockFlags, Masking
from polytape._templates.attention.problem import Attention
from polytape._templates.candidate import Candidate, CostModel, Part, Scratch, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.tiles.matrix import Block
from polytape._templates.tiles.rows import RowLayout, RowTiles, Step, Streamed, Sums, Values
from polytape._templates.tiles.unit_rows import UnitLayout

_MIN_BLOCKS_TO_SKIP = 4  # With fewer, the launch that finds the hidden blocks saves too little.


def tiled_candidates(problem: Attention, spec: DeviceSpec) -> list[Candidate]:
    """Return a kernel for each layout, the most promising first."""
    found = []
    for layout in layouts.forward(problem, spec):
        scratch = Scratch(problem.body)
        flags = flags_for(problem, layout.rows, layout.block, scratch)
        steps = (*flag_parts(spec, flags), _Forward(problem, layout, flags, spec).part())
        model = None
        if isinstance(layout, UnitLayout):
            family = "flash" if flags is None else "block-sparse flash"
            model = CostModel(family, functools.partial(layouts.relative_time, problem, layout))
        found.append(Candidate(f"flash-{layout}", steps, tuple(scratch), cost_model=model))
    return found


def flags_for(problem: Attention, queries: int, keys: int, scratch: Scratch) -> BlockFlags | None:
    """Return the flags for blocks of this size, if they are worth computing."""
    is_long = hint(problem.keys) > (_MIN_BLOCKS_TO_SKIP - 1) * max(keys, 64)
    hides = problem.mask is not None and problem.score_mod is None
    return BlockFlags(problem, queries, keys, scratch) if hides and is_long else None


def flag_parts(spec: DeviceSpec, *flags: BlockFlags | None) -> list[Part]:
    return [x.part(spec) for x in flags if x is not None]


class QueryKernel:
    """A kernel in which each workgroup keeps a tile of one head's queries."""

    def __init__(
        self, problem: Attention, layout: RowLayout, flags: BlockFlags | None, spec: DeviceSpec
    ) -> None:
        self.problem, self.layout, self.flags, self.spec = problem, layout, flags, spec
        self.tiles = ceil_div(problem.queries, layout.rows)

    def part(self) -> Part:
        return Part(self.layout.threads, self.problem.heads * self.tiles, self._emit)

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        problem = self.problem
        fused = Fused(problem.body, memory, wide=self.spec.async_copies)
        if problem.causal or len(problem.batch_shape) in problem.mask_axes.used:
            # The last queries usually see the most keys, so they start first.
            later, head = divmod(workgroup, problem.heads)
            tile = self.tiles - 1 - later
        else:
            head, tile = divmod(workgroup, self.tiles)
        tiles = self.layout.open(fused)
        self.emit(
            fused, tiles, Masking(problem, self.layout, tiles, fused, (head, tile), self.flags)
        )

    def emit(self, fused: Fused, tiles: RowTiles, masking: Masking) -> None:
        raise NotImplementedError

    def streamed(self, masking: Masking, step: Index) -> Streamed:
        first, matrices = masking.first_column(step), (self.problem.k, self.problem.v)
        return Streamed(
            [Block(x, masking.head, first, Index()) for x in matrices], masking.bias(step)
        )

    def scores(self, dots: Sums, masking: Masking, step: Step) -> Values:
        """Return the masked scores of a step, given its dot products."""
        scores, changes = softmax.scaled(self.problem, dots.get()), masking.changes(step.number)
        if isinstance(changes, bool):
            return masking.apply(step, scores) if changes else scores
        copy = k.Registers(scores)
        with k.when(changes):
            copy.set(masking.apply(step, scores))
        return copy.get()


class _Forward(QueryKernel):
    def emit(self, fused: Fused, tiles: RowTiles, masking: Masking) -> None:
        problem, head = self.problem, masking.head
        is_exact = softmax.scales_scores(problem) or not isinstance(self.layout, UnitLayout)
        online = softmax.OnlineSoftmax(problem, tiles, is_exact=is_exact)
        sums, steps = tiles.accumulator(problem.width), masking.find_steps(self.spec)
        queries = Block(problem.q, head, masking.first_row, Index())
        with (
            tiles.stream([queries], steps, lambda i: self.streamed(masking, i)) as step,
            tiles.unless_hidden(masking.is_visible(step.number)),
        ):

            def scores(masking: Masking) -> Values:
                masking.prefetch(step.number)
                dots = tiles.product(step.resident[0], step.blocks[0])
                tiles.wait()
                return self.scores(dots, masking, step)

            weights = online.update(masking.peeled(step.number, scores), sums)
            tiles.accumulate((sums, masking.dropped(step.number, weights), step.blocks[1]))
            tiles.wait()

        def exact(query: Index, columns: list[Index]) -> list[Scalar]:
            def kept(key: Index) -> Scalar:
                weigh = problem.weigh
                return weigh(fused, head, query, key) if weigh else constant(1, problem.dtype)

            return softmax.exact_run(problem, fused, (head, query), columns, kept, problem.value)

        totals = [total for _, total in online.statistics()]
        results = softmax.normalized(problem, sums.get(), totals)
        tiles.drain(
            results, softmax.storing(fused, problem.result, (head, masking.first_row), exact)
        )
