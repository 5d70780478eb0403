"""Specialization: evaluates a dynamic plan at one set of sizes. No kernel changes.

grid=((batch + 255) // 256, 1), scalars=(batch,)    ->    grid=(4, 1), scalars=(1000,)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polytape._base.dtypes import Spec, uint8
from polytape._base.symbolic.sizes import evaluate, is_static, map_sizes
from polytape._compiler.launch.bind import split_of
from polytape._compiler.launch.plan import Dispatch, HostStep, Plan, Region, Segment
from polytape._compiler.memory.arenas import MemoryPlan, padded, plan_memory
from polytape._device_spec import DeviceSpec
from polytape._tape.dimensions import specialize
from polytape._tape.interpreter import table_of

_STEPS_PER_DOUBLING = 4


class Specializer:
    """Specializes one plan again and again.

    With `grow`, each buffer keeps room for the largest size that it has had. All sizes then share
    one memory plan, and their launches bind the same windows, until a buffer outgrows its room.

    Attributes:
        capacities: The room for each buffer of a dynamic size, in bytes.
        memory: The current memory plan. It is replaced when a buffer grows.
    """

    def __init__(self, plan: Plan, spec: DeviceSpec, *, grow: bool) -> None:
        self.plan, self._spec, self._grow = plan, spec, grow
        self._dynamic: dict[Spec, list[int]] = {}
        for buffer, buffer_spec in enumerate(plan.buffers):
            if not is_static(buffer_spec.shape):
                self._dynamic.setdefault(buffer_spec, []).append(buffer)
        self.capacities = {b: 0 for buffers in self._dynamic.values() for b in buffers}
        self.memory: MemoryPlan | None = None
        self._external = {*plan.inputs, *plan.outputs, *plan.constants, *plan.tables}
        self._owners = {b: d.version for d in plan.dispatches for b in d.writes}
        for dispatch in plan.dispatches:  # Scratch belongs to one version, and a result to all.
            for buffer in dispatch.reads | dispatch.writes:
                if self._owners.get(buffer) != dispatch.version or buffer in self._external:
                    self._owners[buffer] = None
        self._has_dynamic_code = {
            d: not is_static(d.code) for d in plan.dispatches if d.version is not None
        }

    def specialize(
        self, sizes: Mapping[str, int], *, summaries: bool = False
    ) -> tuple[Plan, dict[Any, Any]] | None:
        """Return the static plan, and the step of the dynamic one behind each of its steps."""
        known: dict[Any, Any] = {}
        if (versions := self.plan.versions(sizes, known)) is None:
            return None

        def value(x: Any) -> Any:
            return x if type(x) is int else evaluate(x, sizes, known)

        def is_taken(version: tuple[int, int] | None) -> bool:
            return version is None or versions[version[0]] == version[1]

        plan, buffers, needed = self.plan, list(self.plan.buffers), {}
        for (shape, dtype), ids in self._dynamic.items():
            spec = Spec(tuple(map(value, shape)), dtype)
            nbytes = spec.nbytes
            for buffer in ids:
                buffers[buffer] = spec
                needed[buffer] = nbytes if is_taken(self._owners.get(buffer)) else 0
        self._reserve(needed)
        originals: dict[Any, Any] = {}
        segments: list[Segment] = []
        for segment in plan.segments:
            if isinstance(segment, HostStep):
                segments.append(self._host_step(segment, sizes, value))
                originals[segments[-1]] = segment
                continue
            steps = {self._dispatch(d, value, summaries): d for d in segment if is_taken(d.version)}
            segments.append(tuple(d for d in steps if d.grid[0] > 0))
            originals |= steps
        constants = dict(plan.constants)
        for buffer, table in plan.tables.items():
            graph = map_sizes(table, value)
            constants[buffer] = table_of(graph, graph.commands[0])
        assert self.memory is not None
        changes: dict[str, Any] = {"guards": (), "switches": (), "tables": {}, "sizes": sizes}
        static = replace(
            plan,
            buffers=tuple(buffers),
            constants=constants,
            segments=tuple(segments),
            memory=self.memory,
            **changes,
        )
        return static, originals

    def _reserve(self, needed: dict[int, int]) -> None:
        old, spec = self.capacities, self._spec
        if self._grow and self.memory and all(n <= old[buffer] for buffer, n in needed.items()):
            return
        if self._grow:
            most = min(spec.binding_bytes, spec.buffer_bytes) // spec.alignment * spec.alignment
            needed = {b: max(old[b], n, min(_rounded_up(n), most)) for b, n in needed.items()}
        self.capacities = needed
        plan, buffers = self.plan, list(self.plan.buffers)
        for buffer, nbytes in needed.items():
            buffers[buffer] = Spec((nbytes,), uint8)
        slab = {buffer for buffer, (arena, _) in plan.memory.offsets.items() if arena == 0}
        self.memory = plan_memory(plan.uses(), buffers, self._external, slab, spec)

    def _host_step(self, step: HostStep, sizes: Mapping[str, int], value: Any) -> HostStep:
        summary = map_sizes(step.summary, value)
        if step.is_control_flow:  # Its regions have dynamic plans of their own.
            return replace(step, summary=summary)
        return replace(step, body=specialize(step.body, sizes), summary=summary)

    def _dispatch(self, dispatch: Dispatch, value: Any, with_summary: bool) -> Dispatch:
        if dispatch.version is None:
            return dispatch
        regions = tuple([self._region(region, value) for region in dispatch.regions])
        grid, share, split = tuple(map(value, dispatch.grid)), value(dispatch.share), None
        if dispatch.split is not None:
            split = split_of(value(dispatch.split.workgroups), share, self._spec)
        code = dispatch.code
        return Dispatch(
            map_sizes(code, value) if self._has_dynamic_code[dispatch] else code,
            regions,
            tuple(map(value, dispatch.scalars)),
            grid,
            dispatch.reads,
            dispatch.writes,
            map_sizes(dispatch.summary, value) if with_summary else dispatch.summary,
            share,
            split,
        )

    def _region(self, region: Region, value: Any) -> Region:
        buffer, start, size = region
        if type(size) is int and type(start) is int:
            return region
        start, size = value(start), value(size)
        if self._grow and not start and buffer not in self._external:
            size = max(
                size, min(padded(self.capacities.get(buffer, 0), 32), self._spec.binding_bytes)
            )
        return Region(buffer, start, size)


def _rounded_up(nbytes: int) -> int:
    step = max((1 << nbytes.bit_length() >> 1) // _STEPS_PER_DOUBLING, 1 << 12)
    return padded(nbytes, step)
