"""Launch batching, or horizontal kernel fusion: independent steps run side by side in one launch.

launch(update of %w1, 4 workgroups); launch(update of %w2, 2 workgroups)
launch(6 workgroups): if workgroup < 4: update of %w1, else: update of %w2
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace

from polytape._compiler.launch.duration import step_seconds
from polytape._compiler.launch.lower import LoweredCandidate, Step
from polytape._compiler.memory.arenas import padded
from polytape._compiler.memory.slabs import Slabs
from polytape._device_spec import DeviceSpec
from polytape._kernel import ir

_MAX_STEPS = 64
_MAX_SLOW_STEPS = 4  # A slow compiler's time grows far faster than the size of the kernel.
_WINDOW = 4  # A step moves past at most so many launches.


@dataclass(eq=False)
class Batch:
    """The steps of one launch.

    Attributes:
        in_slab: The buffers that the kernel reaches through a slab.
        stage_starts: For a persistent kernel, the positions of the steps that wait for all earlier
            ones.
    """

    steps: list[Step]
    in_slab: set[int] = field(default_factory=set)
    stage_starts: tuple[int, ...] = ()

    @property
    def buffers(self) -> set[int]:
        return {buffer for step in self.steps for buffer in step.reads | step.writes}

    @property
    def writes(self) -> set[int]:
        return {buffer for step in self.steps for buffer in step.writes}

    @property
    def bodies(self) -> list[ir.KernelBody]:
        """The kernel bodies of its steps. A library call has none."""
        return [step.work for step in self.steps if isinstance(step.work, ir.KernelBody)]

    @property
    def workgroups(self) -> int:
        return sum(body.workgroups for body in self.bodies)

    @property
    def scalars(self) -> int:
        return sum(len(body.arguments) for body in self.bodies)

    @property
    def locals(self) -> dict[ir.Local, int]:
        """Its workgroup memory. A workgroup runs only one body, so all bodies use the same."""
        merged: dict[ir.Local, int] = {}
        for body in self.bodies:
            for local, length in body.locals.items():
                merged[local] = max(length, merged.get(local, 0))
        return merged

    def share(self, spec: DeviceSpec) -> float:
        """Return its estimated time as a share of the longest submission, or 0 without a limit."""
        if not spec.submission_seconds:
            return 0.0
        return (
            functools.reduce(operator.add, (step_seconds(x, spec) for x in self.steps))
            / spec.submission_seconds
        )

    def fits_one_kernel(self, slabs: Slabs, spec: DeviceSpec) -> bool:
        """Return whether the steps can be one kernel, leaving aside the number of bindings."""
        bodies = self.bodies
        return (
            len(bodies) == len(self.steps)
            and len({body.threads for body in bodies}) == 1
            and self.workgroups <= spec.grid
            and self.scalars <= spec.scalars
            and ir.local_bytes(self.locals) <= spec.local_bytes
            and all(padded(slabs.buffers[b].nbytes) <= spec.binding_bytes for b in self.buffers)
            and self.share(spec) <= 1
        )


_TryBatch = Callable[[list[Step]], Batch | None]


def batch_steps(
    steps: Sequence[Step], slabs: Slabs, spec: DeviceSpec, isolated: Container[LoweredCandidate]
) -> list[Batch]:
    """Return the launches for steps that are in a valid order. `isolated` ones share none."""

    def try_batch(steps: list[Step]) -> Batch | None:
        is_isolated = any(step.candidate in isolated for step in steps)
        return None if is_isolated else _try_batch(steps, slabs, spec)

    return _merge_into_later(_merge_into_earlier(steps, try_batch), try_batch)


def _merge_into_earlier(steps: Sequence[Step], try_batch: _TryBatch) -> list[Batch]:
    """Put each step into the earliest recent launch after all that it has a dependence on."""
    batches: list[Batch] = []
    last_write: dict[int, int] = defaultdict(lambda: -1)
    last_use: dict[int, int] = defaultdict(lambda: -1)
    for step in steps:
        hazards = [*(last_write[b] for b in step.reads), *(last_use[b] for b in step.writes)]
        earliest = max(*hazards, len(batches) - 1 - _WINDOW, -1) + 1
        for position in range(earliest, len(batches)):
            batch = try_batch([*batches[position].steps, step])
            if batch is not None:
                batches[position] = batch
                break
        else:
            position = len(batches)
            batches.append(Batch([step]))
        for buffer in step.reads | step.writes:
            last_use[buffer] = max(last_use[buffer], position)
        last_write.update(dict.fromkeys(step.writes, position))
    return batches


def _merge_into_later(batches: list[Batch], try_batch: _TryBatch) -> list[Batch]:
    """Move each launch whose results are not needed at once into one of the next few."""
    return [x for i, x in enumerate(batches) if not _postpone(x, i, batches, try_batch, True)]


def _postpone(
    batch: Batch, position: int, batches: list[Batch], try_batch: _TryBatch, may_displace: bool
) -> bool:
    """Move steps into a later launch. Its pointwise steps that depend on them can move on too."""
    buffers, writes = batch.buffers, batch.writes
    for i, later in enumerate(batches[position + 1 : position + 1 + _WINDOW], position + 1):
        others: list[Step] = []
        dependent: list[Step] = []
        for step in later.steps:
            is_dependent = writes.intersection(step.reads) or buffers.intersection(step.writes)
            (dependent if is_dependent else others).append(step)
        can_move = may_displace and all(step.candidate.pointwise for step in dependent)
        if dependent and not (others and can_move):
            return False
        merged = try_batch([*others, *batch.steps])
        if dependent and not (merged and _postpone(Batch(dependent), i, batches, try_batch, False)):
            return False
        if merged is not None:
            batches[i] = merged
            return True
    return False


def reduce_bindings(batch: Batch, slabs: Slabs, spec: DeviceSpec) -> Batch:
    """Where each binding costs host time, use slabs if that saves at least two bindings."""
    if not spec.costs.binding_seconds or batch.in_slab or not batch.bodies:
        return batch
    buffers = batch.buffers
    if batch.scalars + len(buffers) >= spec.scalars:
        return batch
    return replace(batch, in_slab=slabs.pack(buffers, len(buffers) - 2) or set())


def _try_batch(steps: list[Step], slabs: Slabs, spec: DeviceSpec) -> Batch | None:
    batch = Batch(steps)
    bodies = batch.bodies
    # A kernel gets as many registers as its largest body needs, which would slow a large grid.
    waves = 16 if _need_similar_registers(batch) else 4
    is_small = all(body.workgroups <= waves * spec.cores for body in bodies)
    if (
        len(steps) > (_MAX_SLOW_STEPS if spec.slow_compiler else _MAX_STEPS)
        or not (is_small or all(step.candidate.pointwise for step in steps))
        or (any(body.locals for body in bodies) and not spec.branch_barriers)
        # Bodies with workgroup memory are large. Kept apart, equal ones are compiled only once.
        or (any(body.locals for body in bodies) and spec.slow_compiler)
        or not batch.fits_one_kernel(slabs, spec)
    ):
        return None
    buffers = batch.buffers
    if len(buffers) <= spec.bindings:
        return batch
    if batch.scalars + len(buffers) > spec.scalars:
        return None
    in_slab = slabs.pack(buffers, spec.bindings)
    return None if in_slab is None else Batch(steps, in_slab)


def _need_similar_registers(batch: Batch) -> bool:
    """Return whether the steps are the same candidate, or straight-line code of similar length."""
    if len({step.task.name for step in batch.steps}) > 1:
        return False
    if len({step.candidate.name for step in batch.steps}) == 1:
        return True
    lengths = [len(body.statements) for body in batch.bodies]
    has_loops = any(body.iterations for body in batch.bodies)
    return not has_loops and max(lengths, default=0) <= 2 * min(lengths, default=0)
