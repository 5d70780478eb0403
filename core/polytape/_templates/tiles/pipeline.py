"""Software pipelining, in which all threads of a workgroup both copy and multiply.

    start the copies for the first stages - 1 steps
    for each step:  wait for its tiles;  barrier;  start the copies for a later step;  use them

The barrier also shows that all threads have finished with the stage that is filled next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from polytape._base.symbolic.bounds import always_less, maximum
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel import instructions as op
from polytape._kernel.builder import current
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, scalar
from polytape._templates.fused import Fused
from polytape._templates.tiles.matrix import Block
from polytape._templates.tiles.mma import Team
from polytape._templates.tiles.tile import Threads, Tile, copy_async, copy_through_registers

_RESERVED_BYTES = 1024  # Of a core's workgroup memory, for each workgroup.
# Given a stage and a step, returns what to copy where.
Copies = Callable[[Index, Index], Sequence[tuple[Block, Tile]]]


def start_copies(
    fused: Fused,
    copies: Sequence[tuple[Block, Tile]],
    threads: Threads,
    needed: Scalar | None = None,
) -> Callable[[], None]:
    """Start to fill tiles. The returned function finishes those that pass through registers."""
    with k.when(needed):
        for block, tile in copies:
            if block.matrix.is_copyable:
                copy_async(fused, block, tile, threads)
    pending = [
        copy_through_registers(fused, block, tile, threads)
        for block, tile in copies
        if not block.matrix.is_copyable
    ]

    def finish() -> None:
        for store in pending:
            store()

    return finish


def local_bytes_at(spec: DeviceSpec, occupancy: int) -> int:
    """Return the workgroup memory that each workgroup can have, if so many share a core."""
    shared = max(spec.costs.local_bytes, spec.local_bytes)
    return min(spec.local_bytes, shared // occupancy - _RESERVED_BYTES)


class Pipeline:
    """A ring of at least two stages. Creating it starts the first copies.

    Args:
        others: Starts any further asynchronous copies for a stage and a step.
    """

    def __init__(
        self,
        fused: Fused,
        team: Team,
        steps: Index,
        stages: int,
        copies: Copies,
        others: Callable[[Index, Index], None] = lambda stage, step: None,
    ) -> None:
        self._fused, self._team, self._copies, self._others = fused, team, copies, others
        self._steps, self._stages = steps, stages
        with k.loop(stages - 1, unroll=False) as step:
            self._start(step)()
            op.commit_copies()

    def _start(self, step: Index) -> Callable[[], None]:
        needed = (
            None if always_less(step.high, self._steps.low) else scalar(step) < scalar(self._steps)
        )
        stage, step = step % self._stages, step.clamp(maximum(self._steps.high, 1))
        with k.when(needed):
            self._others(stage, step)
        threads = Threads(k.thread(), current().body.threads)
        return start_copies(self._fused, self._copies(stage, step), threads, needed)

    def wait_for_first(self) -> None:
        """Wait for the first step's tiles, and for any copies that were started before them."""
        op.wait_copies(self._stages - 2)
        self._team.publish()
        k.barrier()

    @contextmanager
    def loop(self) -> Iterator[tuple[Index, Index]]:
        """Run the `with` block for each step, given the stage that holds its tiles and the step."""
        with k.loop(self._steps, unroll=False) as step:
            self.wait_for_first()
            finish = None
            if not always_less(self._steps.high, self._stages):
                finish = self._start(step + (self._stages - 1))
            op.commit_copies()
            yield step % self._stages, step
            if finish is not None:
                finish()
