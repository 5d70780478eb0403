"""The compiler's pipeline, from a graph to a plan. It calls no driver.

Graph --rewrites--> Graph --fusion--> FusionGraph --order, hoist--> Tasks
      --select, lower--> kernel IR --buffer reuse, batching, binding, arenas--> Plan

If no candidate can run a task, `fallback.py` partitions its commands and fusion starts again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from polytape._base.errors import CompileError
from polytape._base.symbolic.guards import scope
from polytape._compiler.dump import dump
from polytape._compiler.fallback import Partitioner
from polytape._compiler.fusion.fusion_graph import FusionGraph
from polytape._compiler.fusion.horizontal import fuse_horizontally
from polytape._compiler.fusion.inline import inline_producers
from polytape._compiler.fusion.order import Task, order_tasks
from polytape._compiler.fusion.vertical import fuse_vertically
from polytape._compiler.graph.rewrites import rewrite
from polytape._compiler.graph.tables import lift_tables, require_elements
from polytape._compiler.launch.lower import LoweredCandidate, Step
from polytape._compiler.launch.plan import Dispatch, Plan
from polytape._compiler.launch.schedule import Schedule
from polytape._compiler.memory.buffer_reuse import reuse_buffers
from polytape._compiler.memory.hoist import hoist
from polytape._compiler.target import Options, Target
from polytape._compiler.tuning.select import Selection
from polytape._compiler.tuning.versions import DynamicSelection
from polytape._tape.graph import Graph

FUSION_PASSES: tuple[Callable[[FusionGraph], None], ...] = (
    fuse_vertically,
    fuse_horizontally,
    inline_producers,
    fuse_horizontally,  # Inlining makes more reductions read the same tensor.
)


class Planner:
    """Plans one graph. It can plan again after a choice of candidate has changed.

    Attributes:
        selections: The candidates for each distinct body, by the body's signature.
        warnings: What the last plan does more slowly than it should, and why.
        is_split: Whether it has had to split a fusion group, which makes new selections.
    """

    def __init__(self, graph: Graph, state: int, target: Target, options: Options) -> None:
        """The graph's last `state` inputs stay on the device from run to run."""
        self.target, self.options = target, options
        self._graph, self._tables = lift_tables(rewrite(graph, replace(target, state=state)))
        require_elements(self._graph)
        self._state = set(self._graph.inputs[len(self._graph.inputs) - state :])
        self._known: dict[object, Selection] = {}  # These include the selections of past splits.
        self._partitioner = Partitioner(target, self._selection_of)
        self._fuse()
        self.is_split = False
        self.warnings: list[str] = []
        self._isolated: set[LoweredCandidate] = set()
        self._steps: dict[Dispatch, list[Step]] = {}

    def _fuse(self) -> None:
        self._fusion = FusionGraph(
            self._graph,
            self.target.spec,
            self._partitioner.partitions,
            self.options.recomputed_kernels,
        )
        for fusion_pass in FUSION_PASSES:
            fusion_pass(self._fusion)
            dump(fusion_pass.__name__, self._fusion)
        self._tasks = hoist(self._graph, order_tasks(self._fusion), self._state)
        self.selections: dict[object, Selection] = {}
        for task in self._tasks:
            self._selection(task)

    def plan(self) -> Plan:
        """Return the plan for the best candidates that have not been refused."""
        while True:
            while self._partitioner.split(self._fusion, self._failures()):
                self.is_split = True
                self._fuse()
            tasks = reuse_buffers(self._graph, self._tasks, self._may_alias)
            chosen = {task: self._choose(task) for task in tasks}
            schedule = Schedule(
                self._graph, self._state, chosen, self._isolated, self.target, self.options
            )
            if not schedule.unprintable:
                break
            for steps, error in schedule.unprintable:
                self._refuse(steps, error)
        self._steps, self.warnings = schedule.steps, list(self._warnings(chosen))
        dump("planning", schedule.plan)
        names = (name for selection in self.selections.values() for name in selection.names)
        plan = replace(schedule.plan, candidates=tuple(dict.fromkeys(names)))
        guards = scope.get()
        if guards is None or not self.target.sizes:
            return plan
        selections = {
            x.best(): x for x in self.selections.values() if isinstance(x, DynamicSelection)
        }
        return replace(
            plan,
            inputs=plan.inputs[len(self._tables) :],
            guards=tuple(guards.strongest()),
            switches=tuple(selections[candidate].switch() for candidate in schedule.versioned),
            tables=self._tables,
        )

    def runs(self) -> Counter[Selection]:
        """Count the tasks of each selection that run every time."""
        return Counter(self._selection(task) for task in self._tasks if not task.hoisted)

    def refuse(self, errors: Mapping[Dispatch, CompileError]) -> None:
        """Make the next plan avoid these launches of the last one, which the driver has refused."""
        for dispatch, error in errors.items():
            self._refuse(self._steps[dispatch], error)

    def _refuse(self, steps: list[Step], error: CompileError) -> None:
        """Take a launch of several steps apart. For a single step, move to the next candidate."""
        if len(steps) > 1:
            self._isolated.update(step.candidate for step in steps)
            return
        (step,) = steps
        self._selection(step.task).refuse(step.candidate, error)

    def _failures(self) -> dict[Task, CompileError]:
        """Return the error of each task that no candidate can run, and that others may replace."""
        failures = {}
        for task in self._tasks:
            selection = self._selection(task)
            best = selection.best()
            if isinstance(best, CompileError) and not selection.forced_is_refused:
                failures[task] = best
        return failures

    def _warnings(self, chosen: Mapping[Task, LoweredCandidate | CompileError]) -> Iterator[str]:
        yield from self._partitioner.warnings
        for task, best in chosen.items():
            if isinstance(best, LoweredCandidate):
                for name, error in self._selection(task).refused.items():
                    yield f"{task.name} runs as {best.name}, since {name} was refused: {error}"
            elif not task.is_host_op:
                yield f"{_cannot_run(task, best)}. It runs on the host, which is slow"

    def _selection(self, task: Task) -> Selection:
        selection = self.selections.get(task.body.signature)
        if selection is None:
            selection = self.selections[task.body.signature] = self._selection_of(task.body)
        return selection

    def _selection_of(self, body: Graph) -> Selection:
        selection = self._known.get(body.signature)
        if selection is None:
            kind = DynamicSelection if body.variables else Selection
            selection = self._known[body.signature] = kind(body, self.target, self.options)
        return selection

    def _may_alias(self, task: Task) -> bool:
        best = self._selection(task).best()
        return isinstance(best, LoweredCandidate) and best.may_alias

    def _choose(self, task: Task) -> LoweredCandidate | CompileError:
        best = self._selection(task).best()
        if isinstance(best, CompileError) and self.options.strict and not task.is_host_op:
            raise type(best)(
                f"{_cannot_run(task, best)}. Without strict=True it would run on the host"
            )
        return best


def _cannot_run(task: Task, error: CompileError) -> str:
    return f"{task.name} cannot run on the device: {error}"
