"""Specialization: evaluates a dynamic plan at one set of sizes. No kernel changes.

grid=((batch + 255) // 256, 1), scalars=(batch,)    ->    grid=(4, 1), scalars=(1000,)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from polytape._base.dtypes import Spec, uint8
from polytape._base.symbolic.sizes import evaluate, is_size, is_static, map_sizes
from polytape._compiler.launch.bind import split_of
from polytape._compiler.launch.plan import Dispatch, HostStep, Plan, Region, Segment, Split
from polytape._compiler.memory.arenas import MemoryPlan, padded, plan_memory
from polytape._device_spec import DeviceSpec
from polytape._tape.dimensions import specialize
from polytape._tape.interpreter import table_of

Version = tuple[int, int] | None

_STEPS_PER_DOUBLING = 4
_VEC4_BYTES = 32  # At most.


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
        self._external = {*plan.inputs, *plan.outputs, *plan.constants, *plan.tables}
        owners = {b: d.version for d in plan.dispatches for b in d.writes}
        for dispatch in plan.dispatches:  # Scratch belongs to one version, and a result to all.
            for buffer in dispatch.reads | dispatch.writes:
                if owners.get(buffer) != dispatch.version or buffer in self._external:
                    owners[buffer] = None
        specs = {x: i for i, x in enumerate(dict.fromkeys(plan.buffers))}
        self._specs, self._spec_ids = list(specs), [specs[x] for x in plan.buffers]
        self._dynamic: dict[tuple[int, Version], list[int]] = {}  # They always have equal room.
        for buffer, buffer_spec in enumerate(plan.buffers):
            if not is_static(buffer_spec.shape):
                key = self._spec_ids[buffer], owners.get(buffer)
                self._dynamic.setdefault(key, []).append(buffer)
        self.capacities = {b: 0 for buffers in self._dynamic.values() for b in buffers}
        self.memory: MemoryPlan | None = None
        # The launches of repeated layers differ only in their buffers, and are evaluated once.
        keys: dict[object, int] = {}
        self._kinds = {
            d: keys.setdefault(_without_buffers(d), len(keys)) for d in plan.dispatches if d.version
        }
        self._dynamic_code = {d for d in self._kinds if not is_static(d.code)}
        self._whole_regions: dict[Dispatch, tuple[Region, ...]] = {}  # Until the arenas grow.

    def specialize(
        self, sizes: Mapping[str, int], *, summaries: bool = False
    ) -> tuple[Plan, dict[Any, Any]] | None:
        """Return the static plan, and the step of the dynamic one behind each of its steps."""
        known: dict[Any, Any] = {}
        if (versions := self.plan.versions(sizes, known)) is None:
            return None

        def value(x: Any) -> Any:
            return x if type(x) is int else evaluate(x, sizes, known)

        plan, taken = self.plan, {None, *enumerate(versions)}
        specs = [Spec(tuple(map(value, shape)), dtype) for shape, dtype in self._specs]
        self._reserve([x.nbytes for x in specs], taken)
        originals: dict[Any, Any] = {}
        evaluated: dict[int, _Parameters] = {}
        segments: list[Segment] = []
        for segment in plan.segments:
            if isinstance(segment, HostStep):
                segments.append(self._host_step(segment, sizes, value))
                originals[segments[-1]] = segment
                continue
            steps = {
                self._dispatch(d, value, evaluated, summaries): d
                for d in segment
                if d.version in taken
            }
            segments.append(tuple([d for d in steps if d.grid[0] > 0]))
            originals |= steps
        constants = dict(plan.constants)
        for buffer, table in plan.tables.items():
            graph = map_sizes(table, value)
            constants[buffer] = table_of(graph, graph.commands[0])
        assert self.memory is not None
        changes: dict[str, Any] = {"guards": (), "switches": (), "tables": {}, "sizes": sizes}
        static = replace(
            plan,
            buffers=tuple(map(specs.__getitem__, self._spec_ids)),
            constants=constants,
            segments=tuple(segments),
            memory=self.memory,
            **changes,
        )
        return static, originals

    def _reserve(self, nbytes: list[int], taken: set[Any]) -> None:
        old, spec = self.capacities, self._spec
        groups = [(ids, nbytes[i] if x in taken else 0) for (i, x), ids in self._dynamic.items()]
        if self._grow and self.memory and all(n <= old[ids[0]] for ids, n in groups):
            return
        needed = {buffer: n for ids, n in groups for buffer in ids}
        if self._grow:
            most = min(spec.binding_bytes, spec.buffer_bytes) // spec.alignment * spec.alignment
            needed = {b: max(old[b], n, min(_rounded_up(n), most)) for b, n in needed.items()}
        self.capacities, self._whole_regions = needed, {}
        plan, buffers = self.plan, list(self.plan.buffers)
        for buffer, room in needed.items():
            buffers[buffer] = Spec((room,), uint8)
        slab = {buffer for buffer, (arena, _) in plan.memory.offsets.items() if arena == 0}
        self.memory = plan_memory(plan.uses(), buffers, self._external, slab, spec)

    def _host_step(self, step: HostStep, sizes: Mapping[str, int], value: Any) -> HostStep:
        summary = map_sizes(step.summary, value)
        if step.is_control_flow:  # Its regions have dynamic plans of their own.
            return replace(step, summary=summary)
        return replace(step, body=specialize(step.body, sizes), summary=summary)

    def _dispatch(
        self, dispatch: Dispatch, value: Any, evaluated: dict[int, _Parameters], with_summary: bool
    ) -> Dispatch:
        if dispatch.version is None:
            return dispatch
        if (like := evaluated.get(self._kinds[dispatch])) is None:
            like = evaluated[self._kinds[dispatch]] = self._evaluate(dispatch, value)
        return Dispatch(
            dispatch.code if like.code is None else like.code,
            self._whole_regions.get(dispatch) or self._regions(dispatch, value),
            like.scalars,
            like.grid,
            dispatch.reads,
            dispatch.writes,
            map_sizes(dispatch.summary, value) if with_summary else dispatch.summary,
            like.share,
            like.split,
        )

    def _evaluate(self, dispatch: Dispatch, value: Any) -> _Parameters:
        code = map_sizes(dispatch.code, value) if dispatch in self._dynamic_code else None
        share, split = value(dispatch.share), None
        if dispatch.split is not None:
            split = split_of(value(dispatch.split.workgroups), share, self._spec)
        scalars, grid = (
            tuple(map(value, dispatch.scalars)),
            (value(dispatch.grid[0]), value(dispatch.grid[1])),
        )
        return _Parameters(code, scalars, grid, share, split)

    def _regions(self, dispatch: Dispatch, value: Any) -> tuple[Region, ...]:
        regions = tuple([self._region(region, value) for region in dispatch.regions])
        if all(_is_fixed(x) or self._is_whole(x) for x in dispatch.regions):
            self._whole_regions[dispatch] = regions
        return regions

    def _is_whole(self, region: Region) -> bool:
        """Return whether a region binds all the room of its buffer, at any size that fits there."""
        buffer, start, _ = region
        is_arena = self._grow and buffer in self.capacities and buffer not in self._external
        return is_arena and type(start) is int and not start

    def _region(self, region: Region, value: Any) -> Region:
        buffer, start, size = region
        if _is_fixed(region):
            return region
        if not self._is_whole(region):
            return Region(buffer, value(start), value(size))
        room = padded(self.capacities[buffer], _VEC4_BYTES)
        return Region(buffer, 0, min(room, self._spec.binding_bytes // 16 * 16))


class _Parameters(NamedTuple):
    """The fields of a `Dispatch` that depend on sizes. `code` is None if it does not."""

    code: Any
    scalars: tuple[Any, ...]
    grid: tuple[int, int]
    share: float
    split: Split | None


def _is_fixed(region: Region) -> bool:
    return not (is_size(region.start) or is_size(region.size))


def _without_buffers(dispatch: Dispatch) -> object:
    code = None if is_static(dispatch.code) else dispatch.code
    return repr((code, dispatch.scalars, dispatch.grid, dispatch.share, dispatch.split))


def _rounded_up(nbytes: int) -> int:
    step = max((1 << nbytes.bit_length() >> 1) // _STEPS_PER_DOUBLING, 1 << 12)
    return padded(nbytes, step)
