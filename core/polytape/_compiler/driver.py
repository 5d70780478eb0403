"""The compiler driver: plans a graph for an open device, tunes it and loads it.

cached plan? --no--> Planner --autotune--> plan --load--> refused? --yes--> next candidate, or split
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from polytape._base.errors import ThreadLimitError
from polytape._base.op import Template
from polytape._base.symbolic.guards import Guard, NeedsValue
from polytape._compiler.loader import LoadedPlan, Loader
from polytape._compiler.plan_cache import PlanCache
from polytape._compiler.planner import Planner
from polytape._compiler.target import Options, Target
from polytape._compiler.tuning.autotune import autotune
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate

log = logging.getLogger("polytape")


class Compiler:
    """Compiles graphs for one open device."""

    def __init__(
        self,
        loader: Loader,
        plans: PlanCache,
        plugin_candidates: Callable[[Graph], Sequence[Candidate]],
    ) -> None:
        self.loader, self.plugin_candidates, self._plans = loader, plugin_candidates, plans
        self.device = loader.device
        self._warned: set[str] = set()

    def compile(
        self,
        graph: Graph,
        state: int,
        options: Options,
        sizes: Mapping[str, int] = {},
        conditions: Sequence[Guard] = (),
    ) -> LoadedPlan:
        """Compile a graph whose last `state` inputs stay on the device from run to run.

        A dynamic graph needs active `PlanGuards`, and the `sizes` and `conditions` of a `Target`.
        """
        spec = self.loader.spec
        while True:
            try:
                target = Target(spec, self.device.dialect, self._candidates, 0, sizes, conditions)
                return self._compile(graph, state, options, target)
            except ThreadLimitError as error:
                if not 0 < error.threads < spec.threads:
                    raise
                # Fusion depends on the limit too, so the whole graph is planned again.
                spec = replace(spec, threads=error.threads)

    def _compile(self, graph: Graph, state: int, options: Options, target: Target) -> LoadedPlan:
        # Eager ops come in too many shapes to keep a file for each.
        key = None if options.any_size else self._plans.key(graph, state, target, options)
        cached = None if key is None else self._plans.get(key, graph)
        if cached is not None and cached.versions(target.sizes, {}) is not None:
            loaded = self.loader.load(cached)
            if not loaded.refused:
                return loaded

        planner = Planner(graph, state, target, options)
        loaded, is_final = self._tune_and_load(planner)
        if planner.is_split and options.tune != "off":  # The parts have not been tuned yet.
            loaded, is_tuned = self._tune_and_load(planner)
            is_final = is_final and is_tuned
        if key is not None and is_final:
            self._plans.put(key, graph, loaded.plan)
        for message in planner.warnings:
            if message not in self._warned:
                self._warned.add(message)
                log.warning("%s", message)
        return loaded

    def _tune_and_load(self, planner: Planner) -> tuple[LoadedPlan, bool]:
        """Return a plan that the driver accepts, and whether another try could do no better."""
        is_final = planner.options.tune == "off" or autotune(planner, self.loader)
        loaded = self.loader.load(planner.plan())
        threads = planner.target.spec.threads
        while loaded.refused:
            for error in loaded.refused.values():
                if isinstance(error, ThreadLimitError) and 0 < error.threads < threads:
                    raise ThreadLimitError(str(error), error.threads)
            is_final = False
            planner.refuse(loaded.refused)
            loaded = self.loader.load(planner.plan())
        return loaded, is_final

    def _candidates(self, body: Graph) -> list[Candidate]:
        """Return the plugins' candidates, after that of a user's shader, which needs the driver."""
        lowering = body.commands[-1].op.lowering
        native = lowering.native if isinstance(lowering, Template) else None
        if native and body.variables:  # Sizes may go into its source.
            raise NeedsValue(variable.name for variable in body.variables)
        return [*(native(body, self.loader) if native else ()), *self.plugin_candidates(body)]
