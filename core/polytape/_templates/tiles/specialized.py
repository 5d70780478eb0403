"""Warp specialization: one team of a workgroup only copies tiles, and the others only multiply.

    producer:   wait(empty[stage]);  start the copies, which arrive at full[stage]
    consumers:  wait(full[stage]);   multiply;  arrive(empty[stage])

No barrier involves the whole workgroup, so the producer runs ahead into the next output tile while
the consumers are in an epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from polytape._base.dtypes import uint32
from polytape._kernel import control as k
from polytape._kernel import instructions as op
from polytape._kernel.index import Index
from polytape._kernel.memory import Pointer, local
from polytape._kernel.scalar import scalar
from polytape._templates.fused import Fused
from polytape._templates.tiles.matrix import Block, Matrix
from polytape._templates.tiles.mma import SUBGROUP, Team
from polytape._templates.tiles.pipeline import start_copies
from polytape._templates.tiles.tile import Threads, Tile, copy_bulk

CONSUMERS = 2
BARRIER_BYTES = 512  # Enough for 30 stages.


class Ring:
    """The barriers of a ring of stages. Its steps are counted through all of a kernel's tiles.

    Args:
        matrices: Those that each stage holds a tile of.
        readers: How many of the consumers read each stage.
    """

    def __init__(
        self, fused: Fused, team: Team, matrices: Sequence[Matrix], stages: int, readers: int
    ) -> None:
        self._fused, self._team, self._stages = fused, team, stages
        others = [matrix for matrix in matrices if matrix.strided is None]
        self.is_all_bulk = not others
        self._has_bulk = len(others) < len(matrices)
        self._has_async = any(matrix.is_copyable for matrix in others)
        self._has_computed = any(map(_is_computed, matrices))
        threads = team.unit.threads
        arrivals = self._has_bulk + (self._has_async + self._has_computed) * threads
        self._barriers = local(uint32, 2 * (2 * stages + CONSUMERS))
        with k.below(k.thread(), stages) as stage:
            op.init_barrier(self._full(stage), arrivals)
            op.init_barrier(self._empty(stage), readers * threads // SUBGROUP)
        with k.below(k.thread(), CONSUMERS) as consumer:
            op.init_barrier(self._turn(consumer), threads // SUBGROUP)
        op.publish_tiles()
        k.barrier()

    def _barrier(self, number: Index) -> Pointer:
        return self._barriers.pointer(number * 2, 2)

    def _full(self, step: Index) -> Pointer:
        return self._barrier(step % self._stages)

    def _empty(self, step: Index) -> Pointer:
        return self._barrier(step % self._stages + self._stages)

    def _turn(self, consumer: Index) -> Pointer:
        return self._barrier(consumer + 2 * self._stages)

    @contextmanager
    def producer(self, team_number: Index, registers: int) -> Iterator[None]:
        """Run the `with` block in the last team, which then exits. One thread does bulk copies."""
        own = k.thread() % self._team.unit.threads
        with k.when(scalar(team_number) == CONSUMERS):
            op.release_registers(registers)
            with k.when(scalar(own) == 0 if self.is_all_bulk else None):
                yield
            if self._has_async:
                op.commit_copies()
                op.wait_copies(0)
            op.exit()

    def fill(self, steps: Mapping[Index, Sequence[tuple[Block, Tile]]]) -> None:
        """Fill the stages of some steps. What passes through registers is loaded at once."""
        threads = Threads(k.thread() % self._team.unit.threads, self._team.unit.threads)
        finishes = [
            start_copies(self._fused, [x for x in copies if _is_computed(x[0].matrix)], threads)
            for copies in steps.values()
        ]
        for (step, copies), finish in zip(steps.items(), finishes, strict=True):
            self._fill(step, copies, threads, finish)

    def _fill(
        self,
        step: Index,
        copies: Sequence[tuple[Block, Tile]],
        threads: Threads,
        finish: Callable[[], None],
    ) -> None:
        bulk = [(block, tile) for block, tile in copies if block.matrix.strided is not None]
        others = [(block, tile) for block, tile in copies if block.matrix.strided is None]
        op.wait_barrier(self._empty(step), (step // self._stages + 1) % 2)
        full = self._full(step)
        if bulk:
            with k.when(None if self.is_all_bulk else scalar(threads.own) == 0):
                op.arrive_and_expect(full, sum(2 * x.rows * x.columns for _, x in bulk))
                for block, tile in bulk:
                    copy_bulk(self._fused, block, tile, full)
        if self._has_async:
            start_copies(self._fused, [x for x in others if x[0].matrix.is_copyable], threads)
            op.arrive_after_copies(full)
        if self._has_computed:
            finish()
            op.publish_tiles()
            op.arrive(full)

    def acquire(self, step: Index) -> None:
        """Wait until a step's stage is full."""
        op.wait_barrier(self._full(step), step // self._stages % 2)
        if self._has_async:
            op.publish_tiles()

    def release(self, step: Index) -> None:
        """Say that this subgroup has finished with a step's stage."""
        self._arrive_once(self._empty(step))

    def wait_for_turn(self, consumer: Index, turn: Index) -> None:
        """Wait until the other consumer has acquired all earlier steps. Consumer 0 starts."""
        op.wait_barrier(self._turn(consumer), (turn + consumer + 1) % 2)

    def pass_turn(self, consumer: Index) -> None:
        self._arrive_once(self._turn(1 - consumer))

    def _arrive_once(self, barrier: Pointer) -> None:
        with k.when(scalar(self._team.lane) == 0):
            op.arrive(barrier)


def _is_computed(matrix: Matrix) -> bool:
    return matrix.strided is None and not matrix.is_copyable
