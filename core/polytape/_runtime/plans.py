"""Compiles a graph for a device, and keeps the plans and the runners for its recent sizes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from polytape._base import collector
from polytape._base.lru import Lru
from polytape._base.symbolic.guards import Guard, scope
from polytape._compiler.dynamic import DynamicGraph, Planned
from polytape._compiler.graph.checks import Site, lower_checks
from polytape._compiler.launch.plan import Plan
from polytape._compiler.launch.specialize import Specializer
from polytape._compiler.loader import LoadedPlan
from polytape._compiler.target import Options
from polytape._plugins.extensions import apply_passes
from polytape._runtime.context import DeviceContext
from polytape._runtime.control_flow import ControlFlowRunner
from polytape._runtime.host_step import whole_graph_plan
from polytape._runtime.runner import Runner
from polytape._runtime.workspace import Workspace
from polytape._tape.dimensions import Sizes, specialize
from polytape._tape.graph import Graph
from polytape._tensor.context import setting

MAX_SIZES = 256  # That keep their prepared launches.
_MAX_PLANS = 32
# After so many runs in a row at the same sizes, a static plan repays its compilation.
_HOT_RUNS = 4096


@dataclass(frozen=True, eq=False)
class Settings:
    """How to compile a graph whose last `state` inputs stay on the device.

    Attributes:
        resident: As for `Workspace`.
        is_region: The graph is the body of a loop, or a branch.
    """

    context: DeviceContext
    state: int
    options: Options
    resident: bool = True
    is_region: bool = False


class _Compiled(NamedTuple):
    loaded: LoadedPlan
    sites: Sequence[Site]


def compile_static(graph: Graph, settings: Settings) -> Runner:
    with setting(scope, None):
        compiled = _compile(settings, (), graph, {})
    return Runner(compiled.loaded, _workspace(compiled, settings))


def _compile(
    settings: Settings, conditions: Sequence[Guard], graph: Graph, sizes: Sizes
) -> _Compiled:
    context, state = settings.context, settings.state
    with context.locked(), collector.paused():
        graph, sites = lower_checks(graph, state)
        if context.compiler is None:
            return _Compiled(whole_graph_plan(graph), sites)
        arguments = apply_passes(graph), state, settings.options, sizes, conditions
        build = functools.partial(context.compiler.compile, *arguments)
        loaded = context.pool.retry_on_oom(build, "more kernels")
        if settings.resident and not settings.is_region:
            context.compilations += 1

    def plans_of(region: Graph, options: Options) -> Plans:
        return Plans(region, Settings(context, 0, options, is_region=True), conditions)

    steps = [step for step in loaded.plan.host_steps if step.is_control_flow]
    controls = {
        step: ControlFlowRunner(step, context.limits, settings.options, plans_of) for step in steps
    }
    return _Compiled(LoadedPlan(loaded.plan, {**loaded.handles, **controls}), sites)


def _workspace(compiled: _Compiled, settings: Settings) -> Workspace:
    context, plan = settings.context, compiled.loaded.plan
    resident = settings.resident and context.compiler is not None
    return Workspace(
        context,
        plan,
        settings.state,
        resident=resident,
        has_ports=not settings.is_region,
        sites=compiled.sites,
    )


class _Plan:
    """One compilation, and what its sizes share."""

    def __init__(self, planned: Planned[_Compiled], settings: Settings) -> None:
        self.planned, self.loaded = planned, planned.result.loaded
        self._context, self._workspace = settings.context, _workspace(planned.result, settings)
        self.specializer = Specializer(
            self.loaded.plan, self._context.limits, grow=settings.resident
        )

    def at(self, sizes: Sizes, *, summaries: bool = False) -> LoadedPlan | None:
        """Return the static plan for these sizes, or None if this one does not hold for them."""
        if not self.planned.admits(sizes):
            return None
        if not self.planned.variables:
            return self.loaded
        specializer = self.specializer
        if summaries:  # It may not run, so the arenas must not grow for it.
            specializer = Specializer(self.loaded.plan, self._context.limits, grow=False)
        if (found := specializer.specialize(sizes, summaries=summaries)) is None:
            return None
        assert self._context.compiler is not None
        loaded = self._context.compiler.loader.specialized(self.loaded, *found)
        return None if loaded.refused else loaded

    def runner(self, loaded: LoadedPlan) -> Runner:
        return Runner(loaded, self._workspace)


class Plans:
    """The plans of a graph without guards, which it compiles as they are needed."""

    def __init__(self, graph: Graph, settings: Settings, conditions: Sequence[Guard] = ()) -> None:
        self._graph, self._settings = DynamicGraph(graph, conditions), settings
        self._plans: list[_Plan] = []  # The most recent first.
        self._runners: Lru[tuple[int, ...], tuple[Runner, _Plan | None]] = Lru(MAX_SIZES)
        self._last: tuple[int, ...] = ()
        self._repeats = 0

    def runner(self, sizes: Mapping[str, int]) -> Runner:
        """Return the runner for these sizes. The caller holds the engine's lock."""
        key = tuple([sizes[name] for name in self._graph.names])
        self._repeats = self._repeats + 1 if key == self._last else 0
        self._last = key
        found = self._runners.get(key)
        if found is None or self._repeats == _HOT_RUNS:
            self._runners.discard(key)
            found = self._runners.put(key, self._new_runner(sizes, is_hot=found is not None))
        return found[0]

    def uncached_runner(self, sizes: Mapping[str, int]) -> Runner:
        return self._new_runner(sizes, is_hot=False)[0]

    def describe(self, sizes: Mapping[str, int]) -> Plan:
        """Return the static plan for these sizes, with its summaries. It allocates no tensor."""
        if self._settings.context.compiler is None:
            return whole_graph_plan(specialize(self._graph.graph, sizes)).plan
        return self._find(sizes, summaries=True)[1].plan

    def runner_to_profile(self, sizes: Mapping[str, int]) -> Runner:
        if self._settings.context.compiler is None:
            return self.runner(sizes)
        plan, loaded = self._find(sizes, summaries=True)
        return Runner(loaded, _workspace(plan.planned.result, self._settings))

    def _new_runner(self, sizes: Mapping[str, int], *, is_hot: bool) -> tuple[Runner, _Plan | None]:
        if self._settings.context.compiler is None:
            return compile_static(specialize(self._graph.graph, sizes), self._settings), None
        plan, loaded = self._find(sizes, fix_all=is_hot)
        # Runners of the plan's smaller arenas would keep those allocated.
        self._runners.discard_if(
            lambda x: (
                x[1] not in self._plans
                or (x[1] is plan and x[0].plan.memory is not loaded.plan.memory)
            )
        )
        return plan.runner(loaded), plan

    def _find(
        self, given: Mapping[str, int], *, fix_all: bool = False, summaries: bool = False
    ) -> tuple[_Plan, LoadedPlan]:
        graph, settings = self._graph, self._settings
        sizes = {name: given[name] for name in graph.names}
        with settings.context.locked(), setting(scope, None), collector.paused():
            fixed = set(sizes) if fix_all else graph.names_to_fix(sizes)
            narrowed = graph.narrowed(sizes)
            for plan in self._plans:
                is_suited = fixed <= plan.planned.fixed.keys() and narrowed == plan.planned.narrowed
                if is_suited and (loaded := plan.at(sizes, summaries=summaries)):
                    return plan, loaded
            build = functools.partial(_compile, settings, graph.conditions)
            plan = _Plan(graph.plan(sizes, fixed, build, lambda x: x.loaded.plan), settings)
            if (loaded := plan.at(sizes, summaries=summaries)) is None:  # A library has refused.
                return self._find(sizes, fix_all=True, summaries=summaries)
            self._plans = [plan, *self._plans][:_MAX_PLANS]
            return plan, loaded
