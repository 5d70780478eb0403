"""Persistent kernels: short launches that depend on each other become the stages of one kernel.

    launch(a); launch(b); launch(c)
    launch: a; wait until all workgroups of a are done; b; wait again; c

This is for devices on which the host takes longer to launch a small kernel than the kernel takes
to run. `DeviceSpec.chain` is the most kernel bodies that one persistent kernel may have.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from polytape._base.symbolic.sizes import hint
from polytape._compiler.launch.batching import Batch
from polytape._compiler.launch.lower import LoweredCandidate
from polytape._compiler.memory.slabs import Slabs
from polytape._device_spec import DeviceSpec

# With so many steps the launch overhead is small. Compile time grows faster than their number.
_ENOUGH_STEPS = 6
# The workgroups per core that a stage may have. Only one may have loops. It is more where each
# binding adds to a launch's host time.
_MAX_WAVES, _MAX_WAVES_WITH_SLOW_BINDINGS = 3, 4


def make_persistent(
    batches: list[Batch], slabs: Slabs, spec: DeviceSpec, isolated: Container[LoweredCandidate]
) -> list[Batch]:
    if not spec.chain:
        return batches
    kernels: list[Batch] = []
    can_extend = began_at_layer = False
    for batch, starts_layer in zip(batches, _layer_starts(batches, slabs, spec), strict=True):
        is_short = _is_short(batch, spec, isolated)
        if can_extend and starts_layer:
            can_extend = began_at_layer and len(kernels[-1].steps) < _ENOUGH_STEPS
        extended = (
            _append_stage(kernels[-1], batch, slabs, spec) if can_extend and is_short else None
        )
        if extended is None:
            kernels.append(batch)
            began_at_layer = starts_layer
        else:
            kernels[-1] = extended
        can_extend = is_short
    return kernels


def _layer_starts(batches: list[Batch], slabs: Slabs, spec: DeviceSpec) -> list[bool]:
    """Mark one launch in each repeated layer of a model.

    If every layer is cut at the same launch, all layers share one kernel, which is compiled once.
    A persistent kernel cannot prefetch a buffer that it writes. So the cut comes before the
    repeated launch that writes the most, which separates a KV cache's update from its readers.
    """
    repeats = Counter(tuple(batch.bodies) for batch in batches)
    written_bytes = [
        sum(hint(slabs.buffers[buffer].nbytes) for step in batch.steps for buffer in step.writes)
        if batch.bodies and repeats[tuple(batch.bodies)] > 2
        else 0
        for batch in batches
    ]
    return [
        size > 0 and size == max(written_bytes[max(i - spec.chain, 0) : i + spec.chain])
        for i, size in enumerate(written_bytes)
    ]


def _is_short(batch: Batch, spec: DeviceSpec, isolated: Container[LoweredCandidate]) -> bool:
    with_loops = sum(body.workgroups for body in batch.bodies if body.iterations)
    waves = _MAX_WAVES_WITH_SLOW_BINDINGS if spec.costs.binding_seconds else _MAX_WAVES
    return (
        not batch.in_slab
        and not any(step.candidate in isolated for step in batch.steps)
        and with_loops <= spec.cores
        and batch.workgroups <= waves * spec.cores
    )


def _append_stage(kernel: Batch, stage: Batch, slabs: Slabs, spec: DeviceSpec) -> Batch | None:
    joined = Batch(
        kernel.steps + stage.steps, stage_starts=(*kernel.stage_starts, len(kernel.steps))
    )
    # One binding is kept for the counters by which the workgroups wait for each other.
    is_small = len(joined.steps) <= spec.chain and len(joined.buffers) < spec.bindings
    return joined if is_small and joined.fits_one_kernel(slabs, spec) else None
