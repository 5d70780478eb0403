"""Builds a plan from tasks whose candidates have been chosen.

    tasks:     matmul, relu_sum, a host op, add
    segments:  (dispatch, dispatch), host step, (dispatch,)

Consecutive device tasks become one segment, which the device replays as a whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

from polytape._base.errors import CompileError
from polytape._base.symbolic.sizes import hint
from polytape._compiler.fusion.order import Task
from polytape._compiler.launch.batching import batch_steps, reduce_bindings
from polytape._compiler.launch.bind import bind
from polytape._compiler.launch.lower import LoweredCandidate, Step, VersionedCandidate
from polytape._compiler.launch.persistent import make_persistent
from polytape._compiler.launch.plan import Dispatch, HostStep, Plan, Segment, buffer_uses
from polytape._compiler.launch.summary import Summarizer
from polytape._compiler.memory.arenas import plan_memory
from polytape._compiler.memory.slabs import Slabs
from polytape._compiler.target import Options, Target
from polytape._kernel.printer import Source
from polytape._tape.graph import Graph


class Schedule:
    """One attempt at a plan.

    Attributes:
        plan: The plan. It is complete only if nothing is `unprintable`.
        steps: The steps that each of its launches consists of.
        unprintable: The steps of each launch that the dialect could not print, with the error.
        versioned: The candidates of dynamic tasks, in the order of the plan's switches.
    """

    def __init__(
        self,
        graph: Graph,
        state: Collection[int],
        chosen: Mapping[Task, LoweredCandidate | CompileError],
        isolated: Collection[LoweredCandidate],
        target: Target,
        options: Options,
    ) -> None:
        """`chosen` has the tasks in order. Each `isolated` candidate gets launches of its own."""
        external = {*graph.inputs, *graph.outputs, *graph.constants}

        def slab_of(buffer: int) -> str | None:
            if buffer in state:
                return "state"
            return None if buffer in external else "temporaries"

        self.steps: dict[Dispatch, list[Step]] = {}
        self.unprintable: list[tuple[list[Step], CompileError]] = []
        self.versioned = [
            x for x in dict.fromkeys(chosen.values()) if type(x) is VersionedCandidate
        ]
        self._versions = {
            version: (switch, number)
            for switch, candidate in enumerate(self.versioned)
            for number, version in enumerate(candidate.versions)
        }
        self._chosen, self._target = chosen, target
        self._isolated = {*isolated, *self._versions}
        # A loop's previous iteration may still be writing what the next one reads.
        varying = 0 if options.invariant is None else len(graph.inputs) - options.invariant
        self._written_before = set(graph.inputs[:varying])
        self._buffers, self._summarizer = list(graph.values), Summarizer()
        self._slabs = Slabs(self._buffers, slab_of, target.spec)
        self._printed: dict[Hashable, Source] = {}

        hoisted = [task for task in chosen if task.hoisted]
        first = self._segments(hoisted)
        segments = (*first, *self._segments([task for task in chosen if not task.hoisted]))
        uses = buffer_uses(segments, len(first))
        used = set[int]().union(*uses)
        self.plan = Plan(
            buffers=tuple(self._buffers),
            inputs=graph.inputs,
            outputs=graph.outputs,
            updated=frozenset(graph.updates),
            constants={buffer: x for buffer, x in graph.constants.items() if buffer in used},
            segments=segments,
            memory=plan_memory(
                uses,
                hint(self._buffers) if target.sizes else self._buffers,
                external,
                self._slabs.members,
                target.spec,
            ),
            slab=frozenset(self._slabs.members.intersection(state)),
            hoisted=len(first),
            hoisted_inputs=frozenset(b for task in hoisted for b in task.inputs if b in state),
        )

    def _segments(self, tasks: list[Task]) -> list[Segment]:
        segments: list[Segment] = []
        for _, run in itertools.groupby(tasks, lambda x: isinstance(self._chosen[x], CompileError)):
            steps = []
            for task in run:
                candidate = self._chosen[task]
                if isinstance(candidate, CompileError):
                    segments.append(self._host_step(task))
                else:
                    steps += candidate.steps(task, self._buffers)
            dispatches = self._dispatches(steps)
            if dispatches:
                segments.append(dispatches)
        return segments

    def _dispatches(self, steps: list[Step]) -> tuple[Dispatch, ...]:
        slabs, spec = self._slabs, self._target.spec
        batches = batch_steps(steps, slabs, spec, self._isolated)
        dispatches, written = [], set(self._written_before)
        for batch in make_persistent(batches, slabs, spec, self._isolated):
            version = self._versions.get(batch.steps[0].candidate)
            if version is None:
                batch = reduce_bindings(batch, slabs, spec)
            if batch.stage_starts:  # A persistent kernel starts after all earlier launches end.
                written = set()
            written |= batch.writes
            try:
                dispatch = bind(batch, slabs, self._target, written, self._printed)
            except CompileError as error:
                self.unprintable.append((batch.steps, error))
                continue
            summary = self._summarizer.launch(batch.steps)
            dispatches.append(replace(dispatch, summary=summary, version=version))
            self.steps[dispatches[-1]] = batch.steps
        return tuple(dispatches)

    def _host_step(self, task: Task) -> HostStep:
        summary = self._summarizer.host_step(task)
        return HostStep(task.name, task.body, task.inputs, task.outputs, summary)
