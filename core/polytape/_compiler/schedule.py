"""Lays the chosen kernels out in segments, with host steps where no kernel can be had."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from polytape._base.dtypes import Spec
from polytape._base.errors import CompileError
from polytape._compiler.assemble import Dispatch, assemble
from polytape._compiler.bundle import Bundle, Slabs, bundle, spare_bindings
from polytape._compiler.chain import chain
from polytape._compiler.choose import Choice
from polytape._compiler.groups import Group
from polytape._compiler.hoist import lasting
from polytape._compiler.lower import Lowered
from polytape._compiler.memory import MemoryPlan, plan_memory
from polytape._compiler.target import Options, Target
from polytape._kernel.printer import Source
from polytape._tape.graph import Graph

log = logging.getLogger("polytape")

# The launches of one device replay, or a group that the host runs.
Segment = tuple[Dispatch, ...] | Group


@dataclass(frozen=True, eq=False)
class Schedule:
    """A compiled graph. Its inputs, outputs and constants are places outside the memory plan.

    The inputs in `slab` have to lie in one buffer. The first `prologue` segments need to run
    only when one of the inputs in `watched` has changed.
    """

    graph: Graph
    specs: tuple[Spec, ...]
    segments: tuple[Segment, ...]
    kernels: dict[str, Any]
    memory: MemoryPlan
    slab: frozenset[int] = frozenset()
    offered: tuple[str, ...] = ()
    prologue: int = 0
    watched: frozenset[int] = frozenset()


def touched(segment: Segment) -> list[set[int]]:
    """The places that each launch of a segment uses."""
    if isinstance(segment, Group):
        return [{*segment.inputs, *segment.outputs}]
    return [dispatch.places for dispatch in segment]


def schedule(
    graph: Graph,
    groups: list[Group],
    choices: Mapping[object, Choice],
    state: Collection[int],
    target: Target,
    options: Options,
) -> Schedule:
    """A launch that does not compile is taken apart; a group that still fails goes to the host."""
    external = {*graph.inputs, *graph.outputs, *graph.constants}
    alone: set[Group] = set()
    phases = [[group for group in groups if group.hoisted == first] for first in (True, False)]

    def home(place: int) -> str | None:
        return "state" if place in state else None if place in external else "temporary"

    while True:
        specs = list(graph.values)
        slabs = Slabs(specs, home, target.limits)
        (prologue, failed), (rest, also_failed) = (
            _segments(phase, choices, specs, slabs, alone, target, options) for phase in phases
        )
        segments, failed = prologue + rest, failed + also_failed
        dispatches = [d for segment in segments if isinstance(segment, tuple) for d in segment]
        kernels = target.build(d.code for d in dispatches if isinstance(d.code, Source))
        for dispatch in dispatches:
            if isinstance(error := kernels.get(dispatch.code.name), CompileError):
                failed.append((Bundle(list(dispatch.steps)), error))
        if not failed:
            break
        for launch, error in failed:
            if len(launch.steps) == 1:
                choices[launch.steps[0].group.body.signature].lowered = error
            alone.update(step.group for step in launch.steps)

    launches = [*(places for segment in segments for places in touched(segment)), lasting(groups)]
    memory = plan_memory(launches, specs, external, slabs.members, target.limits)
    offered = tuple(dict.fromkeys(name for choice in choices.values() for name in choice.offered))
    slab = frozenset(place for place in slabs.members if place in state)
    watched = frozenset(place for group in phases[0] for place in group.inputs if place in state)
    return Schedule(
        graph, tuple(specs), tuple(segments), kernels, memory, slab, offered, len(prologue), watched
    )


def _segments(
    groups: list[Group],
    choices: Mapping[object, Choice],
    specs: list[Spec],
    slabs: Slabs,
    alone: set[Group],
    target: Target,
    options: Options,
) -> tuple[list[Segment], list[tuple[Bundle, CompileError]]]:
    segments: list[Segment] = []
    failed = []
    chosen = [(group, choices[group.body.signature].lowered) for group in groups]
    for _, run in itertools.groupby(chosen, lambda pair: isinstance(pair[1], Lowered)):
        steps = []
        for group, lowered in run:
            if isinstance(lowered, Lowered):
                steps += lowered.steps(group, specs)
            else:
                _report_fallback(group, lowered, target, options)
                segments.append(group)
        dispatches, written = [], set[int]()
        limits = target.limits
        launches = chain(bundle(steps, slabs, limits, alone), slabs, limits, alone)
        for launch in (spare_bindings(launch, slabs, limits) for launch in launches):
            if launch.starts:  # All launches before a chain have ended.
                written = set()
            written.update(place for step in launch.steps for place in step.writes)
            try:
                dispatches.append(assemble(launch, slabs, target, written))
            except CompileError as error:
                failed.append((launch, error))
        if dispatches:
            segments.append(tuple(dispatches))
    return segments, failed


def _report_fallback(group: Group, reason: CompileError, target: Target, options: Options) -> None:
    if any(c.op.effects and c.op.lowering is None for c in group.body.commands):
        return  # The host is where such an op is meant to run.
    message = f"{group.name} cannot run on the device: {reason}"
    if options.strict:
        raise type(reason)(f"{message}. Without strict=True it would run on the host")
    if message not in target.warned:
        target.warned.add(message)
        log.warning("%s. It runs on the host, which is slow", message)
