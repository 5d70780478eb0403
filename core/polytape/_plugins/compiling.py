"""Connects the compiler with the installed plugins: their dialects, candidates and passes."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from polytape._base.errors import ArgumentError, DeviceError
from polytape._base.lru import Lru
from polytape._base.op import Op
from polytape._base.symbolic.sizes import evaluate
from polytape._compiler.driver import Compiler
from polytape._compiler.dynamic import DynamicGraph
from polytape._compiler.graph.checks import lower_checks
from polytape._compiler.graph.loop_steps import region_graphs
from polytape._compiler.launch.plan import HostStep, Plan, Segment
from polytape._compiler.loader import Loader
from polytape._compiler.plan_cache import PlanCache
from polytape._compiler.planner import Planner
from polytape._compiler.target import Options, Target
from polytape._compiler.tuning.disk_cache import DiskCache
from polytape._device import KernelDevice
from polytape._device_spec import DeviceSpec
from polytape._plugins.devices import backends
from polytape._plugins.extensions import apply_passes, plugin_candidates
from polytape._plugins.loader import installed
from polytape._tape.dimensions import Dimensions, Sizes, is_guard, is_read
from polytape._tape.graph import Graph
from polytape._tape.tape import Tape
from polytape._tape.verify import verify

log = logging.getLogger("polytape")


def plan(
    tape: Tape, spec: DeviceSpec, *, candidate: str | None = None, strict: bool = False
) -> Plan:
    """Compile a tape for a device that is known only by its spec. No driver is needed.

    The result is the plan that an engine with `tune="off"` runs on that device.

    Args:
        tape: The work to compile.
        spec: An engine's `limits`, which `DeviceSpec.to_json` can save on another machine.
        candidate: The name of a kernel candidate to use wherever it is offered.
        strict: Raise an error instead of planning a fallback to the host.

    Raises:
        DeviceError: No installed backend prints kernels for `spec.backend`.
        CompileError: With `strict`, an op has no kernel that fits the spec.

    Example:
        >>> from polytape.plugin import DeviceSpec, plan
        >>> tape = pt.jit(lambda x: pt.exp(x) + 1).tape(np.ones(8, np.float32))
        >>> (launch,) = plan(tape, DeviceSpec(backend="webgpu")).dispatches
        >>> launch.summary.parts
        ('exp_add: map',)
        >>> "@compute" in launch.code.text
        True
    """
    if not isinstance(tape, Tape) or not isinstance(spec, DeviceSpec):
        given = f"{type(tape).__name__} and {type(spec).__name__}"
        raise ArgumentError(f"plan takes a Tape and a DeviceSpec, but got {given}")
    verify(tape)
    printers = {
        name: backend for name, backend in backends().items() if hasattr(backend, "dialect")
    }
    if spec.backend not in printers:
        raise DeviceError(
            f"the spec is for the backend {spec.backend!r}, but the installed backends that print "
            f"kernels are: {', '.join(printers)}"
        )
    target = Target(spec, printers[spec.backend].dialect(spec), plugin_candidates(spec))
    if any(map(is_read, tape.graph.commands)):
        raise ArgumentError("a tape that reads a size from data has a plan for each of its stages")
    target = replace(target, conditions=Dimensions(tape.graph, ()).guards)
    commands = tuple(command for command in tape.graph.commands if not is_guard(command))
    sizes = {variable.name: variable.example for variable in tape.graph.variables}
    options = Options(strict=strict, candidate=candidate)
    found = _plan(replace(tape.graph, commands=commands), len(tape.state), target, options, sizes)
    check_candidate(candidate, found)
    return found


def _plan(graph: Graph, state: int, target: Target, options: Options, sizes: Sizes) -> Plan:
    def plan_graph(graph: Graph, sizes: Sizes) -> tuple[Plan, list[str]]:
        graph = apply_passes(lower_checks(graph, state)[0])
        planner = Planner(graph, state, replace(target, sizes=sizes), options)
        return planner.plan(), planner.warnings

    def with_regions(step: Segment) -> Segment:
        if not (isinstance(step, HostStep) and step.is_control_flow):
            return step
        (command,) = step.body.commands
        count = 1 if evaluate(command.attrs.get("length"), sizes, {}) == 0 else None
        regions = (
            _plan(region, 0, target, own, sizes)
            for region, own in region_graphs(step.body, command, target.spec, options)[:count]
        )
        return replace(step, regions=tuple(regions))

    dynamic = DynamicGraph(graph, target.conditions)
    found, warnings = dynamic.plan(
        sizes, dynamic.names_to_fix(sizes), plan_graph, lambda x: x[0]
    ).result
    for message in dict.fromkeys(warnings):
        log.warning("%s", message)
    return replace(found, segments=tuple(map(with_regions, found.segments)))


def check_candidate(candidate: str | None, *plans: Plan) -> None:
    names = dict.fromkeys(name for plan in plans for name in plan.candidates)
    if candidate not in (None, *names):
        offered = ", ".join(names) or "none"
        raise ArgumentError(f"no candidate is called {candidate!r}; this tape has: {offered}")


def open_compiler(device: KernelDevice, spec: DeviceSpec, cache_size: int) -> Compiler:
    """Return a compiler for an open device, which keeps up to `cache_size` kernels in memory."""
    cache, plugins = DiskCache(), installed()
    plans = PlanCache(cache, _builtin_ops(), plugins.bundled, plugins.found["candidates"])
    loader = Loader(device, spec, cache, Lru[str, Any](cache_size))
    return Compiler(loader, plans, plugin_candidates(spec))


def _builtin_ops() -> set[Op]:
    plugins = installed()
    core = (x for x in plugins.loaded if (x.distribution, x.name) == ("polytape", "ops"))
    names = {name for plugin in core for name in plugin.provides.get("ops", ())}
    return {op for op in plugins.found["ops"] if op.name in names}
